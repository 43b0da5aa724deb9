import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import telicjax as tx

KEY = jax.random.key(0)
ONE = tx.Episodes(None, [[0, 0, 0, 1]], rewards=[[1, 1, 1, 0]])


@pytest.mark.parametrize("by_presentation", [False, pytest.param(True, marks=pytest.mark.long)])
def test_observed_curves_are_the_means_that_pandas_finds(by_presentation):
    random = np.random.default_rng(0)
    states, conditions = random.integers(0, 2, (2, 6, 14))
    actions, payoffs = random.integers(-1, 3, (6, 14)), random.integers(0, 2, (6, 14, 3))
    rewards = np.take_along_axis(payoffs, actions[..., None], 2)[..., 0]
    episodes = tx.Episodes(states, actions, rewards=rewards, condition=conditions, subject=range(6))
    options = {"payoffs": payoffs, "by_presentation": by_presentation, "window": 4, "draws": 2}
    table = tx.predictive_curves(tx.QLearner(), episodes, key=KEY, **options).table()

    episode, step = np.indices(states.shape)
    columns = {"episode": episode, "step": step, "state": states, "condition": conditions, "action": actions}
    columns |= {"reward": rewards, "most": payoffs.max(2), "least": payoffs.min(2)}
    rows = pd.DataFrame({name: values.ravel() for name, values in columns.items()}).query("action >= 0")
    runs = rows.groupby(["episode", "state"])["action"]
    rows["repeat"] = (rows["action"] == runs.shift()).astype(float).where(runs.cumcount() > 0)
    rows["best"] = (rows["reward"] == rows["most"]).astype(float).where(rows["most"] > rows["least"])
    rows["chose 2"] = rows["action"] == 2
    rows["first"] = (runs.cumcount() if by_presentation else rows["step"]) // 4 * 4 + 1
    for measure in ("reward", "repeat", "best", "chose 2"):
        expected = rows.groupby(["condition", "first"])[measure].mean().dropna()
        found = table[table["measure"] == measure].set_index(["condition", "first"])["observed"]
        assert found.index.tolist() == expected.index.tolist()
        assert_allclose(found, expected)


def test_simulated_curves_follow_the_markov_chain_of_each_draw_through_a_reversal():
    odds = np.repeat([[0.9, 0.2], [0.2, 0.9]], 6, axis=0)
    episodes = tx.Episodes(None, np.ones((4000, 12), int), rewards=np.full((4000, 12), 5.0))
    model = tx.WinStayLoseShift(win_stay=[[0.95], [0.5]], lose_shift=0.7)
    curves = tx.predictive_curves(model, episodes, key=KEY, win_probs=odds)
    for draw, win_stay in enumerate((0.95, 0.5)):
        shares = [np.array([0.5, 0.5])]
        for chances in odds[:-1]:
            leave = shares[-1] * (chances * (1 - win_stay) + (1 - chances) * 0.7)
            shares.append(shares[-1] - leave + leave[::-1])
        assert_allclose(curves.simulated["chose 1"][draw, 0], np.array(shares)[:, 1], atol=0.03)
        assert_allclose(curves.simulated["reward"][draw, 0], 5 * np.sum(shares * odds, 1), atol=0.15)
    assert_allclose(curves.observed["best"][0], np.arange(12) >= 6)


@pytest.mark.long
def test_the_band_covers_the_true_learner_and_not_another():
    design = tx.Episodes(None, np.zeros((40, 400), int), subject=range(40))
    walk = 50 + np.cumsum(np.random.default_rng(0).normal(0, 3, (400, 3)), 0)
    task = {"payoffs": walk, "reward_range": (walk.min() - 1, walk.max() + 1)}
    episodes = tx.replay_task(tx.QLearner(0.5, 10.0), design, key=KEY, **task)

    def covered(model):
        table = tx.predictive_curves(model, episodes, key=jax.random.key(1), **task).table()
        return table.query("measure == 'reward'")["covered"].mean()

    assert 0.88 < covered(tx.QLearner(0.5, 10.0)) < 0.99 and covered(tx.QLearner(0.5, 3.0)) < 0.4


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (tx.QLearner([[0.5], [1.5]]), {}, "learning_rate must be between"),
        (tx.QLearner([[0.5, 0.5]]), {}, r"learning_rate must have shape \[1, 1\]"),
        (tx.QLearner, {}, "instance of AbstractLearner"),
        (tx.QLearner(), {"payoffs": np.full((4, 2), 3)}, "give the task's reward_range"),
        (tx.QLearner(), {"payoffs": np.zeros((4, 3))}, "payoffs must have shape"),
        (tx.QLearner(), {"win_probs": np.full((4, 2), 70)}, "win_probs must be between"),
        (tx.QLearner(), {"payoffs": np.zeros((4, 2)), "win_probs": np.zeros((4, 2))}, "not both"),
    ],
)
def test_bad_requests_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        tx.predictive_curves(model, ONE, key=KEY, **options)
