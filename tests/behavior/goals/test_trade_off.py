import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import telicjax as tx

GOALS = np.array([0, 7, 18])
AIMS = np.arange(500) % 3


def single_choices(states, actions):
    return tx.Episodes(states.reshape(-1, 1), actions.reshape(-1, 1))


def play(tasks, beta, alpha, lapse):
    random = np.random.default_rng(0)
    states = random.integers(0, tasks.environment.n_states, (len(AIMS), 20))
    probs = np.asarray(tx.relevant_information(tasks, beta=beta, alpha=alpha).policy.probs)
    edges = np.cumsum((1 - lapse) * probs + lapse / 4, -1)[AIMS[:, None], states, :-1]
    return single_choices(states, np.sum(edges < random.random((*states.shape, 1)), -1))


@jax.enable_x64(False)
@pytest.mark.long
def test_beta_and_alpha_are_recovered():
    tasks = tx.TaskFamily.navigation(tx.GridWorld.rooms(1, 2, 3).environment, GOALS)
    for beta, alpha, lapse in [(0.2, 0.8, 0), (1, 0.3, 0.1), (0.5, 0.5, 0.2)]:
        episodes = play(tasks, beta, alpha, lapse)
        fit = tx.fit_trade_off(episodes, tasks, GOALS[AIMS.repeat(20)])
        assert fit.converged
        assert_allclose([fit.beta / beta, fit.alpha, fit.lapse], [1, alpha, lapse], rtol=0.15, atol=0.02)
    with pytest.raises(ValueError, match=r"not among tasks\.goals"):
        tx.fit_trade_off(episodes, tasks, AIMS.repeat(20))


@pytest.mark.long
def test_the_fit_has_the_derivative_of_finite_differences():
    tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment)
    random = np.random.default_rng(0)
    states = random.integers(0, 3, (len(AIMS), 4))
    toward = np.where(states < AIMS[:, None], 1, 3)
    actions = np.where(random.random(states.shape) < 0.5, toward, random.integers(0, 4, states.shape))

    def fitted(alpha):
        fit = tx.fit_trade_off(
            single_choices(states, actions), tasks, AIMS.repeat(4), alpha=alpha, lapse=0.05
        )
        return fit.beta, fit.log_likelihood

    both = jax.jit(lambda alpha: jax.jvp(fitted, (alpha,), (1.0,)))
    (low, _), (_, slopes), (high, _) = np.array([both(alpha) for alpha in (0.499, 0.5, 0.501)])
    assert np.all(np.abs(slopes) > 0.01)
    assert_allclose(slopes, (high - low) / 0.002, rtol=2e-3)
