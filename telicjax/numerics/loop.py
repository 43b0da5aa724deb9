"""The one convergence loop, which under `vmap` refills finished lanes instead of waiting for the slowest."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.core.status import RUNNING, Status
from telicjax.core.widths import pool_width


class Outcome[State](NamedTuple):
    """Where a loop stopped. The last three fields are those of `AbstractResult`."""

    state: State
    status: Int[Array, ""]
    residual: Float[Array, ""]
    steps: Int[Array, ""]


def choose[State](condition: ArrayLike, chosen: State, other: State) -> State:
    """`chosen` if the condition holds, else `other`, leaf by leaf."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def converge[State](
    step: Callable[[State], tuple[State, Float[Array, ""], Int[Array, ""]]],
    state: State,
    *,
    max_steps: ArrayLike,
    valid: ArrayLike = True,
    work: int = 1,
    vectorized: bool = False,
) -> Outcome[State]:
    """Repeat `state, residual, status = step(state)` while the status is `RUNNING`.

    No derivative passes through the loop, even by way of values that `step` closes over; `implicit`
    supplies them. A lane that is not `valid` takes no step. A NaN residual ends a lane as `NO_PROGRESS`.
    Under `vmap`, a step is taken to cost as much as its largest array, or `work` elements if that is more.
    A step that is `vectorized` within one lane gains nothing from more, so a CPU runs its lanes in turn.
    """
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
    closed = eqx.filter_closure_convert(step, state)
    constants, structure = eqx.partition(closed, eqx.is_array)
    residual = jax.eval_shape(closed, state)[1]
    status = jnp.where(
        valid, jnp.where(jnp.asarray(max_steps) > 0, RUNNING, Status.STEP_LIMIT), Status.INVALID_INPUT
    )
    start = Outcome(state, status.astype(jnp.int32), jnp.full((), jnp.inf, residual.dtype), jnp.int32(0))

    def advance(fixed: PyTree, outcome: Outcome) -> Outcome:
        constants, limit = fixed
        state, residual, status = eqx.combine(constants, structure)(outcome.state)
        steps = outcome.steps + 1
        status = jnp.where((status == RUNNING) & jnp.isnan(residual), Status.NO_PROGRESS, status)
        status = jnp.where((status == RUNNING) & (steps >= limit), Status.STEP_LIMIT, status)
        return Outcome(state, status.astype(jnp.int32), residual, steps)

    inputs = jax.lax.stop_gradient(((constants, jnp.asarray(max_steps)), start))

    def width(lanes: int, elements: int) -> int:
        return pool_width(lanes, max(work, elements), vectorized=vectorized)

    return _runner(advance, (), width)(inputs)


class _Axis(NamedTuple):
    """One enclosing `vmap`: its size, and for each input whether it is mapped."""

    size: int
    mapped: PyTree


def _runner(advance: Callable, axes: tuple[_Axis, ...], width_for: Callable[[int, int], int]) -> Callable:
    """The loop under the given `vmap`s. Each further one adds an axis, so nested maps share one pool."""

    @custom_vmap
    def run(inputs: PyTree) -> Outcome:
        return _run_pool(advance, axes, width_for, inputs) if axes else _run_alone(advance, *inputs)

    @run.def_vmap
    def _(size: int, mapped: list, inputs: PyTree) -> tuple[Outcome, PyTree]:
        outcome = _runner(advance, (_Axis(size, mapped[0]), *axes), width_for)(inputs)
        return outcome, jax.tree.map(lambda _: True, outcome)

    return run


def _run_alone(advance: Callable, fixed: PyTree, start: Outcome) -> Outcome:
    return jax.lax.while_loop(lambda now: now.status == RUNNING, lambda now: advance(fixed, now), start)


def _run_pool(
    advance: Callable, axes: tuple[_Axis, ...], width_for: Callable[[int, int], int], inputs: PyTree
) -> Outcome:
    sizes = tuple(axis.size for axis in axes)
    lanes = math.prod(sizes)
    masks = [axis.mapped for axis in axes]

    def fetch(lane: Array) -> PyTree:
        index = jnp.unravel_index(lane, sizes)
        return jax.tree.map(
            lambda leaf, *mapped: leaf[tuple(i for i, used in zip(index, mapped, strict=True) if used)],
            inputs,
            *masks,
        )

    def allocate(leaf: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((lanes, *leaf.shape), leaf.dtype)

    if lanes == 0:
        shapes = jax.tree.map(lambda leaf, *mapped: (leaf.shape[sum(mapped) :], leaf.dtype), inputs, *masks)[
            1
        ]
        return jax.tree.map(lambda _, shape: jnp.zeros(sizes + shape[0], shape[1]), inputs[1], shapes)
    one_lane = jax.eval_shape(fetch, jnp.int32(0))
    # An array that all lanes share is read once a step, but a lane's work is likely a fair part of its size.
    loads = jax.tree.map(lambda leaf, *mapped: leaf.size // (1 if any(mapped) else 8), one_lane, *masks)
    width = width_for(lanes, max(jax.tree.leaves(loads)))
    if width == 1:
        results = jax.lax.map(lambda lane: _run_alone(advance, *fetch(lane)), jnp.arange(lanes))
    else:
        results = _refill(advance, fetch, jax.tree.map(allocate, one_lane[1]), masks, width)
    return jax.tree.map(lambda leaf: leaf.reshape(sizes + leaf.shape[1:]), results)


def _refill(advance: Callable, fetch: Callable, results: Outcome, masks: list, width: int) -> Outcome:
    """Step `width` slots together; whenever a quarter are idle, store their lanes and load waiting ones."""
    lanes = len(results.status)
    fixed_axes = jax.tree.map(lambda *mapped: 0 if any(mapped) else None, *masks)[0]
    load = jax.vmap(fetch, out_axes=(fixed_axes, 0))

    by_slot = jax.vmap(choose)

    def one_round(carry: tuple) -> tuple:
        results, slots, pool, loaded = carry
        idle = pool.status != RUNNING
        slots = jnp.where(idle, loaded + jnp.cumsum(idle, dtype=jnp.int32) - 1, slots)
        loaded = loaded + idle.sum(dtype=jnp.int32)
        fixed, fresh = load(jnp.minimum(slots, lanes - 1))
        fresh = fresh._replace(status=jnp.where(slots < lanes, fresh.status, jnp.int32(Status.CONVERGED)))
        busy_enough = jnp.where(loaded < lanes, width * 3 // 4, 0)
        pool = jax.lax.while_loop(
            lambda pool: jnp.sum(pool.status == RUNNING) > busy_enough,
            lambda pool: by_slot(
                pool.status == RUNNING, jax.vmap(advance, (fixed_axes, 0))(fixed, pool), pool
            ),
            by_slot(idle, fresh, pool),
        )
        results = jax.tree.map(
            lambda stored, new: stored.at[slots].set(new, mode="drop", unique_indices=True), results, pool
        )
        return results, slots, pool, loaded

    empty = jax.tree.map(lambda leaf: leaf[:width], results)
    start = (results, jnp.zeros(width, jnp.int32), empty, jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[3] < lanes, one_round, start)[0]


@custom_vmap
def largest_of_lanes(value: Array) -> Array:
    """A flag or count itself, or under `vmap` the largest of all lanes, which is then not mapped."""
    return value


@largest_of_lanes.def_vmap
def _(_size: int, _mapped: list, values: Array) -> tuple[Array, bool]:
    return largest_of_lanes(values.max(initial=0)), False


def when[State](needed: ArrayLike, update: Callable[[State], State], value: State) -> State:
    """`update(value)` if needed, else `value`. Unlike a mapped `lax.cond`, it is free if no lane needs it."""

    def updated(value: State) -> State:
        return choose(needed, update(value), value)

    return jax.lax.cond(largest_of_lanes(jnp.asarray(needed)), updated, lambda value: value, value)
