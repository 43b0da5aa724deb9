"""Time telicjax beside its peers: `python -m experiments.benchmarks [NAME ...]` prints Markdown tables.

A name is a module of this package or `module.job`. With none, every job runs but those whose name
starts with `scale`, which take minutes each.
"""

import importlib
import itertools
import os
import pkgutil
import platform
import subprocess
import sys

import jax

from experiments.benchmarks.harness import COLUMNS, peak_bytes


def module_of(name):
    return importlib.import_module(f"{__package__}.{name.split('.')[0]}")


def jobs_of(module):
    return getattr(module_of(module), "JOBS", {})


def line(cells):
    return f"| {' | '.join(cells)} |"


def run_job(name):
    for row in jobs_of(name)[name.split(".")[1]]():
        print(line([*row.cells, f"{peak_bytes() / 1e9:.1f} GB"]), flush=True)


def describe_device():
    device = jax.devices()[0]
    print(f"jax {jax.__version__} on {device.device_kind}; {os.cpu_count()} {platform.machine()} cores")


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
    failed = []
    for columns, jobs in itertools.groupby(chosen, lambda name: getattr(module_of(name), "COLUMNS", COLUMNS)):
        print(f"\n{line([*columns, 'peak memory'])}\n{line(['---'] * (len(columns) + 1))}", flush=True)
        failed += [name for name in jobs if subprocess.run([*command, "--job", name]).returncode]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--device"]:
            describe_device()
        case ["--job", name]:
            run_job(name)
        case names:
            main(names)
