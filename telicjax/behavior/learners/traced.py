"""A user's learner as it behaves today, so that nothing which its methods read goes stale."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from telicjax.behavior.learners.models import AbstractLearner
from telicjax.core.checks import as_float, require_shape
from telicjax.core.tracing import Traced, is_users, traced


class _TracedLearner(AbstractLearner):
    """The methods, each of which takes the parameters' values first."""

    _values: dict[str, Array]
    _methods: tuple[Traced, ...]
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

    def latents(self, memory: PyTree, state: Array, action: Array, reward: Array) -> dict[str, Array]:
        return self._methods[3](self._values, memory, state, action, reward)


def as_traced(model: AbstractLearner, sizes: tuple[int, int], *, latents: bool = False) -> AbstractLearner:
    """The learner to pass to a `jit`, for a task with these numbers of states and actions.

    Its `latents` are traced only on request, so that a slip in them never stops a fit.
    """
    if not is_users(model):
        return model
    number, code = jax.ShapeDtypeStruct((), jnp.result_type(float)), jax.ShapeDtypeStruct((), jnp.int32)
    one, owner = dict.fromkeys(model.bounds, number), type(model).__name__

    def method(name: str, *examples: PyTree, after: Callable = lambda result: result) -> Traced:
        def call(values: dict[str, Array], *args: PyTree) -> PyTree:
            return after(getattr(model.replace(**values), name)(*args))

        return traced(call, one, *examples, name=f"{owner}.{name}")

    def as_arrays(tree: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, tree)

    initial = method("initial", *sizes, after=as_arrays)
    logits = method("logits", initial.output, code)
    require_shape(f"the result of {owner}.logits", logits.output, sizes[1:])
    lived = (initial.output, code, code, number)
    methods = (initial, logits, method("update", *lived))
    if latents:
        methods += (method("latents", *lived, after=as_arrays),)
        if not isinstance(found := methods[3].output, dict):
            raise ValueError(f"{owner}.latents must return a dict of arrays by name")
        for name, value in found.items():
            require_shape(f"{name!r} in {owner}.latents", value, (), sizes[1:])
    values = {name: as_float(getattr(model, name)) for name in model.bounds}
    return _TracedLearner(values, methods, tuple(model.bounds.items()))
