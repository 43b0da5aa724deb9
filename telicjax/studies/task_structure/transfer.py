"""Learning unseen goals with options from subgoals and starting policies from clusters, against baselines."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array, PRNGKeyArray, PyTree

from telicjax.bottleneck.goals import cluster_goals
from telicjax.core.status import worst
from telicjax.mdp.optimal import optimal_values
from telicjax.plots.clusters import plot_learning_curve
from telicjax.plots.grids import plot_cell_values, state_cells
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.goal_transitions import goal_transitions, subgoals
from telicjax.relevance.relevant_information import relevant_information
from telicjax.studies.runtime.display import Figures, Tables, map_panels, panels, seed_margin, tally
from telicjax.studies.runtime.maps import MapConfig, load_world, open_states, world_dataset
from telicjax.studies.runtime.sizing import affordable_goals
from telicjax.studies.runtime.study import AtLeastTwo, Count, Probability, Run
from telicjax.transfer.centrality import betweenness
from telicjax.transfer.options import cluster_policies, subgoal_options
from telicjax.transfer.practice import learn_to_arrive
from telicjax.worlds.grid import GridWorld
from telicjax.worlds.tasks import TaskFamily

_RULES = ("random", "betweenness", "new information", "old information")
_CONDITIONS = ("none", *(f"{rule} subgoals" for rule in _RULES), "cluster policy", "nearest goal's policy")
_BASELINES = _CONDITIONS[:3]


class Config(MapConfig, frozen=True, kw_only=True):
    """See configs/transfer.toml."""

    seeds: AtLeastTwo
    unseen: Count
    max_pairs: Count
    subgoals: Count
    n_clusters: Count
    checkpoints: Count
    steps_between: Count
    rate: Probability
    discount: Probability
    exploration: Probability


def _structure(
    config: Config, world: GridWorld, seen: np.ndarray, unseen: np.ndarray, key: PRNGKeyArray
) -> dict:
    """What each condition takes from the seen goals to the unseen ones."""
    environment, keys = world.environment, jax.random.split(key, 3)
    tasks = TaskFamily.navigation(environment, seen)
    solution = relevant_information(tasks, beta=math.inf)
    transitions = goal_transitions(solution.policy, tasks, key=keys[0])
    central = jnp.asarray(betweenness(environment, seen), transitions.new.dtype)
    picks = [
        jax.random.choice(keys[1], open_states(world), (config.subgoals,), replace=False),
        subgoals(eqx.tree_at(lambda found: found.new, transitions, central), tasks, config.subgoals),
        *(subgoals(transitions, tasks, config.subgoals, by=by) for by in ("new", "old")),
    ]
    clusters = cluster_goals(solution.policy, tasks, config.n_clusters, key=keys[2])
    nearest = jnp.argmax(optimal_values(tasks).values[:, unseen], axis=0)
    shared = cluster_policies(solution.policy, tasks, clusters).log_probs[clusters.labels[nearest]]
    return {
        "goals": unseen,
        "subgoals": jnp.stack(picks),
        "options": _stack([subgoal_options(environment, states) for states in picks]),
        "starts": jnp.stack([jnp.zeros_like(shared), shared, solution.policy.log_probs[nearest]]),
        "status": worst(solution.status, transitions.status, clusters.status),
    }


def _stack(trees: list) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def compute(config: Config, run: Run) -> xr.Dataset:
    """Arrivals so far at each checkpoint, for each condition, seed and unseen goal."""
    world = load_world(config)
    cells = open_states(world)
    half = len(cells) // 2
    n_seen = min(half, affordable_goals(world, config.max_pairs, min(half, max(2, config.n_clusters))))
    limits = {"n_clusters": n_seen, "unseen": len(cells) - n_seen, "subgoals": len(cells)}
    if n_seen < 2:
        raise ValueError("the map needs at least four free cells")
    for name, limit in limits.items():
        if getattr(config, name) > limit:
            raise ValueError(f"{name} must be at most {limit} on this map, not {getattr(config, name)}")
    run.say(f"finding subgoals and clusters from {n_seen} goals, for {config.seeds} seeds")
    keys = jax.random.split(run.key, (config.seeds, 3))
    orders = [np.asarray(jax.random.permutation(key, cells)) for key in keys[:, 0]]
    splits = [(order[:n_seen], order[-config.unseen :]) for order in orders]
    found = _stack([_structure(config, world, *goals, keys[seed, 1]) for seed, goals in enumerate(splits)])
    schedule = config.pick("checkpoints", "steps_between", "rate", "discount", "exploration")

    def learn(condition: Array, seed: Array) -> dict[str, Array]:
        own = jax.tree.map(lambda leaf: leaf[seed], found)
        options = jax.tree.map(lambda leaf: leaf[jnp.clip(condition - 1, 0, len(_RULES) - 1)], own["options"])
        offered = options.initiation & (condition >= 1) & (condition <= len(_RULES))
        arrivals = learn_to_arrive(
            TaskFamily.navigation(world.environment, own["goals"]),
            key=keys[seed, 2],
            options=eqx.tree_at(lambda options: options.initiation, options, offered),
            start=TabularPolicy(own["starts"][jnp.maximum(condition - len(_RULES), 0)]),
            **schedule,
        )
        return {"arrivals": arrivals}

    axes = {"condition": np.arange(len(_CONDITIONS)), "seed": np.arange(config.seeds)}
    learned = run.sweep("learning", learn, axes, dims={"arrivals": ["unseen", "step"]})
    steps = config.steps_between * np.arange(1, config.checkpoints + 1)
    learned = learned.assign_coords(condition=list(_CONDITIONS), step=steps, rule=list(_RULES))
    picks, status = np.asarray(found["subgoals"]), np.asarray(found["status"])
    results = world_dataset(config, world).merge(learned)
    return results.assign(subgoals=(("seed", "rule", "rank"), picks), seen=n_seen, status=("seed", status))


def _interval(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """The mean over seeds and the half-width of its 95% interval. A seed's goals share their subgoals."""
    per_seed = values.mean("unseen")
    return per_seed.mean("seed"), seed_margin(per_seed)


def tables(results: xr.Dataset) -> Tables:
    """Total arrivals, and their differences from each baseline, paired by seed."""
    total = results.arrivals.isel(step=-1, drop=True)
    compared = {"arrivals": total} | {
        f"minus_{name.split()[0]}": total - total.sel(condition=name, drop=True) for name in _BASELINES
    }
    columns = {}
    for name, values in compared.items():
        columns[name], columns[f"{name}_margin"] = _interval(values)
    return {"transfer": pd.DataFrame(columns, results.condition.to_index())}


def figures(results: xr.Dataset) -> Figures:
    """The learning curves, and how often each cell is picked as a subgoal."""
    learning, ax = panels((8.5, 4.2))
    steps = results.step.values
    pace = results.arrivals.copy(data=1000 * np.diff(results.arrivals.values, prepend=0) / steps[0])
    for condition in results.condition.values:
        mean, margin = _interval(pace.sel(condition=condition))
        plot_learning_curve(ax, steps, mean.values, margin.values, label=condition)
    ax.set_ylabel("arrivals per 1,000 steps, with 95% intervals")
    learning.legend(loc="outside right center")
    maps, axes = map_panels(results, 2, 2)
    states = len(state_cells(results.grid))
    for ax, rule in zip(axes.flat, results.rule.values, strict=True):
        picked = np.bincount(results.subgoals.sel(rule=rule).values.ravel(), minlength=states)
        plot_cell_values(ax, results.grid.values, picked / results.sizes["seed"], vmin=0, vmax=1)
        ax.set_title(rule)
    maps.colorbar(axes[0, 0].images[-1], ax=axes, label="share of seeds that pick the cell", shrink=0.8)
    return {"learning": learning, "subgoals": maps}


def summary(results: xr.Dataset) -> list[str]:
    """Each condition against the three baselines."""
    lines = [
        f"{results.world.item()} Each of {results.sizes['seed']} seeds finds structure from "
        f"{int(results.seen)} goals and learns {results.sizes['unseen']} others. Arrivals in "
        f"{int(results.step[-1]):,} steps, with 95% intervals:"
    ]
    for condition, row in tables(results)["transfer"].iterrows():
        verdicts = ""
        for name in ("none", "random", "betweenness") if condition not in _BASELINES else ():
            gain, margin = map(float, row[[f"minus_{name}", f"minus_{name}_margin"]])
            verdict = "above" if gain > margin else "below" if gain < -margin else "level with"
            verdicts += f"; {verdict} {name}"
        arrivals = f"{row.arrivals:.0f} ± {row.arrivals_margin:.0f}"
        lines.append(f"{str(condition).capitalize()}: {arrivals}{verdicts}.")
    return [
        *lines,
        "The two starting policies are told which seen goal is nearest the new one; the others are not.",
        tally(results.status, "seeds' subgoals and clusters"),
    ]
