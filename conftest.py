"""Tests run in float64 unless they take the `dtype` fixture, which runs them in both precisions.

Without --long, those run in float32 alone, and the tests marked `long` are left out.
"""

import contextlib
import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import telicjax as tx
from telicjax.core import widths

# Parallel workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests' problems are tiny, so nearly all of their time is compilation, which these flags halve.
# Setting XLA_FLAGS, even to nothing, tests the optimized code instead.
_QUICK = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
os.environ.setdefault("XLA_FLAGS", " ".join(_QUICK))
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 2)


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=40, help="random cases in each test marked `awkward`")
    parser.addoption("--long", action="store_true", help="also run the tests marked `long`")
    parser.addoption("--wide", action="store_true", help="shape all work as for a GPU")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_configure(config):
    """Workers, and later runs, share what any of them has compiled."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def shape_of_work(request):
    with widths.forced(wide=True) if request.config.getoption("--wide") else contextlib.nullcontext():
        yield


@pytest.fixture
def cases(request):
    return request.config.getoption("--cases")


@pytest.fixture(autouse=True)
def docstring_examples(request, doctest_namespace):
    """They run with a new user's settings, in an empty folder, with the usual imports made."""
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    doctest_namespace.update(tx=tx, jax=jax, jnp=jnp, np=np, optax=optax)
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"), np.printoptions(precision=6):
        yield


@pytest.fixture(autouse=True, scope="module")
def room_to_compile():
    """Each compiled kernel maps memory, and Linux allows a process 65,530 such maps by default."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


def pytest_report_header():
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}"


@pytest.fixture(
    params=[pytest.param(np.float64, marks=pytest.mark.long), np.float32], ids=["float64", "float32"]
)
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param
