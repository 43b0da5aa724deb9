"""The alpha × beta surface of relevant information on one map, by both methods."""

from typing import Literal

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, ScalarFormatter

from telicjax.core.information import bits
from telicjax.core.status import Status
from telicjax.plots.frontiers import plot_equal_utility, plot_frontier
from telicjax.plots.grids import plot_cell_values
from telicjax.relevance.frontier import frontier
from telicjax.relevance.measures import policy_information
from telicjax.relevance.solver.objective import Weighting
from telicjax.relevance.solver.runs import MAX_STEPS
from telicjax.studies.runtime.display import Figures, Tables, map_panels, panels, table_of, tally
from telicjax.studies.runtime.maps import MapConfig, load_world, navigation_tasks, world_dataset
from telicjax.studies.runtime.sizing import affordable_goals
from telicjax.studies.runtime.study import Count, NonNegative, Probability, Run, Several

_SCALARS = ["state_information", "goal_information", "information", "utility", "lagrangian", "excess"]
_NAMES = {"descent": "descent", "self_consistent": "the paper's iteration"}


class Config(MapConfig, frozen=True, kw_only=True):
    """See configs/frontier.toml."""

    max_pairs: Count
    alphas: Several[Probability]
    betas: Several[NonNegative]
    methods: Several[Literal["descent", "self_consistent"]]
    max_iterations: Count
    weighting: Weighting = "fixed"


def compute(config: Config, run: Run) -> xr.Dataset:
    """Every point's information and utility, and its goal information in each state."""
    world, weighting = load_world(config), config.weighting
    finite = min(config.betas) < np.inf or weighting == "visits"
    tasks = navigation_tasks(world, affordable_goals(world, config.max_pairs, 8, finite_beta=finite), run)
    axes = {"alpha": sorted(set(config.alphas)), "beta": sorted(set(config.betas))}
    methods = sorted(set(config.methods))
    if weighting == "visits":
        if "descent" not in methods:
            raise ValueError('weighting = "visits" needs "descent" among the methods')
        if len(methods) > 1:
            run.say("the paper's iteration is left out, as it has no form for visits")
            methods.remove("self_consistent")

    def surface(method: Literal["descent", "self_consistent"]) -> xr.Dataset:
        max_steps = MAX_STEPS if method == "descent" else config.max_iterations

        def curve(alpha: Array, beta: Array) -> dict[str, Array]:
            found = frontier(
                tasks, beta, alpha=alpha, weighting=weighting, method=method, key=run.key, max_steps=max_steps
            )
            parts = jax.lax.map(lambda p: policy_information(p, tasks, weighting=weighting), found.policy)
            fields = {name: getattr(found, name) for name in [*_SCALARS, "status", "steps"]}
            return fields | {"synergy": parts.synergy, "by_state": parts.by_state}

        run.say(f"tracing frontiers by {_NAMES[method]}")
        return run.sweep(method, curve, axes, whole="beta", dims={"by_state": ["state"]}, chunk_size=1)

    # xarray keeps the name "method" for itself.
    surfaces = xr.concat([surface(method) for method in methods], xr.DataArray(methods, dims="solver"))
    return world_dataset(config, world, tasks).merge(surfaces).assign(weighting=weighting)


def tables(results: xr.Dataset) -> Tables:
    """One row for each method, alpha and beta."""
    information = ["state_information_bits", "goal_information_bits", "information_bits", "synergy_bits"]
    results = results.rename(lagrangian="lagrangian_nats", excess="excess_nats")
    columns = ["utility", "lagrangian_nats", "excess_nats", "steps", *information, "status"]
    return {"frontier": table_of(results, *columns, order=["solver", "alpha", "beta"])}


def figures(results: xr.Dataset) -> Figures:
    """The frontiers, the lines of equal utility, and maps of goal information."""
    drawings = {"frontiers": _frontiers, "equal-utility": _equal_utility, "goal-information": _maps}
    return {name: draw(results) for name, draw in drawings.items()}


def summary(results: xr.Dataset) -> list[str]:
    """The cost of the best point, and how the methods compare."""
    first = results.isel(solver=0, alpha=0, beta=-1)
    lines = [
        str(results.world.item()),
        f"At alpha {float(first.alpha):g} and beta {float(first.beta):g}, "
        f"a utility of {float(first.utility):.2f} takes "
        f"{bits(float(first.goal_information)):.3f} bit of goal information and "
        f"{bits(float(first.state_information)):.3f} of state information; the synergy is "
        f"{bits(float(first.synergy)):.3f}.",
    ]
    if _per_episode(results):
        lines.append("Information is summed over an episode; the maps show it for one decision.")
    priced = results.excess.sel(beta=np.isfinite(results.beta) & (results.beta > 0))
    if results.sizes["solver"] == 2 and priced.size:
        ratio = priced.sel(solver="self_consistent") / priced.sel(solver="descent")
        lines.append(
            f"The excess Lagrangian of the paper's iteration is {float(ratio.min()):.2f} to "
            f"{float(ratio.max()):.2f} times that of descent."
        )
    tallies = [tally(results.status.sel(solver=m), f"points of {_NAMES[m]}") for m in results.solver.values]
    return lines + tallies


def _per_episode(results: xr.Dataset) -> bool:
    """Earlier releases saved no weighting, and had only the fixed one."""
    return "weighting" in results and results.weighting.item() == "visits"


def _spread(size: int) -> list[int]:
    return sorted({0, size // 2, size - 1})


def _frontiers(results: xr.Dataset) -> Figure:
    shown = _spread(results.sizes["alpha"])
    figure, axes = panels((3.8 * len(shown), 3.6), 1, len(shown), sharey=True, squeeze=False)
    for ax, index in zip(axes.flat, shown, strict=True):
        for method in results.solver.values:
            curve = results.isel(alpha=index).sel(solver=method)
            plot_frontier(ax, curve.information, -curve.utility, curve.status == 0, label=_NAMES[method])
        ax.set(title=f"alpha {results.alpha.values[index]:g}", ylabel="mean steps to the goal", yscale="log")
        if _per_episode(results):
            ax.set_xlabel("information per episode (bits)")
        ax.yaxis.set_major_formatter(ScalarFormatter())
        ax.yaxis.set_minor_formatter(LogFormatter())
        ax.label_outer()
        ax.legend()
    return figure


def _equal_utility(results: xr.Dataset) -> Figure:
    figure, ax = panels((6.4, 4.8))
    levels = float(results.utility.max()) * np.array([1.02, 1.1, 1.3, 1.7, 2.5])
    for colour, method in enumerate(results.solver.values):
        surface = results.sel(solver=method)
        surface = surface.where(surface.status == Status.CONVERGED)
        state, goal, utility = surface.state_information, surface.goal_information, surface.utility
        plot_equal_utility(ax, state, goal, utility, levels, color=f"C{colour}", label=_NAMES[method])
    ax.set_title("Lines of equal utility, through converged points" + "; per episode" * _per_episode(results))
    ax.legend()
    return figure


def _maps(results: xr.Dataset) -> Figure:
    shown, surface = _spread(results.sizes["beta"]), results.isel(solver=0, alpha=0)
    figure, axes = map_panels(results, 1, len(shown))
    for ax, index in zip(axes.flat, shown, strict=True):
        values = bits(surface.by_state.values[index])
        plot_cell_values(ax, results.grid.values, values, label="I(G;A|s) (bits)", vmin=0)
        ax.set_title(f"alpha {float(surface.alpha):g}, beta {surface.beta.values[index]:g}")
    return figure
