"""A subject's results depend on their own trials, and on the task that they met."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import telicjax as tx

KEY = jax.random.key(0)
REVERSAL = np.repeat([[0.9, 0.1], [0.1, 0.9]], 100, 0)
ROLES = {role: role for role in ("subject", "state", "action", "reward")}


def bandit(rewards):
    return tx.Episodes(
        None, np.tile([0, 0, 1, 0], (len(rewards), 1)), rewards=rewards, subject=range(len(rewards))
    )


@pytest.mark.parametrize(
    ("rewards", "shares"),
    [
        ([1, 0, 1, 0], [1, 0, 1, 0]),
        ([0.1, 0, 0.1, 0], [1, 0, 1, 0]),
        ([0.5, 0.25, 0, 0], [0.5, 0.25, 0, 0]),
        ([7, 7, 7, 7], [1, 1, 1, 1]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([-2, -2, -2, -2], [0, 0, 0, 0]),
        (np.array([2, 0, 1, 0]) * 2**32, [1, 0, 0.5, 0]),
    ],
)
def test_a_subjects_rewards_are_scaled_by_their_own_range(dtype, rewards, shares):
    stay = 0.4 + 0.4 * np.array(shares)
    score = eqx.filter_jit(lambda e: tx.choice_log_probs(tx.WinStayLoseShift(0.8, 0.6), e, n_actions=2))
    for table in ([rewards], [rewards, [1000, -5, 0, 1]]):
        assert_allclose(
            np.exp(score(bandit(np.array(table)))[0]), [0.5, stay[0], 1 - stay[1], 1 - stay[2]], 1e-6
        )


def test_a_range_that_is_given_holds_for_everyone():
    model, episodes = tx.WinStayLoseShift(0.8, 0.6), bandit([[1, 0, 1, 0], [4, 0, 0, 0]])
    assert_allclose(np.exp(tx.choice_log_probs(model, episodes, reward_range=(0, 4))[:, 1]), [0.5, 0.8])
    with pytest.raises(ValueError, match="reward_range"):
        tx.choice_log_probs(model, episodes, reward_range=(0, 1))


def test_telic_distance_does_not_depend_on_other_subjects(dtype):
    episodes, state = bandit([[0, 1, 0, 0], [0, 0, 0, 0], [1000, -5, 0, 1]]), tx.TelicState(lower=0.75)
    first = 0.75 * np.log(0.75 / 0.25) + 0.25 * np.log(0.25 / 0.75)
    assert_allclose(tx.telic_progress(episodes, state).distance[:2, 0], first, 1e-5)
    tenfold = tx.telic_progress(bandit([[0] * 4] * 3), tx.TelicState(lower=7.5), feature_range=(0, 10))
    assert_allclose(tenfold.distance[:, 0], first, 1e-5)


@pytest.fixture
def alternating():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        random.integers(0, [3, 2, 2, 3], (120, 4)), columns=["state", "action", "reward", "cue"]
    )
    return table.assign(subject=np.arange(120) // 60, trial=np.arange(120) % 60)


@pytest.mark.parametrize("trial", ["trial", None])
def test_alternating_conditions_are_one_history(alternating, trial):
    table = alternating.sort_values("cue") if trial else alternating
    mixed = tx.Episodes.from_table(table, **ROLES, condition="cue", trial=trial)
    whole = tx.Episodes.from_table(alternating, **ROLES)
    assert mixed.dropped.tolist() == [0, 0]
    assert_array_equal(mixed.condition.ravel(), alternating["cue"])
    assert_array_equal(*(tx.choice_log_probs(tx.QLearner(), episodes) for episodes in (mixed, whole)))

    apart = tx.Episodes.from_table(alternating, **ROLES, condition="cue", episode="cue")
    assert eqx.tree_equal(mixed.by_condition(), apart)
    for measures in (tx.policy_complexity(mixed), eqx.filter_jit(tx.policy_complexity)(mixed)):
        assert_allclose(measures.reward, alternating.pivot_table("reward", "subject", "cue"))
        assert_allclose(measures.gap, tx.policy_complexity(apart).gap, atol=1e-9)


def test_conditions_in_runs_of_their_own_stay_apart(alternating):
    table = alternating.assign(trial=alternating.groupby(["subject", "cue"]).cumcount())
    for rows in (table.sort_values(["cue", "trial"]), table.sample(frac=1, random_state=0)):
        episodes = tx.Episodes.from_table(rows, **ROLES, condition="cue", trial="trial")
        assert episodes.condition.tolist() == [0, 1, 2] * 2 and not episodes.dropped.any()
    with pytest.raises(ValueError, match="comes in several conditions"):
        tx.Episodes.from_table(table, **ROLES, condition="cue", trial="trial")


def test_a_slip_of_the_pen_is_not_another_condition(alternating):
    table = alternating.assign(cue=["AA", "Aa"] * 59 + ["AA.", "Aa"])
    assert tx.Episodes.from_table(table[:118], **ROLES, condition="cue").count("condition") == 2
    with pytest.raises(ValueError, match=r"row 118.* may be another spelling of 'AA'"):
        tx.Episodes.from_table(table, **ROLES, condition="cue")


def test_a_schedule_is_played_by_trial_or_refused():
    model = tx.QLearner(np.full(50, 0.5), 5.0)
    episodes = tx.simulate_choices(model, REVERSAL.round(), 200, key=KEY, by_trial=True)
    assert_array_equal(episodes.rewards, REVERSAL.round()[np.arange(200), np.asarray(episodes.actions)])
    for odds, design in ((REVERSAL, 200), (REVERSAL[None], 200), (np.stack([REVERSAL] * 50), episodes)):
        with pytest.raises(ValueError, match="by_trial=True"):
            tx.simulate_choices(tx.QLearner(), odds, design, key=KEY)


def test_a_replay_keeps_graded_rewards_and_reversals_in_each_state(dtype):
    random = np.random.default_rng(0)
    states, actions = random.integers(0, 2, (2, 20, 200))
    means = 100 * REVERSAL[np.arange(200), actions ^ states]
    episodes = tx.Episodes(
        states, actions, rewards=means + random.normal(size=means.shape), subject=range(20)
    )
    ends, model = jnp.tile(jnp.array([0.0, 100]), (20, 1)), tx.QLearner(0.5, 5.0)
    replay = jax.tree.map(np.asarray, tx.replay_task(model, episodes, key=KEY, reward_range=ends))
    due = 100 * REVERSAL[np.arange(200), replay.actions ^ states]
    assert all(map(np.all, map(np.isin, replay.rewards, np.asarray(episodes.rewards))))
    assert np.mean(np.abs(replay.rewards - due) < 5) > 0.95 and due.mean() > 75
    exact = tx.replay_task(model, episodes, key=KEY, payoffs=100 * REVERSAL, reward_range=ends)
    assert_allclose(exact.rewards, 100 * REVERSAL[np.arange(200), np.asarray(exact.actions)], 1e-6)


BIAS = np.zeros(2)


class Biased(tx.AbstractLearner):
    lean: float = tx.parameter(0.0, -2, 2)

    def initial(self, n_states, n_actions):
        return 0

    def logits(self, memory, state):
        return self.lean * jnp.arange(2) + BIAS

    def update(self, memory, state, action, reward):
        return memory + 1


def test_a_learner_reads_todays_values_and_a_bound_is_said(monkeypatch):
    episodes = bandit([[0, 0, 0, 1]])
    for bias, lean in ((0.0, -np.log(3)), (0.5, -np.log(3) - 0.5), (40.0, -2)):
        monkeypatch.setitem(globals(), "BIAS", np.array([0, bias]))
        comparison = tx.compare_models(episodes, {"biased": Biased()}, key=KEY, folds=None, n_starts=1)
        fit = comparison.fits["biased"]
        assert_allclose(fit.model.lean, lean, 1e-6)
        assert_allclose(tx.choice_log_probs(fit.model, episodes).sum(), fit.log_likelihood[0])
        assert comparison.table()["on_bound"].tolist() == ["lean" if lean == -2 else ""]
        assert comparison.summary()["on_bound"].tolist() == fit.on_bound["lean"].tolist() == [lean == -2]
        assert tx.simulate_choices(Biased(), [0.5, 0.5], 50, key=KEY).actions.all() == (bias == 40)
        # Other values must not compile again.
        monkeypatch.setattr("telicjax.behavior.learners.fitting._search", None)
