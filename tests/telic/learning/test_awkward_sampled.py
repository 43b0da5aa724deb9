"""Sampled projections and the learner's verdict on awkward bandits, against the exact distribution."""

import jax
import numpy as np
import optax
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp, rel_entr, softmax

import telicjax as tx
from telicjax.telic.learning.evidence import RESOLUTION

ARMS, OUTCOMES = 3, 6
pytestmark = pytest.mark.awkward


def task(logits, odds, features):
    """One pull of an arm, whose outcome is the state arrived at."""
    successors = np.broadcast_to(np.arange(OUTCOMES), (OUTCOMES, ARMS, OUTCOMES))
    env = tx.Environment(successors, jax.numpy.broadcast_to(odds, successors.shape), np.eye(OUTCOMES)[0])
    return tx.TabularPolicy(jax.numpy.broadcast_to(logits, (OUTCOMES, ARMS))), env, features, 1


def in_awkward_units(rng, dtype, *values):
    scale = 10 ** rng.uniform(-10, 10, 2)
    offset = rng.choice([0, 0, 100, -100], 2)
    return [((value + offset) * scale).astype(dtype) for value in values]


def exact_distance(probs, features, lower, upper):
    """The dual problem, by SciPy."""
    features, probs = np.asarray(features, float)[probs > 0], probs[probs > 0]
    mean = probs @ features
    spread = np.sqrt(probs @ (features - mean) ** 2) + 1e-9 * np.abs(features).max(0) + 1e-300
    slack = np.concatenate([(features - lower) / spread, (upper - features) / spread], 1)
    slack = slack[:, np.isfinite(slack[0])]

    def log_partition(multipliers):
        logits = np.log(probs) + slack @ multipliers
        return logsumexp(logits), softmax(logits) @ slack

    size, options = slack.shape[1], {"ftol": 1e-15, "gtol": 1e-12}
    # Every start gives a lower bound, and SciPy can stop short among duplicate features.
    return -min(
        minimize(log_partition, start, jac=True, bounds=[(0, None)] * size, options=options).fun
        for start in (np.zeros(size), *np.eye(size))
    )


def test_a_sampled_projection_solves_its_sample_and_its_error_covers_the_truth(dtype, cases):
    @jax.jit
    def solve(logits, odds, features, lower, upper, seed):
        sampled = tx.SampledExperiences(*task(logits, odds, features), key=jax.random.key(seed))
        result = tx.project(sampled, tx.TelicState(lower, upper))
        found = result.converged, result.distance, result.standard_error
        return *found, sampled.rollouts.states[:, 1], result.experiences.samples.probs

    solved = 0
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        logits = (rng.normal(size=ARMS) * rng.choice([1, 50])).astype(dtype)
        odds = (0.8 * rng.dirichlet(np.ones(OUTCOMES), ARMS) + 0.2 / OUTCOMES).astype(dtype)
        features = rng.normal(size=(OUTCOMES, 2))
        if seed % 4 == 1:
            features[0, 0] = -(10 ** rng.uniform(2, 7))
        if seed % 4 == 2:
            features[:, 1] = features[:, 0]
        probs = softmax(logits.astype(float)) @ odds
        weights = probs + rng.choice([0.03, 1]) * rng.dirichlet(np.ones(OUTCOMES))
        target = weights @ features / weights.sum()
        # Rounding would make equalities on duplicates in different units contradict each other.
        width = rng.choice([0.01 if seed % 4 == 2 else 0, 0.05, np.inf], 2)
        given = in_awkward_units(rng, dtype, features, target - np.where(width < 1, width, 0), target + width)
        converged, distance, error, outcomes, tilted = jax.device_get(solve(logits, odds, *given, seed))
        if not converged:
            continue
        solved += 1
        features, lower, upper = (x.astype(float) for x in given)
        shares, tilted = (
            np.bincount(outcomes) / len(outcomes),
            np.bincount(outcomes, np.asarray(tilted, float)),
        )
        tilted, accuracy = tilted / tilted.sum(), float(np.finfo(dtype).eps) ** 0.5 * 4 + 1e-5
        mean = tilted @ features
        allowed = accuracy * np.sqrt(tilted @ (features - mean) ** 2) + 4 * np.finfo(dtype).eps * np.abs(mean)
        assert np.all((mean >= lower - allowed) & (mean <= upper + allowed)), seed
        for value in (rel_entr(tilted, shares).sum(), exact_distance(shares, features, lower, upper)):
            assert distance == pytest.approx(value, rel=accuracy, abs=accuracy / 10), seed
        assert abs(distance - exact_distance(probs, features, lower, upper)) <= 5 * error, seed
    print(f"{solved} of {cases} converged")
    assert solved >= 0.99 * cases


def learning_case(seed):
    """Features, bounds and kind. Some mixture of the arms meets the bounds, unless the kind is "beyond"."""
    rng, kind = (
        np.random.default_rng(seed),
        ["room", "lottery", "band", "equal", "always", "beyond"][seed % 6],
    )
    odds = np.zeros((ARMS, OUTCOMES))
    for arm, chance in enumerate(rng.uniform(0.2, 0.8, ARMS)):
        odds[arm, 2 * arm : 2 * arm + 2] = chance, 1 - chance
    features = rng.normal(size=(OUTCOMES, 2))
    lower, upper, mixture = np.full(2, -np.inf), np.full(2, np.inf), rng.dirichlet(np.full(ARMS, 2.0))
    weights = mixture @ odds
    mean = weights @ features
    spread = np.sqrt(weights @ (features - mean) ** 2)
    if kind == "room":
        lower[0], upper[1] = mean[0] - 0.1 * spread[0], mean[1] + 0.1 * spread[1]
    elif kind == "band":
        lower[0], upper[0] = mean[0] + np.array([-1, 1]) * rng.uniform(0.05, 0.3) * spread[0]
    elif kind == "equal":
        count = rng.integers(1, 3)
        lower[:count] = upper[:count] = mean[:count]
    elif kind == "always":
        features[:2, 0] = lower[0] = features[:, 0].max()
    else:
        chance = 10 ** rng.uniform(-3, -0.5)
        odds[1, 2:4], features[:, 0] = (chance, 1 - chance), [0.6, 0.6, 0.3 / chance, 0, 0.5, 0]
        lower[0] = rng.uniform(0.5, 0.58) if kind == "lottery" else rng.uniform(0.602, 0.65)
    if rng.random() < 0.2 and kind in ("band", "always", "lottery"):
        features[:, 1], lower[1], upper[1] = features[:, 0], lower[0], upper[0]
    return rng, kind, odds, (features, lower, upper)


def test_a_learner_converges_only_in_the_state_and_gets_there_when_it_can(dtype, cases):
    @jax.jit
    def learn(logits, odds, features, lower, upper, seed):
        state, key = tx.TelicState(lower, upper), jax.random.key(seed)
        return tx.learn_from_rollouts(
            *task(logits, odds, features), state, optax.adam(0.1), key=key, steps=600
        )

    missed, wrong = [], []
    for seed in range(cases):
        rng, kind, odds, given = learning_case(seed)
        given = in_awkward_units(rng, dtype, *given)
        result = learn(rng.normal(size=ARMS).astype(dtype), odds.astype(dtype), *given, seed)
        if not result.converged:
            missed += [] if kind == "beyond" else [(seed, kind)]
            continue
        features, lower, upper = (x.astype(float) for x in given)
        probs = softmax(np.asarray(result.policy.logits[0], float)) @ odds
        if kind in ("equal", "always"):
            allowed = RESOLUTION * np.isfinite(lower).sum()
            right = exact_distance(probs, features, lower, upper) <= result.residual <= allowed * 1.001
        else:
            right = np.all((lower <= probs @ features) & (probs @ features <= upper))
        wrong += [] if right else [(seed, kind)]
    print(f"{len(missed)} solvable cases of {cases} missed: {missed}")
    assert not wrong
    assert len(missed) <= 0.01 * cases * 5 / 6
