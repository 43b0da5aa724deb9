"""The sampled posterior against quadrature, and what it says of itself."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_expit, logit, softmax

import telicjax as tx
from telicjax.behavior.population import fitting
from telicjax.behavior.population.diagnostics import mixing

GRID = np.linspace(-14, 14, 1401)
GROUPS = [*"aaaabbbb"]


def by_quadrature(log_likelihood, side, centre):
    """Posterior means and SDs of the typical logit, the groups' difference and the spread, and each subject's
    distribution on the grid, under the default prior."""
    axes = (centre + np.linspace(-6, 6, 97), np.linspace(-5, 5, 41), np.arange(0.05, 4.5, 0.1))
    typical, difference, spread = np.meshgrid(*axes, indexing="ij", sparse=True)
    likelihood = np.exp(log_likelihood - log_likelihood.max(1, keepdims=True))
    means = centre + np.arange(-68, 69) / 8
    kernel = softmax(-(((GRID - means[:, None, None]) / axes[2][:, None]) ** 2) / 2, axis=-1)
    evidence = kernel @ likelihood.T + 1e-300
    places = [np.rint((typical + s * difference - means[0]) * 8).astype(int)[..., 0] for s in side]
    log_prior = -(((typical - centre) / 1.5) ** 2 + difference**2 + spread**2) / 2
    weights = softmax(log_prior + sum(np.log(evidence[at, :, s]) for s, at in enumerate(places)))
    first = np.array([np.sum(weights * x) for x in (typical, difference, spread)])
    second = np.array([np.sum(weights * x**2) for x in (typical, difference, spread)])
    subjects = []
    for s, at in enumerate(places):
        pooled = np.zeros(evidence.shape[:2])
        np.add.at(pooled, at, weights)
        subjects.append(np.tensordot(pooled / evidence[..., s], kernel, 2) * likelihood[s])
    return first, np.sqrt(second - first**2), np.array(subjects)


def q_learning_scores(episodes, rates, beta):
    total = np.zeros((len(episodes), len(rates)))
    for own, actions, rewards in zip(
        total, *map(np.asarray, (episodes.actions, episodes.rewards)), strict=True
    ):
        values = np.full((2, len(rates)), 0.5)
        for action, reward in zip(actions, rewards, strict=True):
            own += log_expit(beta * (values[action] - values[1 - action]))
            values[action] += rates * (reward - values[action])
    return total


def fit_two_groups(**options):
    truth, key = tx.QLearner([0.1] * 4 + [0.8] * 4, 8.0), jax.random.key(0)
    episodes = tx.simulate_choices(truth, [0.7, 0.3], 60, key=key)
    return episodes, tx.fit_population(
        truth, episodes, key=key, groups=GROUPS, fixed="inverse_temperature", **options
    )


def check_two_groups(episodes, fit):
    scores = q_learning_scores(episodes, expit(GRID), 8.0)
    means, sds, subjects = by_quadrature(scores, np.repeat([-0.5, 0.5], 4), logit(0.3))
    found = fit.posterior["posterior"]
    names = ("typical", "logit_effect", "spread")
    draws = np.stack([found[f"learning_rate_{name}"].values.ravel() for name in names])
    draws[0] = logit(draws[0])
    assert fit.converged and not fit.unidentified
    assert np.all(np.abs(draws.mean(1) - means) < 0.15 * sds)
    np.testing.assert_allclose(draws.std(1), sds, rtol=0.12)
    np.testing.assert_allclose(fit.model.learning_rate, subjects @ expit(GRID), atol=0.02)


def test_the_posterior_is_that_of_quadrature_and_opens_in_arviz(dtype):
    episodes, fit = fit_two_groups(draws=300)
    check_two_groups(episodes, fit)
    assert fit.model.learning_rate.dtype == dtype and fit.model.inverse_temperature == 8

    summary = az.summary(fit.posterior, round_to="none")
    assert summary["r_hat"].max() == pytest.approx(float(fit.r_hat), abs=1e-3)
    assert summary["ess_bulk"].min() >= 400 and not fit.posterior["sample_stats"]["diverging"].any()
    effect, cells = fit.effects(0.9).iloc[0], fit.population().set_index("among")["mean"]
    assert effect["mean"] == pytest.approx(cells["group = b"] - cells["group = a"])
    assert effect["lower"] == pytest.approx(
        float(fit.posterior["posterior"]["learning_rate_effect"].quantile(0.05))
    )
    np.testing.assert_allclose(fit.subjects()["mean"], fit.parameters["learning_rate"], rtol=1e-6)
    assert "learning_rate by group, b - a" in repr(fit) and len(repr(fit).splitlines()) < 8


@pytest.mark.long
def test_chains_in_one_batch_give_the_same_posterior():
    check_two_groups(*fit_two_groups(vectorize=True))


@pytest.mark.long
def test_too_few_draws_are_not_converged_and_a_key_repeats(dtype):
    fit, again = (fit_two_groups(draws=50, max_draws=50)[1] for _ in range(2))
    assert (
        fit.status == tx.Status.STEP_LIMIT
        and "mix worst" in repr(fit)
        and "typical learning" not in repr(fit)
    )
    np.testing.assert_array_equal(fit.model.learning_rate, again.model.learning_rate)


@pytest.mark.long
def test_a_divergence_brings_smaller_steps_and_if_it_stays_is_reported(dtype, monkeypatch):
    said = []
    episodes, fit = fit_two_groups(target_accept=0.02, progress=said.append)
    assert said[-1].endswith(("0.95", "0.99"))
    check_two_groups(episodes, fit)
    monkeypatch.setattr(fitting, "_ACCEPTS", ())
    fit = fit_two_groups(target_accept=0.02, draws=100)[1]
    assert fit.status == tx.Status.NO_PROGRESS and fit.divergences > 0


class Biased(tx.AbstractLearner):
    def initial(self, n_states, n_actions):
        return ()

    def update(self, memory, state, action, reward):
        return ()


def biased_episodes(odds, trials):
    actions = np.random.default_rng(0).random((len(odds), trials)) < expit(odds)[:, None]
    return tx.Episodes(None, actions * 1, rewards=np.ones(actions.shape), subject=np.arange(len(odds)))


@pytest.mark.long
def test_subjects_cross_between_peaks_that_nuts_alone_cannot(dtype):
    class Even(Biased):
        lean: float = tx.parameter(0.0, -3, 3)

        def logits(self, memory, state):
            return jnp.stack([0.0, self.lean**2])

    episodes, leans = biased_episodes(np.linspace(0.8, 1.6, 8), 200), 6 * expit(GRID) - 3
    fit = tx.fit_population(Even(), episodes, key=jax.random.key(0), priors=tx.Prior(scale=0.05))
    draws = fit.posterior["posterior"]["lean"].values
    ones = np.sum(episodes.actions, 1)[:, None]
    assert fit.converged
    np.testing.assert_allclose(np.mean(draws > 0, (0, 1)), 0.5, atol=0.08)
    best = np.abs(
        leans[
            np.argmax(ones * log_expit(leans[None] ** 2) + (200 - ones) * log_expit(-(leans[None] ** 2)), 1)
        ]
    )
    np.testing.assert_allclose(np.abs(draws).mean((0, 1)), best, atol=0.05)


@pytest.mark.long
def test_parameters_that_the_data_cannot_identify_are_named(dtype):
    class Redundant(Biased):
        one: float = tx.parameter(0.0, -4, 4)
        other: float = tx.parameter(0.0, -4, 4)
        idle: float = tx.parameter(0.5, 0, 1)

        def logits(self, memory, state):
            return jnp.stack([0.0, self.one + self.other])

    priors = {"idle": tx.Prior(median=0.2, scale=0.5, spread=0.3)}
    episodes = biased_episodes(np.linspace(-1, 2, 16), 60)
    fit = tx.fit_population(Redundant(), episodes, key=jax.random.key(0), priors=priors, groups=GROUPS * 2)
    assert fit.unidentified == ("one", "other", "idle") and not fit.effects()["identified"].iloc[-1]
    assert "identify one: it trades off against other" in fit.notes[0] and "identify idle" in repr(fit)
    found = fit.posterior["posterior"]
    typical = logit(found["idle_typical"].values)
    expected = [logit(0.2), 0.5, 0.3 * np.sqrt(2 / np.pi), 1]
    seen = [typical.mean(), typical.std(), found["idle_spread"].mean(), found["idle_logit_effect"].std()]
    np.testing.assert_allclose(seen, expected, rtol=0.08)


@pytest.mark.long
def test_a_likelihood_that_is_never_finite_is_named(dtype):
    class Certain(Biased):
        lean: float = tx.parameter(0.0, -3, 3)

        def logits(self, memory, state):
            return jnp.stack([self.lean, -jnp.inf])

    with pytest.raises(ValueError, match="likelihood for subject 1 is not finite"):
        tx.fit_population(Certain(), biased_episodes(np.array([-50, 0]), 20), key=jax.random.key(0))


@pytest.mark.parametrize("memory", [-0.5, 0.0, 0.9])
def test_diagnostics_are_those_of_arviz(memory):
    draws = np.random.default_rng(0).standard_t(3, (4, 500, 6))
    for t in range(1, 500):
        draws[:, t] += memory * draws[:, t - 1]
    draws[0, :, 1] += 1
    draws[0, :, 2] *= 3
    ours, axes = mixing(draws), {"chain_axis": 0, "draw_axis": 1}
    np.testing.assert_allclose(ours.r_hat, az.rhat(draws, **axes), atol=1e-4)
    np.testing.assert_allclose(ours.ess_bulk[3:], az.ess(draws, **axes)[3:], rtol=0.2)
    tails = az.ess(draws, method="tail", prob=(0.05, 0.95), **axes)
    np.testing.assert_allclose(ours.ess_tail[3:], tails[3:], rtol=0.2)
    draws[1, :, 0] = 0.1
    assert mixing(draws).r_hat[0] == np.inf
