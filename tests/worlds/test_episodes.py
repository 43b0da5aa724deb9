import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import telicjax as tx

OPEN = tx.grid_layouts(np.ones((1, 2, 2)))[0]


def test_lists_arrays_and_frames_agree():
    lists = tx.Episodes.from_lists(
        [[0, 1, 1], [2]], [[1, None, 0], [1]], rewards=[[1, 5, 0], [-1]], subject=["b", "a"]
    ).select([1, 0])
    arrays = tx.Episodes(
        [[2, 9, 9], [0, 1, 1]],
        [[1, 9, 9], [1, -1, 0]],
        rewards=[[-1, np.nan, 9], [1, 5, 0]],
        mask=[[1, 0, 0], [1, 1, 1]],
        subject=["a", "b"],
    )
    columns = {
        "subject": list("bbba"),
        "state": [1, 2, 2, 3],
        "action": ["y", None, "x", "y"],
        "reward": [1, 5, 0, -1],
    }
    frame = tx.Episodes.from_table(pd.DataFrame(columns), **{name: name for name in columns})
    for episodes in (lists, arrays, frame):
        assert_array_equal(episodes.states, [[2, -1, -1], [0, 1, 1]])
        assert_array_equal(episodes.actions, [[1, -1, -1], [1, -1, 0]])
        assert_array_equal(episodes.rewards, [[-1, 0, 0], [1, 0, 0]])
        assert episodes.labels.subject == ("a", "b")
    assert lists.dropped.tolist() == frame.dropped.tolist() == [0, 1]


def test_empty_episodes_and_a_last_state_without_action():
    episodes = tx.Episodes.from_lists([[0, 1], [], [3]], [[1], [], []])
    assert episodes.mask.sum(1).tolist() == [1, 0, 0]
    assert episodes.next_states[0].tolist() == [1, -1]
    assert not episodes.dropped.any()


def test_unsigned_states_do_not_wrap():
    episodes = tx.Episodes(np.array([[200, 3]], np.uint8), mask=[[True, False]])
    assert episodes.states.tolist() == [[200, -1]]


def test_until_keeps_the_arrival_but_not_its_action():
    episodes = tx.Episodes.from_lists([[0, 1, 3, 1]], [[1, 2, 0, 3]], rewards=[[1, 1, 1, 1]]).until(3)
    assert episodes.states.tolist() == [[0, 1, 3, -1]]
    assert episodes.rewards.tolist() == [[1, 1, 0, 0]]
    assert episodes.mask.sum() == 2


def test_episodes_can_be_built_and_passed_under_jit():
    episodes = jax.jit(lambda actions: tx.Episodes(None, actions, subject=[7, 3]))(
        np.array([[0, -1], [1, 1]])
    )
    assert episodes.subject.tolist() == [1, 0]
    assert jax.jit(lambda episodes: episodes.mask.sum())(episodes) == 3


@pytest.mark.parametrize(
    ("states", "actions", "message"),
    [
        ([[0, 1, 2]], [[0]], "episode 0 has 3 states but 1 actions"),
        ([[0], [1]], [[0]], "2 episodes"),
        ([0, 1], [0, 1], "list of episodes"),
        ([], [], "list of episodes"),
        ([[0]], [[-1]], "actions holds a negative"),
        ([[0.5]], [[0]], "states must be whole"),
        ([[np.inf]], [[0]], "states must be whole"),
        ([["a"]], [[0]], "states must hold numbers"),
    ],
)
def test_bad_lists_are_refused(states, actions, message):
    with pytest.raises(ValueError, match=message):
        tx.Episodes.from_lists(states, actions)


def test_moves_imply_actions_except_across_a_gap():
    episodes = tx.implied_actions(tx.Episodes.from_lists([[0, 1, 3, None, 2, 0]]), OPEN)
    assert episodes.actions.tolist() == [[1, 2, -1, -1, 0, -1]]


def test_impossible_and_ambiguous_moves_are_named():
    with pytest.raises(ValueError, match="step 1, state 1 to 2: no legal action"):
        tx.implied_actions(tx.Episodes.from_lists([[0, 1, 2]]), OPEN)
    with pytest.raises(ValueError, match="several actions"):
        tx.implied_actions(tx.Episodes.from_lists([[0, 0]]), tx.grid_layouts(np.ones((1, 2, 2)), bump=True))


def test_labels_that_may_not_match_the_environment_are_refused():
    table = pd.DataFrame({"cell": [1, 2, 4, 3], "move": ["E", "S", "W", "N"]})
    policy = tx.TabularPolicy.uniform(4, 4)
    with pytest.raises(ValueError, match="3 state labels, but env has 4"):
        tx.implied_actions(tx.Episodes.from_table(table[:3], state="cell"), OPEN)
    walled = tx.grid_layouts(np.ones((1, 2, 2)), bump=True)
    with pytest.raises(ValueError, match="check action_labels"):
        tx.policy_log_probs(policy, tx.Episodes.from_table(table, state="cell", action="move"), walled)
    ordered = tx.Episodes.from_table(table, state="cell", action="move", action_labels="NESW")
    assert float(tx.policy_log_probs(policy, ordered, OPEN).sum()) == pytest.approx(4 * np.log(0.5))


def test_a_path_of_arrays_with_an_impossible_move_is_named():
    episodes = tx.Episodes([[0, 1, 3], [0, 1, 2]], [[1, 2, -1], [1, 2, -1]])
    with pytest.raises(ValueError, match=r"episode 1 .*step 1, state 1 to 2, action 2: the action cannot"):
        tx.infer_goal(episodes, OPEN, discount=0.9)
    assert np.isnan(jax.jit(tx.policy_log_probs)(tx.TabularPolicy.uniform(4, 4), episodes, OPEN)).all()
