import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from telicjax.studies.cohorts import complexity, infer_goal, paths, trade_off
from telicjax.studies.runtime.config import load_config
from telicjax.studies.runtime.runner import run_study


@pytest.fixture(autouse=True)
def single_precision():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def ring(tmp_path):
    """Walks on a ring of four. After training, group b heads for c. Paths' numbers restart in each phase."""
    (tmp_path / "ring.csv").write_text("from,to\na,b\nb,c\nc,d\nd,a\n")
    random, rows = np.random.default_rng(0), []
    for who, phase, path in np.ndindex(9, 2, 10):
        arm, place, keen = "aaaabbbbc"[who], 0, 0.9 if phase and who > 3 else 0.5
        for _ in range(20):
            rows.append((who, arm, ["pre", "post"][phase], path, "abcd"[place], "ac"[path % 2]))
            toward = 1 if place < 2 else -1
            place = (place + (toward if random.random() < (keen if place % 2 else 0.5) else -toward)) % 4
    frame = pd.DataFrame(rows, columns=["subject", "arm", "phase", "episode", "node", "goal"])
    frame.to_csv(tmp_path / "walks.csv", index=False)
    files = {"data": tmp_path / "walks.csv", "map": tmp_path / "ring.csv", "undirected": True}
    return files | {"state": "node", "group": "arm", "period": "phase"}


@pytest.mark.long
def test_infer_goal_compares_groups_over_time_in_a_graph(ring, tmp_path):
    lines = infer_goal.summary(run_study("infer-goal", ring, out=tmp_path / "out", quiet=True))
    assert "is on state c" in lines[1] and any("Group 'c' has only one subject" in line for line in lines)
    table = pd.read_csv(tmp_path / "out/tables/differences.csv").set_index(["measure", "group", "period"])
    found = table.loc[("cost_bits", "b minus a", "post minus pre")]
    # Nine moves of 19 are made nine to one.
    assert 0 < found["lower"] < 9 / 19 * (1 + 0.9 * np.log2(0.9) + 0.1 * np.log2(0.1)) < found["upper"]
    assert {path.stem for path in (tmp_path / "out/figures").iterdir()} == {"goal", "means", "differences"}


def test_paths_are_cut_by_period_and_at_their_own_goals(ring):
    config = load_config("trade-off", ring).config
    assert paths.load_paths(config, paths.load_maze(config)).episodes.states.shape == (180, 20)
    table, tasks, goals = trade_off.load_routes(config)
    states = np.asarray(table.episodes.states)
    assert tasks.goals.tolist() == [0, 2] and np.sum(states == goals[:, None], 1).max() == 1
    assert not np.any(np.asarray(table.episodes.mask) & (states == goals[:, None]))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"until": ["z"]}, "until holds 'z', but the states are 'a', 'b'"),
        ({"action": "node"}, "the graph has no action column"),
        ({"row": "y", "column": "x"}, "a graph has no rows"),
        ({"period": "", "periods": 2}, "the setting period must name"),
        ({"group": "phase"}, "subject 0 has both"),
    ],
)
def test_a_bad_setting_for_paths_is_named(ring, tmp_path, settings, cause):
    with pytest.raises(ValueError, match=cause):
        run_study("infer-goal", ring | settings, out=tmp_path / "out", quiet=True)


def choices(path, *, counterbalanced=False):
    """Right 70% of the time in one group and 90% in the other."""
    who, trial = np.divmod(np.arange(1200), 200)
    state, right = trial % 2, trial // 2 % 10 < np.where(who < 3, 7, 9)
    action = state ^ ~right ^ (who % 2 * counterbalanced)
    columns = {"subject": who, "arm": who // 3, "trial": trial, "state": state, "action": action}
    pd.DataFrame(columns | {"reward": 1 * right}).to_csv(path, index=False)
    return {"data": path, "group": "arm"}


def test_a_task_is_read_from_the_trials_unless_subjects_have_different_ones(tmp_path):
    config = load_config("trade-off", choices(tmp_path / "mine.csv") | {"goal": ""}).config
    assert_allclose(trade_off.load_trials(config)[1].rewards, [np.eye(2)])
    choices(tmp_path / "mine.csv", counterbalanced=True)
    with pytest.raises(ValueError, match="differs between subjects"):
        trade_off.load_trials(config)


@pytest.mark.long
def test_both_studies_of_choices_find_the_same_difference_in_bits(tmp_path):
    settings, shares = choices(tmp_path / "mine.csv"), np.array([[0.7, 0.3], [0.9, 0.1]])
    expected = np.diff(np.sum(shares * np.log2(shares), 1))[0]
    run_study("trade-off", settings | {"goal": "", "lapse": 0}, out=tmp_path / "a", quiet=True)
    settings |= {"estimator": "plug_in", "period": "trial", "periods": 2}
    results = run_study("complexity", settings, out=tmp_path / "b", quiet=True)
    for folder in "ab":
        table = pd.read_csv(tmp_path / folder / "tables/differences.csv").query("group == '1 minus 0'")
        assert table["estimate"].iloc[0] == pytest.approx(expected, abs=2e-3)
    earlier = results.drop_dims(["group_level", "condition_level", "period_level", "own_period"])
    earlier = earlier.drop_vars(["subject_group", "notes"])
    assert list(complexity.figures(earlier)) == ["frontier", "learning"] and complexity.summary(earlier)
    assert list(complexity.tables(earlier)) == ["conditions", "subjects", "trials", "dropped"]
