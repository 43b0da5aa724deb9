"""What a sweep reads beyond its arguments, and what it can store."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

import telicjax as tx
from telicjax.sweeps import devices

AXES = {"x": [1.0, 2, 3]}
FACTOR = 2.0


def through_pure_callback(data):
    return lambda x: jax.pure_callback(lambda x: x * data[0], x, x, vmap_method="sequential")


def through_io_callback(data):
    return lambda x: io_callback(lambda x: x * data[0], x, x)


def through_a_primitive(data):
    scale = Primitive("scale")
    scale.def_abstract_eval(lambda x: x)
    batching.defvectorized(scale)
    mlir.register_lowering(scale, mlir.lower_fun(lambda x: x * data[0], multiple_results=False))
    return jax.jit(lambda x: scale.bind(x))


def through_a_derivative_rule(data):
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(lambda primals, tangents: (primals[0], tangents[0] * primals[0] * data[0]))
    return lambda x: jax.grad(same)(x)


def through_a_batching_rule(data):
    same = jax.custom_batching.custom_vmap(lambda x: x)
    same.def_vmap(lambda _size, _mapped, x: (x * data[0], True))
    return same


@pytest.mark.parametrize("make", [through_pure_callback, through_io_callback, through_a_primitive])
def test_what_a_trace_does_not_show_is_resumed_only_on_trust(tmp_path, make):
    data = np.array([2.0])
    assert tx.sweep(make(data), AXES, out=tmp_path).value.values.tolist() == [2, 4, 6]
    data[0] = 3
    with pytest.raises(ValueError, match=r"a trace does not show.*trust_folder"):
        tx.sweep(make(data), AXES, out=tmp_path)
    assert tx.sweep(make(data), AXES, out=tmp_path, trust_folder=True).value.values.tolist() == [2, 4, 6]
    assert tx.sweep(make(data), AXES).value.values.tolist() == [3, 6, 9]


@pytest.mark.parametrize("make", [through_a_derivative_rule, through_a_batching_rule])
def test_data_behind_a_rule_is_part_of_the_function(tmp_path, make):
    data = np.array([2.0])
    for _ in range(2):
        assert tx.sweep(make(data), AXES, out=tmp_path).value.values.tolist() == [2, 4, 6]
    data[0] = 3
    with pytest.raises(ValueError, match="different function"):
        tx.sweep(make(data), AXES, out=tmp_path)
    assert tx.sweep(make(data), AXES).value.values.tolist() == [3, 6, 9]


def test_printing_checks_and_unused_rules_hide_nothing(tmp_path):
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    @rounded.defjvp
    def _(primals, tangents):
        raise NotImplementedError

    def checked(x):
        jax.debug.callback(lambda _: None, x)
        return rounded(eqx.error_if(x, x < 0, "negative"))

    for _ in range(2):
        assert tx.sweep(checked, AXES, out=tmp_path).value.values.tolist() == [1, 2, 3]


def test_a_function_that_fails_leaves_the_folder_free(tmp_path):
    with pytest.raises(NotImplementedError, match="vmap"):
        tx.sweep(lambda x: jax.pure_callback(np.sqrt, x, x), AXES, out=tmp_path)
    assert tx.sweep(lambda x: x, AXES, out=tmp_path).value.values.tolist() == [1, 2, 3]


def test_a_sweep_sees_todays_values_without_compiling_again(monkeypatch):
    table = np.array([10.0, 20])

    def scaled(x):
        return FACTOR * x + jnp.dot(table, jnp.ones(2))

    assert tx.sweep(scaled, AXES).value.values.tolist() == [32, 34, 36]
    compiled = devices._compiled(jax.sharding.Mesh(jax.devices(), "points"))
    count = compiled._cache_size()
    monkeypatch.setitem(globals(), "FACTOR", 5.0)
    table[1] = 40
    assert tx.sweep(scaled, AXES).value.values.tolist() == [55, 60, 65]
    assert compiled._cache_size() == count > 0


def test_a_users_files_among_the_chunks_are_neither_read_nor_touched(tmp_path):
    first = tx.sweep(lambda x: x, AXES, out=tmp_path)
    np.savez(tmp_path / "chunks/mine.npz", points=[0], **{"output.value": [99.0]})
    xr.testing.assert_equal(tx.sweep(lambda x: x, AXES, out=tmp_path), first)
    assert (tmp_path / "chunks/mine.npz").exists()


@pytest.mark.parametrize("name", ["a/b", ".", "a\0b", "\udc80", "__values__", "_nc4_non_coord_x"])
def test_a_name_that_cannot_be_saved_is_refused_before_the_work(tmp_path, monkeypatch, name):
    monkeypatch.setattr("telicjax.sweeps.run.over_devices", None)
    for function, axes, dims in [
        (lambda x: {name: x}, AXES, {}),
        (lambda **point: point[name], {name: [1]}, {}),
        (lambda x: jnp.ones(2), AXES, {"value": [name]}),
    ]:
        with pytest.raises(ValueError, match="cannot be a name"):
            tx.sweep(function, axes, dims=dims, out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "axes", "dims", "cause"),
    [
        (lambda x: {"x": x, "x_output": -x}, AXES, {}, "both be named 'x_output'"),
        (lambda x: {"x_values": x}, {"x": [[1, 2]]}, {}, "stored as 'x_values'"),
        (lambda x: jnp.eye(2), AXES, {"value": ["k", "k"]}, "must all differ"),
        (lambda x: jax.random.key(0), AXES, {}, "key_data"),
        (lambda x: x, {1: [1]}, {}, "must be text"),
    ],
)
def test_outputs_that_would_be_lost_are_refused(function, axes, dims, cause):
    with pytest.raises(ValueError, match=cause):
        tx.sweep(function, axes, dims=dims)


def test_every_type_is_saved_exactly(tmp_path):
    kinds = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int4", "uint8", "complex64"]

    def cast(x):
        return {kind: x.astype(kind) for kind in kinds}

    for _ in range(2):
        results = tx.sweep(cast, {"x": jnp.array([1, 2, 3], jnp.bfloat16)}, out=tmp_path)
        xr.testing.assert_equal(results, tx.load_results(tmp_path))
        assert all(results[name].values.tolist() == [1, 2, 3] for name in [*kinds, "x"])
    tx.save_results(xr.Dataset({"y": ("x", np.array([0.5], jnp.bfloat16))}), tmp_path / "half.nc")
    assert tx.load_results(tmp_path / "half.nc").y.values.tolist() == [0.5]


@pytest.mark.parametrize("current", [False, True])
def test_sharded_tables_axes_and_keys(tmp_path, current):
    mesh, table = jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2]), np.arange(4.0)

    def run(place, **options):
        values, key = place(table, "rows"), place(jax.random.key(3))
        return tx.sweep(
            lambda x, key: jnp.sum(values * x) + jax.random.normal(key), {"x": values}, key=key, **options
        )

    expected = run(lambda value, *_: value)
    with jax.set_mesh(mesh if current else None):
        for _ in range(2):
            found = run(
                lambda value, *axes: jax.device_put(value, jax.NamedSharding(mesh, jax.P(*axes))),
                out=tmp_path,
            )
            xr.testing.assert_allclose(found, expected)
