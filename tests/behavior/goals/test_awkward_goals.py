import equinox as eqx
import numpy as np
import pytest
import scipy.optimize
from scipy.special import log_softmax, logsumexp

import telicjax as tx

pytestmark = pytest.mark.awkward
DISCOUNT = 0.9


def soft_policy(dense, rewards):
    """`log π` by policy iteration, and the matrix that turns rewards into values under it."""
    values = np.zeros(len(rewards))
    for _ in range(100):
        logits = DISCOUNT * dense @ values
        log_policy = log_softmax(logits, 1)
        inverse = np.linalg.inv(
            np.eye(len(rewards)) - DISCOUNT * np.einsum("sa,sat->st", np.exp(log_policy), dense)
        )
        change = inverse @ (rewards + logsumexp(logits, 1) - values)
        values += change
        if np.all(np.abs(change) <= 1e-11 * (1 + np.abs(values))):
            break
    return log_policy, inverse


def goal_loss(weights, dense, features, shares, penalty):
    log_policy, inverse = soft_policy(dense, features @ weights)
    surplus = shares - shares.sum(1, keepdims=True) * np.exp(log_policy)
    gradient = 2 * penalty * weights - DISCOUNT * np.einsum("sa,sat->t", surplus, dense) @ inverse @ features
    return penalty * weights @ weights - np.sum(shares * log_policy), gradient


def awkward_features(random, kind):
    features = random.normal(size=(8, 3))
    if kind == 1:
        features[0, 0] = random.choice([-1, 1]) * 10 ** random.uniform(3, 7)
    elif kind == 2:
        features[:, 1] = features[:, 0] + random.choice([0, 1e-2, 1e-3]) * features[:, 1]
    elif kind == 3:
        features += 10 ** random.uniform(0, 4, 3)
    return features


def test_an_inferred_goal_is_a_minimum_for_awkward_features(dtype, cases):
    random, failed, wrong = np.random.default_rng(0), [], []
    for case in range(cases):
        successors = np.stack(
            [np.roll(np.arange(8), -1), np.roll(np.arange(8), 1), random.integers(0, 8, 8)], 1
        )
        dense, states = np.eye(8)[successors], random.integers(1, 8, 400)
        odds = np.exp(soft_policy(dense, random.normal(size=8) * random.choice([0.3, 1]))[0]) + 0.02
        # Where state 0 is never entered, a feature that is far out there only bounds its weight.
        odds *= (successors != 0) | (case % 8 < 4)
        actions = np.argmax(np.log(odds[states] + 1e-300) + random.gumbel(size=(400, 3)), 1)
        units = 10 ** random.uniform(-10, 10, 3) if random.random() < 0.5 else np.ones(3)
        features = (awkward_features(random, case % 4) * units).astype(dtype)
        penalty = random.choice([1e-3, 1e-6]) * units.min() ** 2
        env = tx.Environment(successors[..., None], np.ones((8, 3, 1)), np.full(8, 1 / 8))
        episodes = tx.Episodes(states[:, None], actions[:, None])
        fit = tx.infer_goal(episodes, env, features, discount=DISCOUNT, regularization=penalty)
        if not fit.converged:
            failed.append(case)
            continue
        features = features - np.median(features.astype(float), 0)
        args = dense, features, np.bincount(3 * states + actions, minlength=24).reshape(8, 3) / 400, penalty

        def rescaled(x, args=args, units=units):
            value, gradient = goal_loss(x / units, *args)
            return value, gradient / units

        found = np.asarray(fit.weights, float) * units
        best = scipy.optimize.minimize(rescaled, found, jac=True, options={"maxiter": 30})
        stated = penalty * np.sum((found / units) ** 2) - float(fit.log_likelihood_per_step)
        slack = 1e-4 if dtype == np.float32 else 1e-7
        if not max(rescaled(found)[0] - best.fun, abs(stated - rescaled(found)[0])) <= slack:
            wrong.append(case)
    print(f"{cases - len(failed)} of {cases} converged, {len(wrong)} wrong")
    assert not wrong and len(failed) <= 0.01 * cases, (wrong, failed)


def test_a_fitted_trade_off_holds_in_any_units_and_order(dtype, cases):
    cases //= 5  # each takes over a tenth of a second
    random, failed, wrong = np.random.default_rng(0), [], []
    env = tx.GridWorld.from_text("...\n.#.").environment
    plain = tx.TaskFamily.navigation(env)
    for case in range(cases):
        beta, alpha, lapse = (
            10 ** random.uniform(-1, 0.3),
            random.uniform(0.2, 1),
            random.choice([0, 0.05, 0.3]),
        )
        probs = np.asarray(tx.relevant_information(plain, beta=beta, alpha=alpha).policy.probs, float)
        goals, states = random.integers(0, 5, (2, 1000))
        odds = (1 - lapse) * probs[goals, states] + lapse / 4
        actions = np.argmax(np.log(odds + 1e-300) + random.gumbel(size=odds.shape), 1)
        unit = 10 ** random.uniform(-10, 10)
        scaled = eqx.tree_at(lambda tasks: tasks.rewards, plain, plain.rewards * unit)
        fit, other = (
            tx.fit_trade_off(tx.Episodes(states[::way, None], actions[::way, None]), tasks, goals[::way])
            for tasks, way in ((scaled, 1), (plain, -1))
        )
        if not fit.converged:
            failed.append(case)
            continue
        chosen = np.asarray(fit.policy.probs, float)[goals, states, actions]
        totals = [
            np.log((1 - share) * chosen + share / 4).sum()
            for share in (float(fit.lapse), *np.geomspace(1e-6, 1, 200))
        ]
        truth = np.log(odds[np.arange(1000), actions]).sum()
        # The fit follows one minimum of the Lagrangian, so the simulated one may be a little likelier.
        rivals = [*totals, truth - 2]
        apart = other.converged and abs(other.log_likelihood - fit.log_likelihood) > 0.1
        if apart or abs(totals[0] - fit.log_likelihood) > 0.01 or max(rivals) > totals[0] + 0.1:
            wrong.append(case)
    print(f"{cases - len(failed)} of {cases} converged, {len(wrong)} wrong")
    assert not wrong and len(failed) <= 0.01 * cases, (wrong, failed)
