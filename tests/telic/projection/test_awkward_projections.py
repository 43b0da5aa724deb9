"""Projections on outliers, mixed scales, offsets and features that nearly repeat each other."""

import collections
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import logsumexp, rel_entr, softmax

import telicjax as tx
from tests.telic.awkward import awkward_features, awkward_problem, divergence, faults, log_normalized

OUTCOMES, SIZE = 24, 4
UNIFORM = np.full(OUTCOMES, -np.log(OUTCOMES))
Answer = collections.namedtuple("Answer", "status distance log_probs gradient")


@jax.jit
def solve(log_probs, features, lower, upper):
    def distance(log_probs):
        result = tx.project(tx.FiniteExperiences(log_probs, features), tx.TelicState(lower, upper))
        return result.distance, result

    gradient, result = jax.grad(distance, has_aux=True)(log_probs)
    return Answer(result.status, result.distance, result.experiences.log_probs, gradient)


def solved(dtype, features, lower, upper, log_probs=UNIFORM):
    """The answer for up to four features, and the moments of the distribution in it."""
    features, spare = np.reshape(features, (OUTCOMES, -1)).astype(dtype), SIZE - len(lower)
    lower, upper = np.r_[lower, [-np.inf] * spare], np.r_[upper, [np.inf] * spare]
    arrays = (log_probs, np.pad(features, ((0, 0), (0, spare))), lower, upper)
    answer = jax.device_get(solve(*(array.astype(dtype) for array in arrays)))
    return answer, np.exp(log_normalized(answer.log_probs)) @ features


def tilt_with_mean(values, mean):
    """The distance from the uniform prior to a tilt of these values, with every other outcome left out."""
    probs = softmax(brentq(lambda tilt: softmax(tilt * values) @ values - mean, -50, 50) * values)
    return rel_entr(probs, 1 / OUTCOMES).sum()


def tolerated(cases):
    """The failures allowed: 1%, and in a short run what chance may add to that."""
    return max(cases // 100, 2)


@pytest.mark.parametrize("outlier", [-1e6, -1e7, -1e10])
def test_an_outlier_does_not_hide_the_rest(dtype, outlier):
    rest = np.random.default_rng(0).normal(size=OUTCOMES - 1)
    answer, mean = solved(dtype, np.r_[outlier, rest], [0.5], [np.inf])
    assert answer.status == tx.Status.CONVERGED
    assert mean[0] == pytest.approx(0.5, 1e-5)
    assert answer.distance == pytest.approx(tilt_with_mean(rest, 0.5), 1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1e-9, 1e-20])
@pytest.mark.parametrize("bound", [0.3, 0.0])
def test_a_loss_on_two_scales(dtype, scale, bound):
    small = np.linspace(-0.2, 2, OUTCOMES // 2)
    answer, mean = solved(dtype, np.r_[1 + small, scale * small], [-np.inf], [bound * scale])
    assert answer.status == tx.Status.CONVERGED
    assert mean[0] / scale == pytest.approx(bound, abs=1e-5)
    assert answer.distance == pytest.approx(tilt_with_mean(small, bound), 1e-4)


@pytest.mark.parametrize("gap", [1e-3, 1e-4])
def test_features_that_nearly_repeat(dtype, gap):
    first, noise = np.random.default_rng(1).normal(size=(2, OUTCOMES))
    features = np.c_[first, first + gap * noise].astype(dtype)
    probs = softmax(features.astype(float) @ [0.3 - 0.8 / gap, 0.8 / gap])
    target = probs @ features
    answer, mean = solved(dtype, features, target, target)
    assert answer.status == tx.Status.CONVERGED
    np.testing.assert_allclose(mean, target, atol=4 * np.finfo(dtype).eps)
    assert answer.distance == pytest.approx(rel_entr(probs, 1 / OUTCOMES).sum(), 3e-3)
    assert answer.distance == pytest.approx(divergence(log_normalized(answer.log_probs), UNIFORM), 1e-5)


@pytest.mark.parametrize(("apart", "feasible"), [(0, True), (1e-4, False), (-1e-5, False)])
def test_shares_of_rows_and_columns(dtype, apart, feasible):
    rows, columns = np.array([0.3, 0.7]), np.array([0.9, 0.1]) * (1 + apart)
    cells = np.arange(OUTCOMES)
    features = np.c_[np.eye(2)[cells % 2], np.eye(2)[cells // 2 % 2]]
    answer, _ = solved(dtype, features, np.r_[rows, columns], np.r_[rows, columns])
    exact = rel_entr(np.r_[rows, columns], 0.5).sum() if feasible else np.inf
    assert answer.distance == pytest.approx(exact, 1e-5)


def listed_problem(seed, dtype):
    rng = np.random.default_rng(seed)
    table = awkward_features(rng, OUTCOMES, SIZE, dtype)
    logits = rng.normal(size=OUTCOMES) * rng.choice([0.1, 1, 1, 5, 30])
    logits[:-1][rng.random(OUTCOMES - 1) < rng.choice([0, 0, 0.2])] = -np.inf
    log_q = log_normalized(logits).astype(dtype)
    return log_q, table[0], *awkward_problem(rng, *table, log_q)


@pytest.mark.awkward
def test_listed_projections_are_right_in_any_lane_units_and_order(dtype, cases):
    problems = [listed_problem(seed, dtype) for seed in range(cases)]
    lanes = jax.device_get(jax.vmap(solve)(*map(np.array, list(zip(*problems, strict=True))[:4])))
    failures = collections.Counter()
    for seed, problem in enumerate(problems):
        rng, (log_q, features, lower, upper, log_member) = np.random.default_rng(seed), problem
        rows, columns, units = (
            rng.permutation(OUTCOMES),
            rng.permutation(SIZE),
            dtype(2.0 ** rng.integers(-9, 9)),
        )
        changed = (
            log_q[rows],
            units * features[rows][:, columns],
            units * lower[columns],
            units * upper[columns],
        )
        answers = {
            "alone": (problem, jax.device_get(solve(*problem[:4]))),
            "in a lane": (problem, Answer(*(part[seed] for part in lanes))),
            "changed": ((*changed, log_member[rows]), jax.device_get(solve(*changed))),
        }
        distances = []
        for name, (given, answer) in answers.items():
            assert answer.status != tx.Status.INFEASIBLE, (seed, name)
            if answer.status != tx.Status.CONVERGED:
                failures[name] += 1
                continue
            assert not faults(*given, answer.log_probs, answer.distance, dtype), (seed, name)
            np.testing.assert_allclose(
                answer.gradient, np.exp(given[0]) - np.exp(answer.log_probs), atol=1e-4
            )
            distances.append(answer.distance)
        slack = 2e-2 if dtype is np.float32 else 1e-5
        np.testing.assert_allclose(
            distances, distances[:1] * len(distances), slack, slack / 10, err_msg=str(seed)
        )
    print(f"unsolved of {cases}: {dict(failures)}")
    assert max(failures.values(), default=0) <= tolerated(cases)


@pytest.mark.awkward
def test_bounds_beyond_reach_are_proven_so(dtype, cases):
    failures = 0
    for seed in range(cases):
        rng, (log_q, features, lower, upper, _) = np.random.default_rng(seed), listed_problem(seed, dtype)
        k, side = rng.integers(SIZE), rng.choice([-1, 1])
        values = side * features[log_q > -np.inf, k]
        beyond = values.max() + (abs(values.max()) or 1) * 10 ** rng.uniform(-4, 1)
        lower[k], upper[k] = sorted([side * beyond, side * rng.choice([beyond, np.inf])])
        status = solve(log_q, features, lower, upper).status
        assert status != tx.Status.CONVERGED, seed
        failures += status != tx.Status.INFEASIBLE
    print(f"unproven of {cases}: {failures}")
    assert failures <= tolerated(cases)


STATES, ACTIONS, HORIZON = 4, 2, 3


@jax.jit
def solve_markov(transitions, logits, features, lower, upper):
    env = tx.Environment.from_dense(transitions, initial=jnp.eye(STATES)[-1])
    before = tx.MarkovExperiences(tx.TabularPolicy(logits), env, features, HORIZON)
    result = tx.project(before, tx.TelicState(lower, upper))
    return result.status, result.distance, result.experiences._bonus.reshape(STATES, ACTIONS)


@pytest.mark.awkward
def test_markov_projections_are_right_over_all_paths(dtype, cases):
    choices = np.array(list(itertools.product(range(STATES * ACTIONS), repeat=HORIZON - 1)))
    pairs = np.concatenate([np.c_[np.full(len(choices), STATES * ACTIONS - 1 - a), choices] for a in (1, 0)])
    failures = 0
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        table, basis, far, units = awkward_features(rng, STATES * ACTIONS, 2, dtype)
        transitions = rng.dirichlet(np.ones(STATES), (STATES, ACTIONS)).astype(dtype)
        logits = (rng.normal(size=(STATES, ACTIONS)) * rng.choice([0.1, 1, 10])).astype(dtype)
        log_policy = (logits - logsumexp(logits.astype(float), 1, keepdims=True)).reshape(-1)
        moves = transitions.reshape(-1, STATES)[pairs[:, :-1], pairs[:, 1:] // ACTIONS]
        log_q = log_policy[pairs].sum(1) + np.log(moves.astype(float)).sum(1)
        features = table.astype(np.longdouble)[pairs].sum(1)
        lower, upper, log_member = awkward_problem(rng, features, basis, far[pairs].any(1), units, log_q)
        lower, upper = lower.astype(dtype), upper.astype(dtype)
        answer = solve_markov(transitions, logits, table.reshape(STATES, ACTIONS, 2), lower, upper)
        status, distance, bonus = jax.device_get(answer)
        assert status != tx.Status.INFEASIBLE, seed
        if status != tx.Status.CONVERGED:
            failures += 1
            continue
        log_p = log_q + bonus.astype(np.longdouble).reshape(-1)[pairs].sum(1)
        assert not faults(log_q, features, lower, upper, log_member, log_p, distance, dtype), seed
    print(f"unsolved of {cases}: {failures}")
    assert failures <= tolerated(cases)


@pytest.mark.long
def test_a_users_own_kind_in_any_units_and_with_todays_globals(dtype):
    class Listed(eqx.Module):
        values: jax.Array

        def log_partition(self, multipliers):
            return jax.nn.logsumexp(multipliers[0] * unit * self.values) - np.log(OUTCOMES)

    rest = np.random.default_rng(0).normal(size=OUTCOMES - 1)
    for unit in 1e-10, 1e10:
        result = tx.project(Listed(jnp.asarray(np.r_[-1e6, rest])), tx.TelicState(0.5 * unit))
        assert result.converged
        assert result.distance == pytest.approx(tilt_with_mean(rest, 0.5), 1e-4)
