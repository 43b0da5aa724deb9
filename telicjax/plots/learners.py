"""Figures of fitted learners: predicted curves, model recovery, and differences between models."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float
from matplotlib.axes import Axes

from telicjax.io.tables.cells import Table
from telicjax.plots.behavior import condition_colours


def plot_predictive_curves(ax: Axes, curves: Table, measure: str = "reward") -> None:
    """One measure of `PredictiveCurves.table()`: subjects as dots, and the learner as a line in its band."""
    rows = curves.loc[curves["measure"] == measure]
    if rows.empty:
        raise ValueError(
            f"the curves have no measure {measure!r}, only {', '.join(curves['measure'].unique())}"
        )
    conditions = curves["condition"].unique()
    for condition, colour in zip(conditions, condition_colours(len(conditions)), strict=True):
        own = rows.loc[rows["condition"] == condition]
        steps = (own["first"] + own["last"]) / 2
        ax.fill_between(steps, own["lower"], own["upper"], color=colour, alpha=0.2, linewidth=0)
        ax.plot(steps, own["predicted"], color=colour, linewidth=1.2)
        ax.scatter(steps, own["observed"], 10, [colour], linewidths=0, label=str(condition), zorder=3)
    ax.set_xlabel("trial")
    ax.set_ylabel(measure, parse_math=False)


def plot_confusion(ax: Axes, names: Sequence[str], shares: Float[ArrayLike, "simulated fitted"]) -> None:
    """The `confusion` or the `inversion` of a `ModelRecovery`, with each share written in its cell."""
    shares = np.asarray(shares)
    ax.imshow(shares, "Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(shares):
        text, colour = "" if np.isnan(share) else f"{share:.2f}", "white" if share > 0.6 else "black"
        ax.text(column, row, text, ha="center", va="center", color=colour)
    ax.set_xticks(range(len(names)), names, rotation=30, ha="right", parse_math=False)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set(xlabel="fits best by BIC", ylabel="simulated")


def plot_differences(ax: Axes, differences: Table, score: str = "held_out_log_likelihood") -> None:
    """From `Comparison.differences()`, how far each model is behind the best, in its interval."""
    rows = differences.loc[differences["score"] == score]
    if rows.empty:
        raise ValueError(f"the differences hold no pair of models with the score {score!r}")
    best = rows["model"].iloc[0]
    rows = rows.loc[rows["model"] == best]
    places = np.arange(len(rows))
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.hlines(places, rows["lower"], rows["upper"], "C3", linewidth=2.5)
    ax.scatter(rows["lead"], places, 36, "C3", zorder=3)
    ax.set_yticks(places, rows["against"], parse_math=False)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_xlabel(f"behind {best}", parse_math=False)
