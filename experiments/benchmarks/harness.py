"""Timing shared by every benchmark.

A benchmark is a module in this package with a dict `JOBS` of name -> function. Each function takes no
argument, runs in a process of its own and yields `Row`s, or anything with `cells` for the module's own
`COLUMNS`.
"""

import dataclasses
import resource
import statistics
import sys
import time
from typing import Any

import jax

COLUMNS = ["job", "interface", "telicjax", "compile", "peer", "peer's time", "speed-up", "accuracy"]


@dataclasses.dataclass
class Timing:
    """Median seconds of a warm call, what the first call took beyond that, and the result."""

    seconds: float
    compile_seconds: float
    result: Any


@dataclasses.dataclass
class Row:
    """One line of the table. `accuracy` says what was measured to show that the answers are equal."""

    job: str
    interface: str
    ours: Timing
    peer: str = ""
    theirs: Timing | None = None
    accuracy: str = ""

    @property
    def cells(self):
        ratio = self.theirs.seconds / self.ours.seconds if self.theirs else None
        return [
            self.job,
            self.interface,
            duration(self.ours.seconds),
            f"{self.ours.compile_seconds:.1f} s" if self.ours.compile_seconds >= 0.05 else "",
            self.peer,
            duration(self.theirs.seconds) if self.theirs else "",
            "" if ratio is None else f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×",
            self.accuracy,
        ]


def duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def measure(function, *args, budget=1.0, repeats=25):
    """Call once, then again until `budget` seconds or `repeats` calls are spent, and at least once."""

    def call():
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        return time.perf_counter() - start, result

    first, result = call()
    times = []
    while not times or (sum(times) < budget and len(times) < repeats):
        seconds, result = call()
        times.append(seconds)
    median = statistics.median(times)
    return Timing(median, max(first - median, 0.0), result)


def measure_once(function, *args):
    """One call, for work that takes seconds: a peer, which compiles nothing, or a whole command."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return Timing(time.perf_counter() - start, 0.0, result)


def peak_bytes():
    """The most memory that this process, or any that it has run, has held so far."""
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return peak * (1 if sys.platform == "darwin" else 1024)
