"""Sliding waypoints along a path of policies until their steps are equal. It takes no search."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from telicjax.core.status import verdict
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import converge
from telicjax.numerics.parameters import finite
from telicjax.telic.control.solver.family import Family

_MAX_SLIDES = 100


class _Sliding(NamedTuple):
    places: Float[Array, " links"]
    shifts: Float[Array, " links"]
    rates: Float[Array, " links"]


def unevenness(costs: Float[Array, " links"], count: Int[Array, ""]) -> Float[Array, ""]:
    """The share of the largest of the first `count + 1` steps that the least lacks, beyond rounding."""
    used, eps = jnp.arange(len(costs)) <= count, jnp.finfo(costs.dtype).eps
    most, least = jnp.max(jnp.where(used, costs, 0)), jnp.min(jnp.where(used, costs, jnp.inf))
    return jnp.maximum(most - least - 4 * eps, 0) / jnp.maximum(most, eps)


def space_evenly(
    family: Family,
    knots: Float[Array, "links N"],
    count: Int[Array, ""],
    ceiling: Float[Array, ""],
    tolerance: Float[Array, ""],
    needed: ArrayLike,
) -> Float[Array, "links N"]:
    """Policies at equal divergences on the broken line from the origin through the knots up to `count`.

    No step counts for more than `ceiling`. No gradient could do this: it vanishes on saturated policies.
    """
    origin, index = family.origin[None], jnp.arange(len(knots), dtype=knots.dtype)
    legs = jnp.diff(finite(knots - origin), axis=0, prepend=0)
    ends = jnp.minimum(index, count) + 1

    def policies(places: Array) -> Array:
        return origin + matmul(jnp.clip(places[:, None] - index[None], 0, 1), legs)

    def slide(old: _Sliding) -> tuple[_Sliding, Array, Array]:
        places = old.places + old.rates * old.shifts
        places = jnp.max(jnp.tril(jnp.broadcast_to(places, 2 * places.shape)), 1)
        points = policies(places)
        costs = jax.vmap(family.complexity)(points, jnp.vstack([origin, points[:-1]]), index == 0)
        costs = jnp.fmin(costs, ceiling).clip(1e-12 * ceiling + jnp.finfo(costs.dtype).tiny)
        # Lengths nearly add up, so each waypoint goes to where an even share of their sum is reached.
        lengths, gaps = jnp.where(index <= count, jnp.sqrt(costs), 0), jnp.diff(places, prepend=0)
        before = jnp.sum(jnp.tril(jnp.broadcast_to(lengths, 2 * lengths.shape), -1), 1)
        shares = ((ends / (count + 1) * lengths.sum())[:, None] - before[None]) * jax.lax.rsqrt(costs)[None]
        shifts = jnp.where(index < count, jnp.sum(jnp.clip(shares, 0, 1) * gaps[None], 1) - places, 0)
        rates = jnp.where(shifts * old.shifts < 0, old.rates / 2, jnp.minimum(1.2 * old.rates, 1))
        left = unevenness(costs, count)
        still = jnp.all(places + rates * shifts == places)
        return _Sliding(places, shifts, rates), left, verdict(left <= tolerance, stalled=still)

    start = _Sliding(ends, jnp.zeros_like(ends), jnp.ones_like(ends))
    return policies(converge(slide, start, max_steps=_MAX_SLIDES, valid=needed).state.places)
