"""The one training loop, and a user's optax optimizer as it takes it."""

from collections.abc import Callable
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from telicjax.core.status import RUNNING, Status
from telicjax.core.tracing import Keyed, Traced, behavior_of, traced
from telicjax.numerics.loop import choose, converge

_MAX_RETREATS = 6


class Optimizer(eqx.Module):
    """Any optax optimizer, as it behaves now, for parameters shaped like the given ones.

    Build it outside the loop's `jit`. A new learning rate or schedule then neither goes stale nor recompiles,
    except that an optimizer with a line search, which calls back into the loop, compiles for each setting.
    """

    init: Traced
    _update: Traced | Keyed[Callable]

    def __init__(self, optimizer: optax.GradientTransformation, parameters: PyTree) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(
                f"optimizer must be an optax optimizer, such as optax.adam(0.01), not {optimizer!r}"
            )
        extended, searches = optax.with_extra_args_support(optimizer), []

        def update(
            gradient: PyTree, memory: PyTree, parameters: PyTree, value: Array, loss: Callable
        ) -> tuple:
            return extended.update(gradient, memory, parameters, value=value, grad=gradient, value_fn=loss)

        def stand_in(parameters: PyTree) -> Array:
            searches.append(True)
            return cast(Array, optax.tree.sum(parameters))

        self.init = traced(optimizer.init, parameters)
        value = jax.ShapeDtypeStruct((), jnp.result_type(*jax.tree.leaves(parameters)))
        examples = (parameters, self.init.output, parameters, value, stand_in)
        plain = traced(update, *examples)
        self._update = Keyed(behavior_of(update, *examples), update) if searches else plain

    def step(
        self,
        parameters: PyTree,
        memory: PyTree,
        value: Float[Array, ""],
        gradient: PyTree,
        loss: Callable[[PyTree], Float[Array, ""]],
    ) -> tuple[PyTree, PyTree]:
        """The next parameters and memory, given the value and gradient of `loss` at these."""
        update = self._update.content if isinstance(self._update, Keyed) else self._update
        changes, memory = update(gradient, memory, parameters, value, loss)
        return optax.apply_updates(parameters, changes), memory


class Assessment[State](NamedTuple):
    """What a learner makes of the parameters at one step.

    Attributes:
        loss: the function that has this `value` and `gradient`, for optimizers that search a line.
        status: `RUNNING`, or why training ends here.
        record: numbers to keep from each step.
        state: what the learner carries to its next step.
        update: whether to take a step from here.
        usable: `False` goes back half of the last step. A learner that never does leaves it `None`.
    """

    value: Float[Array, ""]
    gradient: PyTree
    loss: Callable[[PyTree], Float[Array, ""]]
    status: Int[Array, ""]
    record: PyTree
    state: State
    update: Bool[ArrayLike, ""] = True
    usable: Bool[Array, ""] | None = None


class Training[State](NamedTuple):
    """Where training stands after `trips` assessments. In `history` the last record repeats."""

    parameters: PyTree
    state: State
    history: PyTree
    status: Int[Array, ""]
    trips: Int[Array, ""]


def train[State](
    assess: Callable[[PyTree, State, Int[Array, ""]], Assessment[State]],
    first: PyTree,
    optimizer: Optimizer,
    state: State,
    record: PyTree,
    *,
    length: int,
    extra: int = 0,
    valid: ArrayLike = True,
    stochastic: bool = False,
    differentiable: bool = False,
) -> Training[State]:
    """Call `assess(parameters, state, trip)` up to `length` times, with an update between each two.

    `record` is shaped like those to come. `extra` further trips may assess the last parameters again. A
    `stochastic` loss differs from step to step. A `differentiable` loop cannot end early under `vmap`.
    """

    def where_infinite(chosen: PyTree, other: PyTree) -> PyTree:
        """Infinite logits are kept from the optimizer, which may subtract or shrink parameters."""
        return jax.tree.map(lambda old, a, b: jnp.where(jnp.isinf(old), a, b), first, chosen, other)

    def step(carry: tuple) -> tuple[tuple, Array, Array]:
        (now, state, history, _, trip), memory, before, retreats = carry
        seen = assess(where_infinite(first, now), state, trip)

        def loss(parameters: PyTree) -> Array:
            return seen.loss(where_infinite(first, parameters))

        rebased = _on_this_batch(memory, loss) if stochastic else memory
        moved = optimizer.step(now, rebased, seen.value, where_infinite(zeros, seen.gradient), loss)
        moved = choose((seen.status == RUNNING) & seen.update & (trip + 1 < length), moved, (now, memory))
        if seen.usable is not None:
            # Staying put in the end gives the optimizer's momentum time to turn.
            share = jnp.where(retreats < _MAX_RETREATS, 0.5, 0)
            back = jax.tree.map(lambda old, new: old + share.astype(old.dtype) * (new - old), before, now)
            moved, before, retreats = choose(
                seen.usable, (moved, now, 0), ((back, memory), before, retreats + 1)
            )
        place = jnp.minimum(trip, length - 1)
        history = jax.tree.map(lambda past, x: past.at[place].set(x.astype(past.dtype)), history, seen.record)
        status = jnp.where(
            (seen.status == RUNNING) & (trip + 1 == length + extra), Status.STEP_LIMIT, seen.status
        )
        training = Training(moved[0], seen.state, history, status.astype(jnp.int32), trip + 1)
        return (training, moved[1], before, retreats), jnp.zeros(()), status

    zeros = optax.tree.zeros_like(first)
    start, count = where_infinite(zeros, first), jnp.int32(0)
    history = jax.tree.map(lambda x: jnp.broadcast_to(x, (length, *x.shape)), record)
    status = jnp.where(valid, RUNNING, Status.INVALID_INPUT).astype(jnp.int32)
    carry = (Training(start, state, history, status, count), optimizer.init(start), start, count)
    if differentiable:

        def advance(_: int, carry: tuple) -> tuple:
            return jax.lax.cond(carry[0].status == RUNNING, lambda c: step(c)[0], lambda c: c, carry)

        last = jax.lax.fori_loop(0, length + extra, advance, carry)[0]
    else:
        last = converge(step, carry, max_steps=length + extra, valid=valid).state[0]
    places = jnp.minimum(jnp.arange(length), last.trips - 1)
    history = jax.tree.map(lambda past: past[places], last.history)
    return last._replace(parameters=where_infinite(first, last.parameters), history=history)


def _on_this_batch(memory: PyTree, loss: Callable[[PyTree], Array]) -> PyTree:
    """An optimizer's memory, with the last gradient of any L-BFGS in it taken again on the present loss.

    The difference of gradients from two batches is mostly noise, which L-BFGS would take for curvature.
    """

    def is_lbfgs(node: PyTree) -> bool:
        return isinstance(node, optax.ScaleByLBFGSState)

    def rebased(node: PyTree) -> PyTree:
        return node._replace(updates=jax.grad(loss)(node.params)) if is_lbfgs(node) else node

    return jax.tree.map(rebased, memory, is_leaf=is_lbfgs)
