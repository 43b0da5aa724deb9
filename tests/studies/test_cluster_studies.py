import numpy as np
import pandas as pd
import pytest

import telicjax as tx
from telicjax.studies.runtime.runner import run_study

pytestmark = [pytest.mark.parametrize("dtype", [np.float32], indirect=True), pytest.mark.usefixtures("dtype")]
# Both studies get the same shapes, and so share a compilation.
FOUR_ROOMS = {"rooms": [2, 2, 3], "sizes": [3, 4, 5, 99]}


def table(folder, name):
    return pd.read_csv(folder / "tables" / f"{name}.csv")


def test_clusters_finds_the_rooms(tmp_path):
    results = run_study("clusters", FOUR_ROOMS, out=tmp_path, quiet=True)
    assert results.natural == 4
    assert table(tmp_path, "efficiency").status.tolist() == ["converged"] * 3
    assert table(tmp_path, "labels").cluster_of_4.value_counts().tolist() == [10] * 4


@pytest.mark.long
def test_synergy_lies_between_knowing_nothing_and_knowing_the_goal(tmp_path):
    results = run_study("synergy", FOUR_ROOMS, out=tmp_path, quiet=True)
    unlocked = results.relevance.sel(kind="synergy").values
    assert np.all(np.diff([results.state_information_without_goal, *unlocked, results.state_information]) > 0)
    assert table(tmp_path, "synergy").set_index(["kind", "n_clusters"]).same_across_walls["goal", 4] == 0


@pytest.mark.long
def test_transfer_compares_every_condition_on_the_same_goals(tmp_path):
    settings = {"rooms": [1, 2, 3], "seeds": 3, "unseen": 4, "subgoals": 2, "n_clusters": 2, "checkpoints": 2}
    results = run_study("transfer", settings, out=tmp_path, quiet=True)
    assert results.arrivals.shape == (7, 3, 4, 2) and not results.status.any()
    assert set(results.subgoals.sel(rule="betweenness").values.ravel()) <= {8, 9, 10}
    scores = table(tmp_path, "transfer").set_index("condition")
    assert scores.minus_none["none"] == 0 and scores.minus_none["nearest goal's policy"] > 0
    with pytest.raises(ValueError, match="unseen must be at most"):
        run_study("transfer", settings | {"unseen": 99}, out=tmp_path / "other", quiet=True)


def test_bottleneck_spans_a_users_table(tmp_path):
    counts = np.array([[4, 1], [3, 2], [2, 3], [1, 4]])
    pd.DataFrame(counts, list("abcd")).to_csv(tmp_path / "counts.csv")
    run_study("bottleneck", {"table": str(tmp_path / "counts.csv")}, out=tmp_path / "out", quiet=True)
    curve = table(tmp_path / "out", "curve")
    assert set(curve.status) == {"converged"}
    ends = [[0, 0, 1], [2, tx.bits(tx.mutual_information(counts)), 4]]
    np.testing.assert_allclose(curve.iloc[[0, -1], 1:4], ends, atol=1e-5)
