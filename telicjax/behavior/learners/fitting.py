"""Maximum-likelihood fits of a learner: all subjects, starts and folds in one batch."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.behavior.learners.likelihood import Trials, of_subject, run_trials, score, task_size, trials_of
from telicjax.behavior.learners.models import AbstractLearner
from telicjax.behavior.learners.traced import as_traced
from telicjax.core.checks import is_traced, require_count, require_key
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status
from telicjax.numerics.descent import descend
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.numerics.loop import Outcome
from telicjax.numerics.minimize import at_minimum
from telicjax.numerics.settings import Settings
from telicjax.worlds.episodes import Episodes

# This many random points are tried for each start; trying one costs a fraction of a step.
_CANDIDATES = 8
# Up to this many parameters, forward mode is faster than keeping every trial for a backward pass.
_FORWARD_SIZE = 6
# A step scans the trials, which is far more work than the size of its arrays suggests.
_WORK = 1280


class ModelFit(AbstractResult):
    """One fit for each subject, so every field has a subject axis.

    `status` is the worst of the fit to all trials and of those to the folds, each at its best start. A
    subject with no trials has `TOO_FEW_SAMPLES`.

    Attributes:
        model: the learner, with the fitted parameters.
        parameters: those that were fitted, by name.
        log_likelihood: `Σ log p(choice | earlier trials)`, in nats.
        held_out_log_likelihood: the sum over the folds, each scored by a fit without it; NaN without folds.
        n_trials: how many choices were scored.
        n_held_out: how many of them lie in the folds.
        reward_range: the rewards that count as 0 and 1 for a learner with `unit_rewards`.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> fit = tx.fit_model(tx.WinStayLoseShift(), episodes, key=jax.random.key(0))
        >>> round(fit.log_likelihood.item(), 2)  # log(1/2) + 3 log(3/4) + log(1/4)
        -2.94
    """

    model: AbstractLearner
    parameters: dict[str, Float[Array, " subjects"]]
    log_likelihood: Float[Array, " subjects"]
    held_out_log_likelihood: Float[Array, " subjects"]
    n_trials: Int[Array, " subjects"]
    n_held_out: Int[Array, " subjects"]
    reward_range: Float[Array, "subjects 2"]
    _advice: ClassVar = {
        Status.STEP_LIMIT: "Raise max_steps or n_starts.",
        Status.NO_PROGRESS: "Rounding hides any gain. Use float64 (JAX_ENABLE_X64=1), or raise n_starts.",
        Status.TOO_FEW_SAMPLES: "The subject has no answered trials.",
    }

    def _shown(self) -> dict[str, PyTree]:
        return self.parameters | {name: getattr(self, name) for name in ("log_likelihood", "bic", "n_trials")}

    @property
    def on_bound(self) -> dict[str, Bool[Array, " subjects"]]:
        """Whose estimate of each parameter is at an end of its range, so that the bound decided it."""
        return {name: is_on_bound(value, *self.model.bounds[name]) for name, value in self.parameters.items()}

    @property
    def bic(self) -> Float[Array, " subjects"]:
        """`parameters · log n_trials - 2 log_likelihood`; lower is better."""
        return len(self.parameters) * jnp.log(jnp.maximum(self.n_trials, 1)) - 2 * self.log_likelihood


def is_on_bound[Numbers: (Array, np.ndarray)](estimates: Numbers, low: float, high: float) -> Numbers:
    """Which estimates are within a ten-thousandth of their range from one of its ends."""
    margin = 1e-4 * (high - low)
    return (estimates <= low + margin) | (estimates >= high - margin)


def fit_model(
    model: AbstractLearner,
    episodes: Episodes,
    *,
    key: PRNGKeyArray,
    n_starts: int | None = None,
    folds: int | None = None,
    forward: bool = False,
    fixed: Sequence[str] = (),
    reward_range: Float[ArrayLike, "*subjects 2"] | None = None,
    n_states: int | None = None,
    n_actions: int | None = None,
    max_steps: ArrayLike = 500,
    on_failure: OnFailure = "nan",
) -> ModelFit:
    """Fit each subject's parameters within their bounds, keeping the best of `n_starts` random starts.

    Args:
        n_starts: by default 10 for up to three parameters, and 10 more for each further one, up to 40.
        folds: for a held-out likelihood, the number of consecutive runs into which each subject's trials are
            cut. The learner lives through every trial, but is fitted on the choices of the other runs only.
        forward: whether the runs cover only the later half of the trials, and each is scored by a fit to all
            trials before it, so that no prediction knows the future.
        fixed: parameters that keep the model's value.
        reward_range: the task's least and greatest reward, which `unit_rewards` maps to 0 and 1. By default
            they come from each subject's own rewards; see `AbstractLearner`.
        n_states: needed if some arms were never chosen, or if traced episodes have no labels.
        n_actions: likewise.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> fit = tx.fit_model(tx.WinStayLoseShift(), episodes, key=jax.random.key(0))
        >>> round(fit.parameters["win_stay"].item(), 2)  # three stays after four wins
        0.75
    """
    sizes = task_size(episodes, n_states, n_actions)
    trials, ends, valid = trials_of(model, episodes, reward_range)
    fixed = [fixed] if isinstance(fixed, str) else fixed
    if unknown := [name for name in fixed if name not in model.bounds]:
        raise ValueError(f"fixed names {unknown[0]!r}, but the parameters are {', '.join(model.bounds)}")
    names = tuple(name for name in model.bounds if name not in fixed)
    folds = 0 if folds is None else require_count("folds", folds, 2)
    n_starts = 10 * min(max(len(names) - 2, 1), 4) if n_starts is None else n_starts
    # The values of fitted parameters play no part, so their shapes need not cause a compilation.
    learner = as_traced(model.replace(**{name: np.zeros(()) for name in names}), sizes)
    trials, counts = (
        _by_subject(trials, episodes),
        (require_count("n_starts", n_starts), folds, bool(forward)),
    )
    settings = Settings.of(None, max_steps, on_failure, valid=valid)
    found = _fit(learner, trials, require_key(key), names, sizes, counts, settings)
    return ModelFit(**found, model=model.replace(**found["parameters"]), reward_range=ends)


def _by_subject(trials: Trials, episodes: Episodes) -> Trials:
    """Each subject's answered trials in one row."""
    subjects, steps = episodes.n_subjects, episodes.states.shape[1]
    xp: Any = jnp if is_traced((trials.actions, episodes.subject)) else np
    taken = xp.asarray(trials.actions) >= 0
    owner = xp.where(taken, xp.asarray(episodes.subject)[:, None], subjects).ravel()
    order = xp.argsort(owner, stable=True)
    edges = xp.searchsorted(owner[order], xp.arange(subjects + 1))
    if xp is np:
        # Rounding up lets tables that differ only in a few missed trials share a compilation.
        unit = min(steps, 64) if len(episodes) > subjects else steps
        width = max(1, math.ceil(np.diff(edges).max() / unit)) * unit
    elif is_traced(episodes.subject):
        width = steps * max(1, len(episodes) - subjects + 1)
    else:
        width = steps * int(np.bincount(episodes.subject).max())
    slots = edges[:-1, None] + xp.arange(width)[None]
    picks = order[xp.minimum(slots, owner.size - 1)]
    trials = trials._replace(first=taken & (xp.cumsum(taken, axis=1) == 1))
    rows = Trials(*((jnp if is_traced(x) else xp).asarray(x).ravel()[picks] for x in trials))
    return rows._replace(actions=xp.where(slots < edges[1:, None], rows.actions, -1))


class _Loss(eqx.Module):
    """The mean negative log-likelihood, as a function of one angle for each parameter.

    A parameter is `low + (high - low) sin²(angle)`, so an optimum on a bound is an ordinary smooth minimum.
    """

    model: AbstractLearner
    trials: Trials
    weights: Float[Array, " T"]
    names: tuple[str, ...] = eqx.field(static=True)
    sizes: tuple[int, int] = eqx.field(static=True)

    def parameters(self, angles: Array) -> dict[str, Array]:
        shares, bounds = jnp.sin(angles) ** 2, [self.model.bounds[name] for name in self.names]
        values = [jnp.minimum(low + (high - low) * shares[i], high) for i, (low, high) in enumerate(bounds)]
        return dict(zip(self.names, values, strict=True))

    def log_probs(self, angles: Array) -> Float[Array, " T"]:
        return run_trials(self.model.replace(**self.parameters(angles)), self.trials, self.sizes, score)

    def __call__(self, angles: Array) -> Array:
        return -jnp.sum(self.weights * jnp.where(self.weights > 0, self.log_probs(angles), 0))


def _starts(loss: _Loss, candidates: Float[Array, "candidates P"]) -> Float[Array, "starts P"]:
    """The candidates that are farthest from any likelier one, and so tend to lie in different basins.

    The likeliest candidates alone would crowd into the widest basin, which need not be the deepest.
    """
    values = jnp.nan_to_num(jax.vmap(loss)(candidates), nan=jnp.inf, posinf=jnp.inf)

    def isolation(point: tuple[Array, Array]) -> Array:
        angles, value = point
        distances = jnp.sum((candidates - angles[None]) ** 2, axis=1)
        return jnp.where(value < jnp.inf, jnp.min(distances, where=values < value, initial=jnp.inf), -1)

    # In batches, so that memory is not quadratic in the number of starts.
    isolations = jax.lax.map(isolation, (candidates, values), batch_size=min(len(values), 128))
    return candidates[jax.lax.top_k(isolations, len(values) // _CANDIDATES)[1]]


def _search(loss: _Loss, candidates: Float[Array, "candidates P"], settings: Settings) -> Outcome:
    def evaluate(angles: Array, _: None) -> tuple:
        if len(angles) > _FORWARD_SIZE:
            return *jax.value_and_grad(loss)(angles), None
        gradient, value = jax.jacfwd(lambda angles: (loss(angles),) * 2, has_aux=True)(angles)
        return value, gradient, None

    def from_start(start: Array) -> Outcome:
        # A learner's recursion magnifies rounding from trial to trial.
        error = 100 * float(jnp.finfo(start.dtype).eps)
        max_steps, valid = settings.max_steps, settings.valid
        return descend(evaluate, start, max_steps=max_steps, valid=valid, error=error, work=_WORK)

    outcomes = jax.vmap(from_start)(_starts(loss, candidates))
    # Among starts that found the same optimum but for rounding, prefer one that converged.
    values = jnp.nan_to_num(outcomes.state.value, nan=jnp.inf) + 1e-6 * (outcomes.status != Status.CONVERGED)
    return jax.tree.map(lambda leaf: leaf[jnp.argmin(values)], outcomes)


@jit
def _fit(
    model: AbstractLearner,
    trials: Trials,
    key: Array,
    names: tuple[str, ...],
    sizes: tuple[int, int],
    counts: tuple[int, int, bool],
    settings: Settings,
) -> dict:
    n_starts, folds, forward = counts
    # Everyone gets the same candidates, so that a subject's fit does not depend on who else is in the table.
    candidates = jax.random.uniform(key, (n_starts * _CANDIDATES, len(names)), maxval=jnp.pi / 2)

    def held_out(total: Array) -> Array:
        return total // (1 + forward) * (folds > 0)

    def fit_fold(learner: AbstractLearner, trials: Trials, left_out: Array) -> tuple:
        taken = trials.actions >= 0
        scored = held_out(taken.sum())
        run = (jnp.arange(len(taken)) - (taken.sum() - scored)) * folds // jnp.maximum(scored, 1)
        unused = (left_out >= 0) & (run >= left_out if forward else run == left_out)
        held, used = taken & unused & (run == left_out), (taken & ~unused).astype(trials.rewards.dtype)
        loss = _Loss(learner, trials, used / jnp.maximum(used.sum(), 1), names, sizes)
        if names:
            outcome = _search(detach(loss), candidates, settings)
            (angles, value), report = at_minimum(loss, outcome, settings.on_failure), outcome[1:]
        else:
            angles, value = jnp.zeros(0), jnp.where(settings.valid, loss(jnp.zeros(0)), jnp.nan)
            status = jnp.where(jnp.isnan(value), Status.INVALID_INPUT, Status.CONVERGED).astype(jnp.int32)
            report = (status, jnp.zeros_like(value), jnp.int32(0))
        unseen = jnp.sum(jnp.where(held, loss.log_probs(angles), 0)) if folds else jnp.nan * detach(value)
        return report, loss.parameters(angles), -value * used.sum(), unseen

    def fit_subject(who: Array, trials: Trials) -> dict:
        learner, total = of_subject(model, who), jnp.sum(trials.actions >= 0)
        by_fold = jax.vmap(lambda left_out: fit_fold(learner, trials, left_out))
        (status, residual, steps), parameters, likelihood, unseen = by_fold(jnp.arange(-1, folds))
        status = jnp.where(total > 0, status.max(), Status.TOO_FEW_SAMPLES).astype(jnp.int32)
        known = status < Status.TOO_FEW_SAMPLES
        parameters = {name: jnp.where(known, value[0], jnp.nan) for name, value in parameters.items()}
        report = {"status": status, "residual": residual.max(), "steps": steps[0], "parameters": parameters}
        scores = {"log_likelihood": likelihood[0], "held_out_log_likelihood": unseen.sum(), "n_trials": total}
        return report | scores | {"n_held_out": held_out(total)}

    return jax.vmap(fit_subject)(jnp.arange(len(trials.states)), trials)
