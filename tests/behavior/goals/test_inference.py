import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from scipy.special import log_softmax, logsumexp

import telicjax as tx

RANDOM = np.random.default_rng(0)
DENSE = RANDOM.dirichlet(np.full(6, 0.3), (6, 3))
DONE = np.arange(6) == 5
LEGAL = np.arange(18).reshape(6, 3) % 7 != 0
FEATURES = RANDOM.normal(size=(6, 2))
STATES = RANDOM.integers(0, 5, (8, 25))
ACTIONS = np.where(LEGAL[STATES, STATES % 3] & (RANDOM.random(STATES.shape) < 0.6), STATES % 3, 0)
ACTIONS = np.where(LEGAL[STATES, ACTIONS], ACTIONS, 2 - STATES // 4)


def environment(done=DONE):
    return tx.Environment.from_dense(DENSE, np.full(6, 1 / 6), done=done, legal=LEGAL)


def iterated_log_policy(rewards, discount=0.8):
    values, log_default = np.zeros(6), log_softmax(np.where(LEGAL, 0, -np.inf), 1)
    for _ in range(130):
        logits = log_default + discount * DENSE @ (rewards + np.where(DONE, 0, values))
        values = logsumexp(logits, 1)
    return log_softmax(logits, 1)


def test_the_policy_matches_soft_value_iteration(dtype):
    policy = tx.goal_policy(FEATURES[:, 0], environment(), discount=0.8)
    assert_allclose(policy.probs, np.exp(iterated_log_policy(FEATURES[:, 0])), atol=1e-6)


@pytest.mark.parametrize("by_move", [False, True])
def test_the_fit_is_the_minimum_of_the_stated_loss(by_move):
    def log_likelihood(weights):
        log_policy = iterated_log_policy(FEATURES @ weights)
        if by_move:
            return np.log(
                np.einsum("sa,sat->st", np.exp(log_policy), DENSE)[STATES[:, :-1], STATES[:, 1:]]
            ).mean()
        return log_policy[STATES, ACTIONS].mean()

    best = scipy.optimize.minimize(lambda w: 1e-3 * w @ w - log_likelihood(w), np.zeros(2), tol=1e-7)
    episodes = tx.Episodes(STATES, None if by_move else ACTIONS)
    fit = tx.infer_goal(episodes, environment(), FEATURES, discount=0.8)
    assert fit.converged
    assert_allclose(fit.weights, best.x, atol=1e-4)
    assert_allclose(fit.log_likelihood_per_step, log_likelihood(np.asarray(fit.weights)))
    assert_allclose(fit.log_likelihood, tx.policy_log_probs(fit.policy, episodes, environment()).sum())


@jax.enable_x64(False)
def test_units_and_offsets_of_features_do_not_matter_in_float32():
    episodes, env, scale = tx.Episodes(STATES, ACTIONS), environment(None), np.array([1e-4, 1e5])
    plain, scaled, offset = (
        tx.infer_goal(episodes, env, features, discount=0.8, regularization=0)
        for features in (FEATURES, FEATURES * scale, FEATURES + 1e4)
    )
    assert plain.converged and scaled.converged and offset.converged and plain.weights.dtype == np.float32
    assert_allclose(np.asarray(scaled.weights) * scale, plain.weights, atol=2e-3)
    assert_allclose(offset.weights, plain.weights, atol=5e-3)


@pytest.mark.long
def test_gradients_match_finite_differences_and_a_bad_lane_stays_alone():
    episodes, env = tx.Episodes(STATES, ACTIONS), environment()

    def total(x):
        features = jnp.asarray(FEATURES).at[1, 0].add(x[0])
        fit = tx.infer_goal(episodes, env, features, discount=0.8 + x[1], regularization=0.01 + x[2])
        return fit.weights.sum() + fit.log_likelihood + fit.policy.probs[1, 1], fit.status

    points = np.concatenate([np.zeros((1, 3)), 1e-5 * np.eye(3), -1e-5 * np.eye(3), [[0, 1, 0]]])
    (values, status), gradients = jax.jit(jax.vmap(jax.value_and_grad(total, has_aux=True)))(points)
    assert status.tolist() == [0] * 7 + [tx.Status.INVALID_INPUT]
    assert_allclose(gradients[0], (values[1:4] - values[4:7]) / 2e-5, rtol=1e-3)
    assert np.isnan(gradients[-1]).all()


@pytest.fixture(scope="module")
def mazes():
    """Paths through three layouts of a 5 × 5 grid toward one goal."""
    with jax.enable_x64(False):
        free = np.ones((3, 5, 5), bool)
        free[1, 1:4, 2] = free[2, 2, 1:] = False
        layouts, places = tx.grid_layouts(free), np.argwhere(free[0]) / 2 - 1
        rewards = np.exp(-2 * np.sum((places - 0.5) ** 2, 1))
        logits = tx.goal_policy(rewards, layouts, discount=0.9).logits
        paths = [
            tx.rollout(tx.TabularPolicy(logits[i]), env, 10, key=jax.random.key(i), n_samples=500).states
            for i, env in enumerate(layouts)
        ]
        return (
            layouts,
            tx.Episodes(np.concatenate(paths), condition=np.arange(3).repeat(500)),
            places,
            rewards,
        )


def test_a_goal_shared_by_layouts_is_recovered_in_float32(mazes):
    layouts, episodes, _, rewards = mazes
    with jax.enable_x64(False):
        fit = tx.infer_goal(episodes, layouts, discount=0.9)
        assert fit.converged and fit.policy.logits.shape == (3, 25, 4)
        assert np.corrcoef(fit.weights, rewards)[0, 1] > 0.95
        assert tx.infer_goal(episodes, layouts, discount=0.9, max_steps=2).status == tx.Status.STEP_LIMIT


def test_a_network_recovers_a_goal_that_is_not_linear_in_its_inputs(mazes):
    layouts, episodes, places, rewards = mazes
    with jax.enable_x64(False):
        network = eqx.nn.MLP(2, 4, 8, 1, activation=jnp.tanh, key=jax.random.key(0))
        fit = tx.infer_goal(episodes, layouts, places, discount=0.9, network=network, regularization=1e-4)
        assert fit.converged
        assert np.corrcoef(fit.rewards, rewards)[0, 1] > 0.95


@pytest.mark.parametrize(
    ("states", "actions", "options", "message"),
    [
        ([[1]], [[0]], {"discount": 1}, "discount"),
        ([[1]], [[0]], {"features": FEATURES[:5]}, "features must have shape"),
        ([[1]], [[0]], {"features": FEATURES * np.nan}, "features holds NaN"),
        ([[1]], [[0]], {"regularization": -1}, "regularization"),
        ([[1, 6]], [[0, 0]], {}, "step 1, state 6, action 0: env has only 6 states"),
        ([[0]], [[0]], {}, "no such legal action"),
        ([[1]], [[3]], {}, "no such legal action"),
        ([[]], [[]], {}, "no step"),
    ],
)
def test_bad_requests_are_refused(states, actions, options, message):
    options = {"features": FEATURES, "discount": 0.8} | options
    with pytest.raises(ValueError, match=message):
        tx.infer_goal(tx.Episodes.from_lists(states, actions), environment(), **options)


def test_a_vast_penalty_in_one_state_leaves_the_others_exact(dtype):
    rewards, line = np.array([-1e7, 0, 1, 0.3, 0, 0.5]), tx.grid_layouts(np.ones((1, 1, 6)))[0]
    far, near = (tx.goal_policy(np.maximum(rewards, least), line, discount=0.9) for least in (-1e7, -50))
    assert_allclose(far.probs, near.probs, atol=1e-5)


def test_a_network_reads_todays_values():
    gain, episodes = np.ones(2), tx.Episodes(STATES, ACTIONS)

    def network(row):
        return gain * row

    def weights():
        return tx.infer_goal(
            episodes, environment(), FEATURES, discount=0.8, regularization=0, network=network
        ).weights

    before = weights()
    gain *= 2
    assert_allclose(weights(), before / 2, rtol=1e-5)
