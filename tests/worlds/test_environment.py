import gymnasium
import jax
import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

import telicjax as tx

TRANSITIONS = np.array([[[0.5, 0.5, 0], [0, 0, 1]], [[0, 1, 0], [0.1, 0, 0.9]], [[0, 0, 1], [0, 0, 1]]])
START = [1, 0, 0]


def dense(env):
    table = np.zeros((env.n_states, env.n_actions, env.n_states))
    state, action, _ = np.indices(env.probs.shape)
    np.add.at(table, (state, action, env.successors), env.probs)
    return table


def test_concrete_input_is_sparse_and_traced_input_is_full_unless_limited():
    def build(transitions, limit=None):
        return tx.Environment.from_dense(transitions, START, done=[False, False, True], max_successors=limit)

    traced = jax.jit(build, static_argnums=1)
    for env, width in [(build(TRANSITIONS), 2), (traced(TRANSITIONS), 3), (traced(TRANSITIONS, 2), 2)]:
        assert env.probs.shape == (3, 2, width)
        np.testing.assert_array_equal(dense(env), TRANSITIONS)
        np.testing.assert_array_equal(env.done, env.successors == 2)
    assert not jax.jit(lambda transitions: build(transitions, 1).valid())(TRANSITIONS)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"transitions": TRANSITIONS * 0.9}, "transitions"),
        ({"transitions": TRANSITIONS[:, :, :2]}, "transitions"),
        ({"initial": [1, 1, 0]}, "initial"),
        ({"done": [True]}, "done"),
        ({"legal": np.zeros((3, 2), bool)}, "legal"),
        ({"max_successors": 1}, "max_successors"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        tx.Environment.from_dense(**{"transitions": TRANSITIONS, "initial": START} | arguments)


def test_an_illegal_action_needs_no_transitions_and_is_never_taken():
    legal = np.array([[True, False], [True, True], [True, True]])
    env = tx.Environment.from_dense(TRANSITIONS * legal[..., None], START, legal=legal)
    arrivals = tx.MarkovExperiences(tx.TabularPolicy.uniform(3, 2), env, np.eye(3), 1).moments
    np.testing.assert_allclose(arrivals, [0.5, 0.5, 0])


def test_a_frozen_lake_map_has_gymnasiums_dynamics():
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
    ours = tx.GridWorld.from_text("SFFF\nFHFH\nFFFH\nHFFG")
    theirs = tx.Environment.from_gymnasium(lake)
    # Gymnasium orders actions W, S, E, N, and stays at the goal.
    np.testing.assert_array_equal(dense(ours.environment)[:15], dense(theirs)[:15, ::-1])
    np.testing.assert_array_equal(ours.environment.initial, theirs.initial)
    assert ours.goals.tolist() == [15]


def test_rooms():
    drawn = "#########\n#...#...#\n#.......#\n#...#...#\n#########"
    np.testing.assert_array_equal(tx.GridWorld.rooms(1, 2, 3).grid, tx.GridWorld.from_text(drawn).grid)
    assert [len(tx.GridWorld.rooms(*shape).cells) for shape in [(2, 2), (2, 3), (3, 3)]] == [104, 157, 237]


def test_slip_redraws_the_action_and_diagonals_cut_no_corner():
    sure = dense(tx.GridWorld.from_text("..#\n...", neighbours=8).environment)
    slipping = dense(tx.GridWorld.from_text("..#\n...", neighbours=8, slip=0.2).environment)
    np.testing.assert_allclose(slipping, 0.8 * sure + 0.2 * sure.mean(1, keepdims=True))
    assert sure[1].argmax(-1).tolist() == [1, 1, 3, 0, 1, 1, 2, 1]


def test_the_diameter_is_the_longest_shortest_path():
    for seed in range(10):
        world = tx.GridWorld(np.random.default_rng(seed).random((7, 8)) < 0.7)
        distances = shortest_path(dense(world.environment).sum(1), unweighted=True)
        assert world.diameter == distances[np.isfinite(distances)].max()
