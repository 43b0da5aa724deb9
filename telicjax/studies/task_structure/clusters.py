"""Goal clusters of every size on one map, and the natural number of them."""

import math
from typing import Any

import jax
import numpy as np
import xarray as xr

from telicjax.bottleneck.goals import efficiency_curve
from telicjax.core.information import bits
from telicjax.plots.clusters import plot_efficiency
from telicjax.plots.grids import plot_cell_labels, state_cells
from telicjax.relevance.relevant_information import relevant_information
from telicjax.relevance.solution import RelevantInformation
from telicjax.studies.runtime.display import Figures, Tables, along, map_panels, panels, table_of, tally
from telicjax.studies.runtime.maps import MapConfig, load_world, navigation_tasks, world_dataset
from telicjax.studies.runtime.sizing import affordable_goals
from telicjax.studies.runtime.study import Count, Run, Several
from telicjax.worlds.tasks import TaskFamily


class Config(MapConfig, frozen=True, kw_only=True):
    """See configs/clusters.toml."""

    max_pairs: Count
    sizes: Several[Count]
    restarts: Count


def prepare(config: Config, run: Run) -> tuple[TaskFamily, RelevantInformation, xr.Dataset]:
    """The tasks, the optimal policy that needs the least goal information, and what drawing needs."""
    world = load_world(config)
    tasks = navigation_tasks(world, affordable_goals(world, config.max_pairs, 2), run)
    sizes = sorted({size for size in config.sizes if size <= tasks.n_goals})
    if not sizes:
        raise ValueError(f"sizes has no number of clusters within the {tasks.n_goals} goals")
    run.say("finding the policy")
    solution = relevant_information(tasks, beta=math.inf)
    return tasks, solution, world_dataset(config, world, tasks).assign_coords(n_clusters=sizes)


def find_clusters(
    run: Run, tasks: TaskFamily, solution: RelevantInformation, sizes: list[int], **options: Any
) -> xr.Dataset:
    """The clusters of each size; options go to `efficiency_curve`. A policy that failed fails them all."""
    curve = efficiency_curve(solution.policy, tasks, sizes, key=run.key, **options)
    variables = along("n_clusters", curve, "relevance", "complexity", "efficiency") | {
        "labels": (("n_clusters", "goal"), curve.labels),
        "status": ("n_clusters", np.maximum(curve.status, solution.status)),
        "natural": int(curve.natural),
    }
    return xr.Dataset(jax.device_get(variables), {"n_clusters": sizes, "goal": np.asarray(tasks.goals)})


def compute(config: Config, run: Run) -> xr.Dataset:
    """The clusters of each size."""
    tasks, solution, results = prepare(config, run)
    run.say("finding goal clusters")
    found = find_clusters(run, tasks, solution, results.n_clusters.values.tolist(), restarts=config.restarts)
    return results.merge(found).assign(goal_information=float(solution.goal_information))


def goal_cells(results: xr.Dataset) -> np.ndarray:
    """Each goal's (row, column)."""
    return state_cells(results.grid)[results.goal.values]


def tables(results: xr.Dataset) -> Tables:
    """Each size's scores, and each goal's cluster."""
    scores = table_of(results, "relevance_bits", "complexity_bits", "efficiency", "status")
    labels = results.labels.to_pandas().T.add_prefix("cluster_of_")
    labels[["row", "column"]] = goal_cells(results)
    return {"efficiency": scores, "labels": labels}


def figures(results: xr.Dataset) -> Figures:
    """The efficiency curve, and the clusters on the map."""
    sizes, natural = results.n_clusters.values, int(results.natural)
    curve, ax = panels((6, 3.6))
    plot_efficiency(ax, sizes, results.efficiency.values, natural=natural)
    maps, axes = map_panels(results, -(-len(sizes) // 3), min(3, len(sizes)))
    for ax, size, labels in zip(axes.flat, sizes, results.labels.values, strict=False):
        plot_cell_labels(ax, results.grid.values, labels, results.goal.values)
        ax.set_title(f"{size} clusters{' (natural)' if size == natural else ''}")
    return {"efficiency": curve, "clusters": maps}


def summary(results: xr.Dataset) -> list[str]:
    """The natural number of clusters, and what they keep."""
    best = results.sel(n_clusters=results.natural)
    return [
        str(results.world.item()),
        f"The natural number is {int(results.natural)} clusters, with {float(best.efficiency):.4f} of the "
        "bottleneck's capacity in use.",
        f"They keep {bits(float(best.relevance)):.3f} of the "
        f"{bits(float(results.goal_information)):.3f} bit of goal information that acting needs, and hold "
        f"{bits(float(best.complexity)):.2f} bits about the goal.",
        tally(results.status, "sizes"),
    ]
