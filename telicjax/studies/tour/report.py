"""The tour's tables, figures and summary."""

import numpy as np
import pandas as pd
import xarray as xr

from telicjax.core.information import bits
from telicjax.plots.clusters import plot_efficiency
from telicjax.plots.frontiers import plot_frontier
from telicjax.plots.grids import plot_cell_labels, plot_policy, state_cells
from telicjax.plots.telic_states import plot_descent, plot_setting_grid
from telicjax.studies.runtime.display import Figures, Tables, panels, table_of


def tables(results: xr.Dataset) -> Tables:
    def table(part: str, *columns: str) -> pd.DataFrame:
        return table_of(results.rename({f"{part}_status": "status"}), *columns, "status")

    goals = results.labels.sel(n_clusters=results.natural, drop=True).to_dataframe("cluster")
    rows, columns = state_cells(results.grid)[goals.index].T
    goals = goals.assign(row=results.row.values[rows], column=results.column.values[columns])
    frontier = table("frontier", "utility", "arrival", "goal_information_bits", "state_information_bits")
    return {
        "frontier": frontier,
        "clusters": table("cluster", "efficiency", "relevance_bits", "complexity_bits"),
        "grid": table("grid", "telic_state", "best_state", "distance_bits"),
        "goals": goals,
        "learning": bits(results.learning_distance).to_dataframe("distance_bits"),
    }


def figures(results: xr.Dataset) -> Figures:
    drawn, axes = zip(*(panels((11, 4.4), 1, 2) for _ in range(4)), strict=True)
    (curve, arrival), (efficiency, rooms), (states, distances), (descent, arrows) = axes
    plot_frontier(curve, results.information, results.utility, results.frontier_status == 0)
    curve.set(ylabel="utility: minus the steps to the goal", title=f"Alpha {float(results.alpha):g}")
    arrival.plot(bits(results.information), results.arrival, "o-", markersize=3)
    arrival.set_xlabel(curve.get_xlabel())
    arrival.set_ylabel(f"probability of arriving within {int(results.horizon)} steps")

    plot_efficiency(efficiency, results.n_clusters, results.efficiency, natural=int(results.natural))
    labels = results.labels.sel(n_clusters=results.natural)
    plot_cell_labels(rooms, results.grid, labels, results.clustered_goal)
    rooms.set_title(f"Goals in {int(results.natural)} clusters")

    below = results.best_state - results.telic_state
    plot_setting_grid(states, below.transpose("epsilon", "beta"), text="{:.0f}")
    states.set_title("Telic states between the policy's and the best")
    plot_setting_grid(distances, bits(results.distance).transpose("epsilon", "beta"), text="{:.2g}")
    distances.set_title("Telic distance to the best state (bits)")

    plot_descent(descent, results.learning_distance)
    plot_policy(arrows, results.grid, results.learned_example, goal=int(results.goal[0]))
    arrows.set_title("The learned policy for one goal")
    return dict(zip(("frontier", "clusters", "grid", "learning"), drawn, strict=True))


def summary(results: xr.Dataset) -> list[str]:
    low, high = (
        f"{bits(end.information.item()):.3f} bits and {-end.utility.item():.1f} steps "
        f"at beta {end.beta.item():g}"
        for end in (results.isel(beta=0), results.isel(beta=-1))
    )
    natural = results.sel(n_clusters=results.natural)
    finest = results.isel(epsilon=0)
    best = finest.beta.values[finest.telic_state == finest.best_state]
    distances = bits(results.learning_distance.values)
    lines = [
        results.world.item(),
        f"Frontier: from {low} to {high}.",
        f"Clusters of {results.clustered_goal.size:,} goals: the natural number is {results.natural.item()} "
        f"(efficiency {natural.efficiency.item():.3f}), which keeps {bits(natural.relevance.item()):.3f} "
        "bits about the action.",
        f"Grid: for arriving within {results.horizon.item()} steps at epsilon {finest.epsilon.item():g}, the "
        f"policy is in the best state {f'from beta {best[0]:g}' if best.size else 'at no beta'}.",
        f"Learning: {len(distances) - 1} updates took the telic distance from {distances[0]:.3f} to "
        f"{distances[-1]:.3f} bits, and the chance of arriving to {results.learned_arrival.item():.3f}.",
    ]
    parts = {part: results[f"{part}_status"].values for part in ("frontier", "cluster", "grid", "learning")}
    failed = [f"{np.count_nonzero(s)} of {s.size} {part} solves" for part, s in parts.items() if s.any()]
    return [*lines, f"Not converged: {', '.join(failed)}." if failed else "Every solve converged."]
