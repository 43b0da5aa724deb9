"""Several hosts that run the same program. Only the first one reads and writes files."""

import json
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from telicjax.sweeps.slurm import slurm_task


def join_hosts(
    coordinator: str | None = None,
    processes: int | None = None,
    process: int | None = None,
    *,
    timeout: int = 60,
) -> None:
    """Join this process to the others of a job, before JAX computes anything. Sweeps then span them all.

    Give `coordinator` ("host:port" of process 0, which listens on that address only), the number of
    `processes` and this one's index. With no arguments they come from Slurm, as do this task's GPUs, and
    outside a Slurm step of several tasks nothing is joined. A process exits once another has been silent for
    `timeout` seconds.

    Examples:
        >>> tx.join_hosts()  # outside Slurm
        >>> jax.process_count()
        1
    """
    if coordinator is not None and processes is not None and process is not None:
        if not 0 <= process < processes:
            raise ValueError(f"process must be from 0 to {processes - 1}, not {process}")
        if not coordinator.rpartition(":")[2].isdigit():
            raise ValueError(f'coordinator must be "host:port", not {coordinator!r}')
        gpus, listening = None, coordinator
    elif (coordinator, processes, process) != (None, None, None):
        raise ValueError(
            "coordinator, processes and process go together: give all three, or none under Slurm"
        )
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        coordinator, processes, process, gpus = slurm_task(os.environ)
        listening = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator)
    else:
        return
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        local_device_ids=gpus,
        cluster_detection_method="deactivate",
        coordinator_bind_address=listening,
        heartbeat_timeout_seconds=timeout,
    )


def is_leader() -> bool:
    """Whether this is the process that writes files and prints."""
    return jax.process_index() == 0


def on_leader[Value](action: Callable[[], Value]) -> Value | None:
    """Act on the leader alone. If that fails every process raises, so that none is left waiting."""
    if jax.process_count() == 1:
        return action()
    try:
        value = action() if is_leader() else None
    except BaseException as error:
        share_json(f"{error}")
        raise
    if (failure := share_json(None)) is not None:
        raise OSError(f"process 0 stopped: {failure}")
    return value


def ask_leader[Value](question: Callable[[], Value]) -> Value | None:
    """What the leader finds, on every process."""
    return share_json(on_leader(question))


def share(array: np.ndarray) -> np.ndarray:
    """The leader's array on every process, bit for bit. Shapes and types must already agree."""
    if jax.process_count() == 1 or not array.size:
        return array
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    shared = np.array(multihost_utils.broadcast_one_to_all(raw), np.uint8)
    return shared.view(array.dtype).reshape(array.shape)


def whole(value: PyTree) -> PyTree:
    """An array in one piece and on no mesh, over whichever devices and hosts it was sharded."""
    if not isinstance(value, jax.Array):
        return value
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        words = whole(jax.random.key_data(value))
        with jax.set_mesh(None):
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(value))
    if value.is_fully_addressable:
        return np.asarray(value)
    return multihost_utils.process_allgather(value, tiled=True)


def share_json[Value](value: Value) -> Value:
    """The leader's value on every process."""
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(share(np.array([encoded.size]))[0])
    return json.loads(share(np.resize(encoded, size)).tobytes())


def require_same_everywhere(what: str, digest: str) -> None:
    """Raise on every process unless all have the same hexadecimal digest."""
    if jax.process_count() > 1:
        digests = multihost_utils.process_allgather(np.frombuffer(bytes.fromhex(digest), np.uint8))
        if np.any(digests != digests[:1]):
            raise ValueError(f"the processes disagree on {what}; run the same command on each")
