"""Arrays on the explicit axes of a mesh, which `jax.make_mesh` gives by default.

Such an array has its sharding in its type, and every gather, loop and scatter must then say how its result is
sharded. Solvers leave that to the compiler instead: they run with the axes set to automatic.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.extend.linear_util import WrappedFun, wrap_init
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

# The parameters that hold derivative rules, which are traced when first asked for.
_LAZY_JAXPRS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk")


def jit[**Arguments, Value](function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """`eqx.filter_jit` for a solver, which then takes arrays that are sharded in any way."""
    return eqx.filter_jit(auto_sharded(function))


def auto_sharded[**Arguments, Value](function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """The function on automatic axes, with whole outputs. Inside a `jit`, this costs nothing to call."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        arrays, rest = eqx.partition((args, kwargs), eqx.is_array)
        mesh = _explicit_mesh(jax.tree.leaves(arrays))
        if mesh is None:
            return function(*args, **kwargs)
        static = []

        def on_arrays(arrays: Any) -> Any:
            given, named = eqx.combine(arrays, rest)
            outputs, others = eqx.partition(cast(Any, function)(*given, **named), eqx.is_array)
            static.append(others)
            return outputs

        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                on_arrays, axes=mesh.explicit_axes, out_sharding=PartitionSpec()
            )
            return eqx.combine(automatic(arrays), *static)

    return call


def _explicit_mesh(arrays: list) -> AbstractMesh | None:
    """The mesh with explicit axes that is current, or that the arrays are on."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def evaluate(jaxpr: Jaxpr, *args: Any) -> list:
    """`eval_jaxpr` on the current mesh, whichever one the jaxpr was traced on."""
    mesh = jax.sharding.get_abstract_mesh()
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

    def read(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return values[atom]
        return np.array(atom.val) if _is_elsewhere(jax.typeof(atom.val), mesh) else atom.val

    for equation in jaxpr.eqns:
        primitive, params, inputs = equation.primitive, equation.params, list(map(read, equation.invars))
        if primitive.name in ("reshard", "sharding_constraint"):
            outputs = inputs
        elif primitive.name == "jit":
            outputs = evaluate(params["jaxpr"], *params["jaxpr"].consts, *inputs)
        elif "_prim" in params and any(_is_elsewhere(output.aval, mesh) for output in equation.outvars):
            inner = params["_prim"]  # such as `ldexp`, which stores its types
            outputs = jax.tree.leaves(inner.expand(*jax.tree.unflatten(inner.in_tree, inputs)))
        else:
            if primitive.name != "shard_map":  # which brings its own mesh
                params = {
                    name: _moved_rule(value, equation, mesh) if name in _LAZY_JAXPRS else _moved(value, mesh)
                    for name, value in params.items()
                }
            outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
            outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _is_elsewhere(aval: Any, mesh: AbstractMesh) -> bool:
    return not aval.sharding.mesh.empty and aval.sharding.mesh != mesh


def _moved_rule(rule: WrappedFun, equation: JaxprEqn, mesh: AbstractMesh) -> WrappedFun:
    """A derivative rule must be traced on the mesh of the types that it was made for, and only then moved."""
    meshes = (cast(Any, atom.aval).sharding.mesh for atom in equation.invars)
    home = next((found for found in meshes if not found.empty), mesh)

    def trace(*zeros: bool) -> object:
        with jax.sharding.use_abstract_mesh(home):
            traced = rule.call_wrapped(*zeros)
        return _moved(traced, mesh)

    return wrap_init(trace, debug_info=rule.debug_info)


def _moved(value: Any, mesh: AbstractMesh) -> Any:
    """An operation's parameter, with no trace of the mesh that it was made on."""
    if isinstance(value, NamedSharding):
        return None
    if isinstance(value, Jaxpr):
        whole = None if mesh.empty else NamedSharding(mesh, PartitionSpec())
        types = [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=whole)
            for aval in (cast(Any, variable.aval) for variable in value.invars)
        ]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.make_jaxpr(functools.partial(evaluate, value, *value.consts))(*types)
    if isinstance(value, tuple) and any(isinstance(item, Jaxpr) for item in value):
        return getattr(value, "_make", tuple)(_moved(item, mesh) for item in value)
    return value
