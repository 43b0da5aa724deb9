import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx

KEY = jax.random.key(0)
LINE = tx.Simulator(lambda key: jnp.zeros(2), lambda key, x, a: (x + a, False), action_space=(2,))


def cost(goal, state, action, arrival):
    return -jnp.sum((arrival - goal) ** 2)


def test_a_simulated_family_has_the_returns_and_starts_of_its_table():
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.ones(16)).reshape(4, 4)
    env = tx.GridWorld.from_text("..\n..", slip=0.3).environment
    tasks = tx.TaskFamily.navigation(env, weights=weights, discount=0.8, step_costs=[1.0, 2.0, 3.0, 4.0])
    policy, simulated = tx.TabularPolicy(rng.normal(size=(4, 4, 4))), tasks.simulated(50)
    episodes = tx.rollout(policy, simulated.world(), 50, key=KEY, n_samples=8000)
    returns = np.asarray(episodes.rewards) @ 0.8 ** np.arange(50)
    exact = np.sum(tasks.weights * tx.policy_values(policy, tasks))
    assert abs(returns.mean() - exact) < 4 * returns.std() / 8000**0.5
    goal, state = (np.asarray(part[:, 0]) for part in episodes.observations)
    np.testing.assert_allclose(np.bincount(4 * goal + state) / 8000, weights.ravel(), atol=0.02)
    np.testing.assert_array_equal(episodes.states.over[:, 0], goal == state)
    assert np.all(returns[goal == state] == 0)
    assert simulated.input_sizes() == (4, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"goals": [[1.0, 2.0], [1.0]]}, "all of one shape"),
        ({"goals": np.array([[np.nan, 0.0]])}, "goals holds NaN"),
        ({"goals": np.zeros((4, 3))}, r"reward.*failed on a goal of floats of shape \[3\]"),
        ({"terminal": lambda goal, state: goal == state}, r"terminal.*must return one number"),
        ({"probs": [0.5, 0.6]}, "do not sum to 1"),
        ({"goals": lambda key: jnp.zeros(2), "probs": [1.0]}, "probs goes with listed goals"),
        ({"reward": -1.0}, "reward must be a function"),
    ],
)
def test_bad_tasks_are_refused_by_name(changes, message):
    arguments = {"goals": np.eye(2), "reward": cost, "horizon": 3} | changes
    with pytest.raises(ValueError, match=message):
        world = tx.SimulatedTasks(LINE, **arguments).world()
        tx.rollout(lambda seen: tx.Normal(jnp.zeros(2), jnp.zeros(2)), world, 3, key=KEY)
