"""The bottleneck curve of a user's table."""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from telicjax.bottleneck.plain import bottleneck_curve
from telicjax.core.information import bits, entropy, mutual_information
from telicjax.core.status import Status
from telicjax.io.tables.joints import Joint, Layout, read_joint
from telicjax.plots.clusters import VISIBLE_SHARE, plot_encoder, plot_information_plane
from telicjax.studies.runtime.display import status_names, tally
from telicjax.studies.runtime.study import Count, File, NonNegative, Run, StudyConfig

_MOST_CLUSTERS = 512
_SHOWN_SHARES = (0.5, 0.8, 0.95)


class Config(StudyConfig, frozen=True, kw_only=True):
    """See configs/bottleneck.toml."""

    table: File
    layout: Layout
    columns: list[str]
    betas: list[NonNegative]
    points: Count
    n_clusters: Annotated[int, msgspec.Meta(ge=0)]


def _example() -> Joint:
    """24 levels, each read on a scale of 12 with Gaussian noise."""
    levels, readings = np.linspace(0, 11, 24), np.arange(12)
    odds = np.exp(-((levels[:, None] - readings[None]) ** 2) / 4)
    return Joint(odds / odds.sum(1, keepdims=True), tuple(map(str, range(24))), tuple(map(str, readings)))


def _spread_betas(joint: np.ndarray, points: int) -> np.ndarray:
    """From below the first split, at one over the squared maximal correlation, up to infinity."""
    joint = joint[joint.any(1)][:, joint.any(0)]
    independent = np.outer(joint.sum(1), joint.sum(0))
    correlation = np.linalg.norm((joint - independent) / np.sqrt(independent), 2)
    split = 1 / max(correlation**2, 1e-6)
    return np.append(split / 2 + split * (np.geomspace(0.3, 300, points - 1)), np.inf)


def compute(config: Config, run: Run) -> xr.Dataset:
    """The curve, with every point's encoder."""
    read = (
        read_joint(config.table, layout=config.layout, columns=config.columns) if config.table else _example()
    )
    joint = read.table / read.table.max()
    joint /= joint.sum()
    betas = np.unique(config.betas or _spread_betas(joint, config.points))
    width = min(config.n_clusters or _MOST_CLUSTERS, len(joint))
    run.say(f"annealing {len(joint):,} rows into at most {width:,} clusters at {len(betas)} betas")
    curve = bottleneck_curve(joint, betas, key=run.key, n_clusters=width)
    encoder = np.asarray(curve.encoder)
    return xr.Dataset(
        {name: ("beta", np.asarray(getattr(curve, name))) for name in ("relevance", "complexity", "status")}
        | {
            "encoder": (("beta", "x", "cluster"), encoder[..., encoder.any((0, 1))]),
            "joint": (("x", "y"), joint),
            "information": float(mutual_information(joint)),
            "entropy": float(entropy(joint.sum(1))),
            "source": f"{Path(config.table).name or 'the built-in example'}, {len(read.x):,} rows × "
            f"{len(read.y):,} columns, in at most {width:,} clusters",
        },
        {"beta": betas, "x": list(read.x), "y": list(read.y)},
    )


def _shown(results: xr.Dataset) -> dict[float, xr.Dataset]:
    """For a few shares of the most relevance found, the first point that keeps that much."""
    kept = results.relevance.values
    return {share: results.isel(beta=int(np.argmax(kept >= share * kept.max()))) for share in _SHOWN_SHARES}


def _clusters_in_use(results: xr.Dataset) -> xr.DataArray:
    return (results.encoder > VISIBLE_SHARE).any("x").sum("cluster")


def tables(results: xr.Dataset) -> dict[str, pd.DataFrame]:
    """The curve, and each row's likeliest cluster at each beta."""
    curve = {
        "complexity_bits": bits(results.complexity),
        "relevance_bits": bits(results.relevance),
        "clusters": _clusters_in_use(results),
        "status": status_names(results.status),
    }
    likeliest = pd.DataFrame(
        results.encoder.values.argmax(2).T,
        results.x.to_index(),
        [f"beta={beta:.6g}" for beta in results.beta.values],
    )
    return {"curve": pd.DataFrame(curve, results.beta.to_index()), "clusters": likeliest}


def figures(results: xr.Dataset) -> dict[str, Figure]:
    """The information plane, with failed points crossed, and three encoders."""
    plane = Figure(figsize=(6, 4), layout="constrained")
    ax = plane.subplots()
    points = np.array([results.complexity.values, results.relevance.values])
    plot_information_plane(ax, *points, ceiling=float(results.information), label="bottleneck")
    if np.any(failed := results.status.values != Status.CONVERGED):
        ax.plot(*bits(points[:, failed]), "x", color="red", label="not converged")
    ax.legend(loc="lower right")
    encoders = Figure(figsize=(9, 4), layout="constrained")
    axes = encoders.subplots(1, len(_SHOWN_SHARES))
    for ax, point in zip(axes, _shown(results).values(), strict=True):
        plot_encoder(ax, point.encoder.values)
        ax.set_title(f"beta = {float(point.beta):.3g}")
    encoders.colorbar(axes[0].images[0], ax=axes, label="p(t|x)")
    return {"curve": plane, "encoders": encoders}


def summary(results: xr.Dataset) -> list[str]:
    """The table's information, and what keeping parts of it costs."""
    return [
        f"Table: {results.source.item()}. H(X) is {bits(float(results.entropy)):.4f} bits and I(X;Y) is "
        f"{bits(float(results.information)):.4f}.",
        *(
            f"At beta = {float(point.beta):.3g}, {bits(float(point.complexity)):.3f} bits about X in "
            f"{int(_clusters_in_use(point))} clusters keep {bits(float(point.relevance)):.4f} about Y."
            for point in {float(point.beta): point for point in _shown(results).values()}.values()
        ),
        tally(results.status, "points"),
    ]
