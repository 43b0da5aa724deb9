"""Slow, plain NumPy versions of what the bottleneck solvers compute."""

import itertools

import numpy as np
from scipy.special import entr, rel_entr, softmax


def information(joint):
    """`I(X;Y)` of the last two axes, for each of any leading ones."""
    rows, columns = entr(joint.sum(-1)).sum(-1), entr(joint.sum(-2)).sum(-1)
    return rows + columns - entr(joint).sum((-1, -2)) - entr(joint.sum((-1, -2)))


def goal_relevance(joint, encoder, synergy):
    """`I(C;A|S)` or `I(S;A|C)` of `p(g, s, a)`, for each of any leading axes of the encoder."""
    pooled = np.einsum("...gc,gsa->...csa", encoder, joint)
    return information(pooled if synergy else pooled.swapaxes(-3, -2)).sum(-1)


def all_partitions(items, clusters):
    return np.eye(clusters)[np.array(list(itertools.product(range(clusters), repeat=items)))]


def goal_update(joint, encoder, beta, synergy=False):
    """The self-consistent update, written with divergences."""

    def conditional(table):
        return table / table.sum(-1, keepdims=True)

    pooled, goals = np.einsum("gc,gsa->csa", encoder, joint), joint.sum((1, 2))
    divergence = rel_entr(conditional(joint)[:, None], conditional(pooled)[None]).sum(-1)
    distortion = np.einsum("gs,gcs->gc", joint.sum(2) / goals[:, None], divergence)
    if synergy:
        distortion -= rel_entr(conditional(joint.sum(1))[:, None], conditional(pooled.sum(1))[None]).sum(-1)
    return softmax(np.log(goals @ encoder) - beta * distortion, axis=1)


def best_lagrangian(joint, beta, restarts=10):
    """The best that the plain iteration reaches from random starts, on a table without zeros."""
    rng, found = np.random.default_rng(0), []
    for _ in range(restarts):
        encoder = rng.dirichlet(np.full(len(joint), 0.3), len(joint))
        for _ in range(100):
            encoder = goal_update(joint[:, None], encoder[:, encoder.sum(0) > 1e-100], beta)
        found.append(information(joint.sum(1)[:, None] * encoder) - beta * information(encoder.T @ joint))
    return min(found)
