"""The tour: each main method once, on one map."""

import math
from typing import Annotated

import equinox as eqx
import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax
import pandas as pd
import xarray as xr
from jaxtyping import Array
from matplotlib.figure import Figure

from telicjax.bottleneck.goals import efficiency_curve
from telicjax.core.information import bits
from telicjax.core.logspace import safe_log
from telicjax.core.status import Status
from telicjax.plots.clusters import plot_efficiency
from telicjax.plots.frontiers import plot_frontier
from telicjax.plots.grids import plot_cell_labels, plot_policy
from telicjax.plots.telic_states import plot_descent, plot_setting_grid
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.frontier import frontier
from telicjax.relevance.relevant_information import relevant_information
from telicjax.studies.maps import MapConfig, load_world, navigation_tasks, world_dataset
from telicjax.studies.study import Count, Positive, Probability, Run
from telicjax.telic.arrival import arrival_experiences
from telicjax.telic.finite import FiniteExperiences
from telicjax.telic.learning import learn_policy
from telicjax.telic.projection import project
from telicjax.telic.representation import Representation
from telicjax.worlds.grid import GridWorld
from telicjax.worlds.tasks import TaskFamily

_LEAST_GOALS = 12
Sensitivity = Annotated[float, msgspec.Meta(ge=1e-4, le=1)]


class Config(MapConfig, frozen=True, kw_only=True):
    max_pairs: Count
    betas: Annotated[list[Positive], msgspec.Meta(min_length=1)]
    alpha: Probability
    max_clusters: Annotated[int, msgspec.Meta(ge=2)]
    horizon: Annotated[int, msgspec.Meta(ge=0, le=100_000)]
    epsilons: Annotated[list[Sensitivity], msgspec.Meta(min_length=1)]
    learning_epsilon: Sensitivity
    learning_rate: Annotated[float, msgspec.Meta(gt=0, le=1e6)]
    learning_steps: Annotated[int, msgspec.Meta(ge=1, le=10**7)]


def compute(config: Config, run: Run) -> xr.Dataset:
    world = load_world(config)
    tasks = _tasks(world, config.max_pairs, run)
    horizon = config.horizon or world.diameter
    run.say("1/4 the information-utility frontier")
    curve = _frontier(config, tasks, horizon, run)
    run.say("2/4 goal clusters")
    clusters = _clusters(config, world, run)
    run.say("3/4 the beta × epsilon grid")
    grid = _grid(config, curve, run)
    run.say("4/4 descending the telic distance")
    learned = _learn(config, tasks, horizon, run)
    parts = [world_dataset(config, world, tasks), curve, clusters, grid, learned]
    return xr.merge(parts, join="exact", compat="identical").assign(horizon=horizon, alpha=config.alpha)


def _frontier(config: Config, tasks: TaskFamily, horizon: int, run: Run) -> xr.Dataset:
    def along(beta: Array) -> dict[str, Array]:
        found = frontier(tasks, beta, alpha=config.alpha, key=run.key)
        chance = jax.lax.map(
            lambda policy: arrival_experiences(policy, tasks, horizon).probs[1], found.policy
        )
        names = ("state_information", "goal_information", "information", "utility", "status")
        return {name: getattr(found, name) for name in names} | {"arrival": chance}

    curve = run.sweep("frontier", along, {"beta": np.unique(config.betas)}, whole="beta")
    return curve.drop_vars("converged").rename(status="frontier_status")


def _tasks(world: GridWorld, pairs: int, run: Run) -> TaskFamily:
    return navigation_tasks(world, max(pairs // len(world.cells), _LEAST_GOALS), run)


def _clusters(config: Config, world: GridWorld, run: Run) -> xr.Dataset:
    tasks = _tasks(world, 10 * config.max_pairs, run)
    optimal = relevant_information(tasks, beta=math.inf)
    sizes = list(range(2, min(config.max_clusters, tasks.n_goals) + 1))
    found = efficiency_curve(optimal.policy, tasks, sizes, key=run.key)
    variables = {
        name: ("n_clusters", getattr(found, name)) for name in ("relevance", "complexity", "efficiency")
    }
    variables |= {
        "labels": (("n_clusters", "clustered_goal"), found.labels),
        "cluster_status": ("n_clusters", jnp.maximum(found.status, optimal.status)),
        "natural": ((), found.natural),
    }
    return xr.Dataset(
        jax.device_get(variables), {"n_clusters": sizes, "clustered_goal": np.asarray(tasks.goals)}
    )


def _grid(config: Config, curve: xr.Dataset, run: Run) -> xr.Dataset:
    chances, most_states = jnp.asarray(curve.arrival.values), math.ceil(1 / min(config.epsilons))

    def at(row: Array, epsilon: Array) -> dict[str, Array]:
        bins = Representation.bins(epsilon, max_states=most_states)
        outcomes = FiniteExperiences(safe_log(jnp.stack([1 - chances[row], chances[row]])), jnp.arange(2))
        nearest = project(outcomes, bins.best)
        state = bins.index(chances[row])
        return {
            "telic_state": state,
            "best_state": bins.n_states - 1,
            "distance": nearest.distance,
            "status": nearest.status,
        }

    grid = run.sweep("grid", at, {"row": np.arange(len(chances)), "epsilon": np.unique(config.epsilons)})
    grid = grid.rename(row="beta", status="grid_status").assign_coords(beta=curve.beta.values)
    return grid.drop_vars("converged").assign(best_state=grid.best_state.isel(beta=0, drop=True))


def _learn(config: Config, tasks: TaskFamily, horizon: int, run: Run) -> xr.Dataset:
    learned = learn_policy(
        eqx.Partial(arrival_experiences, tasks=tasks, horizon=horizon),
        TabularPolicy.uniform(*tasks.allowed.shape),
        Representation.bins(config.learning_epsilon).best,
        # Each gradient carries its weight p(g, s), which Adam's usual floor would swamp on a large map.
        optax.adam(config.learning_rate, eps=1e-12),
        steps=config.learning_steps,
    )
    run.policies["learned"] = learned.policy
    variables = {
        "learning_distance": ("update", learned.distances[: int(learned.steps) + 1]),
        "learning_status": ((), learned.status),
        "learning_epsilon": ((), config.learning_epsilon),
        "learned_arrival": ((), arrival_experiences(learned.policy, tasks, horizon).probs[1]),
        "learned_example": (("state", "action"), learned.policy.probs[0]),
    }
    return xr.Dataset(jax.device_get(variables))


def tables(results: xr.Dataset) -> dict[str, pd.DataFrame]:
    def table(statuses: str, plain: list[str], nats: list[str]) -> pd.DataFrame:
        frame = results[[*plain, *nats, statuses]].to_dataframe()
        converted = {f"{name}_bits": bits(frame[name]) for name in nats}
        return frame[plain].assign(
            **converted, status=[Status(code).name.lower() for code in frame[statuses]]
        )

    return {
        "frontier": table(
            "frontier_status", ["utility", "arrival"], ["goal_information", "state_information"]
        ),
        "clusters": table("cluster_status", ["efficiency"], ["relevance", "complexity"]),
        "grid": table("grid_status", ["telic_state", "best_state"], ["distance"]),
        "goals": results.labels.sel(n_clusters=results.natural, drop=True).to_dataframe("cluster"),
        "learning": bits(results.learning_distance).to_dataframe("distance_bits"),
    }


def figures(results: xr.Dataset) -> dict[str, Figure]:
    drawn = {
        name: Figure((11, 4.4), layout="constrained") for name in ("frontier", "clusters", "grid", "learning")
    }
    (curve, arrival), (efficiency, rooms), (states, distances), (descent, arrows) = (
        figure.subplots(1, 2) for figure in drawn.values()
    )
    plot_frontier(curve, results.information, results.utility, results.frontier_status == 0)
    curve.set(ylabel="utility: minus the steps to the goal", title=f"Alpha {float(results.alpha):g}")
    arrival.plot(bits(results.information), results.arrival, "o-", markersize=3)
    arrival.set(
        xlabel=curve.get_xlabel(), ylabel=f"probability of arriving within {int(results.horizon)} steps"
    )

    plot_efficiency(efficiency, results.n_clusters, results.efficiency, natural=int(results.natural))
    plot_cell_labels(
        rooms, results.grid, results.labels.sel(n_clusters=results.natural), results.clustered_goal
    )
    rooms.set_title(f"Goals in {int(results.natural)} clusters")

    below = results.best_state - results.telic_state
    plot_setting_grid(states, below.transpose("epsilon", "beta"), text="{:.0f}")
    states.set_title("Telic states between the policy's and the best")
    plot_setting_grid(distances, bits(results.distance).transpose("epsilon", "beta"), text="{:.2f}")
    distances.set_title("Telic distance to the best state (bits)")

    plot_descent(descent, results.learning_distance)
    plot_policy(arrows, results.grid, results.learned_example, goal=int(results.goal[0]))
    arrows.set_title("The learned policy for one goal")
    return drawn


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
    statuses = {
        part: results[f"{part}_status"].values for part in ("frontier", "cluster", "grid", "learning")
    }
    failed = [
        f"{np.count_nonzero(codes)} of {codes.size} {part} solves"
        for part, codes in statuses.items()
        if codes.any()
    ]
    return [*lines, f"Not converged: {', '.join(failed)}." if failed else "Every solve converged."]
