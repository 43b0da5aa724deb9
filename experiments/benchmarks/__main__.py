"""Time telicjax beside its peers: `python -m experiments.benchmarks [NAME ...]` prints a Markdown table.

A name is a module of this package or `module.job`. With none, every job runs but those whose name
starts with `scale`, which take minutes each.
"""

import importlib
import os
import pkgutil
import platform
import subprocess
import sys

import jax

from experiments.benchmarks.harness import peak_bytes

COLUMNS = [
    "job",
    "interface",
    "telicjax",
    "compile",
    "peer",
    "peer's time",
    "speed-up",
    "accuracy",
    "peak memory",
]


def jobs_of(module):
    return getattr(importlib.import_module(f"{__package__}.{module}"), "JOBS", {})


def duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def run_job(name):
    module, job = name.split(".")
    for row in jobs_of(module)[job]():
        ratio = row.theirs.seconds / row.ours.seconds if row.theirs else None
        cells = [
            row.job,
            row.interface,
            duration(row.ours.seconds),
            f"{row.ours.compile_seconds:.1f} s" if row.ours.compile_seconds else "",
            row.peer,
            duration(row.theirs.seconds) if row.theirs else "",
            "" if ratio is None else f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×",
            row.accuracy,
            f"{peak_bytes() / 1e9:.1f} GB",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def describe_device():
    device = jax.devices()[0]
    print(f"jax {jax.__version__} on {device.device_kind}; {os.cpu_count()} {platform.machine()} cores\n")


def main(names):
    modules = [module.name for module in pkgutil.iter_modules(sys.modules[__package__].__path__)]
    known = [f"{module}.{job}" for module in modules if module != "__main__" for job in jobs_of(module)]
    if unknown := [name for name in names if name not in known and name not in modules]:
        sys.exit(f"no benchmark named {unknown[0]}; there are {', '.join(known)}")
    usual = [name for name in known if not name.split(".")[1].startswith("scale")]
    chosen = [
        name
        for name in known
        if name in names or (name in usual and name.split(".")[0] in (names or modules))
    ]
    command = [sys.executable, "-m", __package__]
    # Only child processes touch the device, so that each job has all of its memory.
    subprocess.run([*command, "--device"], check=True)
    print(f"| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}", flush=True)
    if failed := [name for name in chosen if subprocess.run([*command, "--job", name]).returncode]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--device"]:
            describe_device()
        case ["--job", name]:
            run_job(name)
        case names:
            main(names)
