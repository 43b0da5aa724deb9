"""Figures of a population: its effects, its subjects, and its chains."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float
from matplotlib.axes import Axes

from telicjax.io.tables.cells import Table
from telicjax.plots.behavior import condition_colours


def _rows_of(table: Table, parameter: str, kind: str) -> Table:
    rows = table.loc[table["parameter"] == parameter]
    if rows.empty:
        raise ValueError(f"the table has no {kind} for {parameter!r}")
    return rows


def plot_effects(ax: Axes, effects: Table, parameter: str) -> None:
    """One parameter's rows of `PopulationFit.effects()`, in their intervals. Grey is not identified."""
    rows = _rows_of(effects, parameter, "effect")
    places, colours = np.arange(len(rows)), np.where(rows["identified"], "C3", "0.6").tolist()
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.hlines(places, rows["lower"], rows["upper"], colours, linewidth=2.5)
    ax.scatter(rows["mean"], places, 36, colours, zorder=3)
    ax.set_yticks(places, rows["predictor"] + ": " + rows["contrast"], parse_math=False)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_xlabel(f"difference in {parameter}", parse_math=False)


def plot_subjects(ax: Axes, subjects: Table, parameter: str, groups: Sequence[object] | None = None) -> None:
    """Each subject's interval from `PopulationFit.subjects()`, sorted within their group and condition.

    `groups` has each subject's label, in the order of the table.
    """
    rows = _rows_of(subjects, parameter, "subject")
    people = rows["subject"].unique()
    if groups is not None and len(groups) != len(people):
        raise ValueError(
            f"groups must have a label for each of the {len(people)} subjects, not {len(groups)}"
        )
    labels = dict(zip(people, [""] * len(people) if groups is None else map(str, groups), strict=True))
    rows = rows.assign(group=rows["subject"].map(labels.get), condition=rows.get("condition", "all"))
    names, conditions = sorted(set(labels.values())), rows["condition"].unique()
    start, ticks = 0, {}
    for name, colour in zip(names, condition_colours(len(names)), strict=True):
        for condition in conditions:
            own = rows.loc[(rows["group"] == name) & (rows["condition"] == condition)].sort_values("mean")
            places = start + np.arange(len(own))
            ax.vlines(places, own["lower"], own["upper"], [colour], alpha=0.45, linewidth=1)
            ax.scatter(places, own["mean"], 10, [colour], linewidths=0, zorder=3)
            ticks[places.mean()] = f"{name}\n{condition}".strip() if len(conditions) > 1 else name
            start += len(own) + max(2, len(people) // 10)
    ax.set_xticks(list(ticks), list(ticks.values()), parse_math=False)
    ax.tick_params("x", length=0)
    ax.set_ylabel(parameter, parse_math=False)


def plot_chains(ax: Axes, draws: Float[ArrayLike, "chains draws"]) -> None:
    """The trace of one quantity in each chain."""
    ax.plot(np.asarray(draws).T, linewidth=0.4, alpha=0.7)
    ax.set_xlabel("draw")
