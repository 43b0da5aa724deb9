import jax
import numpy as np
import pytest

import telicjax as tx
from tests.relevance import reference
from tests.relevance.oracles import family, listed_transitions, navigation, random_arrays


def test_transitions_have_the_reference_values_and_honest_errors():
    with jax.enable_x64(False):
        tasks = navigation(1, 2, 3)
        policy = tx.relevant_information(tasks, beta=np.inf).policy
        results = [
            tx.goal_transitions(policy, tasks, key=jax.random.key(seed), episodes=20_000)
            for seed in range(12)
        ]
        peaks = tx.subgoals(results[0], tasks, 2)
    missed = np.array([[result.new, result.old] for result in results]) - [reference.NEW, reference.OLD]
    errors = np.array([[result.new_error, result.old_error] for result in results])
    assert np.all(np.abs(missed) < 5 * errors + 1e-5) and np.abs(missed.mean(0)).max() < 2e-3
    assert 0.85 < np.std(missed[errors > 1e-4] / errors[errors > 1e-4]) < 1.15
    assert sorted(peaks.tolist()) == [7, 11]


@pytest.mark.long
def test_stochastic_policies_and_environments_agree_with_listing_every_history():
    transitions, rewards, weights = random_arrays(0)
    tasks = family(transitions, rewards, weights, 0.2, terminal=np.eye(3, 5, dtype=bool))
    policy = tx.TabularPolicy(2 * rewards)
    result = tx.goal_transitions(policy, tasks, key=jax.random.key(0))
    new, old = listed_transitions(policy.probs, tasks, 5)
    assert result.converged and result.residual < 0.002
    assert np.all(np.abs(result.new - new) < 4 * result.new_error + 3e-4)
    assert np.all(np.abs(result.old - old) < 4 * result.old_error + 3e-4)


def test_unvisited_states_have_0_and_endless_policies_are_refused():
    weights = [[0, 1, 0, 0], [0, 0, 0, 0]]
    tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("....").environment, [2, 3], weights=weights)
    east, west = (tx.TabularPolicy.from_probs(np.eye(4)[[action] * 4]) for action in (1, 3))
    result = tx.goal_transitions(east, tasks, key=jax.random.key(0), episodes=64)
    assert result.visits.tolist() == [0, 1, 0, 0]
    assert not np.any([result.new, result.old, result.new_error, result.old_error])
    with pytest.raises(ValueError, match="set a discount"):
        tx.goal_transitions(west, tasks, key=jax.random.key(0), episodes=64)
