"""Chains, waypoints and learned goals on saturated policies and awkward features, checked again in NumPy."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax, softmax

import telicjax as tx
from tests.telic.control.test_awkward_search import (
    along,
    each,
    float64_in_long_runs,
    judge,
    means_and_rounding,
    outcomes,
    saturated,
)

pytestmark = [pytest.mark.awkward, pytest.mark.usefixtures(float64_in_long_runs.__name__)]

OUTCOMES = 5


def one_feature(rng, cases, dtype):
    """Logits, a feature and a mean to reach. In turn: plain, saturated, with an offset, with an outlier."""
    kinds, logits = np.arange(cases) % 4, rng.normal(size=(cases, OUTCOMES))
    logits[kinds == 1] = saturated(rng, logits.shape)[kinds == 1]
    features = rng.normal(size=(cases, OUTCOMES))
    features[:, 1] = features.max(1) + 0.2
    logits[:, 1] = np.minimum(logits[:, 1], logits[:, 2:].max(1))
    start = np.sum(softmax(logits, 1) * features, 1)
    lower = start + rng.uniform(0.2, 0.9, cases) * (features[:, 1] - start)
    features[kinds == 3, 0] = -rng.choice([1e3, 1e6], cases)[kinds == 3]
    offsets, scales = (kinds == 2) * rng.choice([-1e3, 1e2], cases), 10 ** rng.uniform(-10, 10, cases)
    features, lower = (features + offsets[:, None]) * scales[:, None], (lower + offsets) * scales
    return logits.astype(dtype), features.astype(dtype)[..., None], lower.astype(dtype), kinds


def divergence(new, old):
    new, old = (log_softmax(np.asarray(logits, float), -1) for logits in (new, old))
    return np.sum(np.exp(new) * (new - old), -1)


def tilts(logits, features):
    """The logits at each strength of tilt, which the best steps of one feature never leave."""
    rewards = features[..., 0].astype(float) - features.max(1)
    return lambda strength: logits + (strength / -np.median(rewards, 1))[:, None] * rewards


def frontier(logits, features):
    def solution(strength):
        tilted = tilts(logits, features)(strength)
        return np.sum(softmax(tilted, 1) * features[..., 0], 1), divergence(tilted, logits), tilted

    return solution


def test_every_chain_is_a_proof_and_the_target_is_reached(dtype, cases):
    rng = np.random.default_rng(5)
    logits, features, lower, kinds = one_feature(rng, cases, dtype)
    needed = along(frontier(logits, features), 0, lower)[1]
    deltas = np.clip(needed, 0.05, 5) * rng.uniform(0.2, 1.5, cases)
    status, right = np.zeros(cases, int), np.zeros(cases, bool)
    for i in range(cases):
        family, states = functools.partial(outcomes, features[i]), [tx.TelicState(lower[i])]
        margin = np.abs(features[i, 1, 0] - lower[i]) / 100
        found = tx.make_controllable(family, logits[i], states, delta=deltas[i], epsilon=margin)
        chain, status[i] = found.chains[-1] or [logits[i]], found.status
        probs = softmax(np.asarray(chain[-1], float))[None]
        mean, rounding = means_and_rounding(probs, features[i, None].astype(float), dtype)
        right[i] = (mean + 5 * rounding >= lower[i]).all()
        right[i] &= all(divergence(new, old) <= deltas[i] for old, new in itertools.pairwise(chain))
        right[i] &= len(chain) == 2 or deltas[i] < 1.01 * needed[i]
    judge(status, right, kind=kinds, delta=deltas, needed=needed)


@pytest.mark.long
def test_two_waypoints_share_the_way_as_evenly_as_can_be(dtype, cases):
    rng, cases = np.random.default_rng(6), max(cases // 10, 4)
    logits, features, lower, kinds = one_feature(rng, cases, dtype)

    def place(logits, features, lower):
        return tx.place_waypoints(functools.partial(outcomes, features), logits, tx.TelicState(lower), 2)

    found = each(place, logits, features, lower)
    chain = np.concatenate([logits[:, None], found.policies], 1).astype(float)
    steps = divergence(chain[:, 1:], chain[:, :-1])
    right = np.all(np.abs(found.divergences - steps) <= 1e-4 * steps + 2e-6, 1)
    for i, centres in enumerate([*found.centres.swapaxes(0, 1), lower[:, None]]):
        mean, rounding = means_and_rounding(softmax(chain[:, i + 1], 1), features.astype(float), dtype)
        right &= np.all(np.abs(mean - centres) <= rounding, 1)

    def arrives(size, i):
        point, feature = logits[i, None].astype(float), features[i, None]
        for _ in range(3):
            mean, _, point = along(frontier(point, feature), 1, np.array([size]))
        return mean[0] >= lower[i]

    # Three steps that are 3% shorter fall short, however they are spent.
    right &= [not arrives(0.97 * steps[i].max(), i) for i in range(cases)]
    judge(found.status, right, kind=kinds, sizes=steps, steps=found.steps, residual=found.residual)


def test_the_most_demanding_goal_keeps_its_budget_in_any_units(dtype, cases):
    rng = np.random.default_rng(7)
    logits, features, lower, kinds = one_feature(rng, cases, dtype)
    solution, top = frontier(logits, features), features[:, 1, 0]
    budgets, gaps = along(solution, 0, lower)[1].astype(dtype), top - lower
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 2000, 1e-3))

    def learn(logits, features, top, gap, budget):
        def objective(log_gap):
            state = tx.TelicState(-gap * jnp.exp(log_gap))
            return gap * jnp.exp(log_gap), tx.telic_distance(outcomes(features - top, logits), state)

        return tx.learn_goal(objective, jnp.asarray(-1, gap.dtype), optimizer, steps=2000, budget=budget)

    found = each(learn, logits, features, top, gaps, budgets)
    cost = along(solution, 0, top - gaps * np.exp(found.goal.astype(float)))[1]
    right = (cost <= budgets * (1 + 1e-4) + 1e-6) & (cost >= 0.997 * budgets - 1e-6) & (found.cost <= budgets)
    judge(found.status, right, kind=kinds, cost=cost, budget=budgets, steps=found.steps, goal=found.goal)


@pytest.mark.long
def test_a_state_in_reach_takes_one_step_though_a_rare_outlier_hides_the_miss(dtype):
    logits = np.array([-0.2503287, -1.2847799, -0.44067302, 1.2569975, -1.4418058], dtype)
    features = np.array([-2.6800963e-03, 2.8230827e-09, -1.5354799e-09, 2.2870634e-09, -1.5232556e-09], dtype)
    family, state = functools.partial(outcomes, features), tx.TelicState(1.8248599e-09)
    found = tx.reachable_states(family, logits, [state], delta=0.2)  # the nearest policy costs 0.166
    assert found.controllable and divergence(found.chains[0][1], logits) <= 0.2
