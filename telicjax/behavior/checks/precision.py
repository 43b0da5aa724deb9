"""How closely each subject's choices pin down each parameter, and which they leave open."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from telicjax.behavior.learners.comparison import playable, task_options
from telicjax.behavior.learners.fitting import ModelFit, _by_subject
from telicjax.behavior.learners.likelihood import Trials, of_subject, run_trials, trials_of
from telicjax.behavior.learners.models import AbstractLearner
from telicjax.behavior.learners.traced import as_traced
from telicjax.core.printing import AbstractSummary
from telicjax.core.sharding import jit
from telicjax.numerics.linear.dense import matmul
from telicjax.worlds.episodes import Episodes

# A 95% interval reaches this many standard errors to each side.
_REACH = 1.96


class ParameterErrors(AbstractSummary):
    """The precision of a fit, by parameter and subject.

    Attributes:
        standard_error: infinite where the parameter has no effect, or one that the others can undo.
        unidentified: where the 95% interval is wider than the parameter's whole range.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> fit = tx.fit_model(tx.WinStayLoseShift(), episodes, key=jax.random.key(0))
        >>> tx.parameter_errors(fit, episodes).unidentified["lose_shift"].tolist()  # no choice follows a loss
        [True]
    """

    standard_error: dict[str, Float[Array, " subjects"]]
    unidentified: dict[str, Bool[Array, " subjects"]]

    def _shown(self) -> dict[str, PyTree]:
        errors = {f"error of {name}": error for name, error in self.standard_error.items()}
        marked = self.unidentified.items()
        return errors | {f"subjects with {name} unidentified": who.sum() for name, who in marked if who.any()}


def parameter_errors(
    fit: ModelFit, episodes: Episodes, *, n_states: int | None = None, n_actions: int | None = None
) -> ParameterErrors:
    """Standard errors `√diag(F⁻¹)` from the Fisher information `F = Σ_t Σ_a p ∇log p ∇log pᵀ` at the fit.

    They describe the likelihood near the estimate, so they are rough for few trials. Where a bound stops the
    log-likelihood from rising at the slope `g`, it falls inward within `1/g`, so `F`'s diagonal gains `g²`.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> fit = tx.fit_model(tx.WinStayLoseShift(), episodes, key=jax.random.key(0))
        >>> round(tx.parameter_errors(fit, episodes).standard_error["win_stay"].item(), 2)  # √(3/4 · 1/4 / 4)
        0.22
    """
    task = task_options(fit, episodes, {"n_states": n_states, "n_actions": n_actions})
    if not fit.parameters:
        return ParameterErrors({}, {})
    model, sizes = playable(fit), (task["n_states"], task["n_actions"])
    trials = _by_subject(trials_of(model, episodes, fit.reward_range)[0], episodes)
    return _errors(as_traced(model, sizes), fit.parameters, trials, sizes)


def _inverse_diagonal(information: Float[Array, "P P"]) -> Float[Array, " P"]:
    """Infinite for the parameters that take part in a direction without information."""
    rounding = 100 * jnp.finfo(information.dtype).eps
    scales = jnp.sqrt(jnp.diag(information))
    scales = jnp.where(scales == 0, 1, scales)
    values, vectors = jnp.linalg.eigh(information / scales[:, None] / scales[None])
    flat = values < rounding
    variances = matmul(vectors**2, jnp.where(flat, 0, 1 / values)) / scales**2
    return jnp.where(matmul(vectors**2, flat.astype(values.dtype)) > rounding, jnp.inf, variances)


@jit
def _errors(
    model: AbstractLearner, estimates: dict[str, Array], trials: Trials, sizes: tuple[int, int]
) -> ParameterErrors:
    def follow(log_probs: Array, trial: Trials) -> tuple:
        return trial.actions, trial.rewards, log_probs

    def subject(who: Array, trials: Trials, point: Float[Array, " P"]) -> Float[Array, " P"]:
        def log_probs(point: Array) -> tuple[Array, Array]:
            learner = of_subject(model, who).replace(**dict(zip(estimates, point, strict=True)))
            return (run_trials(learner, trials, sizes, follow),) * 2

        slopes, logs = jax.jacfwd(log_probs, has_aux=True)(point)
        roots = jnp.where(trials.actions[:, None] >= 0, jnp.exp(logs / 2), 0)[..., None]
        rows = jnp.where(roots > 0, roots * slopes, 0).reshape(-1, len(point))
        chosen = trials.actions[:, None] == jnp.arange(sizes[1])[None]
        slope = jnp.sum(jnp.where(chosen[..., None], slopes, 0), (0, 1))
        variances = _inverse_diagonal(matmul(rows.T, rows) + jnp.diag(slope**2))
        return jnp.where(jnp.isnan(point), jnp.nan, jnp.sqrt(variances))

    points = jnp.stack(list(estimates.values()), 1)
    errors = dict(zip(estimates, jax.vmap(subject)(jnp.arange(len(points)), trials, points).T, strict=True))
    widths = {name: high - low for name, (low, high) in model.bounds.items()}
    return ParameterErrors(errors, {name: 2 * _REACH * errors[name] > widths[name] for name in errors})
