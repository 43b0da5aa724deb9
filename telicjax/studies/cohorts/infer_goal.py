"""Which places were subjects heading for, given their paths through a maze or a graph, and at what cost?"""

from pathlib import Path
from typing import Annotated

import jax
import msgspec
import numpy as np
import pandas as pd
import xarray as xr

from telicjax.behavior.cohorts.estimates import CohortEstimates
from telicjax.behavior.goals.inference import infer_goal
from telicjax.behavior.goals.policies import goal_policy, policy_log_probs
from telicjax.io.maps import Cell
from telicjax.io.tables.labels import show
from telicjax.plots.cohorts import plot_state_weights
from telicjax.plots.grids import plot_cell_values
from telicjax.policies.rollouts import rollout
from telicjax.policies.tabular import TabularPolicy
from telicjax.studies.cohorts.comparisons import (
    cohort_figures,
    cohort_lines,
    cohort_of,
    cohort_tables,
    estimates_of,
)
from telicjax.studies.cohorts.paths import Maze, PathConfig, layout_column, load_maze, load_paths, path_hint
from telicjax.studies.runtime.display import Figures, Tables, panels, status_names
from telicjax.studies.runtime.study import Count, Run
from telicjax.studies.your_data.trials import Label, by_subject, describe
from telicjax.worlds.episodes import Episodes

_TITLES = {
    "cost_bits": "cost of the goal (bits a move)",
    "held_out_bits": "held-out gain (bits a move)",
    "target_weight": "weight of the target (nats a visit)",
}
_WEIGHT = "weight (nats a visit)"
# The most rows and columns of a figure of goals.
_MOST_PANELS = 6


class Config(PathConfig, frozen=True, kw_only=True):
    until: list[Label]
    discount: Annotated[float, msgspec.Meta(ge=0, lt=1)]
    regularization: Annotated[float, msgspec.Meta(ge=0, le=1e6)]
    simulated: tuple[Count, Count, Count]
    target: list[Label] | msgspec.UnsetType = msgspec.UNSET
    pooled: bool | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        if self.data and not self.map:
            raise ValueError("data needs the map or the graph that its states are in; give --map FILE")
        super().__post_init__()


def simulate(config: Config, maze: Maze, key: jax.Array) -> tuple[Episodes, np.ndarray]:
    """Paths toward a reward on one random state, which in a grid falls off around it; and that reward."""
    (subjects, paths, steps), random = config.simulated, np.random.default_rng(config.seed)
    if maze.free is None:
        rewards = 1.0 * (np.arange(len(maze.states)) == random.integers(len(maze.states)))
    else:
        offsets = np.argwhere(np.ones_like(maze.free[0])) - random.choice(np.argwhere(maze.free[0]))
        rewards = np.exp(-np.sum(offsets**2, axis=1) / 4)
    env = maze.layouts[0]
    policy = goal_policy(rewards, env, discount=config.discount, default_policy=maze.default_policy)
    states = rollout(policy, env, steps, key=key, n_samples=subjects * paths).to_episodes().states
    return Episodes(states, subject=np.arange(subjects * paths) // paths + 1), rewards


def _first_layout(maze: Maze) -> Maze:
    default = maze.default_policy and TabularPolicy(maze.default_policy.logits[0])
    free = None if maze.free is None else maze.free[:1]
    return maze._replace(layouts=maze.layouts[:1], default_policy=default, free=free)


def _held_out(episodes: Episodes, maze: Maze, options: dict) -> tuple[np.ndarray, int]:
    """Each path's log-likelihood by a fit to the other half of the subjects, and how many of those failed."""
    half = np.asarray(episodes.subject if episodes.n_subjects > 1 else np.arange(len(episodes))) % 2
    steps, held_out, failures = np.asarray(episodes.mask).sum(1), np.full(len(episodes), np.nan), 0
    for side in (0, 1) if steps[half == 0].any() and steps[half == 1].any() else ():
        other = infer_goal(episodes.select(half != side), maze.layouts, **options)
        scores = np.sum(policy_log_probs(other.policy, episodes, maze.layouts), 1)
        held_out[half == side], failures = scores[half == side], failures + (not other.converged)
    return held_out, failures


def compute(config: Config, run: Run) -> xr.Dataset:
    maze, maps = load_maze(config), {}
    table = load_paths(config, maze) if config.data else None
    ends, targets = maze.codes(config.until, "until"), maze.codes(config.target or config.until, "target")
    if table is not None:
        table.episodes, source = table.episodes.until(ends), Path(config.data).name
        compared = config.condition not in ("", layout_column(config, maze))
        cohort = cohort_of(config, table, condition=config.condition if compared else None)
    else:
        maze, source = _first_layout(maze), "SIMULATED paths (set data=FILE for your own)"
        episodes, maps["simulated"] = simulate(config, maze, run.key)
        cohort = cohort_of(config, episodes.until(ends))
    episodes, default = cohort.episodes, maze.default_policy
    try:
        walk = default or TabularPolicy.uniform(*maze.layouts[0].legal.shape)
        guessed = policy_log_probs(walk, episodes, maze.layouts)
    except ValueError as error:
        raise ValueError(f"{error}; {path_hint(maze)}") from None

    run.say("inferring the goal from all paths, then from each half to score the other")
    options: dict = config.pick("discount", "regularization") | {"default_policy": default}
    fit, (held_out, failures) = (
        infer_goal(episodes, maze.layouts, **options),
        _held_out(episodes, maze, options),
    )
    run.say(f"inferring the goal of each {'group' if config.pooled else 'subject'}")
    estimates = cohort.infer_goal(maze.layouts, **options, pooled=bool(config.pooled))
    chosen = "" if len(targets) else ", the heaviest; since the data chose it, its weight errs high"
    targets = targets if len(targets) else np.argmax(np.asarray(fit.weights), keepdims=True)
    estimates = estimates.assign(target_weight=estimates.values("weights")[..., targets].mean(-1))

    results = by_subject(episodes, describe(episodes, source, "moves") + maze.remark).assign(
        estimates.dataset.variables
    )
    results["feature"], states = list(map(str, maze.states)), np.asarray(episodes.states)
    scores = {"steps": np.sum(episodes.mask, 1), "held_out": held_out, "random_walk": np.sum(guessed, 1)}
    for name, values in scores.items():
        results[name] = "subject", np.bincount(episodes.subject, values)
    maps |= {"weight": fit.weights, "visits": np.bincount(states[states >= 0], minlength=len(maze.states))}
    if maze.free is None:
        results = results.assign({name: ("feature", np.asarray(values)) for name, values in maps.items()})
    else:
        maps["grid"] = np.where(maze.free.any(0), Cell.FREE, Cell.WALL).astype(np.int8)
        results["row"], results["column"] = (np.arange(size) + config.origin for size in maze.free.shape[1:])
        for name, values in maps.items():
            results[name] = ("row", "column"), np.reshape(values, maze.free.shape[1:])
    return results.assign(
        log_likelihood=float(fit.log_likelihood),
        status=status_names(fit.status)[0],
        held_out_failures=failures,
        target=f"The target is {show([maze.states[state] for state in targets])}{chosen}.",
    )


def _weights(results: xr.Dataset) -> pd.DataFrame:
    names = [name for name in ("weight", "simulated", "visits", "grid") if name in results]
    if "grid" in results:
        states = results[names].to_dataframe(["row", "column"]).reset_index()
        states.insert(0, "cell", states.index + results["row"].values[0])
        states = states.loc[states.pop("grid") != Cell.WALL]
    else:
        states = results[names].to_dataframe().rename_axis("state").reset_index()
    return states.sort_values("weight", ascending=False, kind="stable").reset_index(drop=True)


def tables(results: xr.Dataset) -> Tables:
    subjects = results[["steps", "dropped", "held_out", "random_walk"]].to_dataframe().astype({"steps": int})
    scores = {name: f"{name}_log_likelihood" for name in ("held_out", "random_walk")}
    found = cohort_tables(results) | {
        "weights": _weights(results),
        "subjects": subjects.rename(columns=scores),
    }
    if estimates := estimates_of(results):
        if "grid" in results:
            estimates = CohortEstimates(results.isel(feature=results["grid"].values.ravel() != Cell.WALL))
        by_state = {"weight_means": estimates.means, "weight_differences": estimates.differences}
        for name, make in (by_state | {"subject_weights": estimates.subjects}).items():
            if len(table := make("weights").drop(columns="measure", errors="ignore")):
                found[name] = table.rename(columns={"feature": "state", "weights": "weight"})
    return found


def _signed(values: np.ndarray) -> dict:
    reach = np.nanmax(np.abs(values), initial=0)
    return {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}


def _goals_apart(results: xr.Dataset, estimates: CohortEstimates) -> Figures:
    """Each group's mean goal, in each period or else each condition."""
    factor = "period" if len(estimates.labels("period")) > 1 else "condition"
    groups, labels = estimates.labels("group"), estimates.labels(factor)
    picks = np.linspace(0, len(labels) - 1, min(len(labels), _MOST_PANELS)).round().astype(int)
    titles = {labels[i]: f"{factor} {labels[i]}" if len(labels) > 1 else "" for i in picks}
    if "grid" not in results:
        heaviest = np.argsort(-results["weight"].values, stable=True)[:15]
        size = 2 + 2.6 * len(titles), 1.5 + len(heaviest) * (0.15 + 0.07 * len(groups))
        figure, axes = panels(size, 1, len(titles), squeeze=False, sharex=True, sharey=True)
        for ax, (label, title) in zip(axes.flat, titles.items(), strict=True):
            plot_state_weights(ax, estimates, heaviest, legend=ax is axes.flat[-1], **{factor: label})
            ax.set_title(title, parse_math=False)
        figure.suptitle("The heaviest states, with 95% intervals")
        return {"goal": figure}
    if len(groups) == len(labels) == 1:
        return {}
    groups, grid = groups[:_MOST_PANELS], results["grid"].values
    means = [[estimates.interval("weights", group=g, **{factor: t}).mean for t in titles] for g in groups]
    means = np.array(means)[..., grid.ravel() != Cell.WALL]
    figure, axes = panels((2.3 * len(titles) + 1, 2.5 * len(groups)), len(groups), len(titles), squeeze=False)
    for (i, j), ax in np.ndenumerate(axes):
        plot_cell_values(ax, grid, means[i, j], **_signed(means))
        parts = groups[i] if len(groups) > 1 else "", list(titles.values())[j]
        ax.set_title("\n".join(filter(None, parts)), fontsize=10, parse_math=False)
    figure.colorbar(axes[0, 0].images[-1], ax=axes, label=_WEIGHT, shrink=0.8)
    return {"goals_apart": figure}


def figures(results: xr.Dataset) -> Figures:
    estimates, found = estimates_of(results), {}
    if "grid" in results:
        titles = {"simulated": "Simulated goal", "visits": "Where subjects were", "weight": "Inferred goal"}
        titles = {name: title for name, title in titles.items() if name in results}
        (found["goal"], axes), grid = panels((4.2 * len(titles), 3.8), 1, len(titles)), results["grid"].values
        for ax, (name, title) in zip(axes, titles.items(), strict=True):
            values = results[name].values[grid != Cell.WALL]
            label, options = ("visits", {}) if name == "visits" else (_WEIGHT, _signed(values))
            plot_cell_values(ax, grid, values, label=label, **options)
            ax.set_title(title)
    return found | (_goals_apart(results, estimates) if estimates else {}) | cohort_figures(results, _TITLES)


def summary(results: xr.Dataset) -> list[str]:
    cells, steps = _weights(results), results["steps"].values.sum()
    best, held_out = cells.iloc[0], results["held_out"].values.sum() / steps
    if "grid" in results:
        place = f"cell {best['cell']:.0f} (row {best['row']:.0f}, column {best['column']:.0f})"
    else:
        place = f"state {best['state']}"
    lines = [
        results["source"].item(),
        f"The largest weight, {best['weight']:.2f}, is on {place}. "
        f"Status of the fit: {results['status'].item().replace('_', ' ')}.",
        f"Log-likelihood per move: {results['log_likelihood'].item() / steps:.3f} fitted, "
        + ("too few paths to hold any out" if np.isnan(held_out) else f"{held_out:.3f} held out")
        + f", {results['random_walk'].values.sum() / steps:.3f} for a random walk.",
    ]
    if failures := results["held_out_failures"].item():
        lines.append(f"{failures} of the two held-out fits did not converge.")
    if "simulated" in cells:
        correlation = np.corrcoef(cells["weight"], cells["simulated"])[0, 1]
        lines.append(f"Correlation with the simulated weights: {correlation:.2f}.")
    if "target" in results:
        lines.append(results["target"].item())
    return lines + cohort_lines(results, ["cost_bits", "target_weight"])
