"""Keys, and the one sampler: from uniform numbers to indices, by the inverse of the running total."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from telicjax.core.arrays import UNROLLED, entry

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def threefry_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key of JAX's default kind from any other, since under `vmap` `rbg` reads only one lane's key."""
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(f"key must be one key, not an array of shape {list(words.shape[:-1])}")
    if len(words) == 2:
        return jax.random.wrap_key_data(words, impl="threefry2x32")
    return functools.reduce(jax.random.fold_in, words, jax.random.key(0, impl="threefry2x32"))


def uniforms(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Float[Array, "..."]:
    """Up to 2³² numbers in [0, 1), which in float32 are those of `jax.random.uniform`; float64 gets 32 bits.

    On a CPU JAX runs the same cipher as a loop over whole arrays, which makes a rollout with slip 60% slower.
    """
    counts = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    words = _threefry(jax.random.key_data(threefry_key(key)), counts)
    bits = min(jnp.finfo(dtype).nmant, 32)
    return (words >> (32 - bits)).astype(dtype) * 2.0**-bits


def _threefry(key: UInt32[Array, " 2"], counts: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Threefry-2x32 of `(0, count)` with its words combined, written out so that it fuses into one pass."""
    keys = key[0], key[1], key[0] ^ key[1] ^ jnp.uint32(0x1BD11BDA)
    first, second = keys[0], counts + keys[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            first = first + second
            second = ((second << distance) | (second >> (32 - distance))) ^ first
        first, second = first + keys[group % 3], second + keys[(group + 1) % 3] + group
    return first ^ second


def thresholds(weights: Float[Array, "*R A"]) -> Float[Array, "*R A"]:
    """Running totals, scaled to end at exactly 1."""
    # A parallel running sum is not monotone, so weights of 0 are given no width explicitly.
    edges = jax.lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights, -1), 0), weights.ndim - 1)
    return jnp.where(edges == edges[..., -1:], 1, edges / edges[..., -1:])


def pick(edges: Float[Array, "*R A"], row: Int[ArrayLike, ""], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """How many of a row's `thresholds` the number has passed, by a binary search without branches."""
    size, found = edges.shape[-1], jnp.zeros_like(uniform, jnp.int32)
    for bit in reversed(range((size - 1).bit_length())):
        further = found + (1 << bit)
        found = jnp.where(
            entry(edges, row * size + jnp.minimum(further, size) - 1) <= uniform, further, found
        )
    return found


def draw(weights: Float[Array, " A"], uniform: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """An index in proportion to the weights for each number in [0, 1); never one of weight 0."""
    if len(weights) > UNROLLED:
        return pick(thresholds(weights), 0, uniform)
    # Separate elementwise operations beat a search along a short axis.
    *edges, total = itertools.accumulate(weights)
    return sum((edge <= uniform * total for edge in edges), jnp.zeros_like(uniform, jnp.int32))
