"""A point's value depends on nothing but the point: not on chunks, devices, order or interruptions."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx
from telicjax.sweeps.store import Store

pytestmark = pytest.mark.awkward
GENERATORS = ["threefry2x32", "rbg", "unsafe_rbg"]


def point(a, b, key):
    return {"product": a * b, "draw": jax.random.bits(key, dtype=jnp.uint32)}


def test_chunks_devices_order_and_interruptions_change_nothing(dtype, cases, tmp_path, monkeypatch):
    rng, add = np.random.default_rng(0), Store.add

    def options():
        count = int(rng.integers(1, 3))
        return {"chunk_size": 2 * count, "devices": jax.devices()[:count]}

    def add_some(self, points, values):
        if rng.random() < 0.3:
            raise KeyboardInterrupt
        add(self, points, values)

    monkeypatch.setattr(Store, "add", add_some)
    for case in range(cases):
        a, b = ((rng.normal(size=n) * 10.0 ** rng.integers(-10, 11, n)).astype(dtype) for n in (3, 4))
        b[rng.integers(4)] = b[0]
        axes = {"a": a, "b": b} if rng.random() < 0.5 else {"b": b, "a": a}
        key, folder, results = jax.random.key(case, impl=GENERATORS[case % 3]), tmp_path / str(case), None
        while results is None:
            with contextlib.suppress(KeyboardInterrupt):
                results = tx.sweep(point, axes, key=key, out=folder, progress=False, **options())
            if results is None and rng.random() < 0.3:
                for lost in sorted(folder.glob("chunks/*.npz"))[:1]:
                    lost.unlink()
        np.testing.assert_array_equal(results["product"].transpose("a", "b"), np.outer(a, b))
        at_once = tx.sweep(point, {"a": a, "b": b}, key=key, **options())
        np.testing.assert_array_equal(results.draw.transpose("a", "b"), at_once.draw)
        assert len(np.unique(results.draw)) == 12
        assert results.equals(tx.load_results(folder))


@pytest.mark.parametrize("generator", GENERATORS[1:])
def test_keys_that_the_function_makes_do_not_depend_on_chunks(generator):
    def draw(seed):
        return jax.random.uniform(jax.random.key(seed, impl=generator))

    results = tx.sweep(draw, {"seed": np.arange(5)}, chunk_size=4)
    np.testing.assert_array_equal(results.value, [draw(seed) for seed in range(5)])
