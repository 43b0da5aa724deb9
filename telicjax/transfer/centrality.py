"""Betweenness, the usual graph measure by which subgoals are chosen."""

import numpy as np
import scipy
from jaxtyping import ArrayLike, Float, Int

from telicjax.worlds.environment import Environment


def betweenness(environment: Environment, goals: Int[ArrayLike, " G"]) -> Float[np.ndarray, " S"]:
    """For each state, its share of the shortest paths from every other state to each goal, summed.

    Any possible transition is an edge. This is Brandes's algorithm, for all goals at once.
    """
    successors, states = np.asarray(environment.successors), environment.n_states
    possible = (np.asarray(environment.probs) > 0) & np.asarray(environment.legal)[..., None]
    edges = (np.ones(possible.sum(), bool), (np.nonzero(possible)[0], successors[possible]))
    leads_to = scipy.sparse.csr_array(edges, shape=(states, states)).astype(float)
    paths = (np.arange(states)[:, None] == np.asarray(goals)[None]).astype(float)
    distance, farthest = np.where(paths > 0, 0, -1), 0
    while (reached := (leads_to @ (paths * (distance == farthest))) * (distance < 0)).any():
        farthest += 1
        distance[reached > 0] = farthest
        paths += reached
    through = np.zeros_like(paths)
    for level in range(farthest, 1, -1):
        dependency = np.divide(1 + through, paths, out=np.zeros_like(paths), where=distance == level)
        through += (distance == level - 1) * paths * (leads_to.T @ dependency)
    return through.sum(1)
