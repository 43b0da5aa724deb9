import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import telicjax as tx
from telicjax.behavior.learners import fitting

KEY = jax.random.key(0)


class Biased(tx.AbstractLearner):
    """A user's own model, whose fit is a frequency."""

    chance: float = tx.parameter(0.5, 0.1, 0.9)

    def initial(self, n_states, n_actions):
        return ()

    def logits(self, memory, state):
        return jnp.log(jnp.stack([1 - self.chance, self.chance]))

    def update(self, memory, state, action, reward):
        return memory


def q_log_probs(rate, inverse_temperature, episodes, rows):
    scores = []
    for row in rows:
        values = np.full((2, 3), 0.5)
        for s, a, r in zip(*(x[row] for x in episodes), strict=True):
            scores.append(log_softmax(inverse_temperature * values[s])[a] if a >= 0 else 0)
            values[s, a] += rate * (r - values[s, a]) * (a >= 0)
    return np.array(scores)


@pytest.fixture(scope="module")
def played():
    """Two subjects' interleaved blocks of two stimuli and three arms, with missed trials."""
    random = np.random.default_rng(0)
    actions = -(random.random((4, 30)) < 0.1).astype(int)
    design = tx.Episodes(random.integers(0, 2, (4, 30)), actions, subject=[0, 1, 0, 1])
    episodes = tx.simulate_choices(tx.QLearner([0.2, 0.6], 4.0), random.random((4, 2, 3)), design, key=KEY)
    return [np.asarray(x) for x in (episodes.states, episodes.actions, episodes.rewards)]


def as_episodes(played, rewards=None):
    return tx.Episodes(*played[:2], rewards=played[2] if rewards is None else rewards, subject=[0, 1, 0, 1])


def test_q_learning_matches_a_plain_loop_in_any_units(played):
    expected = [q_log_probs((0.2, 0.6)[row % 2], 4, played, [row]) for row in range(4)]
    for rewards in (played[2], 200 * played[2] - 50, 0.1 * played[2]):
        assert_allclose(
            tx.choice_log_probs(tx.QLearner([0.2, 0.6], 4), as_episodes(played, rewards)), expected
        )


def test_win_stay_lose_shift_by_hand():
    episodes = tx.Episodes.from_lists(None, [[0, 0, 2, 1, 1]], rewards=[[1, 0, 1, 0, 0]])
    log_probs = tx.choice_log_probs(tx.WinStayLoseShift(0.8, 0.6), episodes)
    assert_allclose(np.exp(log_probs[0]), [1 / 3, 0.8, 0.3, 0.1, 0.4])


def test_graded_rewards_within_0_and_1_are_shares_of_a_win():
    episodes = tx.Episodes.from_lists(None, [[0, 0, 0, 1]], rewards=[[0.5, 0.25, 0, 0]])
    log_probs = tx.choice_log_probs(tx.WinStayLoseShift(0.8, 0.6), episodes)
    assert_allclose(np.exp(log_probs[0]), [0.5, 0.6, 0.5, 0.6])


def test_the_telic_update_is_the_gradient_of_the_projection():
    logits, wins, pulls = jnp.array([[[0.3, -1, 0.5]], [[1.0, 0, 2]], [[4.0, 1, 2]]])
    odds = (0.5 * wins[0] + jnp.array([0, 1, 0]) + 1) / (0.5 * pulls[0] + jnp.array([0, 1, 0]) + 2)

    def distance(logits):
        outcomes = jax.nn.softmax(logits)[:, None] * jnp.stack([odds, 1 - odds], 1)
        return tx.telic_distance(
            tx.FiniteExperiences(jnp.log(outcomes).ravel(), [1, 0] * 3), tx.TelicState(0.9, 0.9)
        )

    updated = tx.TelicLearner(0.7, 0.9, 0.5).update((logits, wins, pulls), 0, 1, 1.0)[0]
    assert_allclose(updated[0], logits[0] - 0.7 * jax.jit(jax.grad(distance))(logits[0]), atol=1e-7)


def test_fits_match_scipy(played):
    fit = tx.fit_model(tx.QLearner(), as_episodes(played), key=KEY)
    assert fit.converged.all()
    for who in (0, 1):
        best = scipy.optimize.minimize(
            lambda x, rows: -q_log_probs(*x, played, rows).sum(),
            [0.3, 3],
            [who, who + 2],
            bounds=[(0, 1), (0, 50)],
        )
        assert_allclose(fit.log_likelihood[who], -best.fun, rtol=1e-5)
        assert_allclose([fit.model.learning_rate[who], fit.model.inverse_temperature[who]], best.x, rtol=5e-3)
        assert_allclose(fit.bic[who], 2 * best.fun + 2 * np.log(np.sum(played[1][who::2] >= 0)), rtol=1e-5)


def test_the_fit_has_the_derivative_of_finite_differences(played):
    @jax.jit
    def fitted(rate):
        model, episodes = tx.QLearner(rate), as_episodes(played)
        fit = tx.fit_model(model, episodes, key=KEY, fixed=["learning_rate"], n_starts=1, n_actions=3)
        return fit.model.inverse_temperature.sum() + fit.log_likelihood.sum()

    both = jax.jit(jax.value_and_grad(fitted))
    assert_allclose(both(0.4)[1], (both(0.401)[0] - both(0.399)[0]) / 0.002, rtol=1e-4)


def test_an_own_model_with_folds_bounds_and_an_absent_subject():
    actions = [[1, 0, 0, 0, 1, 1, 1, 0], [1] * 8, [None]]
    episodes = tx.Episodes.from_lists(None, actions, rewards=actions, subject=["a", "b", "c"])
    comparison = tx.compare_models(episodes, {"biased": Biased()}, key=KEY, folds=2)
    table = comparison.table()
    assert table["status"].tolist() == ["converged", "converged", "too_few_samples"]
    assert_allclose(table["chance"], [0.5, 0.9, np.nan], atol=1e-7)
    held_out = [2 * (np.log(0.75) + 3 * np.log(0.25)), 8 * np.log(0.9), 0]
    assert_allclose(table["held_out_log_likelihood"], held_out, atol=1e-6)
    assert comparison.summary().loc["biased", ["best_for", "not_converged"]].tolist() == [2, 1]


def test_the_starts_are_the_best_of_each_basin_and_not_the_best_of_all():
    def loss(x):
        return jnp.where(x[0] > 21.5, jnp.nan, jnp.minimum((x[0] - 5) ** 2 / 100, 0.5 + (x[0] - 19) ** 2))

    starts = fitting._starts(loss, jnp.array([*range(22), 30, 40.0])[:, None])
    assert starts[:2, 0].tolist() == [5, 19] and starts.max() < 21.5


def test_traced_episodes_and_the_step_limit():
    episodes = tx.Episodes.from_lists(
        None, [[1, 1], [0], [0, 1]], rewards=[[0, 0], [0], [0, 0]], subject=[0, 1, 0]
    )
    fit = eqx.filter_jit(
        lambda episodes, steps: tx.fit_model(Biased(), episodes, key=KEY, n_actions=2, max_steps=steps)
    )
    assert_allclose(fit(episodes, jnp.array(100)).parameters["chance"], [0.75, 0.1], atol=1e-7)
    assert fit(episodes, jnp.array(1)).status[0] == tx.Status.STEP_LIMIT


@pytest.mark.parametrize(
    ("learner", "low", "high"),
    [
        (tx.TelicLearner, [0.5, 0.65, 0], [3, 1, 0.3]),
        (tx.QLearner, [0.2, 2], [0.9, 8]),
    ],
)
@pytest.mark.long
def test_parameters_are_recovered(learner, low, high):
    random = np.random.default_rng(0)
    subjects, blocks = 16, 80
    truth = learner(*random.uniform(low, high, (subjects, len(low))).T)
    design = tx.Episodes(
        None, np.zeros((subjects * blocks, 40), int), subject=np.arange(subjects).repeat(blocks)
    )
    with jax.enable_x64(False):
        truth = jax.tree.map(lambda x: jnp.asarray(np.asarray(x, np.float32)), truth)
        episodes = tx.simulate_choices(truth, random.random((len(design), 3)), design, key=KEY)
        fit = tx.fit_model(learner(), episodes, key=KEY, n_starts=2)
        recovery = tx.Recovery({name: getattr(truth, name) for name in truth.bounds}, fit)
        assert fit.converged.all()
        assert min(recovery.correlations.values()) >= 0.9


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (tx.QLearner, {}, "instance of AbstractLearner"),
        (tx.QLearner(2.0), {}, "learning_rate must be between"),
        (tx.QLearner(), {"fixed": ["rate"]}, "fixed names 'rate'"),
        (tx.QLearner(), {"folds": 1}, "folds"),
        (tx.QLearner(), {"n_actions": 2}, "beyond n_actions"),
        (Biased(), {}, r"Biased.logits must have shape \[3\]"),
    ],
)
def test_bad_requests_are_refused(played, model, options, message):
    with pytest.raises(ValueError, match=message):
        tx.fit_model(model, as_episodes(played), key=KEY, **options)
