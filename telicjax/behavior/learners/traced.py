"""A user's learner as it behaves today, so that nothing which its methods read goes stale."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from telicjax.behavior.learners.models import AbstractLearner
from telicjax.core.checks import as_float, require_shape
from telicjax.core.tracing import Traced, is_users, traced


class _TracedLearner(AbstractLearner):
    """The three methods, each of which takes the parameters' values first."""

    _values: dict[str, Array]
    _methods: tuple[Traced, Traced, Traced]
    _bounds: tuple = eqx.field(static=True)

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        return dict(self._bounds)

    def __getattr__(self, name: str) -> Array:
        if name not in self.__dict__.get("_values", ()):
            raise AttributeError(name)
        return self._values[name]

    def initial(self, n_states: int, n_actions: int) -> PyTree:
        return self._methods[0](self._values)

    def logits(self, memory: PyTree, state: Array) -> Array:
        return self._methods[1](self._values, memory, state)

    def update(self, memory: PyTree, state: Array, action: Array, reward: Array) -> PyTree:
        return self._methods[2](self._values, memory, state, action, reward)


def as_traced(model: AbstractLearner, sizes: tuple[int, int]) -> AbstractLearner:
    """The learner to pass to a `jit`, for a task with these numbers of states and actions."""
    if not is_users(model):
        return model
    number, code = jax.ShapeDtypeStruct((), jnp.result_type(float)), jax.ShapeDtypeStruct((), jnp.int32)
    one = dict.fromkeys(model.bounds, number)

    def method(name: str, *examples: PyTree) -> Traced:
        return traced(lambda values, *args: getattr(model.replace(**values), name)(*args), one, *examples)

    initial = traced(lambda values: jax.tree.map(jnp.asarray, model.replace(**values).initial(*sizes)), one)
    logits = method("logits", initial.output, code)
    require_shape(f"the result of {type(model).__name__}.logits", logits.output, sizes[1:])
    update = method("update", initial.output, code, code, number)
    values = {name: as_float(getattr(model, name)) for name in model.bounds}
    return _TracedLearner(values, (initial, logits, update), tuple(model.bounds.items()))
