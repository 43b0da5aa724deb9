"""The tables, figures and sentences of the `fit` study. Results of earlier releases lack the checks."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from telicjax.behavior.learners.comparison import LEARNERS, name_marked, paired_differences, summarize_fits
from telicjax.behavior.learners.fitting import is_on_bound
from telicjax.behavior.measures.estimates import Interval
from telicjax.plots.behavior import plot_model_scores, plot_recovery
from telicjax.plots.learners import plot_confusion, plot_differences
from telicjax.studies.runtime.display import Figures, Tables, panels
from telicjax.studies.your_data.checks import curve_figure, curve_table, latent_table

SCORES = ["status", "n_trials", "log_likelihood", "held_out_log_likelihood", "bic"]
_ADVANTAGES = {
    "bic": "BIC below that of guessing",
    "held_out": "held-out log-likelihood above guessing (nats)",
}
_TITLES = {"held_out_log_likelihood": "held-out log-likelihood", "bic": "BIC"}
_RECOVERY = ["wins", "confusion", "inversion", "not_converged"]
# A model whose simulated subjects are recognized less often than this is named in the summary.
_RECOGNIZED = 0.7


def _marks(results: xr.Dataset, kind: str) -> dict[str, dict[str, np.ndarray]]:
    """By model and parameter, whose estimate is "on_bound" or "unidentified"."""
    marks = {model: {} for model in results["model"].values.tolist()}
    for i, (model, name) in enumerate(zip(results.owner.values, results.symbol.values, strict=True)):
        if kind in results:
            marks[model][str(name)] = results[kind].values[i]
        elif kind == "on_bound":
            marks[model][str(name)] = is_on_bound(results.estimate.values[i], *LEARNERS[model]().bounds[name])
    return marks


def _fits(results: xr.Dataset) -> pd.DataFrame:
    fits = results[[*SCORES, "dropped"]].to_dataframe(["model", "subject"]).reset_index()
    for model, name, estimate in zip(
        *(results[x].values for x in ("owner", "symbol", "estimate")), strict=True
    ):
        # A user's parameter may be called like a score.
        column = f"{name}_estimate" if name in ("model", "subject", "dropped", *SCORES) else str(name)
        fits.loc[fits["model"] == model, column] = estimate
    for kind in ("on_bound", "unidentified")[: 1 + ("unidentified" in results)]:
        marks = _marks(results, kind).values()
        fits[kind] = [names for marked in marks for names in name_marked(marked, results.sizes["subject"])]
    return fits


def _recovery(results: xr.Dataset) -> pd.DataFrame:
    table = results[["owner", "symbol", "correlation", "recovery_failures"]].to_dataframe()
    return table.set_axis(["model", "parameter", "correlation", "not_converged"], axis=1).reset_index(
        drop=True
    )


def tables(results: xr.Dataset) -> Tables:
    fits = _fits(results)
    made = {"models": summarize_fits(fits), "differences": paired_differences(fits)}
    if "recovery_wins" in results:
        confusion = results[[f"recovery_{name}" for name in _RECOVERY]].rename(model="fitted")
        made["confusion"] = confusion.to_dataframe(["simulated", "fitted"]).set_axis(_RECOVERY, axis=1)
    made |= {"recovery": _recovery(results), "parameters": fits}
    if "unidentified" in results:
        columns = ["owner", "symbol", "estimate", "standard_error", "on_bound", "unidentified", "recovered"]
        long = results[columns].to_dataframe(["parameter", "subject"]).reset_index("subject")
        made["estimates"] = long.rename(columns={"owner": "model", "symbol": "parameter"}).reset_index(
            drop=True
        )
        made["curves"] = curve_table(results)
    if "latent" in results:
        made["latents"] = latent_table(results)
    return {name: table for name, table in made.items() if len(table)}


def _correlation(r: float) -> str:
    return "no spread among subjects" if np.isnan(r) else f"r = {r:.2f}"


def _score_figure(results: xr.Dataset, models: list[str]) -> Figure:
    figure, axes = panels((10, 1.2 + 0.7 * len(models)), 1, 2, sharey=True)
    for ax, (name, label) in zip(axes, _ADVANTAGES.items(), strict=True):
        interval = Interval(*results[f"{name}_interval"].values)
        plot_model_scores(ax, models, results[f"{name}_advantage"].values.T, interval)
        ax.axvline(0, color="0.3", linewidth=0.8)
        ax.set_xlabel(label)
    figure.suptitle("Each subject, and the mean with its 95% interval; further right is better")
    return figure


def _difference_figure(differences: pd.DataFrame, models: list[str]) -> Figure:
    scores = differences["score"].unique()
    figure, axes = panels((10, 1.2 + 0.4 * len(models)), 1, len(scores), squeeze=False)
    for ax, score in zip(axes[0], scores, strict=True):
        plot_differences(ax, differences, score)
        ax.set_title(_TITLES[score], size="medium")
    figure.suptitle("Summed over subjects, with 95% intervals from their paired differences")
    return figure


def _confusion_figure(results: xr.Dataset, models: list[str]) -> Figure:
    side = 2 + 0.6 * len(models)
    figure, axes = panels((2 * side, side), 1, 2, sharey=True)
    titles = {"confusion": "p(fits best | simulated)", "inversion": "p(simulated | fits best)"}
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        plot_confusion(ax, models, results[f"recovery_{name}"].values)
        ax.set_title(title, size="medium")
        ax.label_outer()
    return figure


def _recovery_figure(results: xr.Dataset) -> Figure:
    owners = results["owner"].values
    groups = [np.flatnonzero(owners == model) for model in dict.fromkeys(owners)]
    width = min(4, max(map(len, groups)))
    rows = [own[start : start + width] for own in groups for start in range(0, len(own), width)]
    figure, axes = panels((3 * width, 3 * len(rows)), len(rows), width, squeeze=False)
    for own, row in zip(rows, axes, strict=True):
        for ax, one in zip(row, (results.isel(parameter=i) for i in own), strict=False):
            plot_recovery(ax, one["estimate"].values, one["recovered"].values)
            title = f"{one.owner.item()}\n{one.symbol.item()}, {_correlation(one.correlation.item())}"
            ax.set_title(title, size="medium")
        for ax in row[len(own) :]:
            ax.set_axis_off()
    return figure


def figures(results: xr.Dataset) -> Figures:
    models = results["model"].values.tolist()
    made = {"comparison": _score_figure(results, models)}
    if len(differences := paired_differences(_fits(results))):
        made["differences"] = _difference_figure(differences, models)
    if "curve_model" in results:
        made["curves"] = curve_figure(results)
    if "recovery_wins" in results:
        made["confusion"] = _confusion_figure(results, models)
    if results.sizes["parameter"]:
        made["recovery"] = _recovery_figure(results)
    if "SIMULATED" in results["source"].item():
        for figure in made.values():
            figure.suptitle(f"Simulated data. {figure.get_suptitle()}")
    return made


def _leads(results: xr.Dataset, differences: pd.DataFrame) -> list[str]:
    lines = []
    for score, rows in differences.groupby("score", sort=False):
        best, leads = rows["model"].iloc[0], []
        for row in rows.loc[rows["model"] == best].to_dict("records"):
            error = f" ± {row['standard_error']:,.1f}" * (row["n_subjects"] > 1)
            leads.append(
                f"{row['against']} by {row['lead']:,.1f}{error}{' (within chance)' * (row['lower'] <= 0)}"
            )
        lines.append(f"By {_TITLES[str(score)]}, {best} leads {', '.join(leads)}.")
    if lines and differences["n_subjects"].to_numpy().max() > 1:
        lines[0] += " Each ± is a standard error over subjects; within chance, the 95% interval holds 0."
    elif lines:
        lines.append("These differences have no errors, which take at least two subjects.")
    if results.get("forward", False):
        later = "Held-out scores are of the later half of each subject's trials, predicted from earlier ones"
        guessing = (results["held_out_log_likelihood"] - results["held_out_advantage"]).max("model").sum()
        lines.insert(0, f"{later}; guessing scores {float(guessing):,.1f}.")
    return lines


def _checks(results: xr.Dataset) -> list[str]:
    lines = []
    if "curve_model" in results:
        points = curve_table(results)
        # Pooled over states, an action's share says little, and would dilute the other measures.
        points = (
            points.loc[~points["measure"].str.startswith("chose")] if results["by_presentation"] else points
        )
        covered: Any = points.groupby("model", sort=False)["covered"].mean()
        listed = ", ".join(f"{model} {share:.0%}" for model, share in covered.items())
        lines.append(f"Share of the subjects' learning curves inside each learner's 95% band: {listed}.")
    if "recovery_wins" in results:
        shares = zip(results["model"].values, np.diag(results["recovery_confusion"].values), strict=True)
        listed = ", ".join(f"{model} {share:.0%}" for model, share in shares if not share >= _RECOGNIZED)
        doubt = f"These trials confuse some models. BIC recognizes few of their simulated subjects: {listed}."
        sound = f"BIC recognizes at least {_RECOGNIZED:.0%} of each model's simulated subjects."
        lines.append(doubt if listed else sound)
    return lines


def _doubts(results: xr.Dataset) -> list[str]:
    """Which parameters should not be interpreted."""
    lines = []
    openings = {
        "unidentified": "The data cannot identify these parameters (a 95% interval is wider than the range)",
        "on_bound": "These estimates lie on a bound of their range",
    }
    for kind, opening in openings.items():
        counts = {
            model: ", ".join(f"{name} for {marked.sum()}" for name, marked in marks.items() if marked.any())
            for model, marks in _marks(results, kind).items()
        }
        listed = "; ".join(f"{model} {names}" for model, names in counts.items() if names)
        lines += [f"{opening}, among {results.sizes['subject']} subjects: {listed}."] if listed else []
    recovery = _recovery(results)
    weak = recovery[~(recovery["correlation"] >= 0.9)]
    listed = ", ".join(f"{model} {name} ({_correlation(r)})" for model, name, r, _ in weak.to_numpy())
    doubt = f"With these trials, some parameters are recovered with a correlation under 0.9: {listed}."
    sound = "Every parameter is recovered from simulated choices with a correlation of at least 0.9."
    return [*lines, doubt if listed else sound] if len(recovery) else lines


def summary(results: xr.Dataset) -> list[str]:
    fits = _fits(results)
    scores = [
        f"{name}: BIC {row['bic']:,.1f}, held-out log-likelihood {row['held_out_log_likelihood']:,.1f}; best "
        f"by BIC for {row['best_for']:.0f} of {results.sizes['subject']} subjects; "
        f"{row['not_converged']:.0f} fits did not converge."
        for name, row in summarize_fits(fits).iterrows()
    ]
    leads = _leads(results, paired_differences(fits))
    return [results["source"].item(), *scores, *leads, *_checks(results), *_doubts(results)]
