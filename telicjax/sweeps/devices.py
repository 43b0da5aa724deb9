"""Spreading a traced function over devices, in chunks that fit."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from telicjax.core.checks import require_count
from telicjax.sweeps import hosts


def points_per_chunk(points: int, each: int, mesh: Mesh, memory: float | None, chunk_size: int | None) -> int:
    """A multiple of the number of devices, the same on every host."""
    share = max(1, math.ceil(points / mesh.size))
    if chunk_size is not None:
        return mesh.size * min(share, math.ceil(require_count("chunk_size", chunk_size) / mesh.size))
    device = mesh.local_devices[0]
    on_cpu = device.platform == "cpu"
    if memory is None:
        memory = 2**29 if on_cpu else (device.memory_stats() or {}).get("bytes_limit", 2**32) / 4
    if memory is None or not memory > 0:
        raise ValueError(f"memory must be a positive number of bytes, not {memory}")
    # Many chunks make for steady progress and little lost work, but each must keep its device busy.
    busy = (2**22 if on_cpu else 2**31) // each
    most = max(1, int(min(memory / each, max(share / 16, busy))))
    return hosts.share_json(mesh.size * math.ceil(share / math.ceil(share / most)))


def over_devices(program: Any, mesh: Mesh) -> Callable[[np.ndarray], list[Array]]:
    """`jit(shard_map(vmap(program)))`. Constants are arguments, which keeps them out of the compiled code."""
    everywhere, split = PartitionSpec(), PartitionSpec("points")

    def chunk(constants: list, points: Array) -> list[Array]:
        return jax.vmap(lambda point: jax.core.eval_jaxpr(program.jaxpr, constants, point))(points)

    mapped = jax.shard_map(chunk, mesh=mesh, in_specs=(everywhere, split), out_specs=split, check_vma=False)
    jitted = jax.jit(
        mapped, out_shardings=NamedSharding(mesh, everywhere if jax.process_count() > 1 else split)
    )
    constants = [jnp.asarray(constant) for constant in program.consts]
    if jax.process_count() == 1:
        constants = jax.device_put(constants, NamedSharding(mesh, everywhere))
    return lambda points: jitted(constants, points)
