"""Searches on saturated policies and awkward features, against soft Bellman recursions and tilts in NumPy."""

import functools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp, rel_entr, softmax

import telicjax as tx

pytestmark = pytest.mark.awkward

ARMS, OUTCOMES = 5, 8
# One state, then two and two more, then a losing and a winning end. No state is met at two times, so the best
# table is the soft Bellman solution.
LAYERS = [[0], [1, 2], [3, 4]]
SUCCESSORS = np.array([[1, 2], [3, 4], [3, 4], *[[5, 6]] * 4])[:, None].repeat(3, 1)


@pytest.fixture(autouse=True)
def float64_in_long_runs(dtype, cases):
    if dtype is np.float64 and cases < 100:
        pytest.skip("each precision is another compilation, and float32 is the harder one")


def each(function, *columns):
    """A search for every case, compiled once."""
    return jax.device_get(jax.jit(lambda *c: jax.lax.map(lambda case: function(*case), c))(*columns))


def judge(status, right, **shown):
    """No case is wrong and converged, and 99% converge."""
    solved = status == tx.Status.CONVERGED
    print(f"{solved.sum()} of {len(solved)} converged, {np.sum(solved & ~right)} of them wrong")
    for i in np.flatnonzero(~solved | ~right)[:8]:
        print(i, "status", status[i], {name: np.round(v[i], 8).tolist() for name, v in shown.items()})
    assert np.all(right[solved]) and solved.mean() >= 0.99 and tx.Status.INFEASIBLE not in status


def saturated(rng, shape):
    """Logits up to 300 apart, some of them tied, some with an offset."""
    case = (len(shape) - 1) * (1,)
    gaps = rng.choice([2, 10, 20, 40, 70, 100, 300], (shape[0], *case))
    logits = np.where(rng.random((shape[0], *case)) < 0.3, rng.integers(2, size=shape), rng.random(shape))
    return gaps * logits + rng.choice([0, 0, -50], (shape[0], *case))


def along(solution, which, target):
    """The value and divergence of `solution(strength)`, where one of the two meets the target."""
    low, high = np.full(len(target), -25.0), np.full(len(target), 20.0)
    for _ in range(50):
        middle = (low + high) / 2
        short = solution(np.exp(middle))[which] < target
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return solution(np.exp(low))


def check_search(search, dtype, rng, experiences, logits, data, solution, evaluate):
    """Ask for a point of the exact frontier, and evaluate the policy that comes back in NumPy."""
    error, count = 1e-5 if dtype is np.float32 else 1e-9, len(logits)
    start, most = solution(np.zeros(count))[0], solution(np.full(count, 1e7))[0]
    lower = (start + rng.uniform(0.01, 0.99, count) * (most - start) - 3 * error).astype(dtype)
    needed = along(solution, 0, lower)[1]
    deltas = (np.maximum(needed, 0.01) * 10 ** rng.uniform(-2, 0.5, count)).astype(dtype)

    def solve(logits, data, lower, delta):
        family, state = functools.partial(experiences, data), tx.TelicState(lower)
        if search == "nearest":
            return tx.nearest_policy(family, logits, state)
        return tx.best_policy(family, logits, tx.Goal() if search == "value" else state, delta=delta)

    found = each(solve, logits, data, lower, deltas)
    value, cost = evaluate(found.policy.astype(float))
    right = np.abs(found.complexity - cost) <= 3 * error * (1 + cost)
    if search == "nearest":
        best = along(solution, 0, lower.astype(float) + error)[1]
        right &= (value >= lower - error) & (cost <= best + 3 * error * (1 + best))
    else:
        best = along(solution, 1, deltas * (1 - error) - error / 10)[0]
        right &= cost <= deltas
        if search == "value":
            right &= (value >= best - error) & (np.abs(found.value - value) <= error)
        else:
            ours, least = (coin_distance(lower, mean) for mean in (value, best - error))
            right &= (ours <= least + error) & (np.abs(found.value - ours) <= 3 * error * (1 + ours))
    shown = {"value": value, "cost": cost, "best": best, "lower": lower, "delta": deltas}
    judge(found.status, right, steps=found.steps, gap=np.ptp(logits.reshape(count, -1), 1), **shown)


def coin_distance(lower, mean):
    met = np.maximum(lower, mean)
    return rel_entr(met, mean) + rel_entr(1 - met, 1 - mean)


def pulls(wins, logits):
    return tx.BanditExperiences(jax.nn.softmax(logits), tx.Bandit(wins))


@pytest.mark.parametrize("search", ["nearest", "value", "distance"])
def test_saturated_bandits(search, dtype, cases):
    rng = np.random.default_rng(1)
    logits, wins = saturated(rng, (cases, ARMS)).astype(dtype), rng.uniform(0.02, 0.98, (cases, ARMS))
    wins[::4, 1] = wins[::4, 0]
    wins, prior = wins.astype(dtype), log_softmax(logits.astype(float), 1)

    def evaluate(logits):
        log_probs = log_softmax(logits, 1)
        return np.sum(np.exp(log_probs) * [wins, log_probs - prior], 2)

    def solution(strength):
        return evaluate(prior + strength[:, None] * (wins.astype(float) - wins.max(1, keepdims=True)))

    check_search(search, dtype, rng, pulls, logits, wins, solution, evaluate)


def episodes(kind, probs, logits):
    env, policy = tx.Environment(SUCCESSORS, probs, np.eye(7)[0]), tx.TabularPolicy(logits)
    if kind == "temporal":
        return tx.TemporalExperiences(policy, env, tx.reach(6), 3)
    return tx.MarkovExperiences(policy, env, np.eye(7)[:, 6:], 3)


@pytest.mark.parametrize(("search", "kind"), [("nearest", "temporal"), ("value", "markov")])
def test_nearly_deterministic_tables(search, kind, dtype, cases):
    rng = np.random.default_rng(2)
    logits, odds = saturated(rng, (cases, 7, 3)).astype(dtype), rng.uniform(0.02, 0.98, (cases, 7, 3))
    odds[::2, :3] = odds[::2, :3].round()
    probs = np.stack([1 - odds, odds], -1).astype(dtype)
    prior, chances = log_softmax(logits.astype(float), 2), probs / probs.sum(-1, keepdims=True, dtype=float)

    def ahead(values, states):
        return np.sum(chances[:, states] * values[:, SUCCESSORS[states]], -1)

    def evaluate(logits):
        log_probs, (wins, costs) = log_softmax(logits, 2), np.zeros((2, cases, 7))
        wins[:, 6] = 1
        for states in LAYERS[::-1]:
            shares, ratios = np.exp(log_probs[:, states]), (log_probs - prior)[:, states]
            wins[:, states] = np.sum(shares * ahead(wins, states), -1)
            costs[:, states] = np.sum(shares * (ratios + ahead(costs, states)), -1)
        return wins[:, 0], costs[:, 0]

    def solution(strength):
        values, best = strength[:, None] * np.eye(7)[6], prior.copy()
        for states in LAYERS[::-1]:
            best[:, states] += ahead(values, states)
            values[:, states] = logsumexp(best[:, states], -1)
        return evaluate(best)

    check_search(search, dtype, rng, functools.partial(episodes, kind), logits, probs, solution, evaluate)


def awkward_features(rng, cases, dtype):
    """Three features, a tilt that gives them attainable means, and what is awkward in each case."""
    plain, kinds = rng.normal(size=(cases, OUTCOMES, 3)), np.arange(cases) % 5
    logits, tilts = rng.normal(size=(cases, OUTCOMES)) * 2, rng.normal(size=(cases, 3))
    features = plain.copy()
    best = logits + np.einsum("cnk,ck->cn", plain, tilts)
    features[kinds == 1] += rng.choice([-1e4, 1e2, 1e3], (cases, 1, 3))[kinds == 1]
    features[kinds == 2, 0, 0] = -rng.choice([1e3, 1e6, 1e7], cases)[kinds == 2]
    best[kinds == 2, 0] = best[kinds == 2, 1] - np.log(-features[kinds == 2, 0, 0])
    features[kinds == 3, :, 1] = features[kinds == 3, :, 0]
    near = plain[..., 0] + plain[..., 1] * rng.choice([1e-2, 1e-3, 1e-4], (cases, 1))
    features[kinds == 4, :, 1] = near[kinds == 4]
    features *= 10 ** rng.uniform(-10, 10, (cases, 1, 3))
    return logits.astype(dtype), features.astype(dtype), softmax(best, 1), kinds


def outcomes(features, logits):
    return tx.FiniteExperiences(jax.nn.log_softmax(logits), features)


def means_and_rounding(probs, features, dtype):
    """Expected features, and the error allowed: a share of their deviation, and the rounding of the mean."""
    means = np.einsum("cn,cnk->ck", probs, features)
    deviations = np.einsum("cn,cnk->ck", probs, np.abs(features - means[:, None]))
    share = 2e-5 if dtype is np.float32 else 1e-9
    offsets = np.clip(0, features.min(1), features.max(1))
    return means, share * (deviations + np.abs(means - offsets)) + np.finfo(dtype).eps * np.abs(means)


def test_the_nearest_policy_meets_bounds_in_the_users_units(dtype, cases):
    rng = np.random.default_rng(3)
    logits, features, witness, kinds = awkward_features(rng, cases, dtype)
    exact, prior = features.astype(float), log_softmax(logits.astype(float), 1)
    centres = means_and_rounding(witness, exact, dtype)[0].astype(dtype)
    sides = rng.integers(3, size=(cases, 3))
    lower, upper = np.where(sides == 1, -np.inf, centres), np.where(sides == 2, np.inf, centres)

    def solve(logits, features, lower, upper):
        return tx.nearest_policy(functools.partial(outcomes, features), logits, tx.TelicState(lower, upper))

    found = each(solve, logits, features, lower, upper)
    log_probs = log_softmax(found.policy.astype(float), 1)
    cost = np.sum(np.exp(log_probs) * (log_probs - prior), 1)
    means, rounding = means_and_rounding(np.exp(log_probs), exact, dtype)
    missed = np.max(np.abs(means - np.clip(means, lower, upper)) / rounding, 1)
    # Weak duality: any multipliers bound the least divergence at these means from below.
    gap = cost - dual_bound(prior, exact - means[:, None], found.multipliers, sides)
    error = 1e-4 if dtype is np.float32 else 1e-8
    unused = np.sum(np.abs(found.multipliers) * np.maximum(np.abs(means - centres) - rounding, 0), 1)
    right = (missed <= 1) & (gap + unused <= error * (1 + cost))
    right &= (np.abs(found.complexity - cost) <= error) & np.all(np.abs(found.moments - means) <= rounding, 1)
    judge(found.status, right, kind=kinds, steps=found.steps, missed=missed, gap=gap, cost=cost, sides=sides)


def dual_bound(prior, centred, multipliers, sides):
    signed = np.clip(multipliers, np.where(sides == 2, 0, -np.inf), np.where(sides == 1, 0, np.inf))
    return -logsumexp(prior + np.einsum("cnk,ck->cn", centred, np.nan_to_num(signed)), 1)


def test_the_best_policy_keeps_its_budget_in_any_units(dtype, cases):
    rng = np.random.default_rng(4)
    logits, features, _, kinds = awkward_features(rng, cases, dtype)
    features, deltas = features[..., :1], (10 ** rng.uniform(-3, 0.7, cases)).astype(dtype)
    exact, prior = features[..., 0].astype(float), log_softmax(logits.astype(float), 1)
    rewards = exact - exact.max(1, keepdims=True)
    unit = -np.median(rewards, 1)

    def evaluate(logits):
        log_probs = log_softmax(logits, 1)
        return np.sum(np.exp(log_probs) * [exact, log_probs - prior], 2)

    def solve(logits, features, delta):
        return tx.best_policy(functools.partial(outcomes, features), logits, tx.Goal(), delta=delta)

    found = each(solve, logits, features, deltas)
    value, cost = evaluate(found.policy.astype(float))
    error = 1e-5 if dtype is np.float32 else 1e-9
    budget = deltas * (1 - error) - error / 5
    best = along(lambda s: evaluate(prior + (s / unit)[:, None] * rewards), 1, budget)[0]
    rounding = means_and_rounding(softmax(found.policy.astype(float), 1), exact[..., None], dtype)[1][:, 0]
    right = (cost <= deltas) & (value >= best - rounding - error * unit)
    right &= np.abs(found.value - value) <= rounding
    judge(
        found.status, right, kind=kinds, steps=found.steps, short=(best - value) / unit, cost=cost, d=deltas
    )
