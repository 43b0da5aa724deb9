import numpy as np
import pandas as pd
import pytest

import telicjax as tx
from telicjax.studies.runtime.runner import run_study
from tests.relevance import reference


@pytest.mark.long
def test_frontier_study_puts_descent_below_the_papers_iteration(tmp_path):
    settings = {"rooms": [1, 2, 3], "alphas": [0.4, 0.6], "betas": [0.1, 1.0]}
    run_study("frontier", settings, out=tmp_path, quiet=True)
    results = tx.load_results(tmp_path / "results.nc")
    assert (results.status == tx.Status.CONVERGED).all()
    assert (results.excess.sel(solver="descent") < results.excess.sel(solver="self_consistent")).all()
    np.testing.assert_allclose(results.by_state.mean("state"), results.goal_information)
    assert len(pd.read_csv(tmp_path / "tables" / "frontier.csv")) == 8
    assert len(list((tmp_path / "figures").glob("*.png"))) == 3


@pytest.mark.long
def test_transitions_study_marks_the_cells_beside_the_door(tmp_path):
    run_study(
        "transitions", {"rooms": [1, 2, 3], "episodes": 20_000, "subgoals": 2}, out=tmp_path, quiet=True
    )
    table = pd.read_csv(tmp_path / "tables" / "transitions.csv")
    np.testing.assert_allclose(table.new_bits, tx.bits(np.array(reference.NEW)), atol=0.015)
    assert sorted(pd.read_csv(tmp_path / "tables" / "subgoals.csv").state) == [7, 11]
