"""Comparing learners on the same choices, and checking that their parameters can be recovered."""

import itertools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from telicjax.behavior.learners.fitting import ModelFit, fit_model
from telicjax.behavior.learners.likelihood import task_size
from telicjax.behavior.learners.models import AbstractLearner, QLearner, TelicLearner, WinStayLoseShift
from telicjax.behavior.learners.rivals import DualRateQLearner, KalmanLearner
from telicjax.behavior.learners.simulation import Schedule, replay_task
from telicjax.core.checks import require_key, require_within
from telicjax.core.printing import AbstractSummary
from telicjax.core.status import Status
from telicjax.io.tables.cells import Table
from telicjax.worlds.episodes import Episodes

_SIMPLE = {"telic": TelicLearner, "q-learning": QLearner, "win-stay-lose-shift": WinStayLoseShift}
LEARNERS = _SIMPLE | {"dual-rate-q": DualRateQLearner, "kalman": KalmanLearner}


class Comparison(AbstractSummary):
    """The fits of several models to the same subjects.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> models = {"stay": tx.WinStayLoseShift()}
        >>> comparison = tx.compare_models(episodes, models, key=jax.random.key(0), folds=None)
        >>> comparison.table()[["model", "status", "n_trials"]].to_numpy().tolist()
        [['stay', 'converged', 5]]
    """

    fits: dict[str, ModelFit]
    subjects: tuple = eqx.field(static=True)

    def _shown(self) -> dict[str, PyTree]:
        bics = {name: np.where(fit.converged, fit.bic, np.nan) for name, fit in self.fits.items()}
        totals = {f"BIC of {name}": bic.sum() for name, bic in bics.items()}
        return totals | {"not converged": sum(np.sum(~fit.converged) for fit in self.fits.values())}

    def table(self) -> Table:
        """One row for each model and subject: status, scores, parameters, and which are on a bound."""
        import pandas as pd

        def rows(name: str, fit: ModelFit) -> Table:
            scores = ("n_trials", "log_likelihood", "held_out_log_likelihood", "bic")
            numbers = {score: getattr(fit, score) for score in scores} | fit.parameters
            status = [Status(code).name.lower() for code in fit.status.tolist()]
            columns = {"model": name, "subject": list(self.subjects), "status": status}
            columns |= {column: np.asarray(value) for column, value in numbers.items()}
            return pd.DataFrame(columns | {"on_bound": name_marked(fit.on_bound, len(status))})

        return pd.concat([rows(name, fit) for name, fit in self.fits.items()], ignore_index=True)

    def summary(self) -> Table:
        """One row for each model, best BIC first; see `summarize_fits`."""
        return summarize_fits(self.table())

    def differences(self, level: float = 0.95) -> Table:
        """How far each model is ahead of each worse one, with errors; see `paired_differences`."""
        return paired_differences(self.table(), level)


def name_marked(marks: Mapping[str, ArrayLike], subjects: int) -> list[str]:
    """For each subject, the names of the parameters that are marked."""
    rows = np.reshape([np.asarray(marked) for marked in marks.values()], (len(marks), subjects)).T
    return [", ".join(itertools.compress(marks, row)) for row in rows]


def summarize_fits(table: Table) -> Table:
    """Totals over subjects, and how many each model fits best by BIC, fails on, or puts on a bound."""
    scores = ["log_likelihood", "held_out_log_likelihood", "bic"]
    by_model = table.astype(dict.fromkeys(scores, float)).groupby("model", sort=False)
    summary: Any = by_model[scores].agg(lambda column: column.sum(skipna=False))
    fitted: Any = table[(table["n_trials"] > 0) & np.isfinite(table["bic"])]
    winners = fitted.sort_values("bic", kind="stable").drop_duplicates("subject")["model"]
    summary["best_for"] = winners.value_counts().reindex(summary.index, fill_value=0)
    summary["not_converged"] = by_model["status"].agg(lambda status: int((status != "converged").sum()))
    summary["on_bound"] = by_model["on_bound"].agg(lambda names: int((names != "").sum()))
    return summary.sort_values("bic")


def paired_differences(table: Table, level: float = 0.95) -> Table:
    """For each score and pair of models, the lead of the better one, summed over the subjects that have both.

    With each subject's lead `d`, the `standard_error` is `√n sd(d)`, and the interval is Student's. Both are
    NaN for one subject. `better_for` counts the subjects with `d > 0`, which no single outlier can sway.
    """
    import pandas as pd
    from scipy.special import stdtrit

    require_within("level", level, 0, 1)
    rows, table = [], table.loc[table["n_trials"] > 0]
    for score, sign in (("held_out_log_likelihood", 1), ("bic", -1)):
        wide: Any = sign * table.pivot(index="subject", columns="model", values=score).astype(float)
        wide = wide.where(np.isfinite(wide)).dropna(axis=1, how="all")
        for pair in itertools.combinations(wide.dropna().sum().sort_values(ascending=False).index, 2):
            leads = (wide[pair[0]] - wide[pair[1]]).dropna()
            count, total = len(leads), leads.sum()
            error = np.sqrt(count) * leads.std()
            margin = error * stdtrit(count - 1, (1 + level) / 2)
            rows.append(
                (score, *pair, total, error, total - margin, total + margin, (leads > 0).sum(), count)
            )
    numbers = ["lead", "standard_error", "lower", "upper", "better_for", "n_subjects"]
    return pd.DataFrame(rows, columns=["score", "model", "against", *numbers])


def compare_models(
    episodes: Episodes,
    models: Mapping[str, AbstractLearner] | None = None,
    *,
    key: PRNGKeyArray,
    folds: int | None = 4,
    **options: Any,
) -> Comparison:
    """`fit_model` for each model, by default the telic learner, Q-learning and win-stay-lose-shift.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> models = {"stay": tx.WinStayLoseShift()}
        >>> comparison = tx.compare_models(episodes, models, key=jax.random.key(0), folds=None)
        >>> round(comparison.summary()["bic"].item(), 1)  # 2 log 5 - 2 log-likelihood
        9.1
    """
    models = {name: learner() for name, learner in _SIMPLE.items()} if models is None else models
    if not isinstance(models, Mapping) or not models:
        raise ValueError('models must map names to learners, as in {"mine": QLearner()}')
    fits = {name: fit_model(one, episodes, key=key, folds=folds, **options) for name, one in models.items()}
    return Comparison(fits, episodes.labels.subject or tuple(range(episodes.n_subjects)))


class Recovery(AbstractSummary):
    """Parameters that were simulated, by name and subject, and the fit to that simulation.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> fit = tx.fit_model(tx.WinStayLoseShift(), episodes, key=jax.random.key(0))
        >>> tx.recover_parameters(fit, episodes, key=jax.random.key(1)).fit.n_trials.tolist()
        [5]
    """

    simulated: dict[str, Float[Array, " subjects"]]
    fit: ModelFit

    def _shown(self) -> dict[str, PyTree]:
        correlations = {f"correlation of {name}": value for name, value in self.correlations.items()}
        return correlations | {"not converged": np.sum(~self.fit.converged)}

    @property
    def correlations(self) -> dict[str, Float[Array, ""]]:
        """Pearson's correlation of each parameter with its estimate, over the subjects that have both."""

        def correlation(x: Array, y: Array) -> Array:
            x, y = x + 0 * y, y + 0 * x
            x, y = x - jnp.nanmean(x), y - jnp.nanmean(y)
            return jnp.nansum(x * y) / jnp.sqrt(jnp.nansum(x * x) * jnp.nansum(y * y))

        return {name: correlation(self.simulated[name], value) for name, value in self.fit.parameters.items()}


def recover_parameters(
    fit: ModelFit,
    episodes: Episodes,
    *,
    key: PRNGKeyArray,
    payoffs: Schedule = None,
    win_probs: Schedule = None,
    **options: Any,
) -> Recovery:
    """Let each subject's fitted model play their own trials again, and fit it to those choices.

    `replay_task` explains `payoffs` and `win_probs`, and the other options are those of `fit_model`.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> fit = tx.fit_model(tx.WinStayLoseShift(), episodes, key=jax.random.key(0))
        >>> round(tx.recover_parameters(fit, episodes, key=jax.random.key(1)).simulated["win_stay"].item(), 2)
        0.75
    """
    playing, fitting = jax.random.split(require_key(key))
    task = task_options(fit, episodes, options)
    replayed = replay_task(playable(fit), episodes, key=playing, payoffs=payoffs, win_probs=win_probs, **task)
    return Recovery(fit.parameters, refit(fit, replayed, fitting, task | options))


def task_options(fit: ModelFit, episodes: Episodes, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that put another call on the scale and the sizes of this fit."""
    if not isinstance(fit, ModelFit):
        raise ValueError(f"fit must be the result of fit_model, not a {type(fit).__name__}")
    sizes = task_size(episodes, options.get("n_states"), options.get("n_actions"))
    return {"reward_range": fit.reward_range, "n_states": sizes[0], "n_actions": sizes[1]}


def playable(fit: ModelFit) -> AbstractLearner:
    """The fitted learner. A subject with no trials has no estimates, and plays no trials either."""
    bounds = fit.model.bounds
    known = {name: jnp.nan_to_num(value, nan=bounds[name][0]) for name, value in fit.parameters.items()}
    return fit.model.replace(**known)


def refit(fit: ModelFit, episodes: Episodes, key: PRNGKeyArray, options: Mapping[str, Any]) -> ModelFit:
    """The same learner, with the same parameters held, fitted to other choices."""
    fixed = [name for name in fit.model.bounds if name not in fit.parameters]
    return fit_model(playable(fit), episodes, key=key, fixed=fixed, **options)
