import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.stats import norm

import telicjax as tx

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
LOGITS, OTHERS = RNG.normal(size=(2, 4, 3))
TRANSITIONS, FEATURES = RNG.dirichlet(np.ones(4), (4, 3)), RNG.normal(size=(4, 3, 2))
LEGAL = np.arange(12).reshape(4, 3) != 1


def world(transitions=TRANSITIONS):
    return tx.Environment.from_dense(transitions, [0.6, 0, 0.4, 0], done=np.arange(4) == 3, legal=LEGAL)


def walk():
    return tx.Simulator(lambda key: jnp.zeros(()), lambda key, x, move: (x + move.sum(), False))


def position(episode):
    return episode.states[-1]


def within_errors(estimates, truth, slack=0.0):
    """Whether the mean over independent batches is within five of its standard errors of the truth."""
    estimates = np.asarray(estimates, float)
    error = estimates.std(0) / np.sqrt(len(estimates))
    return np.all(np.abs(estimates.mean(0) - np.asarray(truth)) <= 5 * error + slack)


def test_rollouts_follow_the_policy_and_the_environment_and_become_episodes():
    policy, env = tx.TabularPolicy(LOGITS), world()
    rollouts = jax.tree.map(np.asarray, tx.rollout(policy, env, 6, key=KEY, n_samples=20_000))
    states, actions, mask = rollouts.states, rollouts.actions, rollouts.mask
    counts = np.zeros((4, 3, 4))
    np.add.at(counts, (states[:, :-1][mask], actions[mask], states[:, 1:][mask]), 1)
    log_probs = np.asarray(policy.log_probs_within(env.legal))
    expected = counts.sum((1, 2), keepdims=True) * np.exp(log_probs)[..., None] * TRANSITIONS
    assert np.all(np.abs(counts - expected) <= 4 * np.sqrt(expected))
    assert set(states[:, 0]) == {0, 2} and np.mean(states[:, 0] == 0) == pytest.approx(0.6, abs=0.02)
    np.testing.assert_array_equal(mask, states[:, :-1] != 3)
    np.testing.assert_array_equal(rollouts.done, states[:, -1] == 3)
    np.testing.assert_allclose(
        rollouts.log_probs, np.where(mask, log_probs[states[:, :-1], actions], 0).sum(1)
    )
    episodes = rollouts.to_episodes()
    np.testing.assert_array_equal(np.asarray(episodes.mask)[:, :-1], mask)
    np.testing.assert_array_equal(np.sum(np.asarray(episodes.states) >= 0, 1), mask.sum(1) + 1)


def test_distances_errors_gradients_and_divergences_agree_with_the_exact_ones():
    state = tx.TelicState([0.7, -np.inf], [np.inf, -0.8])

    def outputs(kind):
        def distance(logits, transitions):
            experiences = kind(tx.TabularPolicy(logits), world(transitions), FEATURES, 5)
            result = tx.project(experiences, state)
            return result.distance, (result, experiences)

        (_, (result, own)), gradient = jax.value_and_grad(distance, (0, 1), has_aux=True)(LOGITS, TRANSITIONS)
        own, result = jax.lax.stop_gradient((own, result))
        other = kind(tx.TabularPolicy(OTHERS), own.env, FEATURES, 5)
        return result, (
            result.distance,
            *gradient,
            own.divergence(other),
            result.experiences.divergence(other),
        )

    def sampled(key):
        return outputs(lambda *model: tx.SampledExperiences(*model, key=key, n_samples=2000))

    _, truths = jax.jit(lambda: outputs(tx.MarkovExperiences))()
    result, estimates = jax.jit(jax.vmap(sampled))(jax.random.split(KEY, 100))
    assert result.converged.all() and truths[0] > 0.1
    assert all(within_errors(found, truth, 1e-3) for found, truth in zip(estimates, truths, strict=True))
    assert np.std((result.distance - truths[0]) / result.standard_error) == pytest.approx(1, abs=0.25)


@pytest.mark.long
def test_a_gaussian_walk_has_the_closed_form_distance_and_curvature_in_float32():
    """A mean of 2 after four steps is `(2 - 4 μ)² / 8` nats away."""

    def distance(mean, key):
        experiences = tx.SampledExperiences(tx.GaussianPolicy(mean), walk(), position, 4, key=key)
        return tx.telic_distance(experiences, tx.TelicState(2.0))

    def derivatives(key):
        return jax.jvp(lambda mean: jax.value_and_grad(distance)(mean, key), (0.1,), (1.0,))

    with jax.enable_x64(False):
        (values, slopes), (_, curvatures) = jax.jit(jax.vmap(derivatives))(jax.random.split(KEY, 30))
    assert values.dtype == np.float32
    assert within_errors(values, 0.32) and within_errors(slopes, -1.6) and within_errors(curvatures, 4.0)


@pytest.mark.long
def test_too_few_samples_are_reported_and_a_proposal_cures_them():
    """Four steps end beyond 10 with probability 3e-7."""

    def project(edge, proposal, key):
        beyond = eqx.Partial(lambda edge, episode: position(episode) > edge, edge)
        sampled = tx.SampledExperiences(tx.GaussianPolicy(), walk(), beyond, 4, key=key, proposal=proposal)
        return tx.project(sampled, tx.TelicState(0.01))

    @jax.jit
    def batches(edge, mean):
        results = jax.vmap(lambda key: project(edge, tx.GaussianPolicy(mean), key))(jax.random.split(KEY, 50))
        return eqx.tree_at(lambda r: r.experiences, results, None)

    unseen, scarce, cured = batches(10.0, 0.0), batches(6.0, 0.0), batches(10.0, 2.5)
    assert np.all(unseen.status == tx.Status.TOO_FEW_SAMPLES) and np.all(unseen.effective_samples == 0)
    assert np.all(scarce.status == tx.Status.TOO_FEW_SAMPLES) and 1 < np.median(scarce.effective_samples) < 10
    truth = 0.01 * np.log(0.01 / norm.sf(5)) + 0.99 * np.log(0.99 / norm.cdf(5))
    assert cured.converged.all() and within_errors(cured.distance, truth, 1e-5)
    assert np.std((cured.distance - truth) / cured.standard_error) < 1.3


@pytest.mark.long
def test_an_adapted_proposal_reaches_a_target_that_no_sample_meets():
    """A mean of 10 after four steps is 12.5 nats away."""
    task = tx.GaussianPolicy(), walk(), position, 4
    adapted = tx.adapt_proposal(
        *task, tx.TelicState(10.0), optax.adam(0.05), key=KEY, steps=200, n_samples=1024
    )
    assert adapted.converged and adapted.effective_samples[0] == 0 and adapted.residual < 0.1
    assert float(adapted.proposal.mean) == pytest.approx(2.5, abs=0.2)
    assert float(adapted.proposal.scale) == pytest.approx(1.0, abs=0.2)


@pytest.mark.long
def test_an_mlp_learns_a_rare_sequence_from_rollouts_in_float32():
    with jax.enable_x64(False):
        env = tx.GridWorld.from_text("S......").environment
        automaton = tx.Automaton(tx.reach(3).then(tx.reach(6).within(4)).then(tx.reach(2).within(5)), env)
        policy = tx.AutomatonPolicy(tx.MLPPolicy((automaton.n_states, 7), 4, key=KEY), automaton)
        task = env, automaton, 16
        learned = tx.learn_from_rollouts(
            policy, *task, tx.TelicState(0.9), optax.adam(0.01), key=KEY, steps=300
        )
        chance = eqx.filter_jit(lambda policy: jnp.exp(tx.TemporalExperiences(policy, *task).log_probability))
        assert chance(policy) < 1e-4 and chance(learned.policy) > 0.8
    assert learned.converged and np.isnan(learned.distances[0]) and learned.distances[-1] <= 1e-5


def test_a_recurrent_policy_is_scored_as_it_acted_and_reweighting_is_smooth():
    policy = jax.jit(lambda: tx.RecurrentPolicy(4, 3, key=KEY, width=4))()
    direction = jax.tree.map(lambda leaf: np.random.default_rng(1).normal(size=leaf.shape), policy)
    sampled = tx.SampledExperiences(policy, world(), FEATURES, 5, key=KEY, n_samples=64)
    assert np.all(LEGAL[sampled.rollouts.states[:, :-1], sampled.rollouts.actions])

    @jax.jit
    def along(step):
        def moved(step):
            return sampled.reweighted(
                jax.tree.map(lambda leaf, d: leaf + step * d, policy, direction)
            ).log_weights

        return jax.jvp(moved, (step,), (1.0,))

    np.testing.assert_allclose(along(0.0)[0], 0, atol=1e-12)
    np.testing.assert_allclose(along(0.0)[1], (along(1e-6)[0] - along(-1e-6)[0]) / 2e-6, atol=1e-6)


@pytest.mark.long
def test_a_policy_conditioned_on_its_telic_state_learns_to_stop_at_two_wins():
    """Only a policy that counts its wins can get exactly two of them from a sure arm and an empty one."""
    env = tx.Environment.from_dense(np.ones((1, 2, 1)), [1.0])
    bins = tx.Representation([tx.TelicState(2.0, 2.0), tx.TelicState(3.0)])
    policy = tx.TelicStatePolicy(
        tx.TabularPolicy.uniform(3, 1, 2), bins, lambda state, action, arrival: action
    )
    task = env, lambda episode: episode.actions.sum() == 2, 8, tx.TelicState(0.95)
    learned = tx.learn_from_rollouts(policy, *task, optax.adam(0.1), key=KEY, steps=200)
    winning = learned.policy.policy.probs[:, 0, 1]
    assert learned.converged and winning[0] < 0.05 and winning[-1] > 0.4
    assert eqx.tree_equal(learned.policy.representation, bins)


def test_goals_in_a_simulator_end_with_the_episode():
    env = tx.Simulator(lambda key: jnp.int32(0), lambda key, x, action: (x + 2 * action - 1, x + action == 0))
    goals = [tx.reach(lambda x: x == 2).then(tx.reach(lambda x: x == 1).within(1)), tx.avoid(lambda x: x < 0)]
    sampled = tx.SampledExperiences(lambda x: jnp.zeros(2), env, goals, 3, key=KEY, n_samples=20_000)
    np.testing.assert_allclose(np.asarray(sampled.features).mean(0), [1 / 8, 3 / 8], atol=0.015)


def test_many_actions_are_drawn_in_proportion_and_never_at_probability_zero():
    probs = np.where(np.arange(40) % 3, 0, np.arange(40.0)) / 273
    choice = tx.Categorical(jnp.log(probs))
    counts = np.bincount(
        jax.jit(lambda: jax.vmap(choice.sample)(jax.random.split(KEY, 20_000)))(), minlength=40
    )
    assert np.all(np.abs(counts - 20_000 * probs) <= 4 * np.sqrt(20_000 * probs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy": tx.TabularPolicy.uniform(4, 2)}, "policy"),
        ({"policy": tx.GaussianPolicy()}, "numbered actions"),
        ({"policy": lambda state: jnp.full(3, jnp.nan)}, "NaN"),
        ({"features": np.ones((5, 1))}, "features"),
        ({"features": lambda episode: jnp.ones((2, 2))}, "features"),
        ({"horizon": 0}, "horizon"),
        ({"n_samples": 10**9}, "limit"),
        ({"env": walk(), "features": tx.reach(1)}, "function"),
        ({"env": walk(), "features": position}, "table"),
        ({"env": tx.Simulator(lambda k: 0, lambda k, s, a: s), "features": position}, "done"),
    ],
)
def test_bad_input_is_refused(change, message):
    given = {"policy": tx.TabularPolicy(LOGITS), "env": world(), "features": FEATURES, "horizon": 2}
    with pytest.raises(ValueError, match=message):
        tx.SampledExperiences(**given | {"key": KEY, "n_samples": 4} | change)


def test_a_derivative_that_samples_cannot_give_is_refused():
    def final(drift):
        env = tx.Simulator(lambda key: jnp.zeros(()), lambda key, x, move: (x + move + drift, False))
        return tx.rollout(tx.GaussianPolicy(), env, 2, key=KEY).states.sum()

    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(final)(0.0)
