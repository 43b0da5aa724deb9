"""The tables, figures and summary of the `simulated` study."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from telicjax.core.information import bits
from telicjax.core.status import Status
from telicjax.plots.clusters import plot_efficiency
from telicjax.plots.frontiers import plot_frontier
from telicjax.plots.grids import plot_cell_labels, plot_cell_values, state_cells
from telicjax.studies.runtime.display import Figures, Tables, map_panels, panels, table_of, tally

_HEAT = {"by_state": "goal information I(G;A|s)", "new": "new information", "old": "old information"}


def tables(results: xr.Dataset) -> Tables:
    """Each beta, each state, the subgoals, each number of clusters and each goal's cluster."""
    axes = ["row", "column"] if "grid" in results else ["x", "y"]
    columns = [f"{name}{part}_bits" for name in _HEAT for part in ("", "_error")]
    states = table_of(results, *columns, "visits", "visits_error")
    states[axes] = results["position"].values
    labels = results["labels"].to_pandas().T.add_prefix("cluster_of_")
    labels[axes] = results["goal_position"].values
    clusters = results.assign(status=results["cluster_status"])
    found = {
        "subgoals": states.iloc[results["subgoals"].values],
        "states": states,
        "efficiency": table_of(
            clusters, "relevance_bits", "relevance_error_bits", "complexity_bits", "efficiency", "status"
        ),
        "labels": labels,
        "kinds": pd.DataFrame({"kind": results["kind"].to_pandas()}),
    }
    if "beta" not in results.dims:
        return found
    informations = [f"{name}_information{part}_bits" for name in ("goal", "state") for part in ("", "_error")]
    columns = "objective", "objective_error", "utility", "utility_error", *informations, "cut", "status"
    return {"frontier": table_of(results, *columns), **found}


def figures(results: xr.Dataset) -> Figures:
    """The frontier beside training's course, the heat maps, and the clusters."""
    heat, axes = _panels(results, 1, len(_HEAT))
    seen = results["visits"].values > 0
    for ax, (name, title) in zip(axes.flat, _HEAT.items(), strict=True):
        _draw_values(ax, results, bits(results[name].values), seen)
        kind = results["kind"].sel(estimate=name).item()
        ax.set_title(title + f"\n({kind})" * (kind != "estimate"))
    peaks = results["position"].values[results["subgoals"].values].T
    axes[0, 1].plot(
        *(peaks[::-1] if "grid" in results else peaks), "x", color="deepskyblue", markeredgewidth=2
    )

    sizes, natural = results["n_clusters"].values, int(results["natural"])
    curve, ax = panels((6, 3.6))
    plot_efficiency(ax, sizes, results["efficiency"].values, natural=natural)
    clusters, axes = _panels(results, -(-len(sizes) // 3), min(3, len(sizes)))
    for ax, size, labels in zip(axes.flat, sizes, results["labels"].values, strict=False):
        _draw_labels(ax, results, labels)
        ax.set_title(f"{size} clusters" + " (natural)" * bool(size == natural))
    found = {"goal-information": heat, "efficiency": curve, "clusters": clusters}
    return {"frontier": _frontier(results), **found} if "beta" in results.dims else found


def summary(results: xr.Dataset) -> list[str]:
    """How training went, and what the examined policy shows."""
    motion = " A point mass moves freely." * int(results["continuous"])
    lines = [f"{results['world'].item()}{motion} Episodes last up to {int(results['horizon']):,} steps."]
    subject = "The given policy"
    if "beta" in results.dims:
        low, high = (results.isel(beta=end) for end in (0, -1))
        ends = [
            f"{bits(float(end['information'])):.3g} bits an episode for a return of "
            f"{float(end['utility']):.4g} at beta {float(end['beta']):g}"
            for end in ((low, high) if results.sizes["beta"] > 1 else (high,))
        ]
        more = " More updates may help." * bool((results["status"] == Status.STEP_LIMIT).any())
        blind = " Some saw the same return in every episode." * bool(
            (results["status"] == Status.TOO_FEW_SAMPLES).any()
        )
        lines.append(
            f"{tally(results['status'], 'policies')}{more}{blind} They take at most {', and '.join(ends)}."
        )
        subject = f"The policy at beta {float(high['beta']):g}"
    kind, natural = (
        results["kind"].sel(estimate="goal_information").item(),
        results.sel(n_clusters=results["natural"]),
    )
    peaks = results["position"].values[results["subgoals"].values]
    return [
        *lines,
        f"{subject} takes {_with_error(results, 'episode_information')} bits of goal information an episode "
        f"({kind}). The horizon ends {float(results['examined_cut']):.1%} of its episodes.",
        f"Its new information peaks at {', '.join(f'({a:.3g}, {b:.3g})' for a, b in peaks)}.",
        f"The natural number is {int(results['natural'])} clusters, with a relevance of "
        f"{_with_error(natural, 'relevance')} bits. {tally(results['cluster_status'], 'sizes')}",
    ]


def _with_error(results: xr.Dataset, name: str) -> str:
    return f"{bits(float(results[name])):.3g} ± {bits(float(results[f'{name}_error'])):.2g}"


def _frontier(results: xr.Dataset) -> Figure:
    figure, (left, right) = panels((9.5, 3.8), 1, 2)
    information, utility, alpha = (
        results["information"].values,
        results["utility"].values,
        float(results["alpha"]),
    )
    plot_frontier(
        left, information, utility, results["status"].values == Status.CONVERGED, label="± 2 errors"
    )
    error = alpha * results["state_information_error"] + (1 - alpha) * results["goal_information_error"]
    left.errorbar(
        bits(information), utility, 2 * results["utility_error"].values, 2 * bits(error.values), "none"
    )
    for beta, x, y, course in zip(
        results["beta"].values, bits(information), utility, results["objectives"], strict=True
    ):
        left.annotate(f"β = {beta:g}", (x, y), (5, -11), textcoords="offset points", fontsize=8)
        right.plot(results["update"], course, label=f"β = {beta:g}")
    left.set(xlabel="information in an episode (bits, upper bound)", ylabel="mean return")
    left.margins(0.12)
    right.set(xlabel="updates", ylabel="objective in training (nats)")
    if results["objectives"].min() > 0:
        right.set_yscale("log")
    left.legend(loc="lower right")
    right.legend()
    return figure


def _panels(results: xr.Dataset, rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    if "grid" in results:
        return map_panels(results, rows, columns)
    figure, axes = panels((3.8 * columns, 3.2 * rows), rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.set_axis_off()
    return figure, axes


def _cells(results: xr.Dataset, places: np.ndarray) -> np.ndarray:
    """The map's state under each place."""
    states = np.zeros(results["grid"].shape, int)
    cells = state_cells(results["grid"].values)
    states[tuple(cells.T)] = np.arange(len(cells))
    return states[tuple(places.round().astype(int).T)]


def _draw_values(ax: Axes, results: xr.Dataset, values: np.ndarray, seen: np.ndarray) -> None:
    places = results["position"].values[seen]
    if "grid" in results:
        plot_cell_values(
            ax, results["grid"].values, values[seen], _cells(results, places), label="bits", vmin=0
        )
        return
    dots = ax.scatter(*places.T, c=values[seen], cmap="YlOrRd", vmin=0, edgecolors="0.6", linewidths=0.4)
    ax.figure.colorbar(dots, ax=ax, label="bits")
    _name_axes(ax, results["axis_name"].item())


def _draw_labels(ax: Axes, results: xr.Dataset, labels: np.ndarray) -> None:
    places = results["goal_position"].values
    if "grid" in results:
        plot_cell_labels(ax, results["grid"].values, labels, _cells(results, places))
        return
    many = labels.max() >= 10
    ax.scatter(
        *places.T, c=labels, cmap="turbo" if many else "tab10", vmin=0, vmax=labels.max() if many else 9
    )
    _name_axes(ax, results["goal_axis_name"].item())


def _name_axes(ax: Axes, name: str) -> None:
    ax.set_axis_on()
    ax.set(xlabel=f"{name} 1", ylabel=f"{name} 2")
