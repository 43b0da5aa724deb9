"""Goals: preferences over experience distributions, by an event's probability or by expected features."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from telicjax.core.checks import Valid, as_float, require_finite, require_shape, require_within
from telicjax.core.information import Cumulants
from telicjax.numerics.linear.compensated import Pair, precise_dot
from telicjax.numerics.linear.dense import matmul, triangle
from telicjax.telic.experiences.base import (
    AbstractExperiences,
    Precise,
    Refined,
    Reliability,
    Standard,
    feature_units,
    resolution_of,
)


class Goal(eqx.Module):
    """A preference for distributions with a higher `weights · E[f]`.

    The default, one feature with weight 1, is the goal of an event when that feature is its indicator
    (Amir et al., Appendix A.5). Methods take experiences of any kind, or their expected features as an array.

    Examples:
        >>> int(tx.Goal([1.0, -1.0]).compare([0.5, 0.1], [0.5, 0.3], epsilon=0.1))
        1
    """

    weights: Float[Array, " K"]

    def __init__(self, weights: Float[ArrayLike, "*K"] = 1.0) -> None:
        require_shape("weights", weights, (), ("K",))
        self.weights = jnp.atleast_1d(as_float(weights))
        self.valid()

    def value(self, experiences: PyTree) -> Float[Array, "*batch"]:
        """`weights · E[f]`."""
        return matmul(moments_of(experiences, len(self.weights)), self.weights)

    def compare(self, first: PyTree, second: PyTree, *, epsilon: ArrayLike = 0.0) -> Int[Array, "*batch"]:
        """1 if the first is better by more than `epsilon`, -1 if the second is, and otherwise 0."""
        gap = self._gap(first, second, epsilon)
        return (gap > epsilon).astype(jnp.int32) - (gap < -as_float(epsilon))

    def equivalent(self, first: PyTree, second: PyTree, *, epsilon: ArrayLike = 0.0) -> Bool[Array, "*batch"]:
        """Whether the values differ by at most `epsilon` (Amir et al., Eq. 21). This is not transitive."""
        return jnp.abs(self._gap(first, second, epsilon)) <= epsilon

    def __call__(self, experiences: PyTree) -> "MappedExperiences":
        """The same experiences with one feature, the goal's value, which is what its bins bound."""
        return MappedExperiences(experiences, self.weights[None])

    def valid(self) -> Valid:
        """Whether traced weights pass the check that concrete ones passed on construction."""
        return require_finite("weights", self.weights)

    def _gap(self, first: PyTree, second: PyTree, epsilon: ArrayLike) -> Array:
        require_within("epsilon", epsilon, 0, math.inf)
        return self.value(first) - self.value(second)


class MappedExperiences(AbstractExperiences):
    """Experiences of any kind whose features are replaced by `matrix @ f`, such as their differences.

    Examples:
        >>> coin = tx.FiniteExperiences(np.log([0.25, 0.75]), np.eye(2))
        >>> print(f"{tx.MappedExperiences(coin, [[-1, 1]]).moments[0]:.3f}")
        0.500
    """

    base: PyTree
    matrix: Float[Array, "J K"]

    def __init__(self, base: PyTree, matrix: Float[ArrayLike, "J K"]) -> None:
        require_shape("matrix", matrix, ("J", getattr(base, "n_features", None) or "K"))
        self.matrix = as_float(matrix)
        self.base = as_experiences(base, self.matrix.shape[1])
        require_finite("matrix", self.matrix)

    @property
    def n_features(self) -> int:
        return self.matrix.shape[-2]

    @property
    def refinable(self) -> bool:
        return self.base.refinable

    def log_partition(self, multipliers: Float[Array, " J"] | Refined) -> Float[Array, ""]:
        return self.base.log_partition(self._on_base(multipliers))

    def divergence(self, other: PyTree) -> Float[Array, ""]:
        return self.base.divergence(other.base if isinstance(other, MappedExperiences) else other)

    def causal(self) -> "MappedExperiences":
        return MappedExperiences(self.base.causal(), self.matrix)

    def policy_divergence(self) -> Float[Array, ""]:
        return self.base.policy_divergence()

    def tilted(self, multipliers: Float[Array, " J"] | Refined) -> "MappedExperiences":
        return MappedExperiences(self.base.tilted(self._on_base(multipliers)), self.matrix)

    def cumulants(self, multipliers: Float[Array, " J"]) -> Cumulants:
        value, mean, covariance = self.base.cumulants(matmul(multipliers, self.matrix))
        covariance = matmul(matmul(self.matrix, covariance), self.matrix.T)
        return Cumulants(value, matmul(self.matrix, mean), covariance)

    def precisely(self, multipliers: Pair) -> Precise:
        on_base = precise_dot(self.matrix.T, multipliers)
        value, divergence, mean, magnitude, root = self.base.precisely(on_base)
        mean, magnitude = matmul(self.matrix, mean), matmul(jnp.abs(self.matrix), magnitude)
        return Precise(value, divergence, mean, magnitude, triangle(matmul(root, self.matrix.T)))

    def standardized(self) -> Standard:
        model, offset, scale, max_distance, resolution, _ = self.base.standardized()
        ones = jnp.ones_like(self.matrix[0])
        matrix = self.matrix * (scale * ones)[None]
        reach = jnp.abs(matrix).max(1)
        _, unit = feature_units(-reach / 2, reach / 2)
        mapped = MappedExperiences(model, matrix / unit[:, None])
        resolution = resolution_of((mapped.matrix * (resolution * ones)[None]).T)
        return Standard(mapped, matmul(self.matrix, offset * ones), unit, max_distance, resolution)

    def reliability(self, multipliers: Float[Array, " J"], status: Int[Array, ""]) -> Reliability:
        return self.base.reliability(matmul(multipliers, self.matrix), status)

    def valid(self) -> Valid:
        return self.base.valid() & require_finite("matrix", self.matrix)

    def _on_base(self, multipliers: Float[Array, " J"] | Refined) -> PyTree:
        if not isinstance(multipliers, Refined):
            return matmul(as_float(multipliers), self.matrix)
        plain = matmul(multipliers.high, self.matrix)
        exact = precise_dot(self.matrix.T, Pair(*multipliers[:2]))
        return Refined(exact.high + (plain - jax.lax.stop_gradient(plain)), exact.low, multipliers.needed)


def as_experiences(experiences: PyTree, n_features: int) -> AbstractExperiences:
    """Give the general methods to a user's kind that has only `log_partition` and `divergence`."""
    if isinstance(experiences, AbstractExperiences) and experiences.n_features is not None:
        return experiences
    return _Plain(experiences, n_features)


class _Plain(AbstractExperiences):
    base: PyTree
    size: int = eqx.field(static=True)

    @property
    def n_features(self) -> int:
        return self.size

    def log_partition(self, multipliers: Float[Array, " K"]) -> Float[Array, ""]:
        return self.base.log_partition(multipliers)

    def divergence(self, other: PyTree) -> Float[Array, ""]:
        return self.base.divergence(other.base if isinstance(other, _Plain) else other)


def moments_of(experiences: PyTree, n_features: int) -> Float[Array, "*batch K"]:
    """`E[f]` of experiences. An array is taken to hold it already; with one feature it needs no last axis."""
    if hasattr(experiences, "log_partition"):
        moments = as_experiences(experiences, n_features).moments
    else:
        moments = as_float(experiences)
        moments = moments[..., None] if n_features == 1 and moments.shape[-1:] != (1,) else moments
    if moments.shape[-1:] != (n_features,):
        raise ValueError(f"experiences must have {n_features} features, not shape {list(moments.shape)}")
    return moments
