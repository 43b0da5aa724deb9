"""The stored folder is release 0.1.0's, stopped with two of three chunks done. Never regenerate it."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx
from telicjax.studies.study import Run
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


def test_an_earlier_releases_folder_resumes_and_then_holds_one_function(folder, monkeypatch):
    before = contents(folder)
    results = tx.sweep(die, AXES, out=folder)
    np.testing.assert_allclose(results.distance.sel(mean=[4.5, 6, 7]), [0.17817837, np.log(6), np.inf], 1e-5)
    assert before.items() < contents(folder).items() and len(list(folder.glob("chunks/*.npz"))) == 3
    assert tx.sweep(die, AXES, out=folder).equals(results)
    with pytest.raises(ValueError, match="different function"):
        tx.sweep(lambda mean: die(mean + 0.0), AXES, out=folder)
    monkeypatch.setattr(store, "library_hash", lambda: "later")
    assert tx.sweep(lambda mean: die(mean + 0.0), AXES, out=folder).equals(results)


def test_other_values_are_refused_unless_the_folder_is_trusted(folder):
    before = contents(folder)
    for function, axes, cause in [
        (other_die, AXES, "trust_folder"),
        (lambda mean: die(mean).distance, AXES, "different function"),
        (die, {"mean": [2.0]}, "different grid"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tx.sweep(function, axes, out=folder)
    assert contents(folder) == before
    assert tx.sweep(other_die, AXES, out=folder, trust_folder=True).distance.sel(mean=7) == np.inf


def test_a_study_computes_again_what_an_upgrade_changed(folder):
    results = Run(0, folder.parent, quiet=True).sweep(folder.name, other_die, AXES)
    assert float(results.distance.sel(mean=7)) == pytest.approx(np.log(6), 1e-5)
