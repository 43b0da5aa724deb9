"""Each built-in study through the command line, with an empty compilation cache and then a full one."""

import os
import subprocess
import sys
import tempfile

from experiments.benchmarks.harness import Row, Timing, measure_once
from telicjax.studies.runtime.catalog import builtin_studies


def command(name):
    def job():
        with tempfile.TemporaryDirectory() as folder:
            arguments = [
                sys.executable,
                "-m",
                "telicjax",
                "run",
                name,
                "--out",
                f"{folder}/out",
                "--overwrite",
            ]
            settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
            cold, warm = (
                measure_once(lambda: subprocess.run(arguments, env=settings, check=True, capture_output=True))
                for _ in range(2)
            )
        yield Row(f"telicjax run {name}", "CLI", Timing(warm.seconds, cold.seconds - warm.seconds, None))

    return job


JOBS = {f"scale_{name}": command(name) for name in builtin_studies()}
