"""Which states lead to which, kept on the host so that solvers can plan around it even inside `jit`."""

import hashlib

import jax
import numpy as np
from jaxtyping import ArrayLike, Int


@jax.tree_util.register_static
class Graph:
    """An environment's sparsity pattern. Like a shape it is static, and equal patterns compile once.

    Attributes:
        neighbours: each state's distinct successors other than itself, padded with itself.
    """

    neighbours: Int[np.ndarray, "S N"]

    def __init__(self, successors: Int[ArrayLike, "S ..."], least_degree: int = 1) -> None:
        table = np.asarray(successors, np.int32)
        states = len(table)
        own = np.arange(states, dtype=np.int32)[:, None]
        table = np.sort(table.reshape(states, -1), axis=1)
        table = np.sort(np.where((table == own) | (np.diff(table, prepend=-1) == 0), states, table), axis=1)
        table = table[:, : max(least_degree, (table < states).sum(1).max())]
        self.neighbours = np.where(table == states, own, table)
        self._digest = (table.shape, hashlib.sha256(table.tobytes()).digest())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Graph({len(self.neighbours)} states)"
