"""Grid worlds: states are the free cells in row-major order, and a blocked move stays in place."""

import itertools
from pathlib import Path
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from telicjax.core.checks import as_float, is_traced, require_count, require_shape, require_within
from telicjax.io.maps import MAX_CELLS, Cell, Legend, parse_map, read_map
from telicjax.worlds.environment import Environment

# N, E, S, W, then NE, SE, SW, NW, as (row, column) steps.
MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1), (-1, 1), (1, 1), (1, -1), (-1, -1)])


class GridWorld(eqx.Module):
    """A map and its dynamics. Actions are N, E, S, W and, with 8 neighbours, NE, SE, SW, NW.

    With probability `slip` the action is redrawn uniformly from all actions. A diagonal move cannot cut a
    corner. Episodes begin on the map's start marks, or anywhere outside a hole if it has none.

    Attributes:
        environment: the dynamics.
        cells: each state's (row, column).
        grid: the map, as `Cell` codes.

    Examples:
        >>> tx.GridWorld.rooms(2, 3).environment.n_states  # six rooms of 25 cells, and seven doorways
        157
    """

    environment: Environment
    cells: Int[Array, "S 2"]
    grid: Int[Array, "rows columns"]

    def __init__(
        self, grid: Int[ArrayLike, "rows columns"], *, slip: ArrayLike = 0.0, neighbours: int = 4
    ) -> None:
        """From an array of `Cell` codes, or a boolean one that is true on free cells."""
        if neighbours not in (4, 8):
            raise ValueError(f"neighbours must be 4 or 8, not {neighbours!r}")
        require_shape("grid", grid, ("rows", "columns"))
        require_within("grid", grid, min(Cell).value, max(Cell).value)
        require_within("slip", slip, 0, 1)
        codes = np.asarray(grid, np.int8)
        cells = np.argwhere(codes != Cell.WALL)
        kinds = codes[codes != Cell.WALL]
        starts = kinds == Cell.START if np.any(kinds == Cell.START) else kinds != Cell.HOLE
        if not starts.any():
            raise ValueError("the map has no free cell")
        targets = _targets(codes != Cell.WALL, cells, MOVES[:neighbours])
        holes = kinds == Cell.HOLE
        targets[holes] = np.flatnonzero(holes)[:, None]
        if is_traced(slip) or np.asarray(slip) != 0:
            successors = np.broadcast_to(targets[:, None], (len(cells), neighbours, neighbours))
            odds = (1 - slip) * np.eye(neighbours) + slip / neighbours  # pyright: ignore[reportOperatorIssue]
            probs = jnp.broadcast_to(as_float(odds), successors.shape)
        else:
            successors, probs = targets[..., None], np.ones((*targets.shape, 1))
        self.environment = Environment(successors, probs, starts / starts.sum(), done=holes[successors])
        self.cells, self.grid = jnp.asarray(cells, jnp.int32), jnp.asarray(codes)

    @classmethod
    def rooms(
        cls, rows: int, columns: int, size: int = 5, *, slip: ArrayLike = 0.0, neighbours: int = 4
    ) -> Self:
        """Square rooms, `size` cells a side, with a doorway in the middle of each inner wall."""
        period = require_count("size", size) + 1
        height = require_count("rows", rows) * period + 1
        width = require_count("columns", columns) * period + 1
        if height * width > MAX_CELLS:
            raise ValueError(f"these rooms make {height * width:,} cells; the limit is {MAX_CELLS:,}")
        row, column = np.arange(height)[:, None] % period, np.arange(width)[None, :] % period
        free = ((row > 0) & (column > 0)) | (row == period // 2) | (column == period // 2)
        return cls(np.pad(free[1:-1, 1:-1], 1), slip=slip, neighbours=neighbours)

    @classmethod
    def from_text(
        cls, text: str, *, slip: ArrayLike = 0.0, neighbours: int = 4, legend: Legend = None
    ) -> Self:
        """From an ASCII or MovingAI map. `legend` maps symbols to wall, free, start, goal or hole."""
        return cls(parse_map(text, legend), slip=slip, neighbours=neighbours)

    @classmethod
    def from_file(
        cls, path: str | Path, *, slip: ArrayLike = 0.0, neighbours: int = 4, legend: Legend = None
    ) -> Self:
        """`from_text` on a UTF-8 file."""
        return cls(read_map(path, legend), slip=slip, neighbours=neighbours)

    @property
    def kinds(self) -> Int[np.ndarray, " S"]:
        """Each state's `Cell` code."""
        grid = np.asarray(self.grid)
        return grid[grid != Cell.WALL]

    @property
    def goals(self) -> Int[np.ndarray, " marked"]:
        """The states that the map marks as goals."""
        return np.flatnonzero(self.kinds == Cell.GOAL)

    @property
    def step_lengths(self) -> Float[Array, " A"]:
        """The length of each action's move: 1, or the square root of 2 for a diagonal."""
        return jnp.asarray(np.hypot(*MOVES[: self.environment.n_actions].T), self.environment.probs.dtype)

    @property
    def diameter(self) -> int:
        """The most moves on any shortest path between two cells that are not holes."""
        from scipy.sparse import csgraph

        open_ = self.kinds != Cell.HOLE
        moves = move_graph(self.environment)[open_][:, open_]
        # Each search bounds every cell's greatest distance. Outlying cells raise the answer and central ones
        # rule out the rest, so taking them in turn needs few searches.
        least, most = np.zeros(open_.sum()), np.full(open_.sum(), np.inf)
        for turn in itertools.count():
            undecided = np.flatnonzero(most > least.max())
            if not undecided.size:
                break
            cell = undecided[np.argmin(least[undecided]) if turn % 2 else np.argmax(most[undecided])]
            distances = csgraph.dijkstra(moves, indices=cell, unweighted=True)
            near = np.isfinite(distances)
            farthest = distances[near].max()
            least[near] = np.maximum(least[near], np.maximum(distances[near], farthest - distances[near]))
            most[near] = np.minimum(most[near], farthest + distances[near])
        return int(least.max())

    def state_at(self, row: int, column: int) -> int:
        """The state in a cell, counting from 0 at the top left of the map, border included."""
        found = np.flatnonzero(np.all(np.asarray(self.cells) == np.array([[row, column]]), axis=1))
        if not found.size:
            raise ValueError(f"row {row}, column {column} is not a free cell of the map")
        return int(found[0])


def move_graph(environment: Environment) -> Any:
    """Which states lead to which in one move, as a sparse array for SciPy's graph searches."""
    from scipy.sparse import csr_array

    targets = np.asarray(environment.successors).reshape(environment.n_states, -1)
    edges = (np.repeat(np.arange(len(targets)), targets.shape[1]), targets.ravel())
    return csr_array((np.ones(targets.size), edges), (len(targets),) * 2)


def _targets(free: np.ndarray, cells: np.ndarray, moves: np.ndarray) -> Int[np.ndarray, "S A"]:
    index = np.full((free.shape[0] + 2, free.shape[1] + 2), -1, np.int32)
    index[1:-1, 1:-1][free] = np.arange(len(cells))
    row, column = cells[:, :1] + 1, cells[:, 1:] + 1
    to_row, to_column = row + moves[:, 0], column + moves[:, 1]
    target = index[to_row, to_column]
    passable = (target >= 0) & (index[row, to_column] >= 0) & (index[to_row, column] >= 0)
    return np.where(passable, target, index[row, column])
