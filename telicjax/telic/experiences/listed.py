"""The cumulants of listed outcomes: exactly, for many lanes at once, and from a weighted subsample."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int

from telicjax.core.information import Cumulants
from telicjax.numerics.linear.dense import einsum, matmul, symmetric
from telicjax.numerics.loop import when

_PRODUCT_TABLE_SIZE = 2**21
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def _careful(
    log_weights: Float[Array, " N"], features: Float[Array, "N K"], multipliers: Float[Array, " K"]
) -> Cumulants:
    peak, weights = _tilt(log_weights, features, multipliers)
    total = weights.sum()
    rough = matmul(weights, features) / total
    # A long product of equal terms rounds the same way at each one, which a centred product mends.
    mean = rough + matmul(weights, features - rough[None]) / total
    return Cumulants(peak + jnp.log(total), mean, _scatter(weights, features, mean) / total)


def _tabled(log_weights: Array, features: Array, multipliers: Array) -> Cumulants:
    """The same from one product with a shared table of `1`, `f` and `f fᵀ`, unless that loses digits."""
    padded = jnp.pad(features, ((0, 0), (1, 0)), constant_values=1)
    rows, columns = np.triu_indices(padded.shape[1])
    weights = jnp.exp(log_weights + matmul(multipliers, features.T))
    sums = symmetric(matmul(weights, padded[:, rows] * padded[:, columns]), padded.shape[1])
    total, mean = sums[0, 0], sums[0, 1:] / sums[0, 0]
    quick = Cumulants(jnp.log(total), mean, sums[1:, 1:] / total - jnp.outer(mean, mean))
    limits = jnp.finfo(mean.dtype)
    in_range = jnp.abs(quick.log_partition) < np.log(limits.max) / 3
    exact = in_range & jnp.all(jnp.diagonal(quick.covariance) >= 1e3 * limits.eps * mean**2)
    return when(~exact, lambda _: _careful(log_weights, features, multipliers), quick)


exact_cumulants = custom_vmap(_careful)
"""`(log_weights, features, multipliers) -> Cumulants`, for weights that need not sum to 1."""


@exact_cumulants.def_vmap
def _(_size: int, mapped: list[bool], *arrays: Array) -> tuple[Cumulants, Cumulants]:
    features = arrays[1]
    shared = not mapped[1] and features.size * features.shape[-1] <= _PRODUCT_TABLE_SIZE
    batched = jax.vmap(_tabled if shared else _careful, [0 if used else None for used in mapped])
    return batched(*arrays), jax.tree.map(lambda _: True, Cumulants(*arrays))


def estimated_cumulants(
    log_weights: Float[Array, " N"],
    features: Float[Array, "N K"],
    multipliers: Float[Array, " K"],
    stride: int,
) -> Cumulants:
    """The exact value and mean, with the covariance of one outcome in `stride`, drawn by tilted weight."""
    peak, weights = _tilt(log_weights, features, multipliers)
    drawn, masses = subsample(weights, stride)
    total = masses.sum()
    # XLA's product of one row with a tall matrix is single-threaded, where this sum is not.
    mean = jnp.sum(weights[:, None] * features, 0) / total
    return Cumulants(peak + jnp.log(total), mean, _scatter(masses, features[drawn], mean) / total)


def subsample(weights: Float[Array, " N"], stride: int) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """One outcome from each group of `stride`, in proportion to weight, and the groups' total weights.

    A heavy outcome is nearly sure to be drawn, so estimates err by `sqrt(stride / N)` however uneven the
    weights are. A low-discrepancy sequence stands in for random numbers.
    """
    groups = -(-len(weights) // stride)
    members = jnp.pad(weights, (0, groups * stride - len(weights))).reshape(stride, groups)
    sums = list(itertools.accumulate(members))
    masses = sums[-1]
    threshold = masses * jnp.asarray((np.arange(groups) * _GOLDEN_RATIO + 0.5) % 1, weights.dtype)
    passed = sum((partial < threshold).astype(jnp.int32) for partial in sums[:-1])
    return jnp.minimum(passed * groups + jnp.arange(groups, dtype=jnp.int32), len(weights) - 1), masses


def _tilt(log_weights: Array, features: Array, multipliers: Array) -> tuple[Array, Array]:
    logits = log_weights + matmul(features, multipliers)
    peak = jnp.max(logits)
    return peak, jnp.exp(logits - peak)


def _scatter(weights: Array, features: Array, mean: Array) -> Array:
    centred = (features - mean[None]) * jnp.sqrt(weights)[:, None]
    return einsum("nk,nl->kl", centred, centred)
