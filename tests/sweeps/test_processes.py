"""Sweeps in other processes: on more devices, joined over loopback, killed and resumed."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.sweeps import worker


@pytest.fixture(scope="module")
def expected():
    return worker.run()


@pytest.fixture
def start(tmp_path, tmp_path_factory):
    started = []

    def launch(*arguments, devices=1):
        settings = {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [sys.executable, worker.__file__, str(tmp_path), *arguments]
        started.append(
            subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def assert_finishes_with(process, expected):
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    found = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    for name in expected:
        np.testing.assert_allclose(found[name]["data"], expected[name], atol=1e-12)


def wait_for(process, folder, pattern, count):
    while len(list(folder.glob(pattern))) < count:
        assert process.poll() is None
        time.sleep(0.005)


def pair(start):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    return start(coordinator, "0"), start(coordinator, "1")


@pytest.mark.long
def test_two_runs_on_one_folder_one_of_them_on_four_devices(start, expected):
    for process in [start(devices=4), start()]:
        assert_finishes_with(process, expected)


@pytest.mark.long
def test_killed_at_several_moments(start, expected, tmp_path):
    for moment in [(".*.partial", 1), ("chunks/*.npz", 2), ("chunks/.*.partial", 1), ("chunks/*.npz", 9)]:
        process = start()
        wait_for(process, tmp_path, *moment)
        process.kill()
        process.wait()
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("chunks/*.npz")}
    assert_finishes_with(start(), expected)
    assert kept == {path: path.stat().st_mtime_ns for path in tmp_path.glob("chunks/*.npz")}


@pytest.mark.long
def test_two_hosts_survive_a_kill_of_either(start, expected, tmp_path):
    for victim, chunks in [(1, 1), (0, 4)]:
        processes = pair(start)
        wait_for(processes[victim], tmp_path, "chunks/*.npz", chunks)
        processes[victim].kill()
        assert processes[1 - victim].wait(timeout=120) != 0
    for process in pair(start):
        assert_finishes_with(process, expected)
