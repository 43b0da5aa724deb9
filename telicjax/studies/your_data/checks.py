"""What studies of learners share: the task that was run, predicted curves, and latents in the user's rows."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import msgspec
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from matplotlib.figure import Figure

from telicjax.behavior.checks.latents import trial_latents
from telicjax.behavior.checks.predictions import predictive_curves
from telicjax.behavior.learners.models import AbstractLearner
from telicjax.behavior.learners.simulation import range_of_payoffs
from telicjax.io.tables.cells import refuse
from telicjax.io.tables.delimited import find_columns
from telicjax.io.tables.labels import encode, show
from telicjax.io.text import naming
from telicjax.plots.behavior import legend
from telicjax.plots.learners import plot_predictive_curves
from telicjax.studies.runtime.display import panels
from telicjax.studies.runtime.study import Whole
from telicjax.studies.your_data.trials import ChoiceConfig, label_names
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.trial_table import TrialTable

_POINTS = 25
# Chances that miss the number of wins by this many standard deviations are not those of the task.
_IMPLAUSIBLE = 6
_MEASURES = {"reward": "mean reward", "best": "share of best choices", "repeat": "share of repeats"}


class TaskConfig(ChoiceConfig, frozen=True, kw_only=True):
    """A table of choices, and what it says of the actions that were not chosen."""

    payoffs: list[str] = msgspec.field(default_factory=list)
    win_probs: list[str] = msgspec.field(default_factory=list)
    correct: str = ""
    reward_range: list[float] = msgspec.field(default_factory=list)
    window: Whole = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.payoffs, self.win_probs, self.correct))) > 1:
            raise ValueError("give only one of the settings payoffs, win_probs and correct")
        if len(self.reward_range) not in (0, 2):
            raise ValueError("the setting reward_range must be the least and the greatest reward")


def load_task(config: TaskConfig, table: TrialTable) -> tuple[dict[str, Any], str]:
    """The `reward_range` and any schedule, as options of `replay_task`, and a sentence about them."""
    episodes, given = table.episodes, config.reward_range or None
    if not (config.payoffs or config.win_probs or config.correct):
        guess = "an action that the subject did not choose pays as on one of its nearest pulls"
        return {
            "reward_range": given
        }, f"In simulations, {guess}; set payoffs, win_probs or correct if known."
    mask, rewards = np.asarray(episodes.mask), np.asarray(episodes.rewards)
    chosen = np.asarray(episodes.actions)[..., None] == np.arange(episodes.count("action"))
    if config.payoffs:
        payoffs, columns = _by_action(table, "payoffs", config.payoffs)
        wrong = ~np.isclose(payoffs[chosen], rewards[mask], 1e-5, 0)
        with naming(config.data):
            message = f"the reward is not the chosen action's payoff, with {columns}"
            refuse(_answered(table, config.reward), wrong, config.reward, message)
        ends = given or range_of_payoffs(payoffs.astype(rewards.dtype), episodes)
        return {"reward_range": ends, "payoffs": payoffs}, f"Simulations pay {columns}."
    ends = given or [min(rewards[mask]), max(rewards[mask])]
    wins = rewards[mask] == rewards.dtype.type(ends[1])
    if ends[0] == ends[1] or not np.all(wins | (rewards[mask] == rewards.dtype.type(ends[0]))):
        raise ValueError("win_probs and correct need just two rewards, a loss and a win; else give payoffs")
    odds, words = (
        _by_correct(config, table, chosen, wins)
        if config.correct
        else _by_chance(config, table, chosen, wins)
    )
    return {"reward_range": ends, "win_probs": odds}, words


def _answered(table: TrialTable, column: str) -> pd.DataFrame:
    """The column's cells on the answered trials."""
    position = find_columns(list(table.cells.columns), [column])
    return table.cells.iloc[table.rows[np.asarray(table.episodes.mask)], position].set_axis([column], axis=1)


def _by_action(table: TrialTable, setting: str, columns: list[str]) -> tuple[Float[np.ndarray, "E T A"], str]:
    actions = table.episodes.labels.action or ()
    if len(columns) != len(actions):
        raise ValueError(f"{setting} must name a column for each action, in the order {show(actions)}")
    pairs = ", ".join(
        f"{column!r} for action {action!r}" for column, action in zip(columns, actions, strict=True)
    )
    return np.stack([table.trial_numbers(column) for column in columns], -1), pairs


def _by_chance(config: TaskConfig, table: TrialTable, chosen: np.ndarray, wins: np.ndarray) -> tuple:
    odds, columns = _by_action(table, "win_probs", config.win_probs)
    with naming(config.data):
        for column, own in zip(config.win_probs, odds[chosen.any(-1)].T, strict=True):
            refuse(_answered(table, column), (own < 0) | (own > 1), column, "a chance must be from 0 to 1")
    due = odds[chosen]
    if abs(wins.sum() - due.sum()) > _IMPLAUSIBLE * np.sqrt(np.sum(due * (1 - due)) + 1):
        raise ValueError(
            f"win_probs, with {columns}, would give about {due.sum():,.0f} wins, but the table has "
            f"{wins.sum():,}; check the order of the columns"
        )
    return odds, f"Simulations win with the chances in {columns}."


def _by_correct(config: TaskConfig, table: TrialTable, chosen: np.ndarray, wins: np.ndarray) -> tuple:
    """Right and wrong choices win as often as they did, which covers feedback that sometimes misleads."""
    with naming(config.data):
        cells = _answered(table, config.correct)
        codes = encode(cells, config.correct, labels=table.episodes.labels.action)[0]
        refuse(cells, codes < 0, config.correct, "the cell is blank, but the trial was answered")
    right = np.zeros_like(chosen)
    right[chosen.any(-1)] = codes[:, None] == np.arange(chosen.shape[-1])
    hits = right[chosen]
    if hits.all() or not hits.any() or wins[hits].mean() <= wins[~hits].mean():
        raise ValueError(
            f"correct must name the column of the action that pays best, but choosing the one in "
            f"{config.correct!r} does not win more often than choosing another"
        )
    high, low = wins[hits].mean(), wins[~hits].mean()
    words = (
        f"In simulations the action in {config.correct!r} wins {high:.0%} of trials, and others {low:.0%}."
    )
    return np.where(right, high, low), words


def curve_results(
    models: Mapping[str, AbstractLearner],
    episodes: Episodes,
    task: Mapping[str, Any],
    window: int,
    key: jax.Array,
) -> xr.Dataset:
    """Every model's `predictive_curves`, by presentation if there are states. Window 0 is automatic."""
    states, mask = np.asarray(episodes.states), np.asarray(episodes.mask)
    count = episodes.count("state")
    steps = np.bincount(np.nonzero(mask)[0] * count + states[mask]).max() if count > 1 else mask.shape[1]
    options = {"window": window or -(-int(steps) // _POINTS), "by_presentation": count > 1, **task}
    parts = {
        name: predictive_curves(one, episodes, key=key, **options).table() for name, one in models.items()
    }
    table = pd.concat(parts, names=["model"]).reset_index(level=0).astype({"condition": str})
    columns = {f"curve_{name}": ("point", np.array(column.tolist())) for name, column in table.items()}
    return xr.Dataset(columns | {"by_presentation": count > 1})


def curve_table(results: xr.Dataset) -> pd.DataFrame:
    """The points that `curve_results` stored."""
    names = [str(name) for name in results.data_vars if str(name).startswith("curve_")]
    return pd.DataFrame({name.removeprefix("curve_"): results[name].values for name in names})


def curve_figure(results: xr.Dataset) -> Figure:
    """A column for each model, and a row for each of the main measures."""
    table = curve_table(results)
    models, known = table["model"].unique(), table["measure"].unique().tolist()
    measures = [name for name in _MEASURES if name in known]
    if not results["by_presentation"]:
        measures.append([name for name in known if name.startswith("chose")][-1])
    size = (max(6.5, 2.4 * len(models) + 0.6), 2.2 * len(measures) + 0.8)
    figure, axes = panels(size, len(measures), len(models), squeeze=False, sharex=True, sharey="row")
    for model, column in zip(models, axes.T, strict=True):
        column[0].set_title(model, size="medium", parse_math=False)
        for measure, ax in zip(measures, column, strict=True):
            plot_predictive_curves(ax, table.loc[table["model"] == model], measure)
            ax.set_ylabel(_MEASURES.get(measure, measure), parse_math=False)
            ax.set_xlabel("presentation of a state" if results["by_presentation"] else "trial")
            ax.label_outer()
    if 1 < len(table["condition"].unique()) <= 8:
        legend(axes[0, -1], "condition")
    figure.suptitle("Subjects (dots), and the 95% band of each learner playing their task")
    return figure


def latent_results(
    models: Mapping[str, AbstractLearner], table: TrialTable, reward_range: Any = None
) -> xr.Dataset:
    """Every model's `trial_latents` by row, with the table's cells, so that a report needs no other file."""
    episodes, columns = table.episodes, {}
    for model, learner in models.items():
        for name, values in trial_latents(learner, episodes, reward_range=reward_range).items():
            values = np.asarray(values)
            suffixes = (
                [f"_{action}" for action in label_names(episodes, "action")] if values.ndim > 2 else [""]
            )
            for suffix, column in zip(suffixes, np.moveaxis(np.atleast_3d(values), 2, 0), strict=True):
                title = f"{model.replace('-', '_')}_{name}{suffix}"
                while title in columns or title in table.cells.columns:
                    title += "_new"
                columns[title] = column
    latents = table.with_columns(columns).iloc[:, table.cells.shape[1] :].to_numpy()
    cells = json.dumps([list(table.cells.columns), *table.cells.to_numpy(object).tolist()])
    packed = np.frombuffer(zlib.compress(cells.encode()), np.uint8)
    return xr.Dataset(
        {"latent": (("row", "quantity"), latents), "cells": ("byte", packed)}, {"quantity": list(columns)}
    )


def latent_table(results: xr.Dataset) -> pd.DataFrame:
    """The user's table, followed by what `latent_results` stored."""
    header, *rows = json.loads(zlib.decompress(results["cells"].values.tobytes()))
    latents = pd.DataFrame(results["latent"].values, columns=results["quantity"].values)
    return pd.concat([pd.DataFrame(rows, columns=header), latents], axis=1)
