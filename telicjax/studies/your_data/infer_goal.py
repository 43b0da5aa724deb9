"""Which places were subjects heading for, given the paths that they took through a maze?"""

from pathlib import Path
from typing import Annotated, Literal

import jax
import msgspec
import numpy as np
import xarray as xr

from telicjax.behavior.goals.inference import infer_goal
from telicjax.behavior.goals.policies import goal_policy, policy_log_probs
from telicjax.io.maps import Cell, read_map, read_maps
from telicjax.io.tables.labels import encode
from telicjax.io.tables.missing import missing_codes
from telicjax.io.tables.trials import read_rows
from telicjax.io.text import naming
from telicjax.plots.grids import plot_cell_values
from telicjax.policies.rollouts import rollout
from telicjax.policies.tabular import TabularPolicy
from telicjax.studies.runtime.display import Figures, Tables, panels, status_names
from telicjax.studies.runtime.study import Count, File, Run
from telicjax.studies.your_data.trials import TableConfig, by_subject, describe, given_settings
from telicjax.worlds.environment import Environment
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.grid import GridWorld
from telicjax.worlds.layouts import grid_layouts


class Config(TableConfig, frozen=True, kw_only=True):
    map: File
    legend: dict[str, str]
    episode: str
    cell: str
    row: str
    column: str
    origin: Literal[0, 1]
    bump: bool
    until: list[int]
    discount: Annotated[float, msgspec.Meta(ge=0, lt=1)]
    regularization: Annotated[float, msgspec.Meta(ge=0, le=1e6)]
    simulated: tuple[Count, Count, Count]

    def __post_init__(self) -> None:
        if self.data and not self.map:
            raise ValueError("data needs the map that its cells are on; give --map FILE")
        if bool(self.row) != bool(self.column) or not (self.row or self.cell):
            raise ValueError("name the cell column, or both the row and column columns")


def load_grids(config: Config) -> np.ndarray:
    """The map or, with a condition column, each of the maps that empty lines separate."""
    if not config.map:
        return np.asarray(GridWorld.rooms(2, 2).grid)[None]
    if config.condition:
        return read_maps(config.map, config.legend)
    return read_map(config.map, config.legend)[None]


def load_paths(config: Config, shape: tuple[int, ...]) -> Episodes:
    """The table's paths, with state `row · columns + column` whichever way it gives positions."""
    columns = given_settings(config, "subject", "condition", "episode", "trial")
    cells = range(config.origin, config.origin + shape[0] * shape[1])
    options: dict = dict(columns, **given_settings(config, "where"), state_labels=cells)
    if not config.row:
        return Episodes.from_table(config.data, state=config.cell, missing=config.missing, **options)
    table, kept = read_rows(config.data, [*columns.values(), config.row, config.column], options.get("where"))
    missing = missing_codes(config.missing, {"state": config.row, "action": config.column})

    def place(name: str, role: str, size: int) -> np.ndarray:
        try:
            return encode(table.loc[kept], name, missing=missing[role], labels=cells[:size])[0]
        except ValueError as error:
            raise ValueError(f"{error}, or else check the settings row, column and origin") from None

    with naming(config.data):
        row, column = place(config.row, "state", shape[0]), place(config.column, "action", shape[1])
        cell = np.where((row < 0) | (column < 0), np.nan, row * shape[1] + column + config.origin)
        table.loc[kept, state := f"{config.row}, {config.column}"] = cell
        return Episodes.from_table(table, state=state, **options)


def simulate(
    config: Config, env: Environment, free: np.ndarray, key: jax.Array
) -> tuple[Episodes, np.ndarray]:
    """Paths toward a reward that falls off around one random cell, and that reward."""
    subjects, paths, steps = config.simulated
    centre = np.random.default_rng(config.seed).choice(np.argwhere(free))
    rewards = np.exp(-np.sum((np.argwhere(np.ones_like(free)) - centre) ** 2, axis=1) / 4)
    policy = goal_policy(rewards, env, discount=config.discount)
    rollouts = rollout(policy, env, steps, key=key, n_samples=subjects * paths)
    episodes = Episodes(rollouts.states, subject=np.arange(subjects * paths) // paths + 1)
    return episodes, rewards.reshape(free.shape)


def compute(config: Config, run: Run) -> xr.Dataset:
    free = load_grids(config) != Cell.WALL
    maps = {}
    if config.data:
        layouts, episodes = grid_layouts(free, bump=config.bump), load_paths(config, free.shape[1:])
        source = Path(config.data).name
        if len(free) > 1 and episodes.count("condition") != len(free):
            raise ValueError(
                f"the map file holds {len(free)} layouts, so the setting condition must name a column with "
                f"{len(free)} values, not {episodes.count('condition')}"
            )
    else:
        free = free[:1]
        layouts = grid_layouts(free, bump=config.bump)
        episodes, truth = simulate(config, layouts[0], free[0], run.key)
        source, maps["simulated"] = "SIMULATED paths (set data=FILE for your own)", truth
    ends = np.array(config.until, int) - config.origin
    if np.any((ends < 0) | (ends >= free[0].size)):
        raise ValueError(f"until must list cells from {config.origin} to {config.origin + free[0].size - 1}")
    episodes = episodes.until(ends)
    try:
        guessed = policy_log_probs(TabularPolicy.uniform(free[0].size, 4), episodes, layouts)
    except ValueError as error:
        raise ValueError(f"{error}; check the settings origin, row, column, episode and bump") from None

    run.say("inferring the goal from all paths, then from each half to score the other")
    options = config.pick("discount", "regularization")
    fit = infer_goal(episodes, layouts, **options)
    half = np.asarray(episodes.subject if episodes.n_subjects > 1 else np.arange(len(episodes))) % 2
    steps, held_out, failures = np.asarray(episodes.mask).sum(1), np.full(len(episodes), np.nan), 0
    for side in (0, 1) if steps[half == 0].any() and steps[half == 1].any() else ():
        other = infer_goal(episodes.select(half != side), layouts, **options)
        held_out[half == side] = np.sum(policy_log_probs(other.policy, episodes, layouts), 1)[half == side]
        failures += not other.converged
    states = np.asarray(episodes.states)
    scores = {"steps": steps, "held_out": held_out, "random_walk": np.sum(guessed, 1)}
    maps["grid"], maps["weight"] = np.where(free.any(0), Cell.FREE, Cell.WALL).astype(np.int8), fit.weights
    maps["visits"] = np.bincount(states[states >= 0], minlength=free[0].size)
    results = by_subject(episodes, describe(episodes, source, "moves"))
    results["row"], results["column"] = (np.arange(size) + config.origin for size in free.shape[1:])
    for name, values in scores.items():
        results[name] = "subject", np.bincount(episodes.subject, values)
    for name, values in maps.items():
        results[name] = ("row", "column"), np.reshape(values, free.shape[1:])
    status = status_names(fit.status)[0]
    return results.assign(log_likelihood=float(fit.log_likelihood), status=status, held_out_failures=failures)


def tables(results: xr.Dataset) -> Tables:
    names = [name for name in ("weight", "simulated", "visits", "grid") if name in results]
    cells = results[names].to_dataframe(["row", "column"]).reset_index()
    cells.insert(0, "cell", cells.index + results["row"].values[0])
    cells = cells.loc[cells.pop("grid") != Cell.WALL].sort_values("weight", ascending=False, kind="stable")
    subjects = results[["steps", "dropped", "held_out", "random_walk"]].to_dataframe().astype({"steps": int})
    scores = {name: f"{name}_log_likelihood" for name in ("held_out", "random_walk")}
    return {"weights": cells.reset_index(drop=True), "subjects": subjects.rename(columns=scores)}


def figures(results: xr.Dataset) -> Figures:
    titles = {"simulated": "Simulated goal", "visits": "Where subjects were", "weight": "Inferred goal"}
    titles = {name: title for name, title in titles.items() if name in results}
    (figure, axes), grid = panels((4.2 * len(titles), 3.8), 1, len(titles)), results["grid"].values
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        values = results[name].values[grid != Cell.WALL]
        signed = {"cmap": "RdBu_r", "vmin": -np.abs(values).max(), "vmax": np.abs(values).max()}
        label, options = ("visits", {}) if name == "visits" else ("weight (nats a visit)", signed)
        plot_cell_values(ax, grid, values, label=label, **options)
        ax.set_title(title)
    return {"goal": figure}


def summary(results: xr.Dataset) -> list[str]:
    cells, steps = tables(results)["weights"], results["steps"].values.sum()
    best, held_out = cells.iloc[0], results["held_out"].values.sum() / steps
    lines = [
        results["source"].item(),
        f"The largest weight, {best['weight']:.2f}, is on cell {best['cell']:.0f} (row {best['row']:.0f}, "
        f"column {best['column']:.0f}). Status of the fit: {results['status'].item().replace('_', ' ')}.",
        f"Log-likelihood per move: {results['log_likelihood'].item() / steps:.3f} fitted, "
        + ("too few paths to hold any out" if np.isnan(held_out) else f"{held_out:.3f} held out")
        + f", {results['random_walk'].values.sum() / steps:.3f} for a random walk.",
    ]
    if failures := results["held_out_failures"].item():
        lines.append(f"{failures} of the two held-out fits did not converge.")
    if "simulated" in cells:
        correlation = np.corrcoef(cells["weight"], cells["simulated"])[0, 1]
        lines.append(f"Correlation with the simulated weights: {correlation:.2f}.")
    return lines
