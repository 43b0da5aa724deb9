import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import telicjax as tx
from telicjax.behavior.learners.comparison import paired_differences

KEY = jax.random.key(0)


class Biased(tx.AbstractLearner):
    """Its fit is a frequency."""

    chance: float = tx.parameter(0.5, 0.01, 0.99)

    def initial(self, n_states, n_actions):
        return ()

    def logits(self, memory, state):
        return jnp.log(jnp.stack([1 - self.chance, self.chance]))

    def update(self, memory, state, action, reward):
        return memory


class Redundant(Biased):
    """In state 0 only the product of two parameters counts, and nowhere does `idle`."""

    gain: float = tx.parameter(0.5, 0.01, 0.99)
    other: float = tx.parameter(0.5, 0.01, 0.99)
    idle: float = tx.parameter(0.5, 0.0, 1.0)

    def logits(self, memory, state):
        chance = jnp.where(state == 0, self.chance * self.gain, self.other)
        return jnp.log(jnp.stack([1 - chance, chance]))


def test_forward_folds_are_predicted_by_the_frequency_of_all_earlier_choices():
    random = np.random.default_rng(0)
    actions = 1 * (random.random((2, 45)) < np.linspace(0.3, 0.8, 45))
    actions[1, [3, 30, 31]] = -1
    episodes = tx.Episodes(None, actions, rewards=0 * actions, subject=[0, 1])
    fit = tx.fit_model(Biased(), episodes, key=KEY, folds=3, forward=True, n_starts=1)
    for who, edges in enumerate(([23, 31, 38, 45], [21, 28, 35, 42])):
        own = actions[who, actions[who] >= 0]
        runs = itertools.pairwise(edges)
        expected = sum(scipy.stats.bernoulli.logpmf(own[a:b], own[:a].mean()).sum() for a, b in runs)
        assert_allclose(fit.held_out_log_likelihood[who], expected, 1e-6)
        assert_allclose(fit.parameters["chance"][who], own.mean(), 1e-6)
    assert fit.n_held_out.tolist() == [22, 21]


def test_differences_are_those_of_a_paired_t_test():
    scores = np.random.default_rng(0).normal([[0], [1], [-1]], 1, (3, 12))
    scores[2, 5] = -np.inf
    columns = {"model": np.repeat(list("abc"), 12), "subject": [*range(12)] * 3, "n_trials": 9}
    table = pd.DataFrame(columns | {"held_out_log_likelihood": scores.ravel(), "bic": -2 * scores.ravel()})
    found = paired_differences(table, 0.9)
    assert (found["model"] + found["against"]).tolist() == ["ba", "bc", "ac"] * 2
    assert found["n_subjects"].tolist() == [12, 11, 11] * 2
    test = scipy.stats.ttest_rel(scores[1], scores[0])
    first = found.iloc[0]
    assert_allclose(first["lead"] / first["standard_error"], test.statistic)
    assert_allclose([first["lower"], first["upper"]], 12 * np.array(test.confidence_interval(0.9)))
    assert first["better_for"] == np.sum(scores[1] > scores[0])
    assert_allclose(found["lead"][3:], 2 * found["lead"][:3])
    alone = paired_differences(table.query("subject == 0").assign(held_out_log_likelihood=np.nan))
    assert set(alone["score"]) == {"bic"} and alone["standard_error"].isna().all()


def test_errors_are_binomial_and_infinite_for_what_the_choices_leave_open(dtype):
    random = np.random.default_rng(0)
    states, actions = random.integers(0, 2, (2, 4, 400))
    states[3], actions[3] = 1, 1
    actions[1, 4:], actions[2] = -1, -1
    states[1, :4], actions[1, :4] = [0, 0, 1, 1], [0, 1, 0, 1]
    episodes = tx.Episodes(states, actions, rewards=0 * actions, subject=range(4))
    errors = tx.parameter_errors(tx.fit_model(Redundant(), episodes, key=KEY, n_starts=1), episodes)
    own = actions[0, states[0] == 1]
    expected = [
        own.std() / np.sqrt(len(own)),
        0.5 / np.sqrt(2),
        np.nan,
        (400 / 0.0099 + (400 / 0.99) ** 2) ** -0.5,
    ]
    assert_allclose(errors.standard_error["other"], expected, 1e-3)
    assert errors.unidentified["other"].tolist() == [False, True, False, False]
    for name in ("chance", "gain", "idle"):
        assert np.isinf(errors.standard_error[name][:2]).all() and errors.unidentified[name][0]


@pytest.mark.long
def test_errors_are_the_spread_of_estimates_over_repeated_experiments():
    subject = np.arange(300).repeat(10)
    design = tx.Episodes(None, np.zeros((3000, 40), int), subject=subject)
    episodes = tx.simulate_choices(tx.QLearner(0.3, 4.0), [0.3, 0.7], design, key=KEY)
    fit = tx.fit_model(tx.QLearner(), episodes, key=KEY, n_starts=3)
    for name, error in tx.parameter_errors(fit, episodes).standard_error.items():
        assert_allclose(np.median(error), np.std(fit.parameters[name]), 0.12)


def test_wins_count_ties_as_shares_and_skip_absent_subjects():
    bic = np.array([[[1, 1, 3, np.nan], [2, 1, 2, np.nan]], [[5, 5, 5, np.nan], [1, 1, 1, np.nan]]])
    recovery = tx.ModelRecovery(jnp.array(bic), jnp.array(bic > 0), {}, ("a", "b"))
    assert_allclose(recovery.confusion, [[0.5, 0.5], [0, 1]])
    assert_allclose(recovery.inversion, [[1, 1 / 3], [0, 2 / 3]])
    assert recovery.table().iloc[1].tolist()[:3] == ["a", "b", 1.5]


@pytest.mark.long
def test_a_nested_model_is_mistaken_as_often_as_chi_squared_says():
    class TwoChances(Biased):
        other: float = tx.parameter(0.5, 0.01, 0.99)

        def logits(self, memory, state):
            chance = jnp.where(state == 0, self.chance, self.other)
            return jnp.log(jnp.stack([1 - chance, chance]))

    states = np.tile([0, 1], (3000, 50))
    actions = 1 * (np.random.default_rng(0).random(states.shape) < 0.1 + 0.8 * states)
    episodes = tx.Episodes(states, actions, rewards=0 * states, subject=range(3000))
    models = {"two": TwoChances(), "one": Biased()}
    comparison = tx.compare_models(episodes, models, key=KEY, folds=None, n_starts=1)
    recovery = tx.recover_models(comparison, episodes, key=KEY, n_starts=1)
    mistaken = scipy.stats.chi2.sf(np.log(100), 1)
    assert_allclose(recovery.confusion, [[1, 0], [mistaken, 1 - mistaken]], atol=0.012)
    assert recovery.parameters["two"].correlations["other"] > 0.6
