"""NumPy and SciPy baselines for temporal goals and sampled experiences."""

import numpy as np
import scipy.sparse
from scipy.optimize import brentq
from scipy.special import logsumexp, rel_entr, softmax

import telicjax as tx


def ordered_visits(size=5, window=20, slip=0.0):
    """Six rooms from the top left corner, and the automaton of visiting the five others in turn."""
    world = tx.GridWorld.rooms(2, 3, size, slip=slip)
    rooms = np.array([(0, 1), (0, 2), (1, 2), (1, 1), (1, 0)])
    first, *later = (world.state_at(*cell) for cell in rooms * (size + 1) + size // 2)
    goal = tx.reach(first)
    for place in later:
        goal = goal.then(tx.reach(place).within(window))
    env = world.environment.starting_from(0)
    return env, tx.Automaton(goal, env)


def _binary_distance(p, target):
    """`kl(target || p)` and its derivative in `p`."""
    return rel_entr(target, p) + rel_entr(1 - target, 1 - p), (p - target) / (p * (1 - p))


class SparseProduct:
    """Forward and backward passes with a sparse matrix over the product states that matter.

    Its pattern, with parallel edges merged and unreachable states pruned, is prepared once and not timed.
    """

    def __init__(self, product, holds):
        successors, probs, initial = map(np.asarray, (product.successors, product.probs, product.initial))
        size, self.actions, _ = probs.shape
        rows = np.broadcast_to(np.arange(size)[:, None, None], probs.shape)
        graph = scipy.sparse.csr_array((probs.ravel(), (rows.ravel(), successors.ravel())), (size, size))
        seen = initial > 0
        while not np.array_equal(seen, more := seen | (graph.T @ seen > 0)):
            seen = more
        self.kept, number = np.flatnonzero(seen), np.cumsum(seen) - 1
        edges = (number[rows[seen]] * len(self.kept) + number[successors[seen]]).ravel()
        edges, self.slot = np.unique(edges, return_inverse=True)
        self.rows, self.columns = np.divmod(edges, len(self.kept))
        self.starts = np.searchsorted(self.rows, np.arange(len(self.kept) + 1))
        self.probs, self.initial = probs[seen].astype(float), initial[seen].astype(float)
        self.holds = np.repeat(np.asarray(holds, float), size // len(holds))[seen]

    def distance(self, logits, horizon, target, gradient=False):
        table = np.asarray(logits, float).reshape(-1, self.actions)
        policy = softmax(table[self.kept % len(table)], axis=1)
        weights = np.bincount(self.slot, (policy[..., None] * self.probs).ravel())
        matrix = scipy.sparse.csr_array((weights, self.columns, self.starts))
        values = [self.holds]
        for _ in range(horizon):
            values.append(matrix @ values[-1])
        distance, slope = _binary_distance(self.initial @ values.pop(), target)
        if not gradient:
            return distance
        visits, flows, transposed = self.initial, np.zeros(len(weights)), matrix.T.tocsr()
        for ahead in reversed(values):
            flows += visits[self.rows] * ahead[self.columns]
            visits = transposed @ visits
        gains = (flows[self.slot].reshape(self.probs.shape) * self.probs).sum(-1)
        total = np.zeros_like(table)
        np.add.at(total, self.kept % len(table), policy * (gains - (policy * gains).sum(1, keepdims=True)))
        return distance, slope * total.reshape(np.shape(logits))


def numpy_rollouts(logits, env, horizon, size, rng):
    """All episodes advance together, by inverse distribution functions on flat tables. None ends early."""
    actions, slots = env.probs.shape[1:]
    successors, outcomes = np.ravel(env.successors), np.cumsum(env.probs, -1).reshape(-1, slots).T[:-1].copy()
    choices = np.cumsum(softmax(np.asarray(logits), axis=1), 1).T[:-1].copy()
    states, pairs = np.empty((horizon + 1, size), np.intp), np.empty((horizon, size), np.intp)
    states[0] = np.searchsorted(np.cumsum(env.initial)[:-1], rng.random(size), side="right")
    for t in range(horizon):
        uniform = rng.random((1 + (slots > 1), size), np.float32)
        pairs[t] = states[t] * actions + (choices.take(states[t], 1) <= uniform[0]).sum(0, np.int8)
        slot = (outcomes.take(pairs[t], 1) <= uniform[1]).sum(0, np.int8) if slots > 1 else 0
        states[t + 1] = successors[pairs[t] * slots + slot]
    return states, pairs


def _tilt(values, target):
    """The distance of equally weighted samples from a mean, and how much weight each gains."""
    multiplier = brentq(lambda m: softmax(m * values) @ values - target, -50, 50, xtol=1e-7)
    distance = multiplier * target - logsumexp(multiplier * values) + np.log(len(values))
    return distance, softmax(multiplier * values) - 1 / len(values)


def numpy_sampled_distance(logits, env, feature, horizon, target, size, rng, gradient=False):
    states, pairs = numpy_rollouts(logits, env, horizon, size, rng)
    distance, shift = _tilt(feature[states[1:]].sum(0), target)
    if not gradient:
        return distance
    counts = np.bincount(pairs.ravel(), np.tile(shift, horizon), logits.size).reshape(logits.shape)
    return distance, softmax(np.asarray(logits), axis=1) * counts.sum(1, keepdims=True) - counts


def numpy_walk_distance(policy, horizon, target, size, rng):
    """The last position of a walk whose steps a Gaussian `MLPPolicy` draws."""
    *hidden, last = [(np.asarray(layer.weights[0]), np.asarray(layer.bias)) for layer in policy.layers]
    position = np.zeros((size, 1), np.float32)
    for _ in range(horizon):
        value = position
        for weights, bias in hidden:
            value = np.tanh((value * weights if len(weights) == 1 else value @ weights) + bias)
        output = value @ last[0] + last[1]
        position = (
            position + output[:, :1] + np.exp(output[:, 1:]) * rng.standard_normal((size, 1), np.float32)
        )
    return _tilt(position[:, 0].astype(float), target)[0]
