import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import telicjax as tx
from telicjax.telic.learning.actor_critic.collection import begin, collect
from telicjax.telic.learning.actor_critic.critic import assign_credit
from telicjax.telic.learning.actor_critic.readers import reader_of
from telicjax.telic.learning.setting import Setting

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def single_precision():
    with jax.enable_x64(False):
        yield


def lottery(odds, prize, otherwise=0.0):
    """A sure 0.6, a lottery, and an arm that the policy never pulls."""
    outcomes = np.array([[0, 1, 0, 0], [0, 0, odds, 1 - odds], [0, 0, 0, 1]])
    env = tx.Environment.from_dense(np.tile(outcomes, (4, 1, 1)), [1, 0, 0, 0])
    start = tx.TabularPolicy(np.tile([0, 0, -np.inf], (4, 1)))
    return start, env, np.array([[0], [0.6], [prize], [otherwise]]), 1


@pytest.mark.long
def test_each_lane_converges_only_inside_its_state_and_else_takes_the_sure_thing():
    def learn(lower, upper, key):
        return tx.learn_from_rollouts(*lottery(0.01, 30), tx.TelicState(lower, upper), key=key, steps=300)

    lower = np.array([0.56, 0.56, 0.56, 0.61, 5.0, 0.4, np.nan])
    upper = np.where(lower == 0.4, 0.4, np.inf)
    result = jax.vmap(learn)(lower, upper, jax.random.split(KEY, len(lower)))
    means = 0.3 + 0.3 * result.policy.probs[:, 0, 0]
    assert result.converged.tolist() == [True, True, True, False, False, True, False]
    assert np.all(means[:3] >= 0.56) and np.all(result.residual[:3] == 0) and np.all(means[3:5] > 0.595)
    assert result.status[4] == tx.Status.NO_PROGRESS and result.status[-1] == tx.Status.INVALID_INPUT
    assert np.all(result.test_steps[:3] >= 30_000) and np.all(
        result.env_steps[:6, -1] == 512 * result.steps[:6]
    )
    assert np.all(result.policy.logits[:6, :, 2] == -np.inf)
    unreachable = jax.tree.map(lambda leaf: leaf[4], result)
    assert "shortfall = [4.4" in repr(unreachable) and "out of reach" in " ".join(repr(unreachable).split())


def aiming(unit=1.0, origin=0.0):
    """One step's reward is minus the squared distance of the action from a mark, seen in some unit."""

    def reset(key):
        return {"mark": jax.random.normal(key, (1,)), "reward": jnp.zeros(())}

    def step(key, state, action):
        return reset(key) | {"reward": -jnp.sum((action - state["mark"]) ** 2)}, False

    env = tx.Simulator(reset, step, lambda state: origin + unit * state["mark"])
    policy = tx.MLPPolicy(1, 1, key=KEY, gaussian=True, width=8, depth=1)
    return policy, env, lambda episode: episode.rewards.sum(), 4, tx.TelicState(0.0)


def train(*task, **options):
    return tx.learn_from_rollouts(*task, key=KEY, steps=60, test_episodes=0, **options)


@pytest.mark.parametrize(("unit", "origin"), [(1.0, 0.0), (1e-3, 0.0), (1e3, 1e4)])
def test_the_returned_policy_takes_raw_observations_in_any_unit(unit, origin):
    learned = train(*aiming(unit, origin))
    choices = jax.vmap(learned.policy)(origin + unit * jnp.array([[-1.0], [1.0]]))
    np.testing.assert_allclose(choices.mean[:, 0], [-1, 1], atol=0.15)
    assert np.all(choices.scale < 0.3) and not learned.converged and learned.test_steps == 0


def test_stopping_and_resuming_from_a_file_changes_nothing(tmp_path, capsys):
    whole, seen = train(*aiming()), []

    def halfway(result):
        seen.append(int(result.steps))
        return result.steps == 30

    half = train(*aiming(), callback=halfway, progress_bar=True)
    assert seen == [10, 20, 30] and "30/60" in capsys.readouterr().err
    tx.save_policy(half.checkpoint, tmp_path / "half.npz")
    rest = train(
        *aiming(), resume=tx.load_policy(tmp_path / "half.npz", like=whole.checkpoint), callback=halfway
    )
    assert eqx.tree_equal(rest.policy, whole.policy)
    np.testing.assert_array_equal(rest.means[:30], whole.means[30:])
    np.testing.assert_array_equal(rest.env_steps[:30], whole.env_steps[30:])


def test_a_feature_that_is_nan_is_invalid_input():
    assert train(*aiming(origin=np.nan)).status == tx.Status.INVALID_INPUT


def test_rewards_sum_to_any_feature_of_an_episode():
    """The counter ends an episode at 3, and the last feature is undefined before the first step."""
    env = tx.Simulator(lambda key: 1.0, lambda key, x, action: (x + 1, x + 1 >= 3))

    def features(episode):
        steps = episode.mask.sum()
        return [episode.states[-1] ** 2, episode.done, steps, episode.states.max() / steps]

    setting = Setting.of(None, tx.GaussianPolicy(), env, features, 5, 4, None)
    task = [setting.actor], setting.world, reader_of(setting, features)
    segment = jax.jit(lambda: collect(*task, begin(*task, 4, KEY), 5, 4, KEY)[1])()
    assert segment.ended[:, 0].tolist() == [False, True, False, True]
    np.testing.assert_array_equal(segment.readings.values[:, 0], [[4, 0, 1, 2], [9, 1, 2, 1.5]] * 2)
    np.testing.assert_array_equal(segment.views.reading.values[::2, 0], [[1, 0, 0, 0]] * 3)


def test_advantages_stop_at_the_end_of_an_episode():
    values, rewards = jnp.array([1.0, 2, 3, 4]).reshape(4, 1, 1), jnp.ones((3, 1, 1))
    credit = assign_credit(values, rewards, jnp.array([[False], [True], [False]]), 0.5, 1.0)
    np.testing.assert_allclose(credit.targets.ravel(), [1.5, 1, 3])
    np.testing.assert_allclose(credit.advantages.ravel(), [0.5, -1, 0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "ppo"}, "method must be"),
        ({"method": "gradient"}, "needs an optimizer"),
        ({"optimizer": optax.adam(0.1), "nearest": True}, "nearest needs method"),
        ({"resume": tx.GaussianPolicy()}, "resume must be"),
        ({"callback": 1}, "callback must be"),
        ({"test_episodes": 3}, "test_episodes"),
        ({"progress": lambda episode: episode.states}, "one number per episode"),
        ({"state": tx.TelicState([0, 0])}, "bounds for 2 features"),
        ({"features": lambda episode: episode.rewards.sum()}, "named `reward`"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    given = dict(zip(["policy", "env", "features", "horizon"], lottery(0.5, 1), strict=True))
    with pytest.raises(ValueError, match=cause):
        tx.learn_from_rollouts(**{**given, "state": tx.TelicState(1.0), **options}, key=KEY, steps=1)


@pytest.mark.long
def test_a_rare_loss_outweighs_a_usual_gain():
    """The lottery pays 1 in most batches' every episode, and 0 on average."""
    learned = tx.learn_from_rollouts(*lottery(0.002, -499, 1), tx.TelicState(5.0), key=KEY, steps=1000)
    assert learned.policy.probs[0, 0] > 0.8 and not learned.converged


@pytest.mark.long
def test_the_nearest_policy_on_frozen_lake_is_near_the_causal_distance():
    """The distance is that of an occupancy program in CVXPY."""
    target, least = 0.1, 1.995345
    env, start = (
        tx.Environment.from_gymnasium(gymnasium.make("FrozenLake-v1")),
        tx.TabularPolicy.uniform(16, 4),
    )
    task = env, np.eye(16)[:, 15:], 30
    learned = tx.learn_from_rollouts(
        start, *task, tx.TelicState(target), key=KEY, steps=1000, n_samples=64, nearest=True
    )
    exact = tx.MarkovExperiences(learned.policy, *task)
    divergence = exact.divergence(tx.MarkovExperiences(start, *task))
    assert learned.converged and divergence == pytest.approx(least, rel=0.1)
    assert abs(learned.divergence - divergence) < 4 * learned.divergence_error


@pytest.mark.long
def test_the_nearest_gaussian_walk_shifts_every_step_alike_in_float64():
    """To end at 2 after 4 steps of unit variance costs `2² / (2 × 4)` nats."""
    with jax.enable_x64(True):
        walk = tx.Simulator(lambda key: jnp.zeros(()), lambda key, x, move: (x + move, False))
        task = tx.GaussianPolicy(), walk, lambda episode: episode.states[-1], 4, tx.TelicState(2.0)
        learned = tx.learn_from_rollouts(*task, key=KEY, steps=500, nearest=True)
    assert learned.converged and learned.divergence == pytest.approx(0.5, rel=0.1)


@pytest.mark.long
@pytest.mark.parametrize("optimizer", [None, optax.adamw(0.01)])
def test_a_recurrent_policy_recalls_a_cue(optimizer):
    def step(key, state, action):
        return (state[0], state[1] + 1), False

    def recalled(episode):
        return episode.actions[-1] == episode.states[0][0]

    def observe(state):
        return jnp.where(state[1] == 0, 2.0 * state[0] - 1, 0)

    env = tx.Simulator(lambda key: (jax.random.randint(key, (), 0, 2), 0), step, observe)
    task = tx.RecurrentPolicy(1, 2, key=KEY), env, recalled, 6, tx.TelicState(0.95), optimizer
    assert tx.learn_from_rollouts(*task, key=KEY, steps=200, method="actor-critic").converged


@pytest.mark.long
def test_a_rare_goal_is_found_and_an_impossible_one_is_reported():
    env = tx.GridWorld.from_text("S" + "." * 15 + "#.").environment
    start = tx.MLPPolicy(17, 4, key=KEY)
    found, walled = (
        tx.learn_from_rollouts(start, env, tx.reach(cell), 18, tx.TelicState(0.9), key=KEY, steps=100)
        for cell in (15, 16)
    )
    before, after = (
        tx.TemporalExperiences(p, env, tx.reach(15), 18).moments[0] for p in (start, found.policy)
    )
    assert before < 1e-6 and found.converged and after >= 0.9
    assert walled.status == tx.Status.TOO_FEW_SAMPLES
