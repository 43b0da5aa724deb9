"""Softening a saturated policy, and recovering the log-probabilities that its softmax rounded away."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from telicjax.core.logspace import log_normalize, logsumexp
from telicjax.numerics.implicit import detach
from telicjax.numerics.parameters import finite
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.experiences.finite import FiniteExperiences

SATURATED = 8.0
"""In nats: the gap between log-probabilities above which a search also starts from a softer policy."""


class Line(NamedTuple):
    """Log-probabilities that are `start + scale * slope`, up to a constant, in the rows where it `holds`."""

    start: Float[Array, "*rows N"]
    slope: Float[Array, "*rows N"]
    holds: Bool[Array, "*rows N"]

    def fill(self, table: Array, scale: Array) -> Array:
        """The table with the logarithms of the probabilities that were rounded to 0."""
        known = log_normalize(jnp.where(self.holds, self.start + scale * self.slope, -jnp.inf))
        lost = self.holds & (table == -jnp.inf) & (known < jnp.log(jnp.finfo(table.dtype).eps))
        return jnp.where(lost, known + logsumexp(table, -1, keepdims=True), table)


def tables_of(experiences: PyTree) -> list[Array]:
    """The log-probabilities, or logits, of every table of actions or outcomes that the experiences hold."""
    kinds = TabularPolicy | FiniteExperiences
    nodes = jax.tree.leaves(experiences, lambda node: isinstance(node, kinds))
    return [n.logits if isinstance(n, TabularPolicy) else n.log_probs for n in nodes if isinstance(n, kinds)]


def saturation(experiences_at: Callable, origin: Array) -> Array:
    """The gap of `trace_lines` without the lines, and so infinite where a probability was rounded to 0."""
    experiences_at, origin = detach((experiences_at, origin))
    size, step = _size_and_step(origin)
    if not (tables := tables_of(experiences_at(origin))):
        return size
    gaps = []
    for table, softer in zip(tables, tables_of(experiences_at(scaled(origin, step))), strict=True):
        present = jnp.isfinite(softer)
        moved = log_normalize(table) - log_normalize(jnp.where(present, softer, -jnp.inf))
        gaps.append(jnp.max(jnp.where(present, jnp.abs(moved), 0)))
    return jnp.stack(gaps).max().astype(origin.dtype)


def trace_lines(experiences_at: Callable, origin: Array) -> tuple[list[Line], Array]:
    """How each table depends on the scale of the parameters, and the most that scaling moves an entry.

    A softmax rounds rare actions to 0 before any logarithm is taken. Its log-odds are linear in the scale, so
    they can be read where nothing is rare.
    """
    (size, step), tables = _size_and_step(origin), tables_of(experiences_at(origin))
    if not tables:
        return [], size
    # The family may be undefined at other scales, and must not then put NaN in the derivatives.
    needed = jnp.stack([jnp.any(table == -jnp.inf) for table in tables]).any()
    function, point = jax.tree.map(
        lambda leaf: jnp.where(needed, leaf, detach(leaf)) if eqx.is_inexact_array(leaf) else leaf,
        (experiences_at, origin),
    )
    scales = step * jnp.arange(1, 4, dtype=origin.dtype)
    lines, gaps = [], []
    softer = jax.lax.map(lambda scale: tables_of(function(scaled(point, scale))), scales)
    for table, samples in zip(tables, softer, strict=True):
        present = jnp.isfinite(samples).all(0)
        first, middle, last = log_normalize(jnp.where(present[None], samples, -jnp.inf))
        first, middle, last = (jnp.where(present, sample, 0) for sample in (first, middle, last))
        bend = jnp.where(present, first + last - 2 * middle, jnp.nan)
        bend = jnp.nanmax(bend, -1, keepdims=True) - jnp.nanmin(bend, -1, keepdims=True)
        slope = (last - first) / (2 * step)
        lines.append(Line(first - step * slope, slope, present & (bend < jnp.finfo(slope.dtype).eps ** 0.5)))
        moved = jnp.abs(log_normalize(lines[-1].fill(table, jnp.ones_like(step))) - first)
        gaps.append(jnp.max(jnp.where(present & jnp.isfinite(moved), moved, 0)))
    return lines, jax.lax.stop_gradient(jnp.stack(gaps).max().astype(origin.dtype))


def _size_and_step(origin: Array) -> tuple[Array, Array]:
    """The largest parameter, and a scale at which nothing is rare."""
    size = jnp.max(jnp.abs(finite(jax.lax.stop_gradient(origin))))
    return size, 2 / jnp.maximum(size, 32)


def scaled(x: Array, scale: Array) -> Array:
    """`scale * x`, in which a logit of `-inf` has no derivative."""
    return jnp.where(jnp.isinf(x), x, scale * finite(x))
