"""Estimates from few trials: mutual information without its upward bias, and intervals over subjects."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import digamma
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.core.checks import as_float, require, require_count, require_within
from telicjax.core.sharding import jit
from telicjax.numerics.linear.dense import matmul

Estimator = Literal["jackknife", "miller_madow", "hutter", "plug_in"]


def estimate_information(
    counts: Float[ArrayLike, "*batch X Y"], *, method: Estimator = "jackknife", pseudocount: ArrayLike = 0.1
) -> Float[Array, "*batch"]:
    """`I(X;Y) = Σ p(x,y) log p(x,y) / (p(x) p(y))` in nats from a table of counts; NaN for an empty table.

    A corrected estimate can be negative, and is not clipped, since that would bias a mean of them.

    Args:
        method: "jackknife" removes the bias by leaving out each trial in turn, and "miller_madow" by its
            first-order formula. "plug_in" leaves it. "hutter" is the posterior mean under a Dirichlet prior
            on the rows and columns that were seen; it is common in print, and biased upward near 0.
        pseudocount: that prior's count in each cell.

    Examples:
        >>> round(float(tx.estimate_information([[3, 1], [1, 3]], method="plug_in")), 3)  # log 2 - H(1/4)
        0.131
    """
    if method not in Estimator.__args__:
        raise ValueError(f"method must be one of {', '.join(Estimator.__args__)}, not {method!r}")
    counts = as_float(counts)
    if counts.ndim < 2:
        raise ValueError(f"counts must have shape [..., X, Y], not {list(counts.shape)}")
    message = "counts must be whole numbers from 0; mutual_information takes probabilities"
    require(lambda _, c: (c >= 0) & (c % 1 == 0), counts, message=message)
    require_within("pseudocount", pseudocount, 0, 1e30)
    return _estimate(counts, as_float(pseudocount), method)


@jit
def _estimate(counts: Array, pseudocount: Array, method: Estimator) -> Array:
    valid = jnp.all(counts >= 0, (-2, -1)) & jnp.any(counts > 0, (-2, -1)) & (pseudocount >= 0)
    if method == "hutter":
        seen = counts.any(-1, keepdims=True) & counts.any(-2, keepdims=True)
        counts = counts + seen * pseudocount.astype(counts.dtype)

    def logarithm(n: Array) -> Array:
        """What each method puts in the place of `log n`."""
        if method == "hutter":
            return digamma(n + 1)
        n = jnp.maximum(n, 1)
        if method == "jackknife":
            # This is n log n - (n - 1) log(n - 1), without its cancellation.
            return jnp.log(n) - (n - 1) * jnp.log1p(-1 / jnp.maximum(n, 2))
        return jnp.log(n) - (0.5 / n if method == "miller_madow" else 0)

    rows, columns, total = (counts.sum(axis, keepdims=True) for axis in (-1, -2, (-2, -1)))
    pointwise = (logarithm(counts) - logarithm(rows)) - (logarithm(columns) - logarithm(total))
    return jnp.where(valid, jnp.sum(counts / total * pointwise, (-2, -1)), jnp.nan)


class Interval(NamedTuple):
    """A mean and its confidence interval.

    Examples:
        >>> mean, lower, upper = tx.bootstrap_interval([1.0, 3.0], key=jax.random.key(0))
        >>> float(mean)
        2.0
    """

    mean: Float[Array, "..."]
    lower: Float[Array, "..."]
    upper: Float[Array, "..."]


def bootstrap_interval(
    values: Float[ArrayLike, "subjects ..."],
    *,
    key: PRNGKeyArray,
    level: ArrayLike = 0.95,
    n_resamples: int = 2000,
) -> Interval:
    """The mean over subjects, the first axis, and its percentile interval from resampling them.

    NaN values are left out. Where fewer than two subjects have a value, the interval is NaN.

    Examples:
        >>> interval = tx.bootstrap_interval([1.0, 3.0], key=jax.random.key(0))
        >>> float(interval.lower), float(interval.upper)
        (1.0, 3.0)
    """
    values = as_float(values)
    if not values.ndim or not len(values):
        raise ValueError("values must have a first axis with at least one subject")
    require(lambda xp, v: ~xp.isinf(v), values, message="values holds an infinite value")
    require_within("level", level, 0, 1)
    return _bootstrap(values, key, as_float(level), require_count("n_resamples", n_resamples))


@jit
def _bootstrap(values: Array, key: Array, level: Array, resamples: int) -> Interval:
    size = len(values)
    known = ~jnp.isnan(values.reshape(size, -1))
    filled = jnp.where(known, values.reshape(size, -1), 0)
    draws = jax.random.randint(key, (resamples, size), 0, size)
    times = jax.vmap(lambda drawn: jnp.bincount(drawn, length=size))(draws).astype(values.dtype)
    means = matmul(times, filled) / matmul(times, known.astype(values.dtype))
    ends = jnp.nanquantile(means, jnp.stack([1 - level, 1 + level]).astype(values.dtype) / 2, axis=0)
    ends = jnp.where(known.sum(0)[None] > 1, ends, jnp.nan)
    return Interval(*(part.reshape(values.shape[1:]) for part in (filled.sum(0) / known.sum(0), *ends)))
