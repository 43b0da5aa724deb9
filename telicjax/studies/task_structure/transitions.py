"""New and old goal information in every cell of one map, and the subgoals at its peaks."""

from typing import Annotated

import jax
import msgspec
import numpy as np
import pandas as pd
import xarray as xr

from telicjax.core.status import Status
from telicjax.plots.grids import state_cells
from telicjax.plots.transitions import plot_transitions
from telicjax.relevance.goal_transitions import goal_transitions, subgoals
from telicjax.relevance.relevant_information import relevant_information
from telicjax.relevance.transitions.posterior_walk import GROUPS
from telicjax.studies.runtime.display import Figures, Tables, along, map_panels, table_of
from telicjax.studies.runtime.maps import MapConfig, load_world, navigation_tasks, world_dataset
from telicjax.studies.runtime.sizing import affordable_goals
from telicjax.studies.runtime.study import Count, NonNegative, Probability, Run

_ESTIMATES = ["new", "new_error", "old", "old_error"]


class Config(MapConfig, frozen=True, kw_only=True):
    """See configs/transitions.toml."""

    max_pairs: Count
    beta: NonNegative
    alpha: Probability
    episodes: Annotated[int, msgspec.Meta(ge=GROUPS, le=10**8)]
    subgoals: Count


def compute(config: Config, run: Run) -> xr.Dataset:
    """The estimates for each state, and the subgoals."""
    world = load_world(config)
    goals = affordable_goals(world, config.max_pairs, 8, finite_beta=config.beta < np.inf)
    tasks = navigation_tasks(world, goals, run)
    run.say("finding the policy")
    solution = relevant_information(tasks, beta=config.beta, alpha=config.alpha)
    run.say(f"following {config.episodes:,} episodes")
    key = jax.random.fold_in(run.key, 1)
    found = goal_transitions(solution.policy, tasks, key=key, episodes=config.episodes)
    return world_dataset(config, world, tasks).assign(
        **along("state", found, *_ESTIMATES, "visits"),
        subgoals=("rank", np.asarray(subgoals(found, tasks, min(config.subgoals, len(world.cells))))),
        decisions=int(found.steps),
        status=max(int(solution.status), int(found.status)),
    )


def tables(results: xr.Dataset) -> Tables:
    """Every state's estimates, and the subgoals' alone."""
    cells = pd.DataFrame(state_cells(results.grid), columns=["row", "column"]).rename_axis("state")
    table = cells.join(table_of(results, *(f"{name}_bits" for name in _ESTIMATES), "visits"))
    return {"subgoals": table.iloc[results.subgoals.values], "transitions": table}


def figures(results: xr.Dataset) -> Figures:
    """New and old information on the map."""
    figure, axes = map_panels(results, 1, 2)
    figure.set_size_inches(1.7 * figure.get_figwidth(), 1.4 * figure.get_figheight())
    plot_transitions(axes[0, 0], results.grid.values, results.new.values, results.subgoals.values)
    plot_transitions(axes[0, 1], results.grid.values, results.old.values)
    axes[0, 0].set_title("New goal information (× marks a subgoal)")
    axes[0, 1].set_title("Old goal information")
    return {"transitions": figure}


def summary(results: xr.Dataset) -> list[str]:
    """Where each kind of information peaks."""
    table, lines = tables(results)["transitions"], [str(results.world.item())]
    if results.status != Status.CONVERGED:
        return [*lines, f"The run failed: {Status(int(results.status)).name.lower().replace('_', ' ')}."]
    for kind in ("new", "old"):
        peak = table.iloc[table[f"{kind}_bits"].argmax()]
        lines.append(
            f"{kind.capitalize()} information peaks at {peak[f'{kind}_bits']:.3f} "
            f"± {peak[f'{kind}_error_bits']:.3f} bit in row {peak['row']:.0f}, column {peak['column']:.0f}; "
            f"the median cell has {table[f'{kind}_bits'].median():.3f}."
        )
    decisions, missed = int(results.decisions), int(np.isinf(results.new_error).sum())
    return [*lines, f"{decisions:,} decisions were sampled; {missed:,} cells had too few for an error."]
