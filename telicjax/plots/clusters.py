"""Bottleneck curves, the efficiency of clusters, and learning curves."""

import numpy as np
from jaxtyping import ArrayLike, Float, Int
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from telicjax.core.information import bits

VISIBLE_SHARE = 0.01
"""A cluster counts as in use if it takes more than this share of some row."""


def plot_information_plane(
    ax: Axes,
    complexity: Float[ArrayLike, " B"],
    relevance: Float[ArrayLike, " B"],
    *,
    ceiling: float | None = None,
    label: str | None = None,
) -> None:
    """A bottleneck curve, given in nats and drawn in bits. `ceiling` is `I(X;Y)`, which no point can pass."""
    order = np.argsort(np.asarray(complexity))
    ax.plot(*bits(np.array([complexity, relevance])[:, order]), "o-", markersize=3, label=label)
    if ceiling is not None:
        ax.axhline(bits(ceiling), color="grey", linestyle=":", label="I(X;Y)")
    ax.set(xlabel="complexity I(X;T), bits", ylabel="relevance I(T;Y), bits")


def plot_encoder(ax: Axes, encoder: Float[ArrayLike, "X T"]) -> AxesImage:
    """`p(t|x)` for the clusters in use, ordered by their rows."""
    encoder = np.asarray(encoder)
    used = encoder[:, encoder.max(0) > min(VISIBLE_SHARE, encoder.max() / 2)]
    used = used[:, np.argsort(np.arange(len(used)) @ used / used.sum(0))]
    image = ax.imshow(used, aspect="auto", cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    ax.set(xlabel="cluster t", ylabel="row x")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return image


def plot_efficiency(
    ax: Axes,
    n_clusters: Int[ArrayLike, " K"],
    efficiency: Float[ArrayLike, " K"],
    *,
    natural: int | None = None,
    label: str | None = None,
) -> None:
    """`I(G;C) / log |C|` against the number of clusters, with a dotted line at the natural one."""
    (line,) = ax.plot(np.asarray(n_clusters), np.asarray(efficiency), "o-", label=label)
    if natural is not None:
        ax.axvline(int(natural), color=line.get_color(), linestyle=":")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="clusters |C|", ylabel="efficiency I(G;C) / log |C|")


def plot_learning_curve(
    ax: Axes,
    steps: Float[ArrayLike, " N"],
    mean: Float[ArrayLike, " N"],
    margin: Float[ArrayLike, " N"],
    *,
    label: str | None = None,
) -> None:
    """A mean against steps of experience, in a band of `± margin`."""
    steps, mean, margin = np.asarray(steps), np.asarray(mean), np.asarray(margin)
    (line,) = ax.plot(steps, mean, label=label)
    ax.fill_between(steps, mean - margin, mean + margin, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set_xlabel("steps")
