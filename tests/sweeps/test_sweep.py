import errno
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import telicjax as tx
from telicjax.sweeps.store import Store
from tests.sweeps import worker

AXES = {"a": [1.0, 2, 3], "b": [10, 20, 30, 40, 50]}


def product(a, b):
    return {"product": a * b}


@pytest.mark.long
def test_a_plain_loop_one_device_and_two_agree():
    one, two = worker.run(devices=jax.devices()[:1], chunk_size=7), worker.run()
    xr.testing.assert_allclose(one, two)
    point = jax.jit(worker.point)
    keys = tx.sweep(lambda key, **_: jax.random.key_data(key), worker.AXES, key=jax.random.key(7)).value
    for mean, bias in itertools.product(*worker.AXES.values()):
        expected = point(mean, bias, jax.random.wrap_key_data(keys.sel(mean=mean, bias=bias).values))
        for name, value in expected.items():
            np.testing.assert_allclose(one[name].sel(mean=mean, bias=bias), value)
    assert one.attrs["failures"] == 3 == np.sum(one.status == tx.Status.INFEASIBLE) == np.sum(~one.converged)


def test_the_function_is_traced_once_whatever_the_chunks():
    calls = []
    results = tx.sweep(lambda a, b: calls.append(1) or a * b, AXES, memory=1000)
    assert len(calls) == 1
    np.testing.assert_array_equal(results.value, np.outer(*AXES.values()))


def test_a_whole_axis_is_never_cut():
    def running(a, b):
        return {"total": jnp.cumsum(a) * b, "pair": jnp.outer(a, jnp.ones(2)), "a": a[0]}

    results = tx.sweep(running, AXES, whole="a", chunk_size=1, dims={"pair": ["side"]})
    np.testing.assert_array_equal(results.total, np.outer([1, 3, 6], AXES["b"]))
    assert (results.pair.dims, results.a_output.dims) == (("a", "b", "side"), ("b",))


def test_results_nested_statuses_and_vector_axes():
    die = tx.FiniteExperiences(np.log(np.full(6, 1 / 6)), np.arange(1, 7))
    results = tx.sweep(lambda box: {"die": tx.project(die, tx.TelicState(*box))}, {"box": [[3, 4], [7, 8]]})
    assert results.die_distance.values.tolist() == [0, np.inf]
    assert results.status.values.tolist() == [tx.Status.CONVERGED, tx.Status.INFEASIBLE]
    assert not [name for name in results if "experiences" in str(name)]


def test_nan_counts_as_failure_without_a_status(capsys):
    assert tx.sweep(lambda a, b: jnp.sqrt(a - 2), AXES).attrs["failures"] == 5
    assert "failed at 5 of its points" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("axes", "options", "cause"),
    [
        ({"a": [], "b": [1]}, {}, "axis 'a'"),
        ({"a": ["x"], "b": [1]}, {}, "axis 'a'"),
        ({"a": np.arange(2**16), "b": np.arange(2**16)}, {}, "limit"),
        (AXES, {"whole": "c"}, "whole"),
        (AXES, {"memory": 0}, "memory"),
        (AXES, {"dims": {"product": ["x"]}}, "dims"),
    ],
)
def test_bad_input(axes, options, cause):
    with pytest.raises(ValueError, match=cause):
        tx.sweep(product, axes, **options)


@pytest.mark.parametrize(
    "interruption", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()]
)
def test_an_interruption_loses_only_the_chunk_in_flight(tmp_path, monkeypatch, interruption):
    def failing(descriptor):
        if len(list(tmp_path.glob("chunks/*.npz"))) == 2:
            raise interruption

    with monkeypatch.context() as patch, pytest.raises(type(interruption)):
        patch.setattr(os, "fsync", failing)
        tx.sweep(product, AXES, out=tmp_path, chunk_size=4)
    assert not list(tmp_path.rglob("*.partial"))

    computed, add = [], Store.add
    monkeypatch.setattr(
        Store, "add", lambda self, points, values: (computed.extend(points), add(self, points, values))
    )
    results = tx.sweep(product, AXES, out=tmp_path, chunk_size=6)
    assert computed == list(range(8, 15))
    xr.testing.assert_equal(results, tx.sweep(product, AXES))
    xr.testing.assert_equal(results, tx.load_results(tmp_path))


def test_a_damaged_chunk_is_computed_again(tmp_path):
    whole = tx.sweep(product, AXES, out=tmp_path, chunk_size=4)
    chunk = next(tmp_path.glob("chunks/*.npz"))
    chunk.write_bytes(chunk.read_bytes()[:100])
    xr.testing.assert_equal(tx.sweep(product, AXES, out=tmp_path), whole)


def scaled(table, factor=1.0, inner=False):
    lookup = (jax.jit if inner else lambda f: f)(lambda a: jnp.asarray(table)[a.astype(int)])
    return lambda a, b, key: lookup(a) * b * factor + jax.random.uniform(key)


@pytest.mark.parametrize("inner", [False, True])
def test_a_folder_with_another_sweep_is_refused_and_untouched(tmp_path, inner):
    table, other = np.zeros(5000), np.eye(1, 5000, 2500)[0]

    def run(function, axes=AXES, seed=0):
        return tx.sweep(function, axes, key=jax.random.key(seed), out=tmp_path)

    first = run(scaled(table, inner=inner))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for change, cause in [
        ((scaled(table, inner=inner), AXES | {"a": [1.0, 2, 4]}), "grid"),
        ((scaled(other, inner=inner),), "function"),
        ((scaled(table, 1 + 1e-12, inner),), "function"),
        ((scaled(table, inner=inner), AXES, 1), "function"),
    ]:
        with pytest.raises(ValueError, match=f"different {cause}"):
            run(*change)
    xr.testing.assert_equal(run(scaled(table.copy(), inner=inner)), first)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_a_file_is_not_taken_for_a_folder(tmp_path):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(NotADirectoryError, match="out must be a folder"):
        tx.sweep(lambda x: x, {"x": [1]}, out=tmp_path / "mine")
