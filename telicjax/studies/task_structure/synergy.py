"""Synergy clusters beside goal clusters on one map."""

import numpy as np
import pandas as pd
import xarray as xr

from telicjax.core.information import bits, mutual_information
from telicjax.io.maps import Cell
from telicjax.plots.grids import plot_cell_labels
from telicjax.studies.runtime.display import Figures, Tables, map_panels, panels, table_of, tally
from telicjax.studies.runtime.study import Run
from telicjax.studies.task_structure import clusters


class Config(clusters.Config, frozen=True, kw_only=True):
    """See configs/synergy.toml."""


def compute(config: Config, run: Run) -> xr.Dataset:
    """Both kinds of cluster at each size."""
    tasks, solution, results = clusters.prepare(config, run)
    sizes = results.n_clusters.values.tolist()
    run.say("finding synergy clusters and goal clusters")
    found = [
        clusters.find_clusters(run, tasks, solution, sizes, synergy=synergy, restarts=config.restarts)
        for synergy in (True, False)
    ]
    blind = mutual_information((tasks.weights[..., None] * solution.policy.probs).sum(0))
    return results.merge(xr.concat(found, pd.Index(["synergy", "goal"], name="kind"))).assign(
        state_information=float(solution.state_information), state_information_without_goal=float(blind)
    )


def _across_walls(results: xr.Dataset) -> xr.DataArray:
    """Of the pairs of goals that face each other across one wall cell, the share in the same cluster."""
    walls = results.grid.values == Cell.WALL
    index = np.full(walls.shape, -1)
    index[tuple(clusters.goal_cells(results).T)] = np.arange(results.sizes["goal"])
    directions = (index, walls), (index.T, walls.T)
    pairs = np.concatenate([np.stack([goals[:-2], goals[2:]], -1)[wall[1:-1]] for goals, wall in directions])
    pairs, labels = pairs[np.all(pairs >= 0, axis=1)], results.labels.values
    share = (labels[..., pairs[:, 0]] == labels[..., pairs[:, 1]]).sum(-1) / (len(pairs) or np.nan)
    return results.relevance.copy(data=share)


def tables(results: xr.Dataset) -> Tables:
    """Each kind and size's scores, and each goal's synergy cluster."""
    scores = results.assign(same_across_walls=_across_walls(results))
    columns = ["relevance_bits", "complexity_bits", "same_across_walls", "status"]
    table = table_of(scores, *columns, order=["kind", "n_clusters"])
    return {"synergy": table, "labels": clusters.tables(results.sel(kind="synergy"))["labels"]}


def figures(results: xr.Dataset) -> Figures:
    """Both kinds of cluster on the map, and the state information that synergy clusters unlock."""
    sizes = results.n_clusters.values
    maps, axes = map_panels(results, 2, len(sizes))
    for row, kind, labellings in zip(axes, results.kind.values, results.labels.values, strict=True):
        for ax, size, labels in zip(row, sizes, labellings, strict=True):
            plot_cell_labels(ax, results.grid.values, labels, results.goal.values)
            ax.set_title(f"{size} {kind} clusters")
    unlocked, ax = panels((6, 3.6))
    ax.axhline(bits(float(results.state_information)), color="grey", linestyle="--", label="I(S;A|G)")
    ax.plot(sizes, bits(results.relevance.sel(kind="synergy").values), "o-", label="I(S;A|C)")
    blind = bits(float(results.state_information_without_goal))
    ax.axhline(blind, color="grey", linestyle=":", label="I(S;A)")
    ax.set(xlabel="synergy clusters |C|", ylabel="state information, bits", xticks=sizes)
    ax.legend()
    return {"clusters": maps, "unlocked": unlocked}


def summary(results: xr.Dataset) -> list[str]:
    """What the most clusters unlock, and how far each kind keeps to the walls."""
    size, (synergy, goal) = int(results.n_clusters[-1]), _across_walls(results).values[:, -1]
    lines = [
        str(results.world.item()),
        f"The state tells {bits(float(results.state_information_without_goal)):.3f} bit about the action "
        f"alone, {bits(float(results.relevance[0, -1])):.3f} given one of {size} synergy clusters, and "
        f"{bits(float(results.state_information)):.3f} given the goal.",
    ]
    if not np.isnan(synergy):
        lines.append(
            f"Of the goals that face each other across a wall, {synergy:.0%} share one of {size} synergy "
            f"clusters and {goal:.0%} share a goal cluster."
        )
    return [*lines, tally(results.status, "clusterings")]
