"""Sampled frequencies and comparisons between learners."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float, Int
from matplotlib.axes import Axes
from scipy.stats import beta


def plot_landing_frequency(
    ax: Axes,
    sizes: Int[ArrayLike, " N"],
    counts: Int[ArrayLike, " N"],
    sets: int,
    distance: float,
    *,
    label: str | None = None,
) -> None:
    """The share of `sets` sets of each size that landed in a telic state, beside `exp(-size × distance)`.

    That is Sanov's rate (Amir et al., Eq. 7). Bars are exact 95% intervals. Where no set landed, a triangle
    marks the interval's top.
    """
    sizes, counts = np.asarray(sizes), np.asarray(counts)
    seen, shares = counts > 0, counts / sets
    low, high = landing_interval(counts, sets)
    errors = (shares - low)[seen], (high - shares)[seen]
    colour = ax.errorbar(sizes[seen], shares[seen], errors, fmt="o", markersize=4, label=label)[0].get_color()
    ax.plot(sizes[~seen], high[~seen], "v", color=colour, markerfacecolor="none")
    ends = np.array([0, sizes.max()])
    ax.plot(ends, np.exp(-ends * distance), "--", color=colour)
    ax.set(yscale="log", xlabel="episodes in a set, N", ylabel="share of sets in the telic state")


def landing_interval(counts: Int[ArrayLike, "*N"], sets: int) -> tuple[np.ndarray, np.ndarray]:
    """The Clopper-Pearson 95% interval of a frequency."""
    hits = np.asarray(counts)
    low, high = beta.ppf(0.025, hits, sets - hits + 1), beta.ppf(0.975, hits + 1, sets - hits)
    return np.where(hits == 0, 0, low), np.where(hits == sets, 1, high)


def plot_updates_needed(
    ax: Axes,
    names: Sequence[str],
    updates: Float[ArrayLike, "learners seeds"],
    margins: Float[ArrayLike, " learners"],
    budget: int,
) -> None:
    """Each learner's updates by seed, with their mean ± margin. A cross is a seed that ran out of budget."""
    counts, rows = np.asarray(updates), np.arange(len(names))
    heights = rows[:, None] + np.linspace(-0.25, 0.25, counts.shape[1])[None]
    failed = counts >= budget
    ax.plot(counts[~failed], heights[~failed], ".", color="0.65", markersize=4)
    ax.plot(counts[failed], heights[failed], "x", color="C3", markersize=4)
    ax.errorbar(counts.mean(1), rows, xerr=np.asarray(margins), fmt="o", color="C0", capsize=3)
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set(yticks=rows, yticklabels=names, ylim=(len(names) - 0.5, -0.5), xlim=(0, 1.3 * budget))
    ax.set_xlabel("updates to reach the criterion")
