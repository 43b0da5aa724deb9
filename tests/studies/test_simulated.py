import jax
import numpy as np
import pandas as pd
import pytest

import telicjax as tx
from telicjax.studies.runtime.runner import run_study

SOURCE = """
import jax, jax.numpy as jnp
import telicjax as tx

def make(goals=jnp.array([-3.0, -2.0, 2.0, 3.0]), cost=lambda goal, x, a, y: -1.0):
    line = tx.Simulator(lambda key: 0.0, lambda key, x, a: (jnp.clip(x + 2 * a - 1, -3, 3), False), None, 2)
    return tx.SimulatedTasks(line, goals, cost, 20, terminal=lambda goal, x: x == goal)

def toward(seen):
    return jnp.array([-30.0, 30.0]) * jnp.sign(seen[0] - seen[1])

trained = lambda: {"tasks": make(), "trained": toward}
nan_reward = lambda: make(cost=lambda goal, x, a, y: jnp.log(y))
wide_goals = lambda: make(goals=jnp.ones((4, 2)))
blind = lambda: {"tasks": make(), "policy": lambda key: tx.MLPPolicy(1, 2, key=key)}
blind_trained = lambda: {"tasks": make(), "trained": tx.MLPPolicy(1, 2, key=jax.random.key(0))}
misspelled = lambda: {"task": make()}
nothing = lambda: None
bad_position = lambda: {"tasks": make(), "position": lambda state: state}
bad_states = lambda: {"tasks": make(), "states": jnp.ones((3, 2))}
"""


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SOURCE)


@pytest.mark.long
def test_a_trained_policy_needs_one_bit_at_the_fork(tmp_path):
    results = run_study("simulated", {"tasks": "mine.py:trained"}, out="out", quiet=True)
    peak = pd.read_csv("out/tables/subgoals.csv").iloc[0]
    assert peak["x"] == 0 and np.isclose(peak["new_bits"], 1, atol=1e-3)
    assert np.isclose(results["episode_information"], np.log(2), atol=1e-3)
    assert results["natural"] == 2 and results["labels"][0].values.tolist() == [0, 0, 1, 1]
    assert (tmp_path / "out/figures/goal-information.png").exists() and "beta" not in results.dims


@pytest.mark.long
def test_a_map_gives_a_frontier_and_policies_that_load(tmp_path):
    (tmp_path / "map.txt").write_text(".....\n")
    settings = {"map": "map.txt", "betas": [3.0, 0.1], "updates": 150, "sizes": [2]}
    with jax.enable_x64(False):
        results = run_study("simulated", settings, out="out", quiet=True)
        tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text(".....").environment)
        like = tx.learn_relevant_information(tasks.simulated(40), beta=3.0, key=jax.random.key(0), steps=0)
        policy = tx.tabulate(tx.load_policy("out/policies/beta-3.0.npz", like=like.policy), 5, 5)
        tx.load_policy("out/policies/default-3.0.npz", like=like.default)
        exact = tx.policy_information(policy, tasks, weighting="visits")
    assert np.all(np.abs(results["by_state"].values - exact.by_state) < 4 * results["by_state_error"].values)
    assert np.all(np.diff(results["information"]) > 0) and results["utility"][-1] > -1.8
    assert {"frontier.png", "clusters.png"} < {path.name for path in (tmp_path / "out/figures").iterdir()}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        pytest.param({"tasks": "mine.py:nan_reward"}, r"reward\(.*gave NaN", marks=pytest.mark.long),
        ({"tasks": "mine.py:wide_goals"}, "is the goal's shape right"),
        ({"tasks": "mine.py:blind"}, r"policy must take \(goal, observation\)"),
        ({"tasks": "mine.py:blind_trained"}, r"policy must take \(goal, observation\)"),
        ({"tasks": "mine.py:misspelled"}, "returned 'task'"),
        ({"tasks": "mine.py:nothing"}, "must return SimulatedTasks"),
        ({"tasks": "mine.py:bad_position"}, "position must return two numbers"),
        ({"tasks": "mine.py:bad_states"}, "states must list"),
        ({"tasks": "mine.py:make", "continuous": True}, "takes the place of a map"),
        ({"tasks": "mine.py:make", "sizes": [5]}, "there are 4"),
        ({"betas": [np.inf]}, "betas must be finite"),
    ],
)
def test_the_cause_is_named(settings, cause):
    with pytest.raises(ValueError, match=cause):
        run_study("simulated", settings, out="out", quiet=True)
