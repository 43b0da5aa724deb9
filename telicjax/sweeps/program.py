"""What a traced function's operations say about how to run it."""

import heapq
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

# Under `vmap`, these generators draw every lane's numbers from the first lane's key.
_BATCH_DEPENDENT_KEYS = {"key<rbg>", "key<urbg>"}


def equations(value: object) -> Iterator[JaxprEqn]:
    """Every operation of a jaxpr, however deeply nested."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from equations(item)
    for equation in getattr(value, "eqns", ()):
        yield equation
        yield from equations(list(equation.params.values()))


def working_bytes(program: Jaxpr) -> int:
    """An estimate of one call's peak memory: its outputs and its few largest intermediate arrays."""
    sizes = (_bytes(variable.aval) for equation in equations(program) for variable in equation.outvars)
    return 2 * sum(map(_bytes, program.out_avals)) + sum(heapq.nlargest(8, sizes)) + 256


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def draws_by_batch(program: Jaxpr) -> bool:
    """Whether `vmap` would make a point's random numbers depend on the points beside it."""
    random = [step for step in equations(program) if step.primitive.name.startswith("random_")]
    keys = {str(getattr(atom.aval, "dtype", "")) for step in random for atom in step.invars}
    raw = any(step.primitive.name == "rng_bit_generator" for step in equations(program))
    return raw or bool(keys & _BATCH_DEPENDENT_KEYS)


def is_on_a_mesh(program: Jaxpr) -> bool:
    """Whether the function was traced under `jax.set_mesh`, or reads arrays that are on a mesh."""
    meshes = (jax.typeof(constant).sharding.mesh for constant in program.consts)
    return not all(mesh.empty for mesh in (jax.sharding.get_abstract_mesh(), *meshes))
