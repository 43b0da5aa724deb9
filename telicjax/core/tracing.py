"""Users' functions as compiled solvers take them: traced on each call, so that nothing they read goes stale.

`jit` knows a function by its identity, and keeps for good the globals and closures that it first saw. Here a
function is known by the operations that it performs today, and the values that it reads are arguments.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, cast

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Array, PyTree

from telicjax.core.checks import is_traced
from telicjax.core.sharding import evaluate

# XLA makes these several times faster when it can see the divisor or the exponent.
_KEEP_LITERALS = {"pow", "power", "rem", "remainder", "floor_divide", "divmod"}
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule"}
_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (jax.__file__, eqx.__file__, Path(__file__).parent))
_UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_described: weakref.WeakKeyDictionary[Jaxpr, dict[bool, Hashable]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Keyed[Content]:
    """A static argument that `jit` tells from others by its key alone."""

    key: Hashable
    content: Content = dataclasses.field(compare=False, repr=False)


class Traced(eqx.Module):
    """A function of arguments shaped like those that it was traced with. Its leaves are the values it read.

    Attributes:
        arrays: the arrays that it read, through which derivatives pass.
        numbers: the plain numbers that it read, in one vector for each type.
    """

    arrays: list[Array | np.ndarray]
    numbers: list[Array | np.ndarray]
    _jaxpr: Keyed[Jaxpr] = eqx.field(static=True, repr=False)
    _output: tuple[tuple, Any] = eqx.field(static=True, repr=False)

    def __call__(self, *args: PyTree) -> Any:
        jaxpr = self._jaxpr.content
        read = [*self.arrays, *(vector[i] for vector in self.numbers for i in range(len(vector)))]
        given = list(filter(eqx.is_array, jax.tree.leaves(args)))
        wanted = _shapes(jaxpr.invars[len(read) :])
        if [x.shape for x in given] != [aval.shape for aval in wanted]:
            raise ValueError(f"a function traced for {wanted} was called with {list(map(jax.typeof, given))}")
        given = [x if x.dtype == a.dtype else x.astype(a.dtype) for x, a in zip(given, wanted, strict=True)]
        if jax.sharding.get_abstract_mesh().auto_axes:  # as inside a solver whose inputs are sharded
            return self._rebuild(evaluate(jaxpr, *read, *given))
        return self._rebuild(jax.core.eval_jaxpr(jaxpr, [], *read, *given))

    @property
    def output(self) -> PyTree:
        """What the function returns, with a `jax.ShapeDtypeStruct` for each array."""
        return self._rebuild(_shapes(self._jaxpr.content.outvars))

    def _rebuild(self, arrays: list) -> PyTree:
        (static, structure), rest = self._output, iter(arrays)
        return structure.unflatten([next(rest) if leaf is None else leaf for leaf in static])


def traced(function: Callable, *examples: PyTree, name: str = "", differentiable: bool = True) -> Traced:
    """The function as it behaves now. Call this outside the solver's `jit`, and pass the result in.

    The examples are trees of arrays or of `jax.ShapeDtypeStruct`s; their other leaves are fixed. Functions
    that differ only in the values that they read, or only in identity, compile once. Pass
    `differentiable=False` if no derivative will be taken, so that its derivative rules are never run.
    `name` is what the user knows the function as, by which a failure to trace it is reported.

    >>> double, triple = (traced(lambda x: factor * x, jnp.ones(2)) for factor in (2.0, 3.0))
    >>> jax.tree.structure(double) == jax.tree.structure(triple), triple(jnp.ones(2)).tolist()
    (True, [3.0, 3.0])
    """
    with blaming(name):
        closed, output = _trace(function, examples)
    numbers: dict[np.dtype, list[tuple[Var, Any]]] = {}

    def lift(atom: Any) -> Any:
        if not isinstance(atom, Literal) or np.ndim(atom.val):
            return atom
        numbers.setdefault(cast(Any, atom.aval).dtype, []).append((variable := Var(atom.aval), atom.val))
        return variable

    equations = [
        equation
        if equation.params.get("name", equation.primitive.name) in _KEEP_LITERALS
        else equation.replace(invars=list(map(lift, equation.invars)))
        for equation in closed.eqns
    ]
    outputs = list(map(lift, closed.outvars))
    inputs = [*closed.constvars, *(var for group in numbers.values() for var, _ in group), *closed.invars]
    jaxpr = Jaxpr([], inputs, outputs, equations, closed.effects, closed.debug_info.with_unknown_names())
    return Traced(
        [np.array(array) if isinstance(array, np.ndarray) else array for array in closed.consts],
        [np.array([value for _, value in group], dtype) for dtype, group in numbers.items()],
        Keyed(_describe_jaxpr(jaxpr, differentiable), jaxpr),
        output,
    )


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Report the usual slips in a user's function by its name. The original error stays as the cause."""
    try:
        yield
    except (TypeError, IndexError, AttributeError) as error:
        if not name:
            raise
        cause = str(error).partition("\n")[0]
        if isinstance(error, _UNTRACEABLE):
            cause = (
                "it is traced, so the values of its arguments are unknown. Use jnp.where in place of `if` "
                "and of boolean indexing, jax.numpy in place of NumPy and math, and jnp.asarray(table)[index]"
            )
        raise TypeError(f"{name} failed: {cause}") from error


def behavior_of(function: Callable, *examples: PyTree) -> Hashable:
    """A key that changes whenever the function does, or any value that it reads besides its arguments.

    It is for a user's module, which a solver must take whole: pass `behavior_of(lambda m, x: m.method(x),
    module, x)` to the solver's `jit` as a static argument. The module's own arrays do not change the key.
    """
    closed, output = _trace(function, examples)
    return Keyed((_describe(closed), output), None)


def is_users(tree: PyTree) -> bool:
    """Whether a tree holds a function or module from outside telicjax and the libraries under it."""

    def foreign(node: object) -> bool:
        owner = node if callable(node) and hasattr(node, "__qualname__") else type(node)
        ours = owner.__module__.split(".")[0] in ("telicjax", "equinox", "jax")
        return (callable(node) or isinstance(node, eqx.Module)) and not ours

    return any(map(foreign, jax.tree.leaves(tree, is_leaf=foreign)))


def _shapes(atoms: list[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]


def _trace(function: Callable, examples: tuple) -> tuple[Jaxpr, tuple[tuple, Any]]:
    arrays, rest = eqx.partition(examples, lambda x: eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct))
    outputs = []

    # Being new each time, this function misses every cache of JAX's.
    def flat(arrays: tuple) -> list:
        leaves, structure = jax.tree.flatten(function(*eqx.combine(arrays, rest)))
        outputs.append((tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves), structure))
        return list(filter(eqx.is_array, leaves))

    return jax.make_jaxpr(flat)(arrays), outputs[0]


def _describe(value: Any, rules: bool = True) -> Hashable:
    if isinstance(value, Jaxpr):
        # The body of a jitted function is one object from call to call, and may be a whole solver.
        if rules not in (known := _described.setdefault(value, {})):
            known[rules] = Keyed(_describe_jaxpr(value, rules), None)
        return known[rules]
    if isinstance(value, tuple | list):
        return tuple(_describe(item, rules) for item in value)
    if is_traced(value):
        return object()  # Its value is unknown, so it equals nothing.
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if eqx.is_array(value) or isinstance(value, float):
        value = np.asarray(value)
        return value.dtype, value.shape, value.tobytes()
    return repr(value) if type(value).__hash__ is None else cast(Hashable, value)


def _describe_jaxpr(jaxpr: Jaxpr, rules: bool = True) -> Hashable:
    places: dict[Var, int] = {}

    def atoms(group: list) -> tuple:
        return tuple(
            (
                _describe(atom.val) if isinstance(atom, Literal) else places.setdefault(atom, len(places)),
                atom.aval,
            )
            for atom in group
        )

    def operation(equation: JaxprEqn) -> tuple:
        params = [(name, _describe(v, rules)) for name, v in equation.params.items() if name not in _RULES]
        rule = _describe_rule(equation) if rules and "num_consts" in equation.params else None
        return equation.primitive, atoms(equation.invars), atoms(equation.outvars), tuple(params), rule

    inputs = atoms([*jaxpr.constvars, *jaxpr.invars])
    return _describe(jaxpr.consts), inputs, tuple(map(operation, jaxpr.eqns)), atoms(jaxpr.outvars)


def _describe_rule(equation: JaxprEqn) -> Hashable:
    """A derivative rule is Python code that runs later, and a user's may read values of its own."""
    call = equation.params.get("call_jaxpr")
    if call is None or (call.debug_info.func_filename or "").startswith(_LIBRARIES):
        return None
    count, primitive = equation.params["num_consts"], equation.primitive

    def gradient(*args: Array) -> tuple:
        def apply(*free: Array) -> list:
            outputs = primitive.bind(*args[:count], *free, **primitive.get_bind_params(equation.params))
            return list(filter(eqx.is_inexact_array, outputs))

        outputs, pull_back = jax.vjp(apply, *args[count:])
        return pull_back(outputs)

    return _describe(jax.make_jaxpr(gradient)(*_shapes(equation.invars)), rules=False)
