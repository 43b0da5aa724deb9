"""Which trial-by-trial learner explains each subject's choices best?"""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import xarray as xr

from telicjax.behavior.learners.comparison import (
    LEARNERS,
    compare_models,
    name_marked,
    recover_parameters,
    summarize_fits,
)
from telicjax.behavior.learners.fitting import is_on_bound
from telicjax.behavior.learners.models import TelicLearner
from telicjax.behavior.learners.simulation import simulate_choices
from telicjax.behavior.measures.estimates import Interval, bootstrap_interval
from telicjax.plots.behavior import plot_model_scores, plot_recovery
from telicjax.studies.runtime.display import Figures, Tables, panels
from telicjax.studies.runtime.study import Count, Run
from telicjax.studies.your_data.trials import ChoiceConfig, by_subject, describe, load_choices
from telicjax.worlds.episodes import Episodes

_SCORES = ["status", "n_trials", "log_likelihood", "held_out_log_likelihood", "bic"]
_ADVANTAGES = {
    "bic": "BIC below that of guessing",
    "held_out": "held-out log-likelihood above guessing (nats)",
}


class Config(ChoiceConfig, frozen=True, kw_only=True):
    models: Annotated[list[Literal["telic", "q-learning", "win-stay-lose-shift"]], msgspec.Meta(min_length=1)]
    starts: Annotated[int, msgspec.Meta(ge=1, le=1000)]
    folds: Annotated[int, msgspec.Meta(ge=2, le=100)]
    simulated: tuple[Count, Count, Count]


def simulate(config: Config, key: jax.Array) -> tuple[Episodes, str]:
    """Telic learners with random parameters, who meet three new arms in each block."""
    subjects, blocks, trials = config.simulated
    random = np.random.default_rng(config.seed)
    model = TelicLearner(*jnp.asarray(random.uniform([0.3, 0.3, 0], [3, 1, 0.4], (subjects, 3)).T))
    odds = random.permuted(np.tile([0.2, 0.5, 0.8], (subjects * blocks, 1)), axis=1)
    subject, block = np.divmod(np.arange(len(odds)), blocks)
    design = Episodes(None, np.zeros((len(odds), trials), int), subject=subject + 1, block=block)
    episodes = simulate_choices(model, odds, design, key=key)
    return episodes, describe(episodes, "SIMULATED telic learners (set data=FILE for your own)")


def compute(config: Config, run: Run) -> xr.Dataset:
    simulating, fitting, recovering, resampling = jax.random.split(run.key, 4)
    episodes, data = load_choices(config) if config.data else simulate(config, simulating)
    tables, recovered = [], []
    for name in dict.fromkeys(config.models):
        run.say(f"fitting {name} to {episodes.n_subjects:,} subjects, and recovering its parameters")
        one = {name: LEARNERS[name]()}
        comparison = compare_models(episodes, one, key=fitting, folds=config.folds, n_starts=config.starts)
        tables.append(comparison.table())
        recovery = recover_parameters(comparison.fits[name], episodes, key=recovering, n_starts=config.starts)
        failed = int(np.sum(~recovery.fit.converged))
        for parameter, correlation in recovery.correlations.items():
            values = (recovery.simulated[parameter], recovery.fit.parameters[parameter])
            recovered.append((name, parameter, *values, float(correlation), failed))
    results = by_subject(episodes, data).assign_coords(model=list(dict.fromkeys(config.models)))
    for score in _SCORES:
        results[score] = (("model", "subject"), np.array([list(table[score].to_numpy()) for table in tables]))
    fields = ("owner", "symbol", "estimate", "recovered", "correlation", "recovery_failures")
    for field, values in zip(fields, map(np.array, zip(*recovered, strict=True)), strict=True):
        results[field] = (("parameter", "subject")[: values.ndim], values)
    guessing = -results["n_trials"].where(results["n_trials"] > 0) * np.log(episodes.count("action"))
    advantages = {
        "bic": -2 * guessing - results["bic"],
        "held_out": results["held_out_log_likelihood"] - guessing,
    }
    for name, advantage in advantages.items():
        advantage = advantage.where(np.isfinite(advantage))
        interval = bootstrap_interval(advantage.values.T, key=resampling)
        results[f"{name}_advantage"] = advantage
        results[f"{name}_interval"] = (("statistic", "model"), np.array(interval))
    return results.assign_coords(statistic=list(Interval._fields))


def _on_bound(results: xr.Dataset) -> dict[str, dict[str, np.ndarray]]:
    """By model and parameter, whose estimate is on a bound."""
    marks = {model: {} for model in results["model"].values.tolist()}
    rows = zip(results.owner.values, results.symbol.values, results.estimate.values, strict=True)
    for model, name, estimate in rows:
        marks[model][str(name)] = is_on_bound(estimate, *LEARNERS[model]().bounds[name])
    return marks


def tables(results: xr.Dataset) -> Tables:
    fits = results[[*_SCORES, "dropped"]].to_dataframe(["model", "subject"]).reset_index()
    recovery = results[["owner", "symbol", "correlation", "recovery_failures"]].to_dataframe()
    recovery.columns = ["model", "parameter", "correlation", "not_converged"]
    for (model, name, *_), estimate in zip(recovery.to_numpy(), results["estimate"].values, strict=True):
        fits.loc[fits["model"] == model, name] = estimate
    marks = _on_bound(results).values()
    fits["on_bound"] = [names for marked in marks for names in name_marked(marked, results.sizes["subject"])]
    return {"models": summarize_fits(fits), "recovery": recovery.reset_index(drop=True), "parameters": fits}


def _correlation(r: float) -> str:
    return "no spread among subjects" if np.isnan(r) else f"r = {r:.2f}"


def figures(results: xr.Dataset) -> Figures:
    models = results["model"].values.tolist()
    scores, axes = panels((10, 1.2 + 0.7 * len(models)), 1, 2, sharey=True)
    for ax, (name, label) in zip(axes, _ADVANTAGES.items(), strict=True):
        interval = Interval(*results[f"{name}_interval"].values)
        plot_model_scores(ax, models, results[f"{name}_advantage"].values.T, interval)
        ax.axvline(0, color="0.3", linewidth=0.8)
        ax.set_xlabel(label)
    scores.suptitle("Each subject, and the mean with its 95% interval; further right is better")
    recovery, axes = panels((9, 3 * len(models)), len(models), 3, squeeze=False)
    for model, row in zip(models, axes, strict=True):
        own = np.flatnonzero(results["owner"].values == model)
        for ax, one in zip(row, (results.isel(parameter=i) for i in own), strict=False):
            plot_recovery(ax, one["estimate"].values, one["recovered"].values)
            title = f"{model}\n{one.symbol.item()}, {_correlation(one.correlation.item())}"
            ax.set_title(title, size="medium")
        for ax in row[len(own) :]:
            ax.set_axis_off()
    if "SIMULATED" in results["source"].item():
        scores.suptitle(f"Simulated data. {scores.get_suptitle()}")
    return {"comparison": scores, "recovery": recovery}


def summary(results: xr.Dataset) -> list[str]:
    made = tables(results)
    lines = [results["source"].item()]
    lines += [
        f"{name}: BIC {row['bic']:,.1f}, held-out log-likelihood {row['held_out_log_likelihood']:,.1f}; best "
        f"by BIC for {row['best_for']:.0f} of {results.sizes['subject']} subjects; "
        f"{row['not_converged']:.0f} fits did not converge."
        for name, row in made["models"].iterrows()
    ]
    bounded = [
        f"{model} {name} for {marked.sum()} of {len(marked)} subjects"
        for model, marks in _on_bound(results).items()
        for name, marked in marks.items()
        if marked.any()
    ]
    if bounded:
        lines.append(f"These estimates lie on a bound of their range: {', '.join(bounded)}.")
    weak = made["recovery"][~(made["recovery"]["correlation"] >= 0.9)]
    listed = ", ".join(f"{model} {name} ({_correlation(r)})" for model, name, r, _ in weak.to_numpy())
    doubt = f"With these trials, some parameters are recovered with a correlation under 0.9: {listed}."
    sound = "Every parameter is recovered from simulated choices with a correlation of at least 0.9."
    return [*lines, doubt if listed else sound]
