"""Sums over all paths of a weighted graph, by a backward recursion that never lists them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from telicjax.core.logspace import safe_log
from telicjax.telic.experiences import Cumulants


class Weights(NamedTuple):
    """The weights `factor * exp(log)`, where `factor` is 1 or 0.

    A weight of 0 has no derivative through its logarithm; the factor carries it.
    """

    log: Float[Array, "*shape"]
    factor: Float[Array, "*shape"]

    @classmethod
    def of(cls, probs: Float[Array, "*shape"], log_scale: Float[ArrayLike, "*shape"] = 0.0) -> "Weights":
        """`probs * exp(log_scale)`."""
        absent = probs == 0
        return cls(jnp.log(jnp.where(absent, 1, probs)) + log_scale, jnp.where(absent, probs, 1))

    @property
    def exact_log(self) -> Float[Array, "*shape"]:
        """The logarithm of the whole weight."""
        return jnp.where(self.factor == 0, -jnp.inf, self.log)


class Paths(NamedTuple):
    """`S` nodes with `J` weighted edges each. A path stops at the horizon, or on reaching node `S`.

    Edges come first in memory so that sums over them vectorize across nodes.
    """

    successors: Int[Array, "J S"]
    edges: Weights
    start: Weights


def log_path_sum(paths: Paths, horizon: int, *, ended: ArrayLike = 0.0, unfinished: ArrayLike = 0.0) -> Array:
    """The log of the total weight of all paths, differentiable to any order.

    Paths that reach node `S` get the further log-weight `ended`, and others `unfinished`, which may be given
    per node. With `unfinished=-inf` this is the log-probability of ending in time, however small.
    """
    anchor = _anchor(paths)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        values, shift = carry
        ahead = _gather(jnp.append(values, ended - shift), paths.successors)
        values = _log_total(paths.edges, ahead)
        extra = _whole(jnp.max(values + anchor))
        return (values - extra, shift + extra), None

    dtype = paths.edges.log.dtype
    last = jnp.broadcast_to(jnp.asarray(unfinished, dtype), anchor.shape)
    (values, shift), _ = jax.lax.scan(step, (last, jnp.zeros((), dtype)), length=horizon)
    return _log_total(paths.start, values) + shift


def path_cumulants(paths: Paths, features: Float[Array, "K J S"], horizon: int) -> Cumulants:
    """`log_path_sum` with the mean and covariance of features summed along the path, in one pass."""
    size, anchor = len(features), _anchor(paths)
    rows, columns = np.triu_indices(size)
    edges = paths.edges.exact_log

    def pool(log_weights: Array, means: list[Array], spreads: list[Array]) -> list[Array]:
        """The law of total covariance over the first axis; centring each step avoids cancellation."""
        peak = _finite(log_weights.max(0))
        weights = jnp.exp(log_weights - peak[None])
        total = weights.sum(0)
        inverse = 1 / jnp.where(total == 0, 1, total)
        centres = [(weights * mean).sum(0) * inverse for mean in means]
        gaps = [mean - centre[None] for mean, centre in zip(means, centres, strict=True)]
        pairs = zip(spreads, rows, columns, strict=True)
        spreads = [(weights * (spread + gaps[k] * gaps[m])).sum(0) * inverse for spread, k, m in pairs]
        return [peak + jnp.log(total), *centres, *spreads]

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        table, shift = carry
        ahead = [_gather(row, paths.successors) for row in jnp.concatenate([table, -shift[:, None]], axis=1)]
        means = [ahead[1 + k] + features[k] for k in range(size)]
        table = jnp.stack(pool(edges + ahead[0], means, ahead[1 + size :]))
        extra = _whole(table[:, jnp.argmax(table[0] + anchor)])
        return table - extra[:, None], shift + extra

    table = jnp.zeros((1 + size + len(rows), len(anchor)), edges.dtype)
    table, shift = jax.lax.fori_loop(0, horizon, step, (table, table[:, 0]))
    pooled = pool(paths.start.exact_log + table[0], list(table[1 : 1 + size]), list(table[1 + size :]))
    totals = jnp.stack(pooled) + shift
    place = np.zeros((size, size), int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return Cumulants(totals[0], totals[1 : 1 + size], totals[1 + size :][place])


def _anchor(paths: Paths) -> Array:
    return jax.lax.stop_gradient(paths.start.exact_log)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _whole(shift: Array) -> Array:
    """Values are recentred at every step, or float32 drifts. Whole shifts add up without rounding."""
    return jnp.round(_finite(jax.lax.stop_gradient(shift)))


def _gather(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _log_total(weights: Weights, values: Array) -> Array:
    peak = _finite(jax.lax.stop_gradient(jnp.max(weights.exact_log + values, axis=0)))
    # Only an edge of weight 0 can lie above the peak; the cap keeps its term 0 rather than NaN.
    cap = math.log(jnp.finfo(values.dtype).max) / 2
    terms = weights.factor * jnp.exp(jnp.minimum(weights.log + values - peak[None], cap))
    return peak + safe_log(terms.sum(0))
