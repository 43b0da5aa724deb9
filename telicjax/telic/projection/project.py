"""The information projection on a telic state, and the telic distance."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from telicjax.core.checks import as_float, is_traced, require_shape
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, bare
from telicjax.numerics.implicit import OnFailure, Rule, detach, implicit
from telicjax.numerics.linear.dense import solve_dense
from telicjax.numerics.settings import Settings
from telicjax.telic.experiences.base import (
    AbstractExperiences,
    Refined,
    TiltedExperiences,
    behavior_of_kind,
    is_tilted,
    precision_of,
    require_experiences,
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
    _of_policy: bool = eqx.field(static=True)

    @property
    def policy_share(self) -> Float[Array, ""]:
        """The part of `distance` that tilts the choice of actions, `Σ_t E[KL(P*(a | history) || π(a|s))]`.

        It needs Markov, temporal, bandit or arrival experiences, or their causal form.
        """
        if not self._of_policy:
            raise ValueError("only the projection of a policy's own experiences can be split")
        share = _policy_divergence(self.experiences, self.status.ndim)
        return jnp.where(self.converged, jnp.minimum(share, self.distance), jnp.nan)

    @property
    def environment_share(self) -> Float[Array, ""]:
        """The rest of `distance`, which tilts the first state and the outcomes of actions. No policy can."""
        return self.distance - self.policy_share

    def _shown(self) -> dict[str, object]:
        exact = np.isinf(np.asarray(self.effective_samples)).all()
        hidden = ("standard_error", "effective_samples") if exact else ()
        return {name: value for name, value in super()._shown().items() if name not in hidden}


def project(
    experiences: AbstractExperiences,
    state: TelicState,
    *,
    initial: Float[ArrayLike, " K"] | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 500,
    on_failure: OnFailure = "nan",
) -> Projection:
    """Minimize `KL(P || experiences)` over the distributions `P` in the state (Amir et al., Eq. 9).

    The answer is `P* ∝ Q exp(λ·f)`, where `λ` maximizes `Σ_k min(λ_k lower_k, λ_k upper_k) - log Z(λ)`.

    `experiences` is of any kind with a `log_partition` method. `initial` is a warm start for the multipliers.
    `tolerance` is the duality gap to stop at, relative to the distance; the default is near rounding error.

    Examples:
        >>> coin = tx.FiniteExperiences(jnp.log(jnp.array([0.5, 0.5])), jnp.array([0.0, 1.0]))
        >>> nearest = tx.project(coin, tx.TelicState(lower=0.75))
        >>> print(f"{nearest.distance:.4f} {nearest.multipliers[0]:.4f}")  # KL(3/4 || 1/2), log 3
        0.1308 1.0986
    """
    return _solve(
        experiences, state, initial, Settings.of(tolerance, max_steps, on_failure, largest=1), whole=True
    )


def telic_distance(
    experiences: AbstractExperiences,
    state: TelicState,
    *,
    initial: Float[ArrayLike, " K"] | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 500,
    on_failure: OnFailure = "nan",
) -> Float[Array, ""]:
    """`min KL(P || experiences)` over the state (Amir et al., Eq. 7), which is `project`'s `distance` alone.

    It is `+inf` if the state is infeasible, and NaN if it was not solved.

    Examples:
        >>> coin = tx.FiniteExperiences(jnp.log(jnp.array([0.5, 0.5])), jnp.array([0.0, 1.0]))
        >>> print(f"{tx.telic_distance(coin, tx.TelicState(lower=1)):.4f}")  # log 2
        0.6931
    """
    return _solve(
        experiences, state, initial, Settings.of(tolerance, max_steps, on_failure, largest=1), whole=False
    )


class Options(NamedTuple):
    """`behavior` tells a user's own kind of experiences from the one that was compiled."""

    initial: Array | None
    settings: Settings
    behavior: Hashable
    whole: bool


class _Problem(NamedTuple):
    """The differentiable inputs in the solver's units, and which bound each solved multiplier presses on."""

    experiences: AbstractExperiences
    bounds: Float[Array, " K"]
    active: Bool[Array, " K"]
    refinement: tuple[Float[Array, " K"], Bool[Array, ""]] | None

    def log_partition(self, multipliers: Array) -> Array:
        """`log Z` at the solution, up to a constant."""
        return self.experiences.log_partition(_refined(self.experiences, multipliers, self.refinement))


def _solve(
    experiences: AbstractExperiences,
    state: TelicState,
    initial: ArrayLike | None,
    settings: Settings,
    whole: bool,
) -> PyTree:
    require_experiences(experiences)
    if not isinstance(state, TelicState):
        raise TypeError(
            f"state must be a TelicState, such as TelicState(lower=0.9), not {type(state).__name__}"
        )
    size = state.lower.shape[-1]
    require_shape("state.lower", state.lower, (getattr(experiences, "n_features", None) or "K",))
    if size > MAX_FEATURES:
        raise ValueError(f"state bounds {size:,} features; the limit is {MAX_FEATURES:,}")
    if initial is not None:
        require_shape("initial", initial, (size,))
        initial = as_float(initial)
    options = Options(initial, settings, behavior_of_kind(experiences, size), whole)
    # The precise stage doubles the time to compile, so an eager call first sees whether it is needed.
    if not is_traced((experiences, state, options)):
        result, needed = project_in_stages(experiences, state, options, False)
        if not is_traced(needed) and not needed:
            return result
    return project_in_stages(experiences, state, options, True)[0]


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


@jit
def _policy_divergence(experiences: AbstractExperiences, batch_axes: int) -> Array:
    if not batch_axes:
        return experiences.policy_divergence()
    return eqx.filter_vmap(lambda lane: _policy_divergence(lane, batch_axes - 1))(experiences)


def _refined(experiences: AbstractExperiences, high: Array, refinement: tuple | None) -> PyTree:
    return Refined(high, *refinement) if refinement and experiences.refinable else high


@jit
def project_in_stages(
    experiences: AbstractExperiences, state: TelicState, options: Options, precise: bool
) -> tuple[PyTree, Bool[Array, ""]]:
    """The `whole` projection or its bare distance, and whether it needs the `precise` stage."""
    dtype = precision_of(experiences)
    zeros = jnp.zeros(state.lower.shape, dtype)
    if not isinstance(experiences, AbstractExperiences):
        experiences = TiltedExperiences(base=experiences, tilt=zeros)
    model, offset, scale, max_distance, resolution, counts = experiences.standardized()
    lower, upper = ((bound.astype(dtype) - offset) / scale for bound in (state.lower, state.upper))
    eps = jnp.finfo(dtype).eps
    rounding = zeros + eps * jnp.abs(offset) / scale
    bounds = detach(Bounds(lower, upper, rounding, zeros + resolution, max_distance))
    initial = None if options.initial is None else options.initial.astype(dtype) * scale
    settings = options.settings.only_if(experiences.valid() & state.valid())
    outcome = solve_plainly(detach(model), bounds, initial, settings, final=counts)
    refined, on_failure = unsettled(outcome, settings) & (not counts), settings.on_failure
    if precise := precise and not counts:
        outcome = solve_precisely(detach(model), bounds, outcome, settings)
    (multipliers, low), distance, moments = jax.lax.stop_gradient(outcome.state)
    status, error, samples = detach(experiences).reliability(multipliers / scale, outcome.status)

    active = (multipliers != 0) | (lower == upper)
    pressed = jnp.where(active, jnp.where(multipliers > 0, lower, upper), 0)
    problem = _Problem(model, pressed, active, (low, refined) if precise else None)
    undefined = (outcome.status == Status.INFEASIBLE) | (status == Status.INVALID_INPUT)
    distance = jnp.where(undefined, bare(distance, status), distance)
    distance = implicit(_DISTANCE, distance, multipliers, problem, status=status, on_failure=on_failure)
    if not options.whole:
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
        _of_policy=not is_tilted(experiences),
        multipliers=solution[0] / scale,
        moments=offset + scale * solution[1],
        experiences=experiences.tilted(tilt),
        standard_error=jnp.asarray(error, dtype),
        effective_samples=jnp.asarray(samples, dtype),
    )
    return projection, refined
