"""Lists long enough that the solver estimates their covariances from a subsample."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import telicjax as tx
from telicjax.telic.experiences.listed import subsample

OUTCOMES = 33_001


def known_answer(kind, seed):
    """A prior, features and a tilt, whose own moments are the target."""
    rng = np.random.default_rng(seed)
    logits, features, tilt = rng.normal(size=OUTCOMES), rng.normal(size=(OUTCOMES, 3)), rng.normal(size=3)
    match kind:
        case "offset":
            features += [100, 0, 0]
        case "scaled":
            features, tilt = features * [1e-4, 1, 1e5], tilt / [1e-4, 1, 1e5]
        case "repeated":
            features[:, 1:] = np.c_[features[:, 0], np.ones(OUTCOMES)]
        case "rare":
            features[:, 0], logits[-1], tilt[0] = np.arange(OUTCOMES) == OUTCOMES - 1, -60, 70
        case "zeros":
            logits[rng.random(OUTCOMES) < 0.9] = -np.inf
        case "periodic":
            features[:, 0] = np.arange(OUTCOMES) % 8 == 3
        case "heavy tails":
            features, tilt = rng.standard_t(3, size=features.shape), tilt / 20
        case "sharp":
            tilt *= 3
    log_probs = log_softmax(logits)
    tilted = log_softmax(log_probs + features @ tilt)
    probs, possible = np.exp(tilted), np.isfinite(logits)
    return log_probs, features, probs, probs[possible] @ (tilted[possible] - log_probs[possible])


@jax.jit
def solve(log_probs, features, target, max_steps=200):
    def distance(log_probs):
        experiences = tx.FiniteExperiences(log_probs, features)
        result = tx.project(experiences, tx.TelicState(target, target), max_steps=max_steps)
        return result.distance, result.status

    return jax.value_and_grad(distance, has_aux=True)(log_probs)


def test_hard_long_lists_match_the_tilt_that_made_them(dtype):
    precision = 1e-9 if dtype is np.float64 else 1e-3
    for kind in "plain", "offset", "scaled", "repeated", "rare", "zeros", "periodic", "heavy tails", "sharp":
        for seed in range(3):
            log_probs, features, probs, exact = known_answer(kind, seed)
            target = np.clip(probs @ features, features.min(0), features.max(0))
            (distance, status), gradient = solve(log_probs, features, target, 200)
            assert status == tx.Status.CONVERGED, kind
            assert distance == pytest.approx(exact, precision), kind
            assert np.abs(gradient - (np.exp(log_probs) - probs)).sum() < 3e-6 + 3 * precision, kind
    assert solve(log_probs, features, np.full(3, 9.0), 200)[0] == (np.inf, tx.Status.INFEASIBLE)
    assert solve(log_probs, features, probs @ features, 1)[0][1] == tx.Status.STEP_LIMIT
    features[20_000, 1] = np.nan
    assert solve(log_probs, features, np.zeros(3), 200)[0][1] == tx.Status.INVALID_INPUT


@pytest.mark.long
def test_lanes_of_a_long_list_end_in_different_stages():
    log_probs, features, probs, exact = known_answer("plain", 0)
    experiences = tx.FiniteExperiences(log_probs, features)
    edge = features[:, 0].max()
    lower = jnp.array([probs @ features, [edge, -np.inf, -np.inf], [9, 9, 9]])
    upper = lower.at[1].set(np.inf)
    distances = jax.vmap(lambda *bounds: tx.telic_distance(experiences, tx.TelicState(*bounds)))(lower, upper)
    np.testing.assert_allclose(distances, [exact, -log_probs[features[:, 0].argmax()], np.inf], rtol=1e-8)


def test_draws_follow_the_weights():
    rng = np.random.default_rng(0)
    weights, values = (
        np.exp(2 * rng.normal(size=OUTCOMES)) * (rng.random(OUTCOMES) < 0.5),
        rng.random(OUTCOMES),
    )
    drawn, masses = map(np.asarray, subsample(jnp.asarray(weights), 8))
    assert masses.sum() == pytest.approx(weights.sum())
    assert np.all(weights[drawn][masses > 0] > 0)
    assert masses @ values[drawn] == pytest.approx(weights @ values, 0.02)


def test_a_long_array_is_copied():
    log_probs, features, *_ = known_answer("plain", 0)
    experiences, first = tx.FiniteExperiences(log_probs, features), features[0, 0]
    features[0, 0] = 99
    assert experiences.features[0, 0] == first


def test_rare_failures_among_many_equal_outcomes(dtype):
    features = np.full(OUTCOMES, 1.3204126, dtype)
    features[:30] -= np.linspace(5e-4, 1e-2, 30)
    experiences = tx.FiniteExperiences(np.full(OUTCOMES, -np.log(OUTCOMES)), features)
    distance = tx.telic_distance(experiences, tx.TelicState(features[-1]))
    assert distance == pytest.approx(-np.log1p(-30 / OUTCOMES), 0.05)
