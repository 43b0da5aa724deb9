import jax
import numpy as np
import pandas as pd
import pytest

from telicjax.studies.cohorts import complexity, infer_goal, paths
from telicjax.studies.runtime.config import load_config
from telicjax.studies.runtime.runner import run_study
from telicjax.studies.your_data import fit


@pytest.fixture(autouse=True)
def single_precision():
    with jax.enable_x64(False):
        yield


@pytest.mark.long
def test_fit_reads_a_users_table_and_counts_missed_trials(tmp_path):
    random, rows = np.random.default_rng(0), []
    for person, stay in enumerate(np.linspace(0.2, 0.9, 8)):
        sides = np.cumsum(random.random(300) > stay) % 2
        rows += [(f"$p{person}", "LR"[side], random.integers(2)) for side in sides]
    rows[5] = ("$p0", "-1", -1)
    rows.append(("pilot", "X", 7))
    pd.DataFrame(rows, columns=["who", "side", "won"]).to_csv(tmp_path / "mine.csv", sep=";", index=False)
    settings = [f"data={tmp_path / 'mine.csv'}", "subject=who", "action=side", "reward=won", "starts=1"]
    settings.append('where={side=["L", "R", -1]}')
    with pytest.raises(ValueError, match="line 7, column 'side': -1"):
        run_study("fit", settings, out=tmp_path / "out", quiet=True)
    settings += ["missing=-1", "models=win-stay-lose-shift"]
    results = run_study("fit", settings, out=tmp_path / "out", quiet=True)
    assert "2,399 trials used and 1 dropped" in fit.summary(results)[0]
    assert results["correlation"].min() >= 0.9
    table = pd.read_csv(tmp_path / "out/tables/parameters.csv")
    np.testing.assert_allclose(table["win_stay"], np.linspace(0.2, 0.9, 8), atol=0.12)
    np.testing.assert_allclose(table["lose_shift"], 1 - np.linspace(0.2, 0.9, 8), atol=0.12)


@pytest.mark.long
def test_complexity_labels_its_simulation_and_shows_learning(tmp_path):
    results = run_study(
        "complexity", {"simulated": [4, 3, 60], "estimator": "plug_in"}, out=tmp_path, quiet=True
    )
    lines = complexity.summary(results)
    assert "SIMULATED" in lines[0] and lines[-1].startswith("0 frontiers and 0 telic")
    distance = results["distance"].mean(("subject", "condition")).values
    assert distance[-10:].mean() < distance[:10].mean() / 2
    assert results["gap"].min() > -2e-3


@pytest.mark.long
def test_infer_goal_reads_rows_and_columns_in_two_layouts(tmp_path):
    (tmp_path / "mazes.txt").write_text("...\n.#.\n...\n\n...\n...\n...\n")
    routes = {
        "a": [(1, 1), (1, 2), (1, 3), (2, 3), (3, 3), (3, 2)],
        "b": [(2, 1), (2, 2), (-1, -1), (3, 2), (3, 3)],
    }
    rows = [(who, 1, maze, *cell) for who in "xy" for maze, path in routes.items() for cell in path]
    pd.DataFrame(rows, columns=["subject", "episode", "maze", "y", "x"]).to_csv(tmp_path / "paths.csv")
    settings = {"data": tmp_path / "paths.csv", "map": tmp_path / "mazes.txt", "row": "y", "column": "x"}
    settings |= {"condition": "maze", "missing": [-1], "until": [9]}
    with pytest.raises(ValueError, match=r"paths.csv: line 4, column 'x': 3 is not among|line 6, column 'y'"):
        run_study("infer-goal", settings, out=tmp_path / "out", quiet=True)
    results = run_study("infer-goal", settings | {"origin": 1}, out=tmp_path / "out", quiet=True)
    lines = infer_goal.summary(results)
    assert "12 moves used and 2 dropped" in lines[0]
    assert "cell 9 (row 3, column 3)" in lines[1] and results["status"] == "converged"
    assert results["held_out"].sum() > results["random_walk"].sum()


@pytest.mark.long
def test_the_best_state_can_be_attained_where_rewards_are_random(tmp_path):
    random = np.random.default_rng(0)
    state, cue = random.integers(0, 2, (2, 2400))
    action = state ^ (random.random(2400) < 0.1)
    reward = 1 * (random.random(2400) < np.where(action == state, 0.6, 0.2))
    reward[0] = 50
    subject, trial = np.divmod(np.arange(2400), 600)
    table = {
        "subject": subject,
        "trial": trial,
        "cue": cue,
        "state": state,
        "action": action,
        "reward": reward,
    }
    pd.DataFrame(table).to_csv(tmp_path / "mine.csv")
    settings = {"data": tmp_path / "mine.csv", "condition": "cue", "trial": "trial"}
    results = run_study("complexity", settings, out=tmp_path / "out", quiet=True)
    source, method, *_ = complexity.summary(results)
    assert "4 episodes, 2,400 trials used and 0 dropped" in source
    assert float(method.split("at least ")[1].split()[0]) == pytest.approx(0.8 * 0.6, abs=0.04)
    assert results["distance"].median() == 0 and results["unsolved"] == 0


def test_paths_by_row_and_column_skip_the_screens_that_where_removes(tmp_path):
    rows = ["who,n,task,y,x", "a,1,move,0,0", "a,2,wait,-,-", "a,3,move,0,1", "a,5,move,1,1"]
    (tmp_path / "paths.csv").write_text("\n".join(rows))
    settings = {"data": tmp_path / "paths.csv", "where": {"task": "move"}, "origin": 0}
    settings |= {"subject": "who", "episode": "", "trial": "n", "row": "y", "column": "x"}
    (tmp_path / "map.txt").write_text("..\n..")
    config = load_config("infer-goal", settings | {"map": tmp_path / "map.txt"}).config
    assert paths.load_paths(config, paths.load_maze(config)).episodes.states.tolist() == [[0, 1, -1, 3]]
