"""NumPy and SciPy versions of the behavior jobs, vectorized wherever the recursion allows."""

import math

import numpy as np
import scipy.optimize
import scipy.signal
import scipy.sparse
import scipy.sparse.linalg
from scipy.special import logsumexp, softmax


def q_learning_loss(parameters, actions, rewards):
    """Two arms. Each value is a linear filter of that arm's rewards, so there is no loop over trials."""
    rate, inverse_temperature = parameters
    gap = np.zeros(len(actions))
    for arm, sign in ((0, -1), (1, 1)):
        pulled = actions == arm
        values = scipy.signal.lfilter([0, rate], [1, rate - 1], np.append(rewards[pulled] - 0.5, 0))
        gap += sign * values[np.cumsum(pulled) - pulled]
    return np.logaddexp(0, (1 - 2 * actions) * inverse_temperature * gap).sum()


def telic_loss(parameters, actions, rewards):
    """Two arms. The beliefs are linear filters; only the difference of the logits needs a loop."""
    step_size, aspiration, forgetting = map(float, parameters)
    pulled = np.stack([actions == 0, actions == 1])
    wins, pulls = scipy.signal.lfilter([1], [1, forgetting - 1], [pulled * rewards, pulled])
    gap, gaps = 0.0, []
    for first, second in ((wins + 1) / (pulls + 2)).T.tolist():
        gaps.append(gap)
        share = 0.5 + 0.5 * math.tanh(gap / 2)
        rate = first + share * (second - first)
        gap += 2 * step_size * (aspiration - rate) / (rate * (1 - rate)) * share * (second - rate)
    return np.logaddexp(0, (1 - 2 * actions) * np.array(gaps)).sum()


def win_stay_lose_shift_loss(parameters, actions, rewards):
    stay = np.where(rewards[:-1] > 0, parameters[0], 1 - parameters[1])
    return math.log(2) - np.log(np.where(actions[1:] == actions[:-1], stay, 1 - stay)).sum()


def dual_rate_loss(parameters, actions, rewards):
    """Two arms. The rate depends on the value, so this needs a loop."""
    positive, negative, inverse_temperature, perseveration = map(float, parameters)
    values, gaps, signs = [0.5, 0.5], [], 2 * actions - 1
    for action, reward in zip(actions.tolist(), rewards.tolist(), strict=True):
        gaps.append(values[1] - values[0])
        error = reward - values[action]
        values[action] += (positive if error > 0 else negative) * error
    logits = inverse_temperature * np.array(gaps) + perseveration * np.concatenate([[0], signs[:-1]])
    return np.logaddexp(0, -signs * logits).sum()


def kalman_loss(parameters, actions, rewards):
    """Two arms."""
    drift, prior_variance, inverse_temperature, bonus = map(float, parameters)
    means, variances, gaps = [0.5, 0.5], [prior_variance] * 2, []
    for action, reward in zip(actions.tolist(), rewards.tolist(), strict=True):
        spread = math.sqrt(variances[1]) - math.sqrt(variances[0])
        gaps.append(inverse_temperature * (means[1] - means[0]) + bonus * spread)
        gain = variances[action] / (variances[action] + 1)
        means[action] += gain * (reward - means[action])
        variances[action] = gain + drift
        variances[1 - action] += drift
    return np.logaddexp(0, (1 - 2 * actions) * np.array(gaps)).sum()


LOSSES = {"telic": telic_loss, "q-learning": q_learning_loss, "win-stay-lose-shift": win_stay_lose_shift_loss}
RIVAL_LOSSES = {"dual-rate-q": dual_rate_loss, "kalman": kalman_loss}


def q_learning_curves(rates, inverse_temperatures, odds, draws):
    """Mean reward, repeats and choices of arm 1 by trial and draw, for two arms with chances `[T, 2]`."""
    random, shape = np.random.default_rng(0), (draws, len(rates))
    values, last, curves = np.full((2, *shape), 0.5, np.float32), np.zeros(shape, bool), []
    for first, second in odds:
        uniforms = random.random((2, *shape), np.float32)
        chose = uniforms[0] < 0.5 + 0.5 * np.tanh(inverse_temperatures * (values[1] - values[0]) / 2)
        won = uniforms[1] < np.where(chose, second, first)
        values += np.stack([~chose, chose]) * rates * (won - values)
        curves.append([won.mean(1), (chose == last).mean(1), chose.mean(1)])
        last = chose
    return np.array(curves)


def fit_each_subject(loss, bounds, subjects, n_starts):
    """The best log-likelihood of each subject's `(actions, rewards)`, by L-BFGS-B from random starts."""
    random = np.random.default_rng(0)
    low, high = np.array(bounds).T
    return np.array(
        [
            -min(
                scipy.optimize.minimize(loss, start, subject, method="L-BFGS-B", bounds=bounds).fun
                for start in random.uniform(low, high, (n_starts, len(bounds)))
            )
            for subject in subjects
        ]
    )


def infer_weights(layouts, counts, discount, regularization):
    """One weight for each state: L-BFGS on exact gradients, with warm-started Newton steps on sparse LU.

    `counts` is `[L, S, A]`, the layouts are deterministic, and the result is the weights and the loss.
    """
    _, states, arms = counts.shape
    successors = np.concatenate(
        [i * states + np.asarray(env.successors)[..., 0] for i, env in enumerate(layouts)]
    )
    legal = np.concatenate([np.asarray(env.legal) for env in layouts])
    log_default = np.where(legal, -np.log(legal.sum(1, keepdims=True)), -np.inf)
    shares, size = counts.reshape(-1, arms) / counts.sum(), len(legal)
    sources, values = np.repeat(np.arange(size), arms), np.zeros(size)

    def loss(weights):
        nonlocal values
        rewards, factors = np.tile(weights, len(layouts)), None
        while True:
            logits = log_default + discount * values[successors]
            totals, policy = logsumexp(logits, 1), softmax(logits, 1)
            error = rewards + totals - values
            if factors is not None and np.abs(error).max() < 1e-5:
                break
            flow = scipy.sparse.csc_array(
                (discount * policy.ravel(), (sources, successors.ravel())), (size, size)
            )
            factors = scipy.sparse.linalg.splu(scipy.sparse.eye_array(size, format="csc") - flow)
            values = values + factors.solve(error)
        surprise = policy * shares.sum(1, keepdims=True) - shares
        slope = factors.solve(discount * np.bincount(successors.ravel(), surprise.ravel(), size), "T")
        value = regularization * weights @ weights - np.sum(
            shares * np.where(legal, logits - totals[:, None], 0)
        )
        return value, slope.reshape(-1, states).sum(0) + 2 * regularization * weights

    options = {"gtol": 1e-5, "ftol": 0}
    result = scipy.optimize.minimize(loss, np.zeros(states), jac=True, method="L-BFGS-B", options=options)
    return result.x, result.fun
