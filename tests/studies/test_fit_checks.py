import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import telicjax as tx
from telicjax.studies.runtime.config import load_config
from telicjax.studies.runtime.report import draw_report
from telicjax.studies.runtime.runner import run_study
from telicjax.studies.your_data import fit
from telicjax.studies.your_data.checks import load_task
from telicjax.studies.your_data.trials import load_table

MINE = """
import jax.numpy as jnp
import telicjax as tx

class Guess(tx.AbstractLearner):
    def initial(self, n_states, n_actions):
        return 0.0

    def logits(self, memory, state):
        return jnp.zeros(2)

    def update(self, memory, state, action, reward):
        return memory + reward

class Side(Guess):
    bias: float = tx.parameter(0.0, -5, 5)
    idle: float = tx.parameter(0.0, -1, 1)

    def logits(self, memory, state):
        return self.bias * jnp.arange(2)

    def latents(self, memory, state, action, reward):
        return {"earned": memory}
"""


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Four people who mostly go right, in shuffled rows, with a pilot and a missed trial."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    subject, trial = np.divmod(np.arange(400), 100)
    right, pays = random.random(400) < 0.85, random.integers(1, 100, (2, 400))
    better = random.random(400) < 0.7
    columns = {"subject": [f"00{who}" for who in subject], "n": trial, "action": np.where(right, "R", "L")}
    columns |= {"reward": np.where(right, *pays[::-1]), "left": pays[0], "right": pays[1], "phase": "main"}
    columns |= {"better": np.where(better, "R", "L"), "won": 10 * (right == better), "high": 0.7, "low": 0.3}
    table = pd.DataFrame(columns).astype(str)
    table.loc[7, ["action", "reward", "won"]] = ""
    table.loc[400] = ["pilot", *table.iloc[0, 1:6], "practice", *table.iloc[0, 7:]]
    table = table.sample(frac=1, random_state=0).reset_index(drop=True)
    table.to_csv("mine.csv", index=False)
    (tmp_path / "mine.py").write_text(MINE)
    with jax.enable_x64(False):
        yield table


def settings(*others):
    return ["data=mine.csv", "trial=n", 'where={phase="main"}', "starts=1", "models=[]", *others]


def test_a_users_learners_are_compared_checked_and_written_into_their_rows(rows):
    asked = settings("learner=mine.py:Guess,Side", "payoffs=left,right")
    results = run_study("fit", asked, out="out", quiet=True)
    text = "\n".join(fit.summary(results))
    assert "By held-out log-likelihood, Side leads Guess by" in text
    assert re.search(r"By BIC, Side leads Guess by [\d.]+ ± [\d.]+\.\n", text)
    assert "guessing scores -137.9" in text
    assert "cannot identify" in text and "among 4 subjects: Side idle for 4." in text
    assert_allclose(results["recovery_confusion"], np.eye(2), atol=0.25)

    latents = pd.read_csv("out/tables/latents.csv", dtype=dict.fromkeys(rows, str)).fillna(
        dict.fromkeys(rows, "")
    )
    pd.testing.assert_frame_equal(latents[rows.columns], rows)
    trials = (
        rows.query("phase == 'main' and action != ''").astype({"n": int, "reward": float}).sort_values("n")
    )
    earned = (trials.groupby("subject")["reward"].cumsum() - trials["reward"]).reindex(rows.index)
    assert_allclose(latents["Side_earned"], earned)
    assert_allclose(latents["Guess_memory"], earned)
    shares = (trials["action"] == "R").groupby(trials["subject"]).transform("mean")
    assert_allclose(latents["Side_probability_R"], shares.reindex(rows.index), 1e-3)

    curve = pd.read_csv("out/tables/curves.csv").query("model == 'Guess' and measure == 'reward'")
    either = trials[["left", "right"]].astype(float).mean(axis=1).groupby(trials["n"] // 4).mean()
    assert_allclose(curve["predicted"], either, atol=1.5)

    Path("mine.py").write_text(MINE.replace("-5, 5", "-6, 6"))
    with pytest.raises(FileExistsError, match="other settings or inputs"):
        run_study("fit", asked, out="out", quiet=True)


@pytest.mark.long
def test_one_subject_and_a_learner_without_parameters_get_a_report(rows):
    asked = settings("learner=mine.py:Guess", 'where={subject="001"}', "latents=false")
    assert "recovery" not in fit.figures(run_study("fit", asked, out="out", quiet=True))
    results = run_study("fit", [*asked, "models=q-learning", "confusion=false"], out="two", quiet=True)
    assert "These differences have no errors, which take at least two subjects." in fit.summary(results)


@pytest.mark.long
def test_results_without_the_checks_are_still_drawn(rows):
    asked = {"simulated": [4, 2, 30], "models": ["q-learning"], "starts": 2}
    results = run_study("fit", asked, out="out", quiet=True)
    earlier = ["source", "dropped", "status", "n_trials", "log_likelihood", "held_out_log_likelihood", "bic"]
    earlier += ["owner", "symbol", "estimate", "recovered", "correlation", "recovery_failures"]
    earlier += [f"{score}_{kind}" for score in ("bic", "held_out") for kind in ("advantage", "interval")]
    files = draw_report(tx.load_results("out")[earlier])
    assert files["tables/models.csv"] == draw_report(results)["tables/models.csv"]
    assert "figures/recovery.png" in files and "figures/curves.png" not in files


def task_from(*others):
    config = load_config("fit", settings("models=telic", *others)).config
    table = load_table(config)[0]
    return table, load_task(config, table)[0]


def test_the_correct_action_and_its_chances_come_from_the_table(rows):
    table, task = task_from("reward=won", "correct=better")
    answered = np.asarray(table.episodes.mask)
    better = rows["better"].to_numpy()[table.rows[answered]]
    assert_allclose(task["win_probs"][answered], np.stack([better == "L", better == "R"], 1))
    assert task["reward_range"] == [0, 10]
    assert_allclose(task_from("reward=won", "win_probs=low,high")[1]["win_probs"][0, 0], [0.3, 0.7])


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (["payoffs=right,left"], r"mine.csv: line \d+, column 'reward': the reward is not the chosen"),
        (["payoffs=left"], "a column for each action, in the order 'L', 'R'"),
        (["payoffs=left,rihgt"], "is it 'right'"),
        (["win_probs=low,high"], "just two rewards"),
        (["reward=won", "win_probs=high,low"], "check the order of the columns"),
        (["reward=won", "win_probs=left,right"], "column 'left': a chance must be from 0 to 1"),
        (["reward=won", "correct=action"], "does not win more often"),
        (["reward=won", "correct=phase"], "'main' is not among 'L', 'R'"),
        (["payoffs=left,right", "correct=better"], "only one of"),
        (["reward_range=1"], "least and the greatest"),
        (["models=mine.py:Side"], "give your own as learner=FILE.py:CLASS"),
        (["learner=Side"], "learner must be FILE.py:CLASS"),
        (["models=[]"], "at least one"),
    ],
)
def test_a_task_that_contradicts_the_table_is_refused(rows, asked, message):
    with pytest.raises(ValueError, match=message):
        task_from(*asked)
