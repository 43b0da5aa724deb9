import jax
import numpy as np
import pytest
import xarray as xr
from scipy.special import rel_entr

from telicjax.studies.runtime.runner import run_study
from telicjax.studies.telic_states import sanov, sequence


def run(name, settings, folder):
    with jax.enable_x64(False):
        run_study(name, settings, out=folder, quiet=True)
    return xr.load_dataset(folder / "results.nc")


@pytest.mark.long
def test_sanov_frequencies_match_the_binomial_and_stay_under_the_bound(tmp_path):
    results = run("sanov", {"rooms": [1, 1, 3], "horizon": 4, "sizes": [5, 20], "sets": 3001}, tmp_path)
    table, chance = sanov.tables(results)["landings"], float(results["probability"])
    assert np.all(np.abs(table["frequency"] - table["exact"]) < 4 * np.sqrt(table["exact"] / 3001))
    assert np.all(table["exact"] <= table["sanov"])
    expected = rel_entr(table["bound"], chance) + rel_entr(1 - table["bound"], 1 - chance)
    np.testing.assert_allclose(table["distance"], expected, rtol=1e-3)


@pytest.mark.long
def test_every_sequence_learner_learns_and_one_location_moves(tmp_path):
    settings = {"locations": 2, "spacing": [1, 2], "window": 2, "seeds": 2, "updates": 20}
    # The study leaves out the first row, which is out of reach, but numbers locations as the map does.
    (tmp_path / "map.txt").write_text("...\n###\nS..\n...\n...")
    settings |= {"map": tmp_path / "map.txt", "episodes": 64, "sgd_rates": [10], "adam_rates": [0.5]}
    results = run("sequence", settings, tmp_path)
    first = results["locations"].sel(phase="learning").isel(stage=0)
    assert set(first.values) <= {4, 5, 6, 7, 9}
    assert np.all(results["updates"].sel(optimizer="Adam", phase="learning") < 20)
    assert np.all(results["first_chance"].sel(phase="learning") < 0.5)
    assert np.all((results["locations"].diff("phase") != 0).sum("stage") == 1)


def test_each_seed_is_scored_at_the_rate_that_was_best_on_the_others():
    updates = np.array([[[1, 9, 9], [50, 2, 2]]])
    results = xr.Dataset({"updates": (("phase", "rate", "seed"), updates)}, {"rate": [0, 1]})
    assert sequence._tuned(results, ["rate"]).values.tolist() == [[50, 9, 9]]


def test_unequal_tuning_is_refused(tmp_path):
    with pytest.raises(ValueError, match="equally long"):
        run("sequence", {"sgd_rates": [1.0]}, tmp_path)
