"""The information projection on a telic state, and the telic distance."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from telicjax.core.checks import as_float, is_traced, require_shape, require_within
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, bare
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.linear.dense import solve_dense
from telicjax.telic.experiences.base import (
    AbstractExperiences,
    Refined,
    TiltedExperiences,
    behavior_of_kind,
    precision_of,
)
from telicjax.telic.projection.dual import Bounds
from telicjax.telic.projection.stages import solve_plainly, solve_precisely, unsettled
from telicjax.telic.state import TelicState

MAX_FEATURES = 4096


class Projection(AbstractResult):
    """The distribution `P*` in a telic state that is nearest to the experiences `Q`.

    `residual` estimates the duality gap, in nats. An infeasible lane has infinite `distance`, and NaN
    `multipliers` and `moments`. Any other unsolved lane has NaN `distance`, and otherwise the last iterate.

    Attributes:
        distance: `KL(P* || Q)`, the telic distance.
        multipliers: `λ` in `P* ∝ Q exp(λ·f)`; positive on a lower bound and negative on an upper one.
        moments: `E_P*[f]`.
        experiences: `P*`.
        standard_error: of `distance`; 0 unless the experiences are sampled.
        effective_samples: how many samples carry `P*`; infinite unless the experiences are sampled.
        last_distance: `distance`, or the last iterate's if unsolved. For exact kinds that is a lower bound.

    Examples:
        >>> coin = tx.FiniteExperiences(jnp.log(jnp.array([0.5, 0.5])), jnp.array([0.0, 1.0]))
        >>> nearest = tx.project(coin, tx.TelicState(lower=0.75))
        >>> print(nearest.converged, nearest.experiences.probs.round(3))
        True [0.25 0.75]
    """

    distance: Float[Array, ""]
    multipliers: Float[Array, " K"]
    moments: Float[Array, " K"]
    experiences: Any = eqx.field(metadata={"swept": False})
    standard_error: Float[Array, ""]
    effective_samples: Float[Array, ""]
    last_distance: Float[Array, ""] = eqx.field(repr=False, metadata={"swept": False})

    def _shown(self) -> dict[str, object]:
        exact = np.all(np.isinf(self.effective_samples))
        hidden = ("standard_error", "effective_samples") if exact else ()
        return {name: value for name, value in super()._shown().items() if name not in hidden}


def project(
    experiences: Any,
    state: TelicState,
    *,
    initial: Float[ArrayLike, " K"] | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 500,
    on_failure: OnFailure = "nan",
) -> Projection:
    """Minimize `KL(P || experiences)` over the distributions `P` in the state.

    `experiences` is of any kind with a `log_partition` method. `initial` is a warm start for the multipliers.
    `tolerance` is the duality gap to stop at, relative to the distance; the default is near rounding error.

    >>> from telicjax import FiniteExperiences
    >>> die = FiniteExperiences(jnp.log(jnp.full(6, 1 / 6)), jnp.arange(1, 7))
    >>> round(float(project(die, TelicState(4.5, 4.5)).distance), 4)
    0.1782
    """
    options = _options(experiences, state, initial, tolerance, max_steps)
    return _as_needed(experiences, state, options, on_failure, whole=True)


def telic_distance(
    experiences: Any,
    state: TelicState,
    *,
    initial: Float[ArrayLike, " K"] | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 500,
    on_failure: OnFailure = "nan",
) -> Float[Array, ""]:
    """The `distance` of `project` alone: `+inf` if the state is infeasible, and NaN if it was not solved."""
    options = _options(experiences, state, initial, tolerance, max_steps)
    return _as_needed(experiences, state, options, on_failure, whole=False)


class _Options(NamedTuple):
    initial: Array | None
    tolerance: Array | None
    max_steps: Any
    valid: Any
    behavior: Hashable


class _Problem(NamedTuple):
    """The differentiable inputs in the solver's units, and which bound each solved multiplier presses on."""

    experiences: AbstractExperiences
    bounds: Float[Array, " K"]
    active: Bool[Array, " K"]
    refinement: tuple[Float[Array, " K"], Bool[Array, ""]] | None

    def log_partition(self, multipliers: Array) -> Array:
        """`log Z` at the solution, up to a constant."""
        return self.experiences.log_partition(_refined(self.experiences, multipliers, self.refinement))


def _options(experiences: Any, state: TelicState, initial: Any, tolerance: Any, max_steps: Any) -> _Options:
    if not hasattr(experiences, "log_partition"):
        raise TypeError(f"experiences needs a log_partition method, which {type(experiences).__name__} lacks")
    size = state.lower.shape[-1]
    require_shape("state.lower", state.lower, (getattr(experiences, "n_features", None) or "K",))
    if size > MAX_FEATURES:
        raise ValueError(f"state bounds {size:,} features; the limit is {MAX_FEATURES:,}")
    if initial is not None:
        require_shape("initial", initial, (size,))
    valid = True if tolerance is None else require_within("tolerance", tolerance, 0, 1)
    initial, tolerance = (None if value is None else as_float(value) for value in (initial, tolerance))
    max_steps, valid = (value if is_traced(value) else np.asarray(value) for value in (max_steps, valid))
    return _Options(initial, tolerance, max_steps, valid, behavior_of_kind(experiences, size))


def _moments(multipliers: Array, problem: _Problem) -> Array:
    return jax.grad(problem.log_partition)(multipliers)


def _optimality(multipliers: Array, problem: _Problem) -> Array:
    free = jnp.where(problem.active, multipliers, 0)
    return jnp.where(problem.active, _moments(free, problem) - problem.bounds, multipliers)


def _dual(multipliers: Array, problem: _Problem) -> Array:
    return jnp.sum(multipliers * problem.bounds) - problem.log_partition(multipliers)


_DISTANCE = Rule(_optimality, solve_dense, _dual, stationary=True)
_SOLUTION = Rule(
    _optimality, solve_dense, lambda multipliers, problem: (multipliers, _moments(multipliers, problem))
)


def _refined(experiences: AbstractExperiences, high: Array, refinement: tuple | None) -> Any:
    return Refined(high, *refinement) if refinement and experiences.refinable else high


def _as_needed(
    experiences: Any, state: TelicState, options: _Options, on_failure: OnFailure, whole: bool
) -> Any:
    """The precise stage doubles the time to compile, so an eager call first sees whether it is needed."""
    if not is_traced((experiences, state, options)):
        result, needed = _project(experiences, state, options, on_failure, whole, False)
        if not is_traced(needed) and not needed:
            return result
    return _project(experiences, state, options, on_failure, whole, True)[0]


@jit
def _project(
    experiences: Any, state: TelicState, options: _Options, on_failure: OnFailure, whole: bool, precise: bool
) -> tuple[Any, Bool[Array, ""]]:
    """The `whole` projection or its bare distance, and whether it needs the `precise` stage."""
    dtype = precision_of(experiences)
    zeros = jnp.zeros(state.lower.shape, dtype)
    if not isinstance(experiences, AbstractExperiences):
        experiences = TiltedExperiences(experiences, zeros)
    model, offset, scale, max_distance, resolution, counts = experiences.standardized()
    lower, upper = ((bound.astype(dtype) - offset) / scale for bound in (state.lower, state.upper))
    eps = jnp.finfo(dtype).eps
    rounding = zeros + eps * jnp.abs(offset) / scale
    bounds = detach(Bounds(lower, upper, rounding, zeros + resolution, max_distance))
    initial = None if options.initial is None else options.initial.astype(dtype) * scale
    tolerance = max(16 * eps, 1e-11) if options.tolerance is None else options.tolerance.astype(dtype)
    valid = options.valid & experiences.valid() & state.valid()
    outcome = solve_plainly(detach(model), bounds, initial, tolerance, options.max_steps, valid, final=counts)
    refined = unsettled(outcome, options.max_steps) & (not counts)
    if precise := precise and not counts:
        outcome = solve_precisely(detach(model), bounds, outcome, tolerance, options.max_steps)
    (multipliers, low), distance, moments = jax.lax.stop_gradient(outcome.state)
    status, error, samples = detach(experiences).reliability(multipliers / scale, outcome.status)

    active = (multipliers != 0) | (lower == upper)
    pressed = jnp.where(active, jnp.where(multipliers > 0, lower, upper), 0)
    problem = _Problem(model, pressed, active, (low, refined) if precise else None)
    undefined = (outcome.status == Status.INFEASIBLE) | (status == Status.INVALID_INPUT)
    distance = jnp.where(undefined, bare(distance, status), distance)
    distance = implicit(_DISTANCE, distance, multipliers, problem, status=status, on_failure=on_failure)
    if not whole:
        return bare(distance, status), refined
    solution = jax.tree.map(lambda value: jnp.where(undefined, jnp.nan, value), (multipliers, moments))
    solution = implicit(_SOLUTION, solution, multipliers, problem, status=status, on_failure=on_failure)
    tilt = _refined(experiences, solution[0] / scale, (low / scale, refined) if precise else None)
    projection = Projection(
        status=status,
        residual=outcome.residual,
        steps=outcome.steps,
        distance=bare(distance, status),
        last_distance=distance,
        multipliers=solution[0] / scale,
        moments=offset + scale * solution[1],
        experiences=experiences.tilted(tilt),
        standard_error=jnp.asarray(error, dtype),
        effective_samples=jnp.asarray(samples, dtype),
    )
    return projection, refined
