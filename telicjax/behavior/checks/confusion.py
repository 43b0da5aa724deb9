"""Can these trials tell the models apart? Each one plays them, and all are fitted to its choices."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from telicjax.behavior.learners.comparison import Comparison, Recovery, playable, refit, task_options
from telicjax.behavior.learners.fitting import ModelFit
from telicjax.behavior.learners.simulation import Schedule, replay_task
from telicjax.core.checks import require_key
from telicjax.core.printing import AbstractSummary
from telicjax.io.tables.cells import Table
from telicjax.worlds.episodes import Episodes

# Scores closer than this differ by rounding alone.
_TIE = 1e-3


class ModelRecovery(AbstractSummary):
    """Every model's fit to the choices that each one simulated. The axes follow `models`.

    Attributes:
        bic: NaN for a subject without trials.
        converged: whether that fit converged.
        parameters: each model's `Recovery` from its own choices.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> key, models = jax.random.key(0), {"stay": tx.WinStayLoseShift()}
        >>> comparison = tx.compare_models(episodes, models, key=key, folds=None)
        >>> tx.recover_models(comparison, episodes, key=key).table().to_numpy().tolist()
        [['stay', 'stay', 1.0, 1.0, 1.0, 0]]
    """

    bic: Float[Array, "simulated fitted subjects"]
    converged: Bool[Array, "simulated fitted subjects"]
    parameters: dict[str, Recovery]
    models: tuple[str, ...] = eqx.field(static=True)

    def _shown(self) -> dict[str, PyTree]:
        shares = zip(self.models, jnp.diag(self.confusion), strict=True)
        return {f"share of {name} recovered": x for name, x in shares} | {
            "not converged": np.sum(~self.converged)
        }

    @property
    def wins(self) -> Float[Array, "simulated fitted"]:
        """How many simulated subjects each model fits best by BIC. Models that tie share a subject."""
        bic = jnp.where(jnp.isnan(self.bic), jnp.inf, self.bic)
        best = jnp.isfinite(bic) & (bic <= bic.min(1, keepdims=True) + _TIE)
        return jnp.sum(best / jnp.maximum(best.sum(1, keepdims=True), 1), 2)

    @property
    def confusion(self) -> Float[Array, "simulated fitted"]:
        """`p(fits best | simulated)`; each row sums to 1."""
        return self.wins / self.wins.sum(1, keepdims=True)

    @property
    def inversion(self) -> Float[Array, "simulated fitted"]:
        """`p(simulated | fits best)`, if the models are equally common; each column sums to 1."""
        return self.confusion / self.confusion.sum(0, keepdims=True)

    def table(self) -> Table:
        """One row for each pair of a simulated and a fitted model."""
        import pandas as pd

        pairs = pd.MultiIndex.from_product([self.models] * 2, names=["simulated", "fitted"])
        columns = {name: np.ravel(getattr(self, name)) for name in ("wins", "confusion", "inversion")}
        return pd.DataFrame(
            columns | {"not_converged": np.sum(~self.converged, 2).ravel()}, pairs
        ).reset_index()


def recover_models(
    comparison: Comparison,
    episodes: Episodes,
    *,
    key: PRNGKeyArray,
    payoffs: Schedule = None,
    win_probs: Schedule = None,
    **options: Any,
) -> ModelRecovery:
    """Let each subject's fit of each model play their trials again, and fit every model to those choices.

    `replay_task` explains `payoffs` and `win_probs`, and the other options are those of `fit_model`.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> key, models = jax.random.key(0), {"one": tx.WinStayLoseShift(), "same": tx.WinStayLoseShift()}
        >>> comparison = tx.compare_models(episodes, models, key=key, folds=None)
        >>> tx.recover_models(comparison, episodes, key=key).confusion.tolist()
        [[0.5, 0.5], [0.5, 0.5]]
    """
    if not isinstance(comparison, Comparison):
        raise ValueError(
            f"comparison must be the result of compare_models, not a {type(comparison).__name__}"
        )
    fits, (playing, fitting) = comparison.fits, jax.random.split(require_key(key))
    schedules = {"payoffs": payoffs, "win_probs": win_probs}

    def fit_all(truth: ModelFit, key: Array) -> list[ModelFit]:
        task = task_options(truth, episodes, options)
        replayed = replay_task(playable(truth), episodes, key=key, **schedules, **task)
        return [refit(fit, replayed, fitting, task | options) for fit in fits.values()]

    rows = list(map(fit_all, fits.values(), jax.random.split(playing, len(fits))))
    return ModelRecovery(
        jnp.array([[jnp.where(fit.n_trials > 0, fit.bic, jnp.nan) for fit in row] for row in rows]),
        jnp.array([[fit.converged for fit in row] for row in rows]),
        {name: Recovery(fits[name].parameters, rows[i][i]) for i, name in enumerate(fits)},
        tuple(fits),
    )
