"""Do a learner's parameters differ between groups or conditions, or with a covariate?"""

import copy
import dataclasses
import json
from typing import Any

import jax
import msgspec
import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

from telicjax.behavior.learners.models import QLearner
from telicjax.behavior.learners.simulation import simulate_choices
from telicjax.behavior.population.design import CONDITION
from telicjax.behavior.population.fitting import fit_population
from telicjax.behavior.population.priors import Prior, require_names
from telicjax.behavior.population.result import PopulationFit, as_learner
from telicjax.core.status import Status
from telicjax.plots.population import plot_chains, plot_effects, plot_subjects
from telicjax.studies.runtime.display import Figures, Tables, panels
from telicjax.studies.runtime.study import AtLeastTwo, Count, Fraction, Run, Source
from telicjax.studies.your_data.checks import (
    TaskConfig,
    curve_figure,
    curve_results,
    curve_table,
    latent_results,
    latent_table,
    load_task,
)
from telicjax.studies.your_data.learners import learner_name, load_learner
from telicjax.studies.your_data.trials import by_subject, describe, load_table
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.trial_table import TrialTable

_TABLES = ("effects", "population", "subjects", "priors")
_PREDICTIONS = 200
_TOLD_EFFECTS = 12


class Config(TaskConfig, frozen=True, kw_only=True):
    group: list[str]
    covariates: list[str]
    model: Source
    fixed: dict[str, float]
    effects: dict[str, list[str] | str]
    priors: dict[str, dict[str, float]]
    level: Fraction
    chains: Count
    draws: Count
    max_draws: Count
    vectorize: bool
    simulated: tuple[AtLeastTwo, Count, Count]


def _simulate(config: Config, key: jax.Array) -> tuple[TrialTable, Config, str]:
    """Q-learners in two groups, of which one learns faster. Their age plays no part."""
    if config.group or config.covariates or config.condition:
        raise ValueError("group, covariates and condition name columns of a table, so set data=FILE too")
    (subjects, blocks, trials), random = config.simulated, np.random.default_rng(config.seed)
    fast = np.arange(subjects) % 2
    rates = expit(random.normal(fast - 1.5, 0.5))
    model = QLearner(rates, 50 * expit(random.normal(-2.2, 0.4, subjects)))
    subject, block = np.divmod(np.arange(subjects * blocks), blocks)
    odds = random.permuted(np.tile([0.3, 0.7], (len(subject), 1)), axis=1)
    design = Episodes(None, np.zeros((len(odds), trials), int), subject=subject)
    played = simulate_choices(model, odds[:, None], design, key=key)
    columns = {"subject": subject + 1, "group": np.where(fast, "fast", "slow")[subject], "block": block + 1}
    columns |= {"age": random.integers(18, 70, subjects)[subject]}
    rows = pd.DataFrame({name: np.repeat(values, trials) for name, values in columns.items()})
    rows = rows.assign(
        action=np.ravel(np.asarray(played.actions)), reward=np.ravel(np.asarray(played.rewards))
    )
    table = TrialTable(rows, subject="subject", block="block", action="action", reward="reward")
    source = describe(table.episodes, "SIMULATED Q-learners in two groups (set data=FILE for your own)")
    return table, msgspec.structs.replace(config, group=["group"], covariates=["age"]), source


def _priors(config: Config) -> dict[str, Prior]:
    known = [field.name for field in dataclasses.fields(Prior)]
    for name, own in config.priors.items():
        require_names(f"the prior of {name}", own, known, "settings of a prior")
    return {name: Prior(**own) for name, own in config.priors.items()}


def compute(config: Config, run: Run) -> xr.Dataset:
    simulating, fitting, predicting = jax.random.split(run.key, 3)
    model, name = load_learner(config.model), learner_name(config.model)
    require_names("fixed", config.fixed, list(model.bounds), "parameters")
    if config.data:
        table, source = load_table(config)
    else:
        table, config, source = _simulate(config, simulating)
    task, task_words = load_task(config, table)
    groups = {column: table.subject_labels(column) for column in config.group}
    fit = fit_population(
        model.replace(**config.fixed),
        table.episodes,
        key=fitting,
        groups=groups,
        covariates={column: table.subject_numbers(column) for column in config.covariates},
        effects={CONDITION if by == config.condition else by: own for by, own in config.effects.items()},
        priors=_priors(config),
        fixed=list(config.fixed),
        max_draws=max(config.draws, config.max_draws),
        progress=run.say,
        reward_range=task["reward_range"],
        **config.pick("chains", "draws", "vectorize"),
    )
    run.say("playing the task with draws from the posterior")
    group = [", ".join(map(str, own)) for own in zip(*groups.values(), strict=True)]
    drawn, recoded = as_learner(fit, table.episodes, _PREDICTIONS)
    pooled = _pooled_by_group(recoded.episodes, table.episodes, group)
    curves = curve_results(
        {name: drawn}, pooled, task | {"reward_range": recoded.ends}, config.window, predicting
    )
    beside = copy.copy(table)
    beside.episodes = recoded.episodes
    latents = latent_results({name: as_learner(fit, table.episodes)[0]}, beside, recoded.ends)
    results = by_subject(table.episodes, f"{source} {task_words}").merge(_stored(fit, config, groups))
    words = {
        "model_name": name,
        "level": config.level,
        "group": ("subject", group or [""] * len(fit.reward_range)),
    }
    return results.merge(curves).merge(latents).assign(words)


def _pooled_by_group(recoded: Episodes, episodes: Episodes, group: list[str]) -> Episodes:
    """With a condition for each group in each condition, so that each gets a curve."""
    if not group:
        return recoded
    names, codes = np.unique(group, return_inverse=True)
    conditions, own = episodes.labels.condition or (0,), np.maximum(np.asarray(episodes.condition), 0)
    labels = [f"{a}, {b}" if len(conditions) > 1 else str(a) for a in names for b in conditions]
    both = (codes[np.asarray(episodes.subject)] * len(conditions) + own.T).T
    return dataclasses.replace(
        recoded, condition=both, labels=recoded.labels._replace(condition=tuple(labels))
    )


def _stored(fit: PopulationFit, config: Config, groups: dict[str, Any]) -> xr.Dataset:
    """The fit's tables and verdict, and its draws, whose names gain the prefix `posterior_`."""
    subjects = fit.subjects(config.level)
    for i, (column, labels) in enumerate(groups.items()):
        by_name = dict(zip(subjects["subject"].unique(), labels, strict=True))
        title = f"{column}_group" if column in subjects.columns else column
        subjects.insert(1 + i, title, subjects["subject"].map(by_name.get))
    priors = pd.DataFrame([{"parameter": name} | dataclasses.asdict(own) for name, own in fit.priors.items()])
    made = dict(
        zip(_TABLES, (fit.effects(config.level), fit.population(config.level), subjects, priors), strict=True)
    )
    draws = fit.posterior["posterior"].to_dataset().astype(np.float32)
    draws = draws.drop_vars("subject").rename({name: f"posterior_{name}" for name in draws.data_vars})
    verdict = {name: np.asarray(getattr(fit, name)) for name in ("status", "r_hat", "ess", "divergences")}
    texts = {f"{name}_table": json.dumps(table.to_dict("list")) for name, table in made.items()}
    notes = [*fit.notes, *([] if fit.converged else [fit._advice[Status(int(fit.status))]])]
    return draws.assign(verdict | texts | {"notes": json.dumps(notes)})


def _table(results: xr.Dataset, name: str) -> pd.DataFrame:
    return pd.DataFrame(json.loads(results[f"{name}_table"].item()))


def tables(results: xr.Dataset) -> Tables:
    made = {name: table for name in _TABLES if len(table := _table(results, name))}
    return made | {"curves": curve_table(results), "latents": latent_table(results)}


def figures(results: xr.Dataset) -> Figures:
    effects, subjects, made = _table(results, "effects"), _table(results, "subjects"), {}
    names, interval = subjects["parameter"].unique(), f"{results['level'].item() * 100:g}% intervals"
    if len(effects):
        counts = effects.groupby("parameter", sort=False).size()
        size = (8, 0.5 + 0.7 * len(counts) + 0.28 * len(effects))
        made["effects"], axes = panels(size, len(counts), squeeze=False, height_ratios=list(counts + 0.5))
        for name, ax in zip(counts.index, axes.flat, strict=True):
            plot_effects(ax, effects, name)
        grey = "" if np.all(effects["identified"].to_numpy()) else "; grey ones mostly repeat the prior"
        made["effects"].suptitle(f"Posterior means and {interval}{grey}")
    made["subjects"], axes = panels((9, 0.5 + 2.2 * len(names)), len(names), squeeze=False)
    for name, ax in zip(names, axes.flat, strict=True):
        plot_subjects(ax, subjects, name, results["group"].values.tolist())
    made["subjects"].suptitle(f"Each subject's posterior mean and {interval[:-1]}")
    made["curves"] = curve_figure(results)
    made["chains"], axes = panels((9, 0.5 + 1.5 * len(names)), len(names), 2, squeeze=False, sharex=True)
    for name, row in zip(names, axes, strict=True):
        for kind, ax in zip(("typical", "spread"), row, strict=True):
            plot_chains(ax, results[f"posterior_{name}_{kind}"].values)
            ax.set_title(f"{name}, {kind}", size="medium")
    made["chains"].suptitle("Each chain's draws")
    warning = "NOT CONVERGED. " * bool(results["status"]) + "Simulated data. " * (
        "SIMULATED" in results["source"].item()
    )
    for figure in made.values():
        figure.suptitle(warning + figure.get_suptitle(), wrap=True)
    return made


def summary(results: xr.Dataset) -> list[str]:
    def interval(row: Any) -> str:
        return (
            f"{row.mean:.3g} ({results['level'].item() * 100:g}% interval {row.lower:.3g} to {row.upper:.3g})"
        )

    verdict = "did NOT converge, so do not report its estimates" if results["status"] else "converged"
    lines = [
        results["source"].item(),
        f"The fit of {results['model_name'].item()} {verdict}: {results.sizes['chain']} chains of "
        f"{results.sizes['draw']:,} draws, R-hat at most {results['r_hat'].item():.3f}, at least "
        f"{results['ess'].item():,.0f} effective draws, {results['divergences'].item()} divergences.",
        *json.loads(results["notes"].item()),
    ]
    if results["status"]:
        return lines
    typical = _table(results, "population").query("quantity == 'typical' and among == 'all'")
    for name, row in zip(typical["parameter"], typical.itertuples(), strict=True):
        lines.append(f"A typical subject's {name} is {interval(row)}.")
    if len(effects := _table(results, "effects")):
        clear = effects.loc[(effects["lower"] > 0) | (effects["upper"] < 0)]
        lines.append(f"{len(clear)} of {len(effects)} effects have an interval that excludes 0.")
        for row in clear.head(_TOLD_EFFECTS).itertuples():
            lines.append(f"{row.parameter} by {row.predictor}, {row.contrast}: {interval(row)}.")
        if vague := np.count_nonzero(~effects["identified"].to_numpy()):
            lines.append(
                f"The data say little about {vague} of the effects, which mostly repeat their prior."
            )
    covered = curve_table(results)["covered"].mean()
    return [*lines, f"{covered:.0%} of the points of the subjects' curves lie in the learner's 95% band."]
