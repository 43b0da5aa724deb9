"""Chains of waypoints, against SciPy on chains of exact tilts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import brentq, minimize, root
from scipy.special import expit, log_softmax, logit, rel_entr, softmax

import telicjax as tx


def coin(log_odds):
    return tx.FiniteExperiences(jax.nn.log_sigmoid(jnp.stack([-log_odds, log_odds])), [0, 1])


def binary_kl(q, p):
    return rel_entr(q, p) + rel_entr(1 - q, 1 - p)


def least_largest_step(start, target, count):
    def overshoot(delta):
        p = start
        for _ in range(count):
            p = (
                brentq(lambda q, p=p: binary_kl(q, p) - delta, p, target)
                if binary_kl(target, p) > delta
                else p
            )
        return binary_kl(target, p) - delta if binary_kl(target, p) > delta / 2 else -delta

    return brentq(overshoot, 1e-6, binary_kl(target, start) * 1.001, xtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32], indirect=True)
def test_one_choice_is_shared_evenly_in_either_direction_and_with_slots_to_spare(dtype):
    def place(start, state, count):
        return tx.place_waypoints(coin, float(logit(start)), state, count, max_waypoints=4)

    for count in (0, 1, 4):
        up, down = place(0.1, tx.TelicState(0.9), count), place(0.9, tx.TelicState(upper=0.1), count)
        assert up.converged and down.converged and len(up.states(0.01)) == count
        steps = [up.largest_step, down.largest_step]
        np.testing.assert_allclose(steps, least_largest_step(0.1, 0.9, count), rtol=1e-4)
        chain = np.append(0.1, expit(np.asarray(up.policies, float)))
        np.testing.assert_allclose(up.divergences, binary_kl(chain[1:], chain[:-1]), atol=1e-6)
        np.testing.assert_allclose(up.centres[:count, 0], chain[1 : count + 1], atol=1e-6)
    there = place(0.95, tx.TelicState(0.9), 2)
    assert there.converged and there.largest_step == 0
    np.testing.assert_allclose(there.policies, logit(0.95), rtol=1e-6)


@pytest.mark.long
def test_derivatives_and_failed_lanes_of_one_feature():
    def summary(start, target, count):
        found = tx.place_waypoints(
            coin, jnp.log(start / (1 - start)), tx.TelicState(target), count, max_waypoints=3
        )
        values = jnp.stack([found.largest_step, found.centres[0, 0]])
        return values, (values, found.status)

    both = jax.jit(jax.vmap(jax.jacrev(summary, (0, 1), has_aux=True)))
    starts, targets = np.array([0.1, 0.1, 1e-9, 0.95, 0.1, 0.1]), np.array([0.9, 0.9, 0.9, 0.9, 1.5, 0.9])
    counts = np.array([3, 1, 2, 2, 2, 4])
    (by_start, by_target), (values, status) = jax.device_get(both(starts, targets, counts))
    assert status.tolist() == [0, 0, 0, 0, tx.Status.INFEASIBLE, tx.Status.INVALID_INPUT]
    assert values[3:5, 0].tolist() == [0, np.inf] and np.isnan(values[5, 0])
    np.testing.assert_allclose(
        [by_start[3:5], by_target[3:5]], [[[0, 1], [0, 0]], [[0, 0], [0, 0]]], atol=1e-6
    )

    def exact(start, target, count):
        delta = least_largest_step(start, target, count)
        return np.array([delta, brentq(lambda q: binary_kl(q, start) - delta, start, target, xtol=1e-15)])

    for i, (p, q, n) in enumerate(zip(starts[:3], targets, counts, strict=False)):
        np.testing.assert_allclose(values[i], exact(p, q, n), rtol=1e-3)
        np.testing.assert_allclose(
            by_start[i], (exact(1.001 * p, q, n) - exact(0.999 * p, q, n)) / (2e-3 * p), rtol=3e-3
        )
        np.testing.assert_allclose(
            by_target[i], (exact(p, q + 1e-5, n) - exact(p, q - 1e-5, n)) / 2e-5, rtol=3e-3
        )


def outcomes(features, logits):
    return tx.FiniteExperiences(jax.nn.log_softmax(logits), features)


def best_chain_of_tilts(logits, features, target, count):
    """The nearest policy at any moments is a tilt, so each waypoint is a vector of multipliers."""
    last = root(lambda tilt: softmax(logits + features @ tilt) @ features - target, 0 * target, tol=1e-12).x

    def steps(x):
        chain = log_softmax(logits + np.vstack([0 * last, x[1:].reshape(count, -1), last]) @ features.T, 1)
        return np.sum(np.exp(chain[1:]) * np.diff(chain, axis=0), 1)

    start = np.append(1, np.outer(np.arange(1, count + 1) / (count + 1), last))
    bound = {"type": "ineq", "fun": lambda x: x[0] - steps(x)}
    return minimize(lambda x: x[0], start, method="SLSQP", constraints=bound, options={"ftol": 1e-13}).fun


def several_features(seed):
    rng = np.random.default_rng(seed)
    logits, features = 1.5 * rng.normal(size=6), rng.normal(size=(6, 2))
    return logits, features, softmax(logits + features @ (2 * rng.normal(size=2))) @ features


@pytest.mark.long
@pytest.mark.parametrize("optimizer", [None, optax.adam(optax.cosine_decay_schedule(0.02, 1000, 0.01))])
def test_waypoints_of_two_features_leave_the_straight_line(optimizer, dtype):
    for seed in range(4 if optimizer else 20):
        logits, features, target = several_features(seed)
        family, state = functools.partial(outcomes, features), tx.TelicState(target, target)
        found = tx.place_waypoints(family, jnp.asarray(logits), state, 3, optimizer)
        assert found.converged, seed
        assert found.largest_step == pytest.approx(best_chain_of_tilts(logits, features, target, 3), rel=2e-3)
        np.testing.assert_allclose(softmax(found.policies, 1) @ features, [*found.centres, target], atol=2e-5)


@pytest.mark.long
def test_derivatives_with_two_features():
    logits, features, target = several_features(0)

    def summary(target):
        family, state = functools.partial(outcomes, features), tx.TelicState(target, target)
        found = tx.place_waypoints(family, logits, state, 2, tolerance=1e-9)
        return (jnp.append(found.largest_step, found.centres[0]),) * 2

    both, step = jax.jit(jax.jacfwd(summary, has_aux=True)), np.array([1e-3, 0])
    ends = [both(target + sign * step)[1] for sign in (1, -1)]
    np.testing.assert_allclose(both(target)[0][:, 0], (ends[0] - ends[1]) / 2e-3, rtol=2e-2)


@pytest.mark.long
def test_each_policy_is_the_nearest_at_its_waypoint_where_the_chain_is_no_line():
    regions, margin = tx.GaussianWalk([[-3, -1], [1, 3]], 30), tx.Goal([-1, 1])

    def ends(policy):
        return margin(tx.WalkExperiences(policy, regions))

    policy = tx.GaussianPolicy()
    found = tx.place_waypoints(ends, policy, tx.TelicState(0.6), 3, per_step=True)
    assert found.converged and found.steps > 1
    for i, lower in enumerate([*found.centres[:, 0], 0.6]):
        nearest = tx.nearest_policy(ends, policy, tx.TelicState(lower), per_step=True)
        policy = nearest.policy
        assert nearest.complexity == pytest.approx(float(found.largest_step), rel=1e-3)
        assert policy.mean == pytest.approx(float(found.policies.mean[i]), abs=1e-5)
