"""The files in tests/data were written by the release that introduced their format. Never regenerate them."""

from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import xarray as xr

import telicjax as tx

DATA = Path(__file__).parents[1] / "data"


def test_format_1_results_open():
    results = tx.load_results(DATA / "sweep-format-1.nc")
    np.testing.assert_allclose(
        results.distance.sel(mean=[4.5, 6, 7]), [0.17817837, np.log(6), np.inf], rtol=1e-6
    )
    assert results.converged.values.tolist() == [True, True, False] and results.converged.dtype == bool
    assert results.attrs["format_version"] == results.attrs["failures"] == 1


def test_format_1_policies_open():
    np.testing.assert_allclose(tx.load_policy(DATA / "tabular-format-1.npz").probs, [[0.25, 0.75], [1, 0]])
    tree = tx.load_policy(DATA / "tree-format-1.npz", like={"layers": [np.zeros(2)], "scale": 0.0})
    assert (tree["layers"][0].tolist(), tree["scale"]) == ([1, 2], 0.5)


def test_a_network_round_trips_and_is_not_overwritten(tmp_path):
    network, other, wider = (
        eqx.nn.MLP(2, 3, width, 1, key=jax.random.key(seed)) for seed, width in enumerate([4, 4, 5])
    )
    tx.save_policy(network, tmp_path / "policy")
    with pytest.raises(FileExistsError):
        tx.save_policy(other, tmp_path / "policy")
    assert eqx.tree_equal(tx.load_policy(tmp_path / "policy", like=other), network)
    with pytest.raises(ValueError, match=r"layers.0.bias is \(4,\) in the file and \(5,\) in like"):
        tx.load_policy(tmp_path / "policy", like=wider)
    with pytest.raises(ValueError, match="like="):
        tx.load_policy(tmp_path / "policy")


def test_newer_and_damaged_files_are_refused(tmp_path):
    xr.Dataset(attrs={"format_version": 99}).to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match="upgrade"):
        tx.load_results(tmp_path)
    (tmp_path / "results.nc").write_text("not a file of ours")
    for load in (tx.load_results, tx.load_policy):
        with pytest.raises(ValueError, match="damaged"):
            load(tmp_path / "results.nc")
