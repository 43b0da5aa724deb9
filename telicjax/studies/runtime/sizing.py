"""Fitting a study's work to a map: how many goals it can afford, and the part of a map that it can."""

import numpy as np
from scipy.sparse import csgraph

from telicjax.io.maps import Cell
from telicjax.numerics.linear.graph import Graph
from telicjax.numerics.linear.pattern import plan_of
from telicjax.studies.runtime.maps import MapConfig, steps_from
from telicjax.worlds.grid import GridWorld, move_graph

# A low max_pairs asks for few goals, and is no reason to turn a small map away.
_ALWAYS_AFFORDED = 50_000
# Where elimination would fill in too much, policies are evaluated iteratively and this much more slowly.
_ITERATIVE_COST = 20
# Past this many cells it is not worth the wait to learn that it would.
_MOST_PLANNED = 100_000


def goal_cost(world: GridWorld, *, finite_beta: bool = False) -> int:
    """What each goal uses of `max_pairs`. Only a finite beta needs policies evaluated at every step."""
    cells = len(world.cells)
    if finite_beta and (cells > _MOST_PLANNED or not plan_of(Graph(world.environment.successors), 1)):
        return cells * _ITERATIVE_COST
    return cells


def affords(max_pairs: int, pairs: int) -> bool:
    """Whether the least work that a study can do is within its budget."""
    return pairs <= max(max_pairs, _ALWAYS_AFFORDED)


def affordable_goals(world: GridWorld, max_pairs: int, least: int, *, finite_beta: bool = False) -> int:
    """How many goals fit in `max_pairs`. Raises if `least` of them are too many."""
    cost = goal_cost(world, finite_beta=finite_beta)
    if not affords(max_pairs, least * cost):
        raise ValueError(
            f"a map of {len(world.cells):,} cells is too large for max_pairs = {max_pairs:,}; use a smaller "
            f"one, or --set max_pairs={least * cost} for a run that may take hours"
        )
    return max(least, max_pairs // cost)


def central_states(world: GridWorld, count: int) -> np.ndarray:
    """Up to `count` states, the fewest moves from the middle of the map's largest connected region."""
    regions = csgraph.connected_components(move_graph(world.environment), connection="strong")[1]
    largest = np.flatnonzero(regions == np.bincount(regions).argmax())
    cells = np.asarray(world.cells)[largest]
    middle = np.abs(cells - cells.mean(0, keepdims=True)).sum(1).argmin()
    steps = steps_from(world, int(largest[middle]))
    nearest = np.argsort(steps, kind="stable")[:count]
    return np.sort(nearest[np.isfinite(steps[nearest])])


def part_of(world: GridWorld, states: np.ndarray, config: MapConfig) -> GridWorld:
    """The world with a wall on every cell but these states', which keep their order."""
    grid = np.full(world.grid.shape, Cell.WALL, np.int8)
    grid[tuple(np.asarray(world.cells)[states].T)] = world.kinds[states]
    return GridWorld(grid, slip=config.slip, neighbours=config.neighbours)
