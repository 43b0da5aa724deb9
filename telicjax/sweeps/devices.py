"""Spreading a traced function over devices, in chunks that fit."""

import functools
import math
from collections.abc import Callable

import jax
import jax.core
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from telicjax.core.checks import require_count
from telicjax.core.sharding import evaluate
from telicjax.core.tracing import Traced, traced
from telicjax.core.widths import chunk_bytes
from telicjax.sweeps import hosts
from telicjax.sweeps.program import draws_by_batch, is_on_a_mesh


def points_per_chunk(points: int, each: int, mesh: Mesh, memory: float | None, chunk_size: int | None) -> int:
    """A multiple of the number of devices, the same on every host."""
    share = max(1, math.ceil(points / mesh.size))
    if chunk_size is not None:
        return mesh.size * min(share, math.ceil(require_count("chunk_size", chunk_size) / mesh.size))
    busy, usual = chunk_bytes(mesh.local_devices[0])
    memory = usual if memory is None else memory
    if not memory > 0:
        raise ValueError(f"memory must be a positive number of bytes, not {memory}")
    # Many chunks make for steady progress and little lost work, but each must keep its device busy.
    most = max(1, int(min(memory / each, max(share / 16, busy // each))))
    return hosts.share_json(mesh.size * math.ceil(share / math.ceil(share / most)))


def over_devices(program: Jaxpr, mesh: Mesh, size: int) -> Callable[[np.ndarray], list[Array]]:
    """`jit(shard_map(vmap(program)))` for `size` points. New values that it reads do not recompile."""
    at = functools.partial(jax.core.eval_jaxpr, program, program.consts)
    chunk = functools.partial(jax.lax.map, at) if draws_by_batch(program) else jax.vmap(at)
    share = np.zeros(size // mesh.size, np.int32)
    if is_on_a_mesh(program):
        # The devices divide the points, so each needs the whole of what the user has sharded.
        batched = jax.make_jaxpr(chunk)(share)
        chunk = functools.partial(evaluate, batched, *map(hosts.whole, batched.consts))
    with jax.set_mesh(None):
        function = traced(chunk, share, differentiable=False)
        if jax.process_count() == 1:
            function = jax.device_put(function, NamedSharding(mesh, PartitionSpec()))

    def compute(points: np.ndarray) -> list[Array]:
        with jax.set_mesh(None):
            return _compiled(mesh)(function, points)

    return compute


@functools.cache
def _compiled(mesh: Mesh) -> Callable[[Traced, np.ndarray], list[Array]]:
    everywhere, split = PartitionSpec(), PartitionSpec("points")
    mapped = jax.shard_map(
        Traced.__call__, mesh=mesh, in_specs=(everywhere, split), out_specs=split, check_vma=False
    )
    outputs = NamedSharding(mesh, everywhere if jax.process_count() > 1 else split)
    return jax.jit(mapped, out_shardings=outputs)
