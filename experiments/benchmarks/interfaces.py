"""Every solver in `cases`, small and ten times larger, through each way of calling it, in float32."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from experiments.benchmarks.cases import CASES
from experiments.benchmarks.harness import duration, measure

COLUMNS = ["solver", "size", "eager", "jit", "vmap of 4", "grad", "grad ÷ jit", "recompiles"]


class Timings(NamedTuple):
    cells: list[str]


def compilations(function, *args):
    """How many programs a call compiles."""
    events = []

    def listen(event, _seconds, **_details):
        events.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.block_until_ready(function(*args))
    jax.monitoring.unregister_event_duration_listener(listen)
    return sum(events)


def through_each(name):
    for scale in 1, 10:
        size, solve, setting, data, interfaces = CASES[name](scale)
        settings = setting * np.array([1, 0.95, 0.9, 1.05], np.float32)
        calls = {
            "eager": (solve, setting),
            "jit": (eqx.filter_jit(solve), settings[0]),
            "vmap": (eqx.filter_jit(lambda x, data, f=solve: jax.vmap(lambda x: f(x, data))(x)), settings),
            "grad": (eqx.filter_jit(jax.grad(solve)), settings[0]),
        }
        timings = {way: measure(*calls[way], data, budget=0.3) for way in interfaces}
        for way, timing in timings.items():
            if not np.isfinite(timing.result).all():
                raise SystemExit(f"{name} gave {timing.result} through {way}")
        cells = [
            f"{duration(timing.seconds)} ({timing.compile_seconds:.1f})"
            if (timing := timings.get(way))
            else ""
            for way in calls
        ]
        ratio = f"{timings['grad'].seconds / timings['jit'].seconds:.1f}" if "grad" in timings else ""
        yield Timings([f"`{name}`", size, *cells, ratio, str(compilations(solve, 0.97 * setting, data))])


JOBS = {name: functools.partial(through_each, name) for name in CASES}
