"""A user's optax optimizer as a compiled loop takes it."""

from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from telicjax.core.tracing import Keyed, Traced, behavior_of, traced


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

        def update(gradient: PyTree, memory: PyTree, parameters: PyTree, value: Array, loss: Callable) -> Any:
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
