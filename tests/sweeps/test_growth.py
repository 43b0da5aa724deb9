"""Adding values to the axes of a sweep that has a folder."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx
from telicjax.sweeps import run
from telicjax.sweeps.grid import Grid
from telicjax.sweeps.store import Store

SMALL, LARGE = {"a": [1, 10], "seed": [0, 1]}, {"seed": [0, 1, 2], "a": [10, 0.5, 1]}


def noisy(a, seed, key):
    return {"a": 1.0 * a, "draw": jax.random.uniform(key, (2,))}


def sweep(axes, out=None, function=noisy, **options):
    return tx.sweep(function, axes, key=jax.random.key(3), out=out, **options)


@pytest.fixture
def computed(monkeypatch):
    points, add = [], Store.add
    monkeypatch.setattr(Store, "add", lambda self, new, values: (points.extend(new), add(self, new, values)))
    return points


@pytest.mark.parametrize("lost", [None, "chunks", "results.nc"])
def test_only_new_points_are_computed_and_old_ones_keep_their_keys(tmp_path, computed, lost):
    small = sweep(SMALL, tmp_path)
    if lost:
        shutil.move(tmp_path / lost, tmp_path / "aside")
    large = sweep(LARGE, tmp_path)
    assert len(computed) == 9 == len(np.unique(large.draw[..., 0]))
    assert large.equals(sweep(LARGE)) and large.equals(tx.load_results(tmp_path))
    np.testing.assert_array_equal(large.draw.sel(SMALL).transpose("a", ...), small.draw)
    assert sweep(LARGE, tmp_path).equals(large) and len(computed) == 9


def test_what_would_lose_or_mix_points_is_refused(tmp_path):
    first = sweep(SMALL, tmp_path)
    for axes, options, cause in [
        ({"a": [1, 2], "seed": [0, 1]}, {}, "a = 10, and values can be added"),
        (LARGE, {"function": lambda a, seed, key: noisy(a + 1, seed, key)}, "different function"),
        (LARGE, {"dims": {"draw": ["pair"]}}, "would be lost"),
        (LARGE, {"whole": "seed"}, "different grid"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sweep(axes, tmp_path, **options)
    assert tx.load_results(tmp_path).equals(first) and not list(tmp_path.glob("chunks/grid-*"))


def test_a_growth_that_was_given_up_does_not_bind_the_folder(tmp_path, computed, monkeypatch):
    sweep(SMALL, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Store, "finish", lambda *_: 1 / 0)
        sweep({"a": [1, 10, 0.5, 7], "seed": [0, 1]}, tmp_path)
    assert sweep(LARGE, tmp_path).equals(sweep(LARGE)) and len(computed) == 4 + 4 + 3


def test_a_whole_axis_stays_whole_while_others_grow(tmp_path, computed):
    def running(a, box, key):
        return jnp.cumsum(a) * box.sum()

    for boxes in ([[1, 2]], [[3, 4], [1, 2]]):
        results = sweep({"a": [1, 2], "box": boxes}, tmp_path, running, whole="a")
    assert results.value.values.tolist() == [[7, 3], [21, 9]] and len(computed) == 2
    with pytest.raises(ValueError, match="different grid"):
        sweep({"a": [1, 2, 3], "box": boxes}, tmp_path, running, whole="a")


def test_a_folder_keyed_by_number_is_finished_so_and_can_then_grow(tmp_path, computed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(run, "keyed_by_number", lambda *_: True)
        old = sweep(SMALL, tmp_path, chunk_size=2)
    manifest = tmp_path / "chunks/manifest.json"
    hashes = {name: value for name, value in json.loads(manifest.read_text()).items() if name != "axes"}
    manifest.write_text(json.dumps(hashes))
    for path in (tmp_path / "results.nc", next(tmp_path.glob("chunks/*.npz"))):
        path.unlink()
    assert sweep(SMALL, tmp_path).equals(old) and not sweep(SMALL).equals(old)
    for _ in range(2):
        np.testing.assert_array_equal(sweep(LARGE, tmp_path).draw.sel(SMALL).transpose("a", ...), old.draw)
    assert len(computed) == 4 + 2 + 5


def test_keys_tell_apart_repeats_large_seeds_and_swapped_values():
    grid = Grid({"a": [0, 0, 1, 20270106, 20270107], "b": [0, 1e-60, 1, 1 + 1e-12]}, None)
    keys = jax.vmap(lambda point: grid.key_at(jax.random.key(0), point))(np.arange(20))
    assert len(np.unique(jax.random.key_data(keys), axis=0)) == 20
