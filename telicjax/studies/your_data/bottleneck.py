"""The bottleneck curve of a user's table."""

from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from telicjax.bottleneck.plain import bottleneck_curve
from telicjax.core.information import bits, entropy, mutual_information
from telicjax.core.status import Status
from telicjax.io.tables.joints import Joint, Layout, read_joint
from telicjax.plots.clusters import VISIBLE_SHARE, plot_encoder, plot_information_plane
from telicjax.studies.runtime.display import Figures, Tables, along, panels, table_of, tally
from telicjax.studies.runtime.study import Count, File, NonNegative, Run, StudyConfig, Whole

_MOST_CLUSTERS = 512
_SHOWN_SHARES = (0.5, 0.8, 0.95)


class Config(StudyConfig, frozen=True, kw_only=True):
    """See configs/bottleneck.toml."""

    table: File
    layout: Layout
    columns: list[str]
    betas: list[NonNegative]
    points: Count
    n_clusters: Whole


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
    read = read_joint(config.table, **config.pick("layout", "columns")) if config.table else _example()
    joint = read.table / read.table.max()
    joint /= joint.sum()
    betas = np.unique(config.betas or _spread_betas(joint, config.points))
    width = min(config.n_clusters or _MOST_CLUSTERS, len(joint))
    run.say(f"annealing {len(joint):,} rows into at most {width:,} clusters at {len(betas)} betas")
    curve = bottleneck_curve(joint, betas, key=run.key, n_clusters=width)
    encoder = np.asarray(curve.encoder)
    source = Path(config.table).name or "the built-in example"
    return xr.Dataset(coords={"beta": betas, "x": list(read.x), "y": list(read.y)}).assign(
        **along("beta", curve, "relevance", "complexity", "status"),
        encoder=(("beta", "x", "cluster"), encoder[..., encoder.any((0, 1))]),
        joint=(("x", "y"), joint),
        information=float(mutual_information(joint)),
        entropy=float(entropy(joint.sum(1))),
        source=f"{source}, {len(read.x):,} rows × {len(read.y):,} columns, in at most {width:,} clusters",
    )


def _shown(results: xr.Dataset) -> dict[float, xr.Dataset]:
    """For a few shares of the most relevance found, the first point that keeps that much."""
    kept = results.relevance.values
    return {share: results.isel(beta=int(np.argmax(kept >= share * kept.max()))) for share in _SHOWN_SHARES}


def _clusters_in_use(results: xr.Dataset) -> xr.DataArray:
    return (results.encoder > VISIBLE_SHARE).any("x").sum("cluster")


def tables(results: xr.Dataset) -> Tables:
    """The curve, and each row's likeliest cluster at each beta."""
    results = results.assign(clusters=_clusters_in_use(results))
    betas = [f"beta={beta:.6g}" for beta in results.beta.values]
    likeliest = pd.DataFrame(results.encoder.values.argmax(2).T, results.x.to_index(), betas)
    curve = table_of(results, "complexity_bits", "relevance_bits", "clusters", "status")
    return {"curve": curve, "clusters": likeliest}


def figures(results: xr.Dataset) -> Figures:
    """The information plane, with failed points crossed, and three encoders."""
    plane, ax = panels((6, 4))
    points = np.array([results.complexity.values, results.relevance.values])
    plot_information_plane(ax, *points, ceiling=float(results.information), label="bottleneck")
    if np.any(failed := results.status.values != Status.CONVERGED):
        ax.plot(*bits(points[:, failed]), "x", color="red", label="not converged")
    ax.legend(loc="lower right")
    encoders, axes = panels((9, 4), 1, len(_SHOWN_SHARES))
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
