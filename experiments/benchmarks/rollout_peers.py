"""NumPy and SciPy baselines for temporal goals and sampled experiences."""

import numpy as np
import scipy.sparse
from scipy.special import rel_entr, softmax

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
