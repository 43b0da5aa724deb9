"""The stored folder is release 0.1.0's, stopped with two of three chunks done. Never regenerate it."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx
from telicjax.studies.runtime.study import Run
from telicjax.sweeps import store

AXES = {"mean": [2.0, 3.0, 4.5, 5.0, 6.0, 7.0]}


@pytest.fixture
def folder(tmp_path):
    with jax.enable_x64(False):
        yield shutil.copytree(Path(__file__).parents[1] / "data" / "sweep-folder-format-1", tmp_path / "die")


def die(mean, first=1):
    fair = tx.FiniteExperiences(jnp.log(jnp.full(6, 1 / 6)), jnp.arange(first, first + 6))
    return tx.project(fair, tx.TelicState(mean, mean))


def other_die(mean):
    return die(mean, first=2)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*")}


def test_an_earlier_releases_folder_is_refused_whatever_the_function(folder):
    before = contents(folder)
    for function, axes, options, cause in [
        (die, AXES, {}, "another version.*trust_folder"),
        (other_die, AXES, {}, "another version.*trust_folder"),
        (lambda mean: die(mean).distance, AXES, {"trust_folder": True}, "different function"),
        (die, {"mean": [2.0]}, {"trust_folder": True}, "different grid"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tx.sweep(function, axes, out=folder, **options)
    assert contents(folder) == before


def test_a_trusted_folder_keeps_its_points_and_then_holds_one_function(folder):
    before = contents(folder)
    results = tx.sweep(die, AXES, out=folder, trust_folder=True)
    np.testing.assert_allclose(results.distance.sel(mean=[4.5, 6, 7]), [0.17817837, np.log(6), np.inf], 1e-5)
    assert before.items() < contents(folder).items() and len(list(folder.glob("chunks/*.npz"))) == 3
    assert tx.sweep(die, AXES, out=folder).equals(results)
    with pytest.raises(ValueError, match="different function"):
        tx.sweep(other_die, AXES, out=folder, trust_folder=True)


def test_after_an_upgrade_the_same_operations_resume_and_an_edit_of_one_point_does_not(tmp_path, monkeypatch):
    def spiked(place):
        return lambda x: jnp.where(x == place, -1, x)

    axes = {"x": np.arange(1000)}
    first = tx.sweep(spiked(-1), axes, out=tmp_path)
    monkeypatch.setattr(store, "library_hash", lambda: "later")
    with pytest.raises(ValueError, match=r"different function.*load_results"):
        tx.sweep(spiked(617), axes, out=tmp_path)
    assert tx.sweep(spiked(-1), axes, out=tmp_path).equals(first)


def test_a_study_computes_again_what_an_earlier_release_left_unfinished(folder):
    before = contents(folder)
    results = Run(0, folder.parent, quiet=True).sweep(folder.name, other_die, AXES)
    assert results.equals(tx.sweep(other_die, AXES))
    # The folder has log 6 here. The truth is the largest 6λ - log E[exp(λ face)] for faces 2 to 7.
    tilts = np.linspace(0, 2, 20_001)
    truth = np.max(6 * tilts - np.log(np.exp(np.outer(tilts, np.arange(2, 8))).mean(1)))
    assert float(results.distance.sel(mean=6)) == pytest.approx(truth, 1e-5)
    assert contents(folder) == before
