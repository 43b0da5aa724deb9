"""The tour: each main method once, on one map."""

import math
from typing import Annotated

import equinox as eqx
import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax
import xarray as xr
from jaxtyping import Array

from telicjax.core.logspace import safe_log
from telicjax.plots.grids import state_cells
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.frontier import frontier
from telicjax.relevance.relevant_information import relevant_information
from telicjax.studies.runtime.maps import MapConfig, load_world, navigation_tasks, world_dataset
from telicjax.studies.runtime.sizing import affords, central_states, goal_cost, part_of
from telicjax.studies.runtime.study import AtLeastTwo, Count, Positive, Probability, Run
from telicjax.studies.task_structure.clusters import find_clusters
from telicjax.studies.tour.report import figures, summary, tables
from telicjax.telic.experiences.arrival import arrival_experiences
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.learning.gradient import learn_policy
from telicjax.telic.projection.project import project
from telicjax.telic.representation import Representation
from telicjax.worlds.grid import GridWorld
from telicjax.worlds.tasks import TaskFamily

__all__ = ["Config", "compute", "figures", "summary", "tables"]

_LEAST_GOALS = 12
_PART_CELLS = 1000
# Learning costs goals × cells × horizon, which outweighs the rest once ways are longer than this.
_LONG_WAY = 200
# Beta times the map's diameter. On maps of any size, arriving goes from doubtful to sure over this range.
_PRICES = np.array([0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, np.inf])
_FINEST = 1e-4
Sensitivity = Annotated[float, msgspec.Meta(ge=_FINEST, le=1)]


class Config(MapConfig, frozen=True, kw_only=True):
    max_pairs: Count
    betas: list[Positive]
    alpha: Probability
    max_clusters: AtLeastTwo
    horizon: Annotated[int, msgspec.Meta(ge=0, le=100_000)]
    epsilons: list[Sensitivity]
    learning_epsilon: Sensitivity
    learning_rate: Annotated[float, msgspec.Meta(gt=0, le=1e6)]
    learning_steps: Annotated[int, msgspec.Meta(ge=1, le=10**7)]


def compute(config: Config, run: Run) -> xr.Dataset:
    world, notice = _affordable_part(config, load_world(config))
    if notice:
        run.say(notice)
    tasks = navigation_tasks(world, max(config.max_pairs // _goal_cost(config, world), _LEAST_GOALS), run)
    horizon = config.horizon or world.diameter
    run.say("1/4 the information-utility frontier")
    betas = np.unique(config.betas or _short(_PRICES / max(world.diameter, 1), 2))
    curve = _frontier(config, tasks, betas, horizon, run)
    run.say("2/4 goal clusters")
    clusters = _clusters(config, world, run)
    run.say("3/4 the beta × epsilon grid")
    grid = _grid(config, curve, run)
    run.say("4/4 descending the telic distance")
    learned = _learn(config, tasks, horizon, run)
    drawn = world_dataset(config, world, tasks)
    if notice:
        drawn = _cropped(drawn).assign(world=f"{drawn.world.item()} {notice}")
    results = xr.merge([drawn, curve, clusters, grid, learned], join="exact", compat="identical")
    return results.assign(horizon=horizon, alpha=config.alpha)


def _goal_cost(config: Config, world: GridWorld) -> int:
    learning = len(world.cells) * world.diameter // _LONG_WAY
    return max(goal_cost(world, finite_beta=min(config.betas, default=0) < math.inf), learning)


def _affordable_part(config: Config, world: GridWorld) -> tuple[GridWorld, str]:
    """The whole world or, with a sentence that says so, its middle."""
    needed = _LEAST_GOALS * _goal_cost(config, world)
    if len(world.cells) <= _PART_CELLS or affords(config.max_pairs, needed):
        return world, ""
    part = part_of(world, central_states(world, _PART_CELLS), config)
    (top, left), (bottom, right) = part.cells.min(0), part.cells.max(0)
    return part, (
        f"Only part of the map is used: {len(part.cells):,} of its {len(world.cells):,} cells, "
        f"in rows {top} to {bottom} and columns {left} to {right}. "
        f"For all of it, which may take hours, use --set max_pairs={needed}."
    )


def _cropped(drawn: xr.Dataset) -> xr.Dataset:
    """Without the outer walls but one layer; `row` and `column` still count from the map's corner."""
    cells = state_cells(drawn.grid)
    spans = zip(drawn.grid.dims, np.maximum(cells.min(0) - 1, 0), cells.max(0) + 2, strict=True)
    numbered = drawn.assign_coords(row=drawn.row, column=drawn.column)
    return numbered.isel({axis: slice(first, end) for axis, first, end in spans})


def _short(values: np.ndarray, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values]


def _frontier(config: Config, tasks: TaskFamily, betas: np.ndarray, horizon: int, run: Run) -> xr.Dataset:
    def curve_at(beta: Array) -> dict[str, Array]:
        found = frontier(tasks, beta, alpha=config.alpha, key=run.key)
        chance = jax.lax.map(lambda one: arrival_experiences(one, tasks, horizon).probs[1], found.policy)
        names = ("state_information", "goal_information", "information", "utility", "status")
        return {name: getattr(found, name) for name in names} | {"arrival": chance}

    curve = run.sweep("frontier", curve_at, {"beta": betas}, whole="beta")
    return curve.drop_vars("converged").rename(status="frontier_status")


def _clusters(config: Config, world: GridWorld, run: Run) -> xr.Dataset:
    tasks = navigation_tasks(world, max(10 * config.max_pairs // len(world.cells), _LEAST_GOALS), run)
    optimal = relevant_information(tasks, beta=math.inf)
    sizes = list(range(2, min(config.max_clusters, tasks.n_goals) + 1))
    return find_clusters(run, tasks, optimal, sizes).rename(goal="clustered_goal", status="cluster_status")


def _grid(config: Config, curve: xr.Dataset, run: Run) -> xr.Dataset:
    # A policy is in the best state at any epsilon above its chance of being late, so these lie below most.
    usual = np.clip(np.median(np.nan_to_num(1 - curve.arrival.values)), 10 * _FINEST, 0.5)
    epsilons = np.unique(config.epsilons or _short(np.geomspace(max(usual / 100, _FINEST), usual, 6), 1))
    chances, most_states = jnp.asarray(curve.arrival.values), math.ceil(1 / epsilons[0])

    def at(row: Array, epsilon: Array) -> dict[str, Array]:
        bins = Representation.bins(epsilon, max_states=most_states)
        outcomes = FiniteExperiences(safe_log(jnp.stack([1 - chances[row], chances[row]])), jnp.arange(2))
        nearest = project(outcomes, bins.best)
        states = {"telic_state": bins.index(chances[row]), "best_state": bins.n_states - 1}
        return states | {"distance": nearest.distance, "status": nearest.status}

    grid = run.sweep("grid", at, {"row": np.arange(len(chances)), "epsilon": epsilons})
    grid = grid.rename(row="beta", status="grid_status").assign_coords(beta=curve.beta.values)
    return grid.drop_vars("converged").assign(best_state=grid.best_state.isel(beta=0, drop=True))


def _learn(config: Config, tasks: TaskFamily, horizon: int, run: Run) -> xr.Dataset:
    learned = learn_policy(
        eqx.Partial(arrival_experiences, tasks=tasks, horizon=horizon),
        TabularPolicy.uniform(*tasks.allowed.shape),
        Representation.bins(config.learning_epsilon).best,
        # Each gradient carries its weight p(g, s), which Adam's usual floor would swamp on a large map.
        optax.adam(config.learning_rate, eps=1e-12),
        steps=config.learning_steps,
    )
    run.policies["learned"] = learned.policy
    variables = {
        "learning_distance": ("update", learned.distances[: int(learned.steps) + 1]),
        "learning_status": ((), learned.status),
        "learning_epsilon": ((), config.learning_epsilon),
        "learned_arrival": ((), arrival_experiences(learned.policy, tasks, horizon).probs[1]),
        "learned_example": (("state", "action"), learned.policy.probs[0]),
    }
    return xr.Dataset(jax.device_get(variables))
