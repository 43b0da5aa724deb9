"""Figures of a cohort's estimates: means beside their subjects, and differences."""

from typing import Literal

import matplotlib as mpl
import numpy as np
from jaxtyping import ArrayLike, Int
from matplotlib.axes import Axes

from telicjax.behavior.cohorts.estimates import CohortEstimates
from telicjax.plots import behavior


def plot_means(
    ax: Axes,
    estimates: CohortEstimates,
    name: str,
    *,
    along: Literal["period", "condition", "group"] = "period",
    legend: bool = True,
) -> None:
    """Each group's mean and interval along one factor, averaged over the other, and a dot a subject."""
    groups, labels = estimates.labels("group"), estimates.labels(along)
    axes = {"period": (1,), "condition": (2,), "group": (2, 1)}[along]
    values = np.ma.masked_invalid(estimates.values(name))
    for axis in axes:
        values = values.mean(axis)
    values = values.filled(np.nan).reshape(len(values), -1)
    for i, (group, colour) in enumerate(zip(groups, group_colours(len(groups)), strict=True)):
        if along == "group":
            places, chosen = np.array([i]), [{}]
        else:
            places = np.arange(len(labels)) + 0.5 * ((i + 0.5) / len(groups) - 0.5)
            chosen = [{along: label} for label in labels]
        mean, lower, upper = np.transpose([estimates.interval(name, group=group, **one) for one in chosen])
        own = values[estimates.dataset["subject_group"].values == group]
        spread = np.linspace(-0.15, 0.15, len(own) + 2)[1:-1, None] / (1 if along == "group" else len(groups))
        ax.scatter(places[None] + spread, own, 7, [colour], alpha=0.3, linewidths=0)
        ax.vlines(places, lower, upper, [colour], linewidth=2)
        ax.plot(places, mean, "o-" if along == "period" else "o", color=colour, markersize=5, label=group)
    step = -(-len(labels) // 12)
    tilted = {"rotation": 30, "ha": "right"} if sum(map(len, labels[::step])) > 30 else {}
    ax.set_xticks(range(len(labels))[::step], labels[::step], parse_math=False, **tilted)
    ax.set(xlabel=along, ylabel=name, xlim=(-0.5, len(labels) - 0.5))
    if legend and along != "group" and len(groups) > 1:
        behavior.legend(ax, "group")


def plot_differences(ax: Axes, estimates: CohortEstimates, name: str, *, most: int = 20) -> None:
    """One row for each of the first differences among `estimates.findings(name)`, with its interval."""
    found = [finding for finding in estimates.findings(name) if finding.is_difference][:most]
    if not found:
        raise ValueError(f"{name} has no differences; give the cohort groups, conditions or periods")
    (mean, lower, upper), rows = np.transpose([finding.interval for finding in found]), range(len(found))
    ax.axvline(0, color="0.6", linewidth=0.8)
    ax.hlines(rows, lower, upper, "C3", linewidth=2)
    # A point without an interval is hollow, or it would look exact.
    ax.scatter(mean, rows, 25, np.where(np.isnan(lower), "white", "C3"), edgecolors="C3", zorder=3)
    ax.set_yticks(rows, [finding.label[:70] for finding in found], parse_math=False)
    ax.set(xlabel=name, ylim=(len(found) - 0.5, -0.5))


def plot_state_weights(
    ax: Axes,
    estimates: CohortEstimates,
    states: Int[ArrayLike, " N"],
    *,
    condition: object = None,
    period: object = None,
    legend: bool = True,
) -> None:
    """One row for each of these states or features, with each group's mean weight and its interval."""
    groups, states = estimates.labels("group"), np.asarray(states)
    ax.axvline(0, color="0.6", linewidth=0.8)
    for i, (group, colour) in enumerate(zip(groups, group_colours(len(groups)), strict=True)):
        interval = estimates.interval("weights", group=group, condition=condition, period=period)
        mean, lower, upper = np.array(interval)[:, states]
        rows = np.arange(len(states)) + 0.6 * ((i + 0.5) / len(groups) - 0.5)
        ax.hlines(rows, lower, upper, [colour], linewidth=1.5)
        ax.scatter(mean, rows, 16, [colour], label=group)
    ax.set_yticks(range(len(states)), map(str, estimates.dataset["feature"].values[states]), parse_math=False)
    ax.set(xlabel="weight (nats a visit)", ylim=(len(states) - 0.5, -0.5))
    if legend and len(groups) > 1:
        behavior.legend(ax, "group")


def group_colours(count: int) -> list:
    """A colour for each group."""
    return list(mpl.colormaps["tab10" if count <= 10 else "tab20"](np.arange(count)))
