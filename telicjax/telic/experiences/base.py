"""What the projection needs from a distribution over experiences."""

import abc
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from telicjax.core.checks import Valid, as_float
from telicjax.core.information import Cumulants
from telicjax.core.sharding import jit
from telicjax.core.tracing import behavior_of
from telicjax.numerics.linear.compensated import Pair, precise_dot
from telicjax.numerics.linear.dense import matmul, square_root
from telicjax.numerics.loop import when

_NO_DYNAMICS = (
    "cannot tell the policy from the environment; Markov, temporal, bandit and arrival experiences can"
)


class Precise(NamedTuple):
    """The tilted experiences, described in a way that features which nearly cancel do not spoil.

    Attributes:
        divergence: their KL from the untilted ones.
        mean, magnitude: `E[f]`, and about `E[|f|]`, to which its rounding error is proportional.
        root: `R`, where the covariance is `RᵀR`.
    """

    log_partition: Pair
    divergence: Float[Array, ""]
    mean: Float[Array, " K"]
    magnitude: Float[Array, " K"]
    root: Float[Array, "K K"]


class Refined(NamedTuple):
    """Multipliers to twice the precision, and whether that is `needed`. Derivatives pass through `high`."""

    high: Float[Array, " K"]
    low: Float[Array, " K"]
    needed: Bool[ArrayLike, ""] = True


class Standard(NamedTuple):
    """The problem as the solver takes it. Only `experiences` carries derivatives.

    Attributes:
        experiences: any with the log-partition function of the features `(f - offset) / scale`, which
            should be of order 1. A smaller description than the original makes each step cheaper.
        offset, scale: per feature.
        max_distance: a bound on every finite distance, so that a dual value above it proves infeasibility.
        resolution: the least size of any of those features' values but 0, if it is known.
        counts: whether the features only count events, and so have no outliers and cancel exactly if at all.
    """

    experiences: "AbstractExperiences"
    offset: Float[ArrayLike, "*K"] = 0.0
    scale: Float[ArrayLike, "*K"] = 1.0
    max_distance: Float[ArrayLike, ""] = 1e9
    resolution: Float[ArrayLike, "*K"] = float("inf")
    counts: bool = False


class Reliability(NamedTuple):
    """A projection's status, standard error and effective sample size, in the light of its sampling."""

    status: Int[Array, ""]
    standard_error: Float[ArrayLike, ""] = 0.0
    effective_samples: Float[ArrayLike, ""] = float("inf")


class AbstractExperiences(eqx.Module):
    """A distribution `Q` over experiences, each with `K` features `f`.

    A new kind needs only `log_partition` and `divergence`. The other methods have general versions, which
    a kind may replace with faster or better conditioned ones.

    Examples:
        >>> class Gaussian(tx.AbstractExperiences):
        ...     mean: float
        ...     def log_partition(self, multipliers):
        ...         return jnp.sum(self.mean * multipliers + multipliers**2 / 2)
        ...     def divergence(self, other):
        ...         return (self.mean - other.mean) ** 2 / 2
        >>> print(f"{tx.telic_distance(Gaussian(0.0), tx.TelicState(lower=2)):.4f}")
        2.0000
    """

    @abc.abstractmethod
    def log_partition(self, multipliers: Float[Array, " K"]) -> Float[Array, ""]:
        """`log Z(λ) = log E_Q[exp(λ·f)]`."""

    @abc.abstractmethod
    def divergence(self, other: Any) -> Float[Array, ""]:
        """`KL(self || other)`, over whole experiences."""

    @property
    def n_features(self) -> int | None:
        """`K`, or `None` to take it from the telic state."""
        return None

    @property
    def moments(self) -> Float[Array, " K"]:
        """`E_Q[f]`."""
        if self.n_features is None:
            raise ValueError(f"{type(self).__name__} needs an n_features property to give its moments")
        return _moments(self, self.n_features, behavior_of_kind(self, self.n_features))

    def tilted(self, multipliers: Float[Array, " K"]) -> "AbstractExperiences":
        """The distribution proportional to `Q exp(λ·f)`."""
        return TiltedExperiences(base=self, tilt=multipliers)

    def causal(self) -> "AbstractExperiences":
        """The same experiences, which a tilt changes only through the policy. See `CausalExperiences`."""
        raise TypeError(f"{type(self).__name__} {_NO_DYNAMICS}")

    def policy_divergence(self) -> Float[Array, ""]:
        """The KL of tilted experiences' actions, given each history, from the untilted policy."""
        raise TypeError(f"{type(self).__name__} {_NO_DYNAMICS}")

    def cumulants(self, multipliers: Float[Array, " K"]) -> Cumulants:
        """One Newton step's inputs. They are never differentiated."""
        return cumulants_of(self.log_partition, multipliers)

    @property
    def refinable(self) -> bool:
        """Whether `log_partition` and `tilted` also take `Refined` multipliers."""
        return False

    def precisely(self, multipliers: Pair) -> Precise:
        """A Newton step's inputs for the problems that `cumulants` cannot settle."""
        value, mean, covariance = self.cumulants(multipliers.high)
        magnitude = jnp.abs(mean) + jnp.sqrt(jnp.abs(jnp.diagonal(covariance)))
        divergence = matmul(multipliers.high, mean) - value
        return Precise(Pair(value, 0 * value), divergence, mean, magnitude, square_root(covariance))

    def standardized(self) -> Standard:
        """The problem in the units that the solver works in."""
        return Standard(self)

    def sketch(self) -> "AbstractExperiences | None":
        """A much cheaper approximation, if there is one, whose projection is a good place to start."""
        return None

    def estimator(self) -> Callable[[Float[Array, " K"]], Cumulants] | None:
        """A cheaper `cumulants`, if there is one, whose covariance alone may be a few percent off."""
        return None

    def reliability(self, multipliers: Float[Array, " K"], status: Int[Array, ""]) -> Reliability:
        """Judge a finished solve. Exact kinds have nothing to add."""
        return Reliability(status)

    def valid(self) -> Valid:
        """Whether traced values pass the checks that concrete ones passed on construction."""
        return True


class AbstractTilted(AbstractExperiences):
    """A kind that stays its own kind when tilted, by keeping the sum of the multipliers in `tilt`."""

    tilt: eqx.AbstractVar[Float[Array, " K"] | None]

    def tilted(self, multipliers: Float[Array, " K"]) -> Self:
        return accumulated(lambda e: e.tilt, self, as_float(multipliers))


class TiltedExperiences(AbstractTilted):
    """`Q exp(λ·f) / Z(λ)` for any `Q` with a `log_partition`."""

    base: AbstractExperiences
    tilt: Float[Array, " K"]  # pyright: ignore[reportIncompatibleVariableOverride]

    @property
    def n_features(self) -> int:
        return len(self.tilt)

    def log_partition(self, multipliers: Float[Array, " K"]) -> Float[Array, ""]:
        return self.base.log_partition(self.tilt + multipliers) - self.base.log_partition(self.tilt)

    def divergence(self, other: AbstractExperiences) -> Float[Array, ""]:
        """`KL(self || other)`, where `other` is the base or another tilt of it."""
        other = (
            other
            if isinstance(other, TiltedExperiences)
            else TiltedExperiences(base=other, tilt=0 * self.tilt)
        )
        if type(other.base) is not type(self.base):
            raise ValueError("other must be these experiences' base, or another tilt of it")
        value = self.log_partition(other.tilt - self.tilt) + matmul(self.tilt - other.tilt, self.moments)
        return jnp.where(eqx.tree_equal(other.base, self.base), value, jnp.nan)


def cumulants_of(log_partition: Callable[[Array], Array], multipliers: Float[Array, " K"]) -> Cumulants:
    """By differentiating twice."""

    def mean_with_values(multipliers: Array) -> tuple[Array, tuple[Array, Array]]:
        value, mean = jax.value_and_grad(log_partition)(multipliers)
        return mean, (value, mean)

    covariance, (value, mean) = jax.jacfwd(mean_with_values, has_aux=True)(multipliers)
    return Cumulants(value, mean, covariance)


def is_tilted(experiences: object) -> bool:
    """Whether a kind that keeps its tilt has one, looking through wrappers."""
    base = getattr(experiences, "base", None)
    return getattr(experiences, "tilt", None) is not None or (base is not None and is_tilted(base))


def require_untilted(experiences: AbstractExperiences) -> None:
    """Raise unless the experiences are still those of a policy."""
    if is_tilted(experiences):
        raise ValueError(
            "these experiences are a projection, which no policy need produce; call causal() first"
        )


def accumulated[Tree](field: Callable[[Tree], Array | None], tree: Tree, term: Array) -> Tree:
    """The tree with the term added to a field, in which `None` stands for 0."""
    total = term if (old := field(tree)) is None else old + term
    return eqx.tree_at(field, tree, total, is_leaf=lambda node: node is None)


def require_experiences(value: object, name: str = "experiences") -> None:
    """Raise unless the value is of some kind of experiences."""
    if not isinstance(value, AbstractExperiences) and not hasattr(value, "log_partition"):
        raise TypeError(f"{name} needs a log_partition method, which {type(value).__name__} lacks")


def precision_of(experiences: PyTree) -> jnp.dtype:
    """The floating type that the experiences' arrays promote to."""
    return jnp.result_type(float, *filter(eqx.is_inexact_array, jax.tree.leaves(experiences)))


def behavior_of_kind(experiences: AbstractExperiences, size: int) -> Hashable:
    """What tells a user's own kind, as it behaves today, from the one that was compiled."""
    kind = experiences
    while kind is not None and type(kind).__module__.startswith("telicjax."):
        kind = getattr(kind, "base", None)
    if kind is None:
        return None
    multipliers = jax.ShapeDtypeStruct((size,), precision_of(experiences))
    return behavior_of(lambda kind, multipliers: kind.log_partition(multipliers), experiences, multipliers)


def feature_units(
    low: Float[Array, " K"], high: Float[Array, " K"]
) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
    """An offset and scale that bring features with this range to order 1, losing no digits.

    A range that holds 0 is not shifted, which keeps the small mean of a rare event exact.
    """
    low, high = (jnp.nan_to_num(jax.lax.stop_gradient(end), posinf=0, neginf=0) for end in (low, high))
    offset = jnp.clip(0, low, high)
    size = jnp.where(high > low, high - low, jnp.where(offset != 0, jnp.abs(offset), 1))
    return offset, jnp.ldexp(jnp.ones_like(size), jnp.round(jnp.log2(size)).astype(jnp.int32))


def resolution_of(features: Float[Array, "N K"]) -> Float[Array, " K"]:
    """The `resolution` of `Standard`."""
    sizes = jnp.abs(jax.lax.stop_gradient(features))
    return jnp.where(sizes > 0, sizes, jnp.inf).min(0)


def from_heaviest(exponents: Pair, log_weights: Float[Array, " N"]) -> tuple[Pair, Float[Array, " N"]]:
    """The exponent of the row that is heaviest once tilted, and each row's less that."""
    high, low = exponents
    heaviest = jnp.argmax(jax.lax.stop_gradient(log_weights) + high)
    return Pair(high[heaviest], low[heaviest]), (high - high[heaviest]) + (low - low[heaviest])


def exponents(
    features: Float[Array, "*rows K"],
    multipliers: Float[ArrayLike, " K"] | Refined,
    log_weights: Float[Array, "*rows"] | None = None,
) -> Float[Array, "*rows"]:
    """`λ·f`. With `log_weights` it may be less a constant, so that the heaviest rows keep their digits."""
    if not isinstance(multipliers, Refined):
        return matmul(features, as_float(multipliers))

    def precisely(_: Array) -> Array:
        exact = precise_dot(features, Pair(multipliers.high, multipliers.low))
        return exact.high if log_weights is None else from_heaviest(exact, log_weights)[1]

    plain = matmul(features, multipliers.high)
    fixed = jax.lax.stop_gradient(plain)
    return jax.lax.stop_gradient(when(multipliers.needed, precisely, fixed)) + (plain - fixed)


@jit
def _moments(experiences: AbstractExperiences, size: int, _behavior: Hashable) -> Array:
    model, offset, scale, *_ = experiences.standardized()
    return offset + scale * jax.grad(model.log_partition)(jnp.zeros(size, precision_of(experiences)))
