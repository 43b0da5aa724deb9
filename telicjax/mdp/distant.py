"""Telling tied actions apart by what lies beyond the reach of the values' digits.

A goal `d` steps away changes a value by about `γ^d`, which rounding loses beside the costs of the steps and
which soon underflows. So each value is taken relative to that of earning its state's reward for ever, and
what remains is iterated with an exponent of its own.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from telicjax.core.arrays import gather
from telicjax.core.status import verdict
from telicjax.mdp.process import Process, add_up, max_actions
from telicjax.numerics.loop import choose, converge

_SWEEPS = 8
_ZERO = -(2**30)


class _Wide(NamedTuple):
    """`value × 2^exponent`, with a rounding error of a few ulps of `size × 2^exponent`."""

    value: Float[Array, "..."]
    size: Float[Array, "..."]
    exponent: Int[Array, "..."]

    def normalized(self) -> Self:
        size, shift = jnp.frexp(self.size)
        exponent = jnp.where(size > 0, self.exponent + shift, _ZERO)
        return type(self)(self.value * _power(-shift, size), size, exponent)

    def at(self, exponent: Array, weight: Array | float = 1.0) -> tuple[Array, Array]:
        """The value and the size in units of `2^exponent`; they saturate far beyond where it matters."""
        scale = weight * _power(jnp.minimum(self.exponent - exponent, 60), self.size)
        return self.value * scale, self.size * scale


def _power(exponent: Array, like: Array) -> Array:
    """`2^exponent` exactly, and 0 below the normal range."""
    limits = jnp.finfo(like.dtype)
    biased = jnp.maximum(exponent + limits.maxexp - 1, 0).astype(f"int{limits.bits}")
    return jax.lax.bitcast_convert_type(biased << limits.nmant, like.dtype)


def _wide(value: Array, size: Array) -> _Wide:
    return _Wide(value, size, jnp.zeros(size.shape, jnp.int32)).normalized()


def discounted_ties(process: Process, tied: Bool[Array, "A S G"]) -> Bool[Array, " G"]:
    """The goals that have ties to break, and whose episodes may stop after each of the tied actions."""
    tied &= process.active[None]
    return jnp.any(tied.sum(0) > 1, 0) & ~jnp.any(tied & (process.leaving == 0)[..., None], (0, 1))


def break_ties(process: Process, values: Float[Array, "S G"], gaps: Float[Array, "A S G"]) -> Array:
    """The action gaps, now positive for each tied action that a distant reward shows to be worse."""
    limits, tied = jnp.finfo(values.dtype), process.allowed & (gaps == 0)
    goals = discounted_ties(process, tied)
    active = process.active & goals[None]
    baseline, rewards = _relative_to_staying(process, tied, active)

    def action_values(now: _Wide) -> tuple[Array, Array, Array]:
        def onward(to: Array) -> _Wide:
            return _Wide(*(gather(part, to) for part in now))

        def exponent(flow: Array, to: Array) -> Array:
            return jnp.where(flow[..., None] > 0, onward(to).exponent, _ZERO)

        outcomes = (process.flow, process.successors)
        own = jnp.maximum(rewards.exponent, add_up(exponent, *outcomes, combine=jnp.maximum))
        sums = add_up(lambda flow, to: onward(to).at(own, flow[..., None]), *outcomes)
        each = _Wide._make((*map(jnp.add, sums, rewards.at(own)), own))
        # The best action is the largest positive one, or else the smallest.
        largest = max_actions(jnp.where(tied & (each.value > 0), own, _ZERO))
        shared = jnp.where(largest > _ZERO, largest, -max_actions(jnp.where(tied, -own, _ZERO)))
        value, size = each.at(shared[None])
        return jnp.where(tied, value, -jnp.inf), size, shared

    def best_of(value: Array, size: Array) -> tuple[Array, Array]:
        best = max_actions(value)
        return best, max_actions(jnp.where(value == best[None], size, 0))

    def sweep(_: Array, now: _Wide) -> _Wide:
        value, size, exponent = action_values(now)
        best, size = (jnp.where(active, x, 0) for x in best_of(value, size))
        return _Wide(best, size + jnp.abs(best) / 32, exponent).normalized()

    def step(state: tuple[_Wide, Array]) -> tuple[tuple[_Wide, Array], Array, Array]:
        new = jax.lax.fori_loop(0, _SWEEPS, sweep, state[0])
        value, size = state[0].at(new.exponent)
        unchanged = jnp.abs(new.value - value) <= limits.eps * new.size
        settled = jnp.all(unchanged & (size <= 1.25 * new.size), 0)
        return (new, settled), jnp.zeros((), values.dtype), verdict(settled.all())

    # Starting from the values that have digits to spare saves iterating over a long horizon.
    known = active & (jnp.abs(values - baseline) > jnp.abs(values) / 100 + limits.tiny**0.5)
    first = _wide(*(jnp.where(known, x, 0) for x in (values - baseline, jnp.abs(values) + jnp.abs(baseline))))
    most = (400 + 20 * len(values)) // _SWEEPS
    last, settled = converge(step, (first, jnp.zeros_like(goals)), max_steps=most, valid=goals.any()).state
    value, size, exponent = action_values(last)
    best, best_size = best_of(value, size)
    gap = best[None] - value
    worse = tied & (active & settled[None])[None] & (gap > 8 * limits.eps * (size + best_size[None]))
    return jnp.where(worse, jnp.maximum(gap * _power(exponent, gap)[None], limits.tiny), gaps)


def _relative_to_staying(process: Process, tied: Array, active: Array) -> tuple[Array, _Wide]:
    """The value of earning each state's reward for ever, and the rewards with that as their potential."""
    staying = process.rewards / process.leaving[..., None]
    baseline = jnp.where(active, max_actions(staying, tied), 0)

    def term(weight: Array, other: Array) -> tuple:
        change, size = other - baseline[None], jnp.abs(other) + jnp.abs(baseline)[None]
        # Equal rewards, averaged over different outcomes, come out a few ulps apart.
        counts = tied & active[None] & (jnp.abs(change) > 2 * jnp.finfo(other.dtype).eps * size)
        return choose(counts, (weight[..., None] * change, weight[..., None] * size), (0, 0))

    onward = add_up(lambda flow, to: term(flow, gather(baseline, to)), process.flow, process.successors)
    return baseline, _wide(*map(jnp.add, term(process.leaving, staying), onward))
