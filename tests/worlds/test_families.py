import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import telicjax as tx

KEY = jax.random.key(0)
# Three regions, parted by a thin wall, a corner and a hole.
MAP = "..#..\n..#.H\n##.#."


def wild(seen):
    return tx.Normal(jnp.zeros(2), jnp.full(2, 3.0))


@pytest.mark.parametrize("inertia", [0.0, pytest.param(0.7, marks=pytest.mark.long)])
def test_the_point_mass_never_leaves_its_region_and_stops_at_its_goal(inertia):
    world = tx.GridWorld.from_text(MAP)
    tasks = tx.point_mass(world, 40, "anywhere", inertia=inertia, noise=0.5, radius=0.1)
    episodes = tx.rollout(wild, tasks.world(), 40, key=KEY)
    positions, goals = np.asarray(episodes.states.inner)[..., :2], np.asarray(episodes.states.goal)
    regions = np.pad(ndimage.label(np.isin(world.grid, (1, 2, 3)))[0], 1)
    visited = regions[tuple(np.moveaxis(positions.round().astype(int) + 1, -1, 0))]
    assert np.all(visited == visited[:, :1]) and set(visited[:, 0]) == {1, 2, 3, 4}
    assert 0.5 < np.linalg.norm(np.diff(positions, axis=1), axis=-1).max() <= 1 + 1e-6
    np.testing.assert_array_equal(episodes.states.over, np.linalg.norm(positions - goals, axis=-1) <= 0.1)
    np.testing.assert_array_equal(episodes.rewards.sum(1), -np.sum(~episodes.states.over[:, :-1], 1))


@pytest.mark.parametrize("goal", [[0.0, 2.0], [1.0, 4.0], [-3.0, 0.0], [0.0, 99.0], [np.nan, 0.0]])
def test_a_goal_outside_the_free_cells_is_refused(goal):
    with pytest.raises(ValueError, match="free cells"):
        tx.point_mass(tx.GridWorld.from_text(MAP), 5, [goal])


@pytest.mark.long
def test_xland_tasks_replay_in_xminigrid():
    with warnings.catch_warnings(action="ignore"):
        xminigrid = pytest.importorskip("xminigrid")
    env, params = xminigrid.make("XLand-MiniGrid-R1-9x9")
    tasks = tx.xland_tasks(env, params, 3, horizon=30, step_cost=0.5)
    policy = tx.MLPPolicy(tasks.input_sizes(), 6, key=KEY)
    episodes = tx.rollout(policy, tasks.world(), 30, key=KEY, n_samples=256)
    assert tasks.input_sizes() == (3, 625) and 0 < episodes.done.sum() < 256
    lane, step = int(np.argmax(episodes.done)), jax.jit(env.step)
    state = jax.tree.map(lambda leaf: leaf[lane, 0], episodes.states.inner)
    for time in range(episodes.lengths[lane]):
        state = step(params, state, episodes.actions[lane, time])
        assert np.isclose(state.reward - 0.5, episodes.rewards[lane, time])
    (row, column), color = state.state.agent.position, 1 + episodes.states.goal[lane, 0]
    around = np.asarray(state.state.grid)[row + np.array([-1, 0, 1, 0]), column + np.array([0, 1, 0, -1])]
    assert state.last() and [3, color] in around.tolist()
