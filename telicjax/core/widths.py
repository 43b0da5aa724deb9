"""How much work a step takes on at once. Nothing else in the package asks what kind of device it is on.

A CPU is fastest on steps that stay in its cache. On an accelerator each trip of a loop costs microseconds
however little it does, so steps are as wide as its memory allows.
"""

from contextlib import AbstractContextManager
from typing import Any

import jax

from telicjax.core.memory import device_memory

# Unlike a global, this is part of the key under which JAX keeps compiled functions.
_forced = jax.make_user_context(default_value=None)
# Array elements in the lanes that step together on a CPU: enough to pay for each kernel's call, and in cache.
_LEAST_ELEMENTS, _MOST_ELEMENTS = 2**17, 2**19
# What a solver holds at its peak, with room to spare, for each element of its largest array.
_BYTES_PER_ELEMENT = 1024


def forced(*, wide: bool) -> AbstractContextManager:
    """Within this context, work is shaped for an accelerator or for a CPU, whatever the device."""
    return _forced(wide)


def is_wide(device: Any = None) -> bool:
    """Whether work is shaped for an accelerator, on this device or the default one."""
    if _forced.value is not None:
        return _forced.value
    device = device or jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) != "cpu"


def pool_width(lanes: int, elements: int, *, vectorized: bool = False) -> int:
    """How many lanes of a loop step together, if each step's largest array has this many elements.

    A step that is `vectorized` within one lane gains nothing from more on a CPU.
    """
    if is_wide():
        return max(1, int(min(lanes, device_memory() / _BYTES_PER_ELEMENT / elements)))
    # The last slow lanes cost a whole pool each step, so the pool is a small share of the batch.
    share = max(lanes // 16, _LEAST_ELEMENTS // elements)
    return 1 if vectorized else max(1, min(lanes, _MOST_ELEMENTS // elements, share))


def batch_size(lanes: int) -> int | None:
    """For `lax.map` over a few solves. A CPU runs them as fast, and compiles them faster, one at a time."""
    return lanes if is_wide() else None


def step_elements() -> int:
    """The size of array for a loop whose width is free, such as one that samples episodes."""
    return 2**24 if is_wide() else 2**16


def elimination_widths(states: int) -> tuple[int, int]:
    """The instructions in a batch of sparse elimination, and the batches between two waits for the host."""
    narrow = min(states, 8 if states < 100 else 16 if states < 500 else 32)
    return (min(states, max(64, 1 << (states // 8).bit_length())), 8) if is_wide() else (narrow, 1)


def chunk_bytes(device: Any) -> tuple[float, float]:
    """The working memory that keeps a device busy in a sweep, and the most that it uses by default."""
    if is_wide(device):
        return 2**31, (device.memory_stats() or {}).get("bytes_limit", 2**32) / 4
    return 2**22, 2**29
