"""Figures of behavior: reward against complexity, curves over trials, and model comparison."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Float
from matplotlib.axes import Axes

from telicjax.behavior.measures.complexity import PolicyComplexity
from telicjax.behavior.measures.estimates import Interval
from telicjax.core.information import bits


def plot_reward_complexity(
    ax: Axes,
    measures: PolicyComplexity | xr.Dataset,
    *,
    conditions: Sequence[object] | None = None,
    title: str | None = None,
) -> None:
    """Each subject's point and the mean frontier of `policy_complexity`, in one colour for each condition.

    `conditions` names them in a legend with that `title`.
    """
    complexity, reward = bits(np.asarray(measures.complexity)), np.asarray(measures.reward)
    curves = bits(np.asarray(measures.frontier_complexity)), np.asarray(measures.frontier_reward)
    count = reward.shape[1]
    for i, colour in enumerate(condition_colours(count)):
        present = ~np.isnan(reward[:, i])
        if present.any():
            x, y = (curve[present, i].mean(0) for curve in curves)
            # More complexity earns nothing more, so the frontier runs on level to the last subject.
            ax.plot([*x, max(x[-1], complexity[present, i].max())], [*y, y[-1]], color=colour, linewidth=1.5)
            name = None if conditions is None else str(conditions[i])
            ax.scatter(complexity[:, i], reward[:, i], 14, [colour], alpha=0.65, linewidths=0, label=name)
    ax.set(xlabel="policy complexity (bits)", ylabel="mean reward")
    if conditions is not None and 1 < count <= 12:
        legend(ax, title)


def plot_trial_curve(ax: Axes, interval: Interval, **options: Any) -> None:
    """A mean by trial, from trial 1, in its `bootstrap_interval`. The options go to `Axes.plot`."""
    mean, lower, upper = map(np.asarray, interval)
    trials = np.arange(1, len(mean) + 1)
    (line,) = ax.plot(trials, mean, **options)
    ax.fill_between(trials, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set_xlabel("trial")


def plot_model_scores(
    ax: Axes, names: Sequence[str], scores: Float[ArrayLike, "subjects models"], interval: Interval
) -> None:
    """One row for each model: every subject's score, and their mean in its `bootstrap_interval`."""
    scores, rows = np.asarray(scores), np.arange(len(names))
    spread = np.linspace(-0.25, 0.25, len(scores) + 2)[1:-1, None]
    ax.scatter(scores, rows[None] + spread, 8, "0.65", linewidths=0)
    ax.hlines(rows, np.asarray(interval.lower), np.asarray(interval.upper), "C3", linewidth=2.5)
    ax.scatter(np.asarray(interval.mean), rows, 36, "C3", zorder=3)
    ax.set_yticks(rows, names, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)


def plot_recovery(
    ax: Axes, simulated: Float[ArrayLike, " subjects"], recovered: Float[ArrayLike, " subjects"]
) -> None:
    """A parameter's estimates against the values that were simulated."""
    ax.scatter(np.asarray(simulated), np.asarray(recovered), 12, alpha=0.6, linewidths=0)
    low, high = min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1])
    ax.plot([low, high], [low, high], color="0.6", linewidth=0.8, zorder=0)
    ax.set(xlabel="simulated", ylabel="recovered", xlim=(low, high), ylim=(low, high), aspect="equal")


def condition_colours(count: int) -> list:
    """Colours in the conditions' order, which is often that of a number such as the set size."""
    return list(mpl.colormaps["viridis"](np.linspace(0.25 if count == 1 else 0, 0.85, count)))


def legend(ax: Axes, title: str | None) -> None:
    """A legend that shows users' labels as they are typed."""
    box = ax.legend(title=title, frameon=False)
    for text in (box.get_title(), *box.get_texts()):
        text.set_parse_math(False)
