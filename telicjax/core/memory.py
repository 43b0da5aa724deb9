"""Refusing at once a request that the device cannot hold."""

import os
from pathlib import Path

import jax

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def device_memory() -> float:
    """Bytes on the default device: an accelerator's own memory, else the machine's or its container's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if not hasattr(os, "sysconf"):
        return float("inf")
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(machine, int(container)) if container.isdigit() else machine


def require_memory(request: str, bytes_each: float, count: int, unit: str) -> None:
    """Raise unless `count` units fit, saying what they need and how many would."""
    needed = bytes_each * count
    if needed > 2**28 and needed > (available := device_memory()):
        raise ValueError(
            f"{request} needs about {needed / 1e9:,.1f} GB for {count:,} {unit}, but the device has "
            f"{available / 1e9:,.1f} GB; use at most {int(available // bytes_each):,} {unit}"
        )
