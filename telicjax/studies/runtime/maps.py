"""The settings and set-up that studies on a grid world share."""

from pathlib import Path
from typing import Literal

import jax
import msgspec
import numpy as np
import xarray as xr
from scipy.sparse import csgraph

from telicjax.io.maps import Cell
from telicjax.studies.runtime.study import Count, File, Probability, Run, StudyConfig
from telicjax.worlds.grid import GridWorld, move_graph
from telicjax.worlds.tasks import TaskFamily


class MapConfig(StudyConfig, frozen=True, kw_only=True):
    """A study that takes `--map`. Without one, the world is `rooms`: rows, columns and room size."""

    map: File = ""
    rooms: tuple[Count, Count, Count] = (2, 3, 5)
    slip: Probability = 0.0
    neighbours: Literal[4, 8] = 4
    legend: dict[str, str] = msgspec.field(default_factory=dict)


def load_world(config: MapConfig) -> GridWorld:
    """The config's world."""
    moves = config.pick("slip", "neighbours")
    if config.map:
        return GridWorld.from_file(config.map, legend=config.legend, **moves)
    return GridWorld.rooms(*config.rooms, **moves)


def navigation_tasks(world: GridWorld, max_goals: int, run: Run) -> TaskFamily:
    """Navigation to every cell that is not a hole, or to a seeded sample of them if there are too many."""
    goals = open_states(world)
    if len(goals) < 2:
        raise ValueError("the map needs at least two free cells")
    if np.all(np.asarray(world.environment.successors)[goals] == goals[:, None, None]):
        raise ValueError("no two free cells of the map are connected")
    if len(goals) > max_goals:
        run.say(f"sampling {max_goals:,} of the map's {len(goals):,} cells as goals")
        goals = np.sort(np.asarray(jax.random.choice(run.key, goals, (max_goals,), replace=False)))
    return TaskFamily.navigation(world.environment, goals, step_costs=world.step_lengths)


def world_dataset(config: MapConfig, world: GridWorld, tasks: TaskFamily | None = None) -> xr.Dataset:
    """What drawing needs, to merge into the results: `grid`, the `goal` states, and a `world` sentence."""
    name = Path(config.map).name or "{} × {} rooms of size {}".format(*config.rooms)
    sentence = f"World: {name}, {world.environment.n_states:,} cells"
    results = xr.Dataset({"grid": (("row", "column"), np.asarray(world.grid))})
    if tasks is not None:
        results = results.assign_coords(goal=np.asarray(tasks.goals))
        sampled = tasks.n_goals < len(open_states(world))
        sentence += f"; {tasks.n_goals:,} goals{', sampled at random' if sampled else ''}"
        if pairs := int(tasks.unreachable):
            sentence += f"; {pairs:,} pairs of a start and a goal out of its reach are left out"
    return results.assign(world=f"{sentence}.")


def open_states(world: GridWorld) -> np.ndarray:
    """The states that are not holes."""
    return np.flatnonzero(world.kinds != Cell.HOLE)


def steps_from(world: GridWorld, state: int) -> np.ndarray:
    """The fewest moves from one state to each, or infinity."""
    return csgraph.dijkstra(move_graph(world.environment), indices=state, unweighted=True)
