import re

import numpy as np
import pytest
from matplotlib.figure import Figure

import telicjax as tx
from telicjax.plots.grids import plot_cell_labels
from telicjax.studies.runtime import sizing
from telicjax.studies.runtime.runner import run_study


@pytest.mark.parametrize("study", ["frontier", "transfer", "transitions", "clusters", "synergy"])
def test_a_map_too_large_is_refused_with_the_setting_to_change(study, tmp_path):
    with pytest.raises(ValueError, match=r"160,000 cells is too large .* --set max_pairs=\d+"):
        run_study(study, {"rooms": [1, 1, 400], "max_pairs": 100_000}, out=tmp_path / "out", quiet=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("finite_beta", [False, True])
def test_the_advised_budget_buys_just_the_least_goals(finite_beta):
    world = tx.GridWorld(np.ones((400, 400), bool))
    with pytest.raises(ValueError) as refusal:
        sizing.affordable_goals(world, 1000, 8, finite_beta=finite_beta)
    advised = int(re.findall(r"max_pairs=(\d+)", str(refusal.value))[0])
    assert sizing.affordable_goals(world, advised, 8, finite_beta=finite_beta) == 8
    assert (advised > 8 * 400**2) == finite_beta


def test_a_low_budget_only_samples_goals_on_a_small_map():
    world = tx.GridWorld.rooms(1, 2, 3)
    assert [sizing.affordable_goals(world, pairs, 8, finite_beta=True) for pairs in (1, 190)] == [8, 10]


def test_the_central_states_lie_in_the_largest_region():
    world = tx.GridWorld.from_text(".....#.\n######.\n.......")
    assert np.asarray(world.cells)[sizing.central_states(world, 3)].tolist() == [[2, 3], [2, 4], [2, 5]]
    assert len(sizing.central_states(world, 99)) == 9


def test_scattered_goals_on_a_large_map_are_drawn_as_dots():
    ax = Figure().subplots()
    plot_cell_labels(ax, np.ones((100, 100), int), [0, 1], [5, 203])
    assert ax.collections[0].get_offsets().tolist() == [[5, 0], [3, 2]]
