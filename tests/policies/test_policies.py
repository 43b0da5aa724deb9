import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx

KEY = jax.random.key(0)
# State 1 is a win.
BANDIT = tx.Environment.from_dense(np.tile([[0.2, 0.8], [0.7, 0.3], [0.5, 0.5]], (2, 1, 1)), [1, 0])
WINS, GAINS = np.array([[0.0], [1.0]]), np.array([2.0, 1.0, 5.0])


def wins(probs):
    return jnp.log(tx.TabularPolicy.from_probs(probs[None]).probs[0] @ GAINS)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_the_derivative_in_a_probability_of_zero_is_nan_and_the_others_are_right(derivative, dtype):
    probs = np.array([[0.25, 0.75, 0], [0.25, 0.5, 0.25]], dtype)
    expected = np.where(probs > 0, GAINS / (probs @ GAINS)[:, None] - 1, np.nan)
    np.testing.assert_allclose(jax.jit(jax.vmap(derivative(wins)))(probs), expected, rtol=1e-4)

    def second_row(theta):
        return tx.TabularPolicy.from_probs(jnp.array([[theta, 1 - theta, 0]])).probs[0, 1] ** 2

    assert derivative(second_row)(0.25) == pytest.approx(-1.5) and np.isnan(derivative(second_row)(0.0))
    assert derivative(derivative(second_row))(0.25) == pytest.approx(2)


def test_no_distance_has_a_silent_zero_derivative_at_a_probability_of_zero():
    def distance(theta):
        policy = tx.TabularPolicy.from_probs(jnp.tile(jnp.array([theta, 1 - theta, 0]), (2, 1)))
        return tx.telic_distance(tx.MarkovExperiences(policy, BANDIT, WINS, 1), tx.TelicState(0.9))

    slope = jax.jit(jax.grad(distance))
    assert np.isnan(slope(0.0)) and slope(0.4) == pytest.approx(0.5 * (0.1 - 0.9) / 0.5)


def test_samples_give_no_derivative_in_an_outcome_that_never_happens():
    @jax.jit
    @jax.grad
    def slope(slip):
        env = tx.GridWorld.from_text("S.", slip=slip).environment
        east = tx.TabularPolicy.from_probs(np.eye(4)[[1, 1]])
        return tx.SampledExperiences(east, env, WINS, 1, key=KEY).moments[0]

    assert np.isnan(slope(0.0)) and slope(0.5) == pytest.approx(-0.75, abs=0.05)


def test_sampling_sees_todays_simulator_policy_and_features_without_recompiling(caplog):
    def sample():
        env = tx.Simulator(
            lambda key: jnp.zeros(1) + start,
            lambda key, x, action: (x + moves[action], False),
            lambda x: x * gain,
        )
        sampled = tx.SampledExperiences(policy, env, features, 2, key=KEY, n_samples=4)
        return sampled, tx.rollout(lambda seen: policy(seen), env, 2, key=KEY, n_samples=4)

    def policy(observation):
        return 100.0 * (jnp.arange(2) == choice)

    def features(episode):
        return episode.observations[-1] + bonus

    start, moves, gain, choice, bonus = 1.0, jnp.array([1.0, 2.0]), 2.0, 0, np.zeros(1)
    old, _ = sample()
    start, moves, gain, choice, bonus[0] = 2.0, jnp.array([1.0, 5.0]), 3.0, 1, 0.5
    with jax.log_compiles():
        new, rollouts = sample()
    assert not [line for line in caplog.messages if line.startswith("Compiling")]
    assert np.all(old.features == 6) and np.all(new.features == 36.5) and np.all(rollouts.states[:, -1] == 12)
    assert old.divergence(new) == pytest.approx(200)
    np.testing.assert_allclose(old.reweighted(policy).log_weights, -200)
    assert tx.tabulate(policy, 2).probs[0, 1] == 1


def test_the_functions_inside_modules_see_todays_values():
    class Remembering(tx.AbstractPolicy):
        def __call__(self, observation, memory=None):
            return tx.Categorical.from_logits(100.0 * (jnp.arange(3) == memory))

        def start(self, observation):
            return arm

    network = tx.MLPPolicy(3, 3, key=KEY, depth=0, encode=lambda state: 1e5 * (jnp.arange(3) == arm))
    network = jax.tree.map(lambda leaf: jnp.eye(3) if leaf.ndim == 2 else leaf, network)
    table = tx.TabularPolicy(100.0 * np.eye(3)[[[1, 1], [0, 0]]])
    counting = tx.TelicStatePolicy(table, tx.Representation([tx.TelicState(1.0)]), lambda *step: arm)
    walk = tx.Simulator(lambda key: 0, lambda key, x, action: (x + 1, False))
    goal = tx.reach(lambda x: x * arm > 0)
    for arm in (0, 1):
        for policy in (Remembering(), network, counting):
            assert np.all(tx.rollout(policy, BANDIT, 2, key=KEY, n_samples=4).actions[:, 1] == arm)
        assert np.all(
            tx.SampledExperiences(Remembering(), walk, goal, 1, key=KEY, n_samples=4).features == arm
        )


def test_a_policy_may_close_over_what_is_differentiated():
    def chance(logit):
        sampled = tx.SampledExperiences(lambda state: logit * jnp.eye(3)[0], BANDIT, WINS, 1, key=KEY)
        return sampled.moments[0]

    assert jax.jit(jax.grad(chance))(0.0) == pytest.approx((0.8 - 1.6 / 3) / 3, abs=0.015)


@pytest.mark.parametrize(
    ("policy", "space", "message"),
    [
        (lambda seen: jnp.zeros(2), None, "2 numbered actions, but the environment has 3"),
        (tx.RecurrentPolicy(2, 4, key=KEY), None, "4 numbered actions, but the environment has 3"),
        (tx.MLPPolicy(2, 3, key=KEY, gaussian=True), None, "numbered actions"),
        (lambda seen: jnp.zeros((1, 3)), None, "logits"),
        (lambda seen: jnp.zeros(4), 3, "4 numbered actions, but the environment has 3"),
        (tx.GaussianPolicy(), 3, r"continuous actions of shape \[\], but"),
        (lambda seen: jnp.zeros(2), (2,), "2 numbered actions, but the environment has continuous"),
        (tx.GaussianPolicy(np.zeros(3)), (2,), r"shape \[3\], but .* shape \[2\]"),
    ],
)
def test_a_policy_with_the_wrong_action_space_is_refused(policy, space, message):
    env = BANDIT if space is None else tx.Simulator(lambda key: 0, lambda k, x, a: (x, False), None, space)
    with pytest.raises(ValueError, match=message):
        tx.rollout(policy, env, 2, key=KEY)


def test_policies_that_share_episodes_must_share_an_action_space():
    env = tx.Simulator(lambda key: 0, lambda key, x, action: (x + action, False))
    task, other = (lambda seen: jnp.zeros(3), env, lambda e: e.states[-1], 1), lambda seen: jnp.zeros(2)
    with pytest.raises(ValueError, match="proposal has 2 numbered actions"):
        tx.SampledExperiences(*task, key=KEY, proposal=other)
    with pytest.raises(ValueError, match="policy has 2 numbered actions"):
        tx.SampledExperiences(*task, key=KEY, n_samples=4).reweighted(other)


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_episodes_from_an_rbg_key_do_not_depend_on_other_lanes(kind):
    env = tx.Simulator(jax.random.normal, lambda key, x, move: (x + move + jax.random.normal(key), False))
    ends = jax.vmap(lambda key: tx.rollout(tx.GaussianPolicy(), env, 1, key=key).states[:, -1])
    # These keys differ in one word each.
    keys = jax.random.wrap_key_data(np.eye(4, dtype=np.uint32), impl=kind)
    found = ends(keys)
    np.testing.assert_allclose(ends(keys[::-1])[::-1], found)
    np.testing.assert_allclose(np.cov(found), 3 * np.eye(4), atol=0.5)


def test_a_goal_conditioned_table_is_rolled_out_for_its_goal():
    tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("....", slip=0.2).environment)
    policy = tx.TabularPolicy(np.random.default_rng(0).normal(size=(4, 4, 4)) + np.array([0, 1, 0, 0]))
    assert isinstance(policy, tx.AbstractPolicy)
    np.testing.assert_allclose(policy((3, 1)).probs, policy.probs[3, 1])
    episodes = tx.rollout(policy, tasks, 400, key=jax.random.key(0), n_samples=4000, goal=3)
    assert episodes.done.all() and np.all(episodes.states[:, -1] == 3)
    error = episodes.lengths.std() / np.sqrt(4000)
    assert abs(episodes.lengths.mean() + tx.policy_values(policy, tasks)[3, :3].mean()) < 4 * error
    for env, goal, message in (
        (tasks, None, "goal must"),
        (tasks, 4, "goal must"),
        (tasks.environment, None, "for_goal"),
    ):
        with pytest.raises(ValueError, match=message):
            tx.rollout(policy, env, 2, key=jax.random.key(0), goal=goal)
