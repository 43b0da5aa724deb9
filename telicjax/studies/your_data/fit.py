"""Which trial-by-trial learner explains each subject's choices best, and how far can that be trusted?"""

from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pandas as pd
import xarray as xr

from telicjax.behavior.checks.confusion import recover_models
from telicjax.behavior.checks.precision import parameter_errors
from telicjax.behavior.learners.comparison import (
    LEARNERS,
    Comparison,
    Recovery,
    compare_models,
    playable,
    recover_parameters,
)
from telicjax.behavior.learners.likelihood import task_size
from telicjax.behavior.learners.models import AbstractLearner, TelicLearner
from telicjax.behavior.learners.simulation import simulate_choices
from telicjax.behavior.learners.traced import as_traced
from telicjax.behavior.measures.estimates import Interval, bootstrap_interval
from telicjax.studies.runtime.study import Count, Run, Source
from telicjax.studies.runtime.user_code import names_code
from telicjax.studies.your_data.checks import TaskConfig, curve_results, latent_results, load_task
from telicjax.studies.your_data.fit_report import SCORES, figures, summary, tables
from telicjax.studies.your_data.learners import learner_name, load_learner
from telicjax.studies.your_data.trials import by_subject, describe, load_table
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.trial_table import TrialTable

__all__ = ["Config", "compute", "figures", "summary", "tables"]


class Config(TaskConfig, frozen=True, kw_only=True):
    models: list[str]
    learner: Source
    starts: Annotated[int, msgspec.Meta(ge=0, le=1000)]
    folds: Annotated[int, msgspec.Meta(ge=2, le=100)]
    forward: bool
    confusion: bool
    latents: bool
    simulated: tuple[Count, Count, Count]

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := [name for name in self.models if name not in LEARNERS]:
            raise ValueError(
                f"models names {unknown[0]!r}, but the choices are {', '.join(LEARNERS)}; "
                "give your own as learner=FILE.py:CLASS"
            )
        if self.learner and not names_code(self.learner):
            raise ValueError(
                f"learner must be FILE.py:CLASS, not {self.learner!r}; built-in ones go in models"
            )
        if not self.models and not self.learner:
            raise ValueError("give at least one of models, or a learner")


def load_models(config: Config) -> dict[str, AbstractLearner]:
    """The built-in learners that were asked for, then each of the user's."""
    path, _, classes = config.learner.rpartition(":")
    own = [f"{path}:{name.strip()}" for name in classes.split(",")] if config.learner else []
    if clash := set(config.models) & set(map(learner_name, own)):
        raise ValueError(f"your learner {clash.pop()!r} has the name of one in models; rename it")
    return {learner_name(source): load_learner(source) for source in [*config.models, *own]}


def simulate(config: Config, key: jax.Array) -> tuple[TrialTable, dict[str, Any], str]:
    """Telic learners with random parameters, who meet three new arms in each block."""
    subjects, blocks, trials = config.simulated
    random = np.random.default_rng(config.seed)
    model = TelicLearner(*jnp.asarray(random.uniform([0.3, 0.3, 0], [3, 1, 0.4], (subjects, 3)).T))
    odds = random.permuted(np.tile([0.2, 0.5, 0.8], (subjects * blocks, 1)), axis=1)[:, None]
    subject, block = np.divmod(np.arange(len(odds)), blocks)
    design = Episodes(None, np.zeros((len(odds), trials), int), subject=subject, block=block)
    played = simulate_choices(model, odds, design, key=key)
    columns = {"subject": subject.repeat(trials) + 1, "block": block.repeat(trials)}
    columns |= {
        "action": np.ravel(np.asarray(played.actions)),
        "reward": np.ravel(np.asarray(played.rewards)),
    }
    roles: dict[str, Any] = {name: name for name in columns}
    table = TrialTable(pd.DataFrame(columns), **roles, action_labels=range(3))
    source = describe(table.episodes, "SIMULATED telic learners (set data=FILE for your own)")
    return table, {"reward_range": (0, 1), "win_probs": odds.repeat(trials, 1)}, source


def compute(config: Config, run: Run) -> xr.Dataset:
    simulating, fitting, recovering, resampling, predicting = jax.random.split(run.key, 5)
    models = load_models(config)
    if config.data:
        table, source = load_table(config)
        task, payoffs = load_task(config, table)
        source = f"{source} {payoffs}"
    else:
        table, task, source = simulate(config, simulating)
    episodes, ends = table.episodes, task["reward_range"]
    for model in models.values():
        # A slip in a user's methods should not wait for the other models' fits.
        as_traced(model, task_size(episodes, None, None), latents=config.latents)
    options = config.pick("folds", "forward") | {"n_starts": config.starts or None, "reward_range": ends}
    fits = {}
    for name, model in models.items():
        run.say(f"fitting {name} to {episodes.n_subjects:,} subjects")
        fits |= compare_models(episodes, {name: model}, key=fitting, **options).fits
    comparison = Comparison(fits, tuple(range(episodes.n_subjects)))
    results = by_subject(episodes, source).assign_coords(model=list(models)).assign(forward=config.forward)
    results.update(_scores(comparison, episodes, resampling))

    replaying = {"key": recovering, "n_starts": options["n_starts"]}
    replaying |= {name: value for name, value in task.items() if name != "reward_range"}
    if config.confusion and len(fits) > 1:
        run.say(f"fitting every model to each one's simulated choices: {len(fits) ** 2} fits")
        recovery = recover_models(comparison, episodes, **replaying)
        recoveries = recovery.parameters
        for name, column in recovery.table().drop(columns=["simulated", "fitted"]).items():
            results[f"recovery_{name}"] = (("simulated", "model"), column.to_numpy().reshape(len(fits), -1))
        results.coords["simulated"] = list(fits)
    else:
        run.say("recovering the parameters from simulated choices")
        recoveries = {name: recover_parameters(fit, episodes, **replaying) for name, fit in fits.items()}
    run.say("taking errors, learning curves and latent quantities")
    results.update(_parameters(comparison, recoveries, episodes))
    fitted = {name: playable(fit) for name, fit in fits.items()}
    results.update(curve_results(fitted, episodes, task, config.window, predicting))
    return results.merge(latent_results(fitted, table, ends)) if config.latents else results


def _scores(comparison: Comparison, episodes: Episodes, key: jax.Array) -> xr.Dataset:
    """By model and subject, and as an advantage over guessing with its interval."""
    table, dims = comparison.table(), ("model", "subject")
    shape = (len(comparison.fits), episodes.n_subjects)
    results = xr.Dataset(
        {score: (dims, np.reshape(list(table[score].to_numpy()), shape)) for score in SCORES}
    )
    results["n_held_out"] = (dims, np.array([fit.n_held_out for fit in comparison.fits.values()]))
    guessing = -results[["n_trials", "n_held_out"]].where(results["n_trials"] > 0) * np.log(
        episodes.count("action")
    )
    advantages = {
        "bic": -2 * guessing["n_trials"] - results["bic"],
        "held_out": results["held_out_log_likelihood"] - guessing["n_held_out"],
    }
    for name, advantage in advantages.items():
        advantage = advantage.where(np.isfinite(advantage))
        results[f"{name}_advantage"] = advantage
        interval = bootstrap_interval(advantage.values.T, key=key)
        results[f"{name}_interval"] = (("statistic", "model"), np.array(interval))
    return results.assign_coords(statistic=list(Interval._fields))


def _parameters(comparison: Comparison, recoveries: Mapping[str, Recovery], episodes: Episodes) -> xr.Dataset:
    """Every model's parameters along one axis: their estimates, precision and recovery."""
    rows = []
    for model, fit in comparison.fits.items():
        errors, recovery = parameter_errors(fit, episodes), recoveries[model]
        for name, correlation in recovery.correlations.items():
            about = (model, name, correlation, np.sum(~recovery.fit.converged))
            each = (
                fit.parameters,
                recovery.fit.parameters,
                fit.on_bound,
                errors.standard_error,
                errors.unidentified,
            )
            rows.append((*about, *(values[name] for values in each)))
    shared = ("owner", "symbol", "correlation", "recovery_failures")
    fields = (*shared, "estimate", "recovered", "on_bound", "standard_error", "unidentified")
    results = xr.Dataset()
    for i, field in enumerate(fields):
        shape = (len(rows),) if field in shared else (len(rows), episodes.n_subjects)
        results[field] = (("parameter", "subject")[: len(shape)], np.reshape([row[i] for row in rows], shape))
    return results
