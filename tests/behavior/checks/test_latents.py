import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import entropy

import telicjax as tx

NAN = np.nan
EPISODES = tx.Episodes([[0, 1, 0, 0, 1]], [[0, 1, -1, 0, 0]], rewards=[[10, 0, 0, 0, 10]])


class Counter(tx.AbstractLearner):
    def initial(self, n_states, n_actions):
        return {"earned": jnp.zeros((n_states, n_actions)), "time": 0, "other": jnp.zeros(7)}

    def logits(self, memory, state):
        return memory["earned"][state] / 10

    def update(self, memory, state, action, reward):
        return memory | {"earned": memory["earned"].at[state, action].add(reward), "time": memory["time"] + 1}


def test_the_telic_distance_is_that_of_the_projection():
    found = jax.tree.map(lambda x: np.asarray(x)[0], tx.trial_latents(tx.TelicLearner(2.0, 0.9), EPISODES))
    assert_allclose(found["prediction_error"], [1 / 2, -1 / 2, NAN, -2 / 3, 1 / 2])
    assert np.isnan(found["value"][2]).all()
    policy, odds = found["probability"][3], found["value"][3]
    outcomes = tx.FiniteExperiences(np.log([*policy * odds, *policy * (1 - odds)]), [1, 1, 0, 0])
    assert_allclose(found["telic_distance"][3], tx.telic_distance(outcomes, tx.TelicState(0.9, 0.9)), 1e-6)
    assert_allclose(found["entropy"][3], entropy(policy))


def test_a_learner_without_latents_shows_its_memory():
    found = tx.trial_latents(Counter(), EPISODES)
    assert set(found) == {"probability", "entropy", "log_probability", "memory_earned", "memory_time"}
    assert_allclose(found["memory_earned"][0, :, 0], [0, 0, NAN, 10, 0])
    assert_allclose(found["memory_time"][0], [0, 1, NAN, 2, 3])


def test_a_slip_in_latents_is_named_and_stops_nothing_else():
    class Whole(Counter):
        def latents(self, memory, state, action, reward):
            return {"all": memory["earned"]}

    with pytest.raises(ValueError, match=r"'all' in Whole.latents must have shape \[\] or \[2\]"):
        tx.trial_latents(Whole(), EPISODES)
    assert_allclose(tx.choice_log_probs(Whole(), EPISODES)[0, 0], -np.log(2))
