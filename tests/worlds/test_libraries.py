"""Gymnasium's and gymnax's environments behave here as they do when stepped."""

import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv

import telicjax as tx
from telicjax.worlds.gymnasium_tables import gymnasium_table

KEY = jax.random.key(0)


def lake(**options):
    return gymnasium.make("FrozenLake-v1", **options)


class Doubled(gymnasium.Wrapper):
    def step(self, action):
        state, reward, *rest = self.env.step(action)
        return state, 2 * reward, *rest


def with_table(wrapper, factor):
    wrapper.P = {
        state: {action: [(p, s, factor * r, d) for p, s, r, d in listed] for action, listed in row.items()}
        for state, row in wrapper.unwrapped.P.items()
    }
    return wrapper


class Bonus(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, 10 * reward, *rest


class Biased(FrozenLakeEnv):
    def step(self, action):
        _, self.s, reward, done = self.P[self.s][action][0]
        return self.s, reward, done, False, {}


def test_wrappers_that_map_rewards_or_actions_or_have_a_table_are_followed():
    plain, inner = gymnasium_table(lake()), wrappers.RecordEpisodeStatistics(lake())
    mirrored = wrappers.TransformAction(inner, lambda action: 3 - action, gymnasium.spaces.Discrete(4))
    shaped = wrappers.ClipReward(wrappers.TransformReward(mirrored, lambda reward: 5 * reward - 1), -1, 3)
    table = gymnasium_table(shaped)
    np.testing.assert_array_equal(table.successors, plain.successors[:, ::-1])
    np.testing.assert_array_equal(table.rewards, (4 * plain.rewards - (plain.probs > 0))[:, ::-1])
    np.testing.assert_array_equal(gymnasium_table(with_table(Doubled(lake()), 2)).rewards, 2 * plain.rewards)
    assert not hasattr(shaped.unwrapped, "s"), "the user's own environment is never stepped"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Doubled(lake()), "wrapper Doubled"),
        (lambda: wrappers.NormalizeReward(lake()), "wrapper NormalizeReward"),
        (lambda: wrappers.StickyAction(lake(), 1e-4), "wrapper StickyAction"),
        (
            lambda: wrappers.TransformObservation(lake(), lambda state: 15 - state, None),
            "TransformObservation",
        ),
        (lambda: with_table(Doubled(lake()), 3), "does not follow its table"),
        (lambda: with_table(gymnasium.Wrapper(lake()), 3), "does not follow its table"),
        (lambda: Bonus(map_name="8x8"), "reward 10"),
        (Biased, "odds"),
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (lambda: gymnasium.make("Blackjack-v1"), "not tabular"),
    ],
)
def test_steps_that_the_table_does_not_show_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        tx.TaskFamily.from_gymnasium(make())


class Counter:
    """gymnax 1.1's interface: `step_env` knows no time limit, and `step` adds it and starts again."""

    default_params = types.SimpleNamespace(max_steps_in_episode=3)

    def action_space(self, params):
        return types.SimpleNamespace(n=2, shape=())

    def reset_env(self, key, params):
        return jnp.zeros(1), {"time": 0}

    def step_env(self, key, state, action, params):
        time = state["time"] + 1
        return jnp.ones(1) * time, {"time": time}, 2 * time, False, {}

    def is_truncated(self, state, params):
        return state["time"] >= params.max_steps_in_episode

    reset = reset_env

    def step(self, key, state, action, params):
        seen, state, reward, terminated, _ = self.step_env(key, state, action, params)
        over = self.is_truncated(state, params)
        fresh = jax.tree.map(lambda a, b: jnp.where(over, a, b), self.reset_env(key, params), (seen, state))
        return *fresh, reward, jnp.asarray(terminated), over, {"final_observation": seen}


class Negated:
    """A gymnax wrapper, which forwards whatever it does not define."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def step(self, key, state, action, params):
        observation, state, reward, *rest = self._env.step(key, state, action, params)
        return observation, state, -reward, *rest


@pytest.mark.parametrize(("env", "sign"), [(Counter(), 1), (Negated(Counter()), -1)])
def test_gymnax_keeps_its_time_limit_whole_rewards_wrappers_and_action_space(env, sign):
    world = tx.Simulator.from_gymnax(env, env.default_params)
    rollouts = tx.rollout(lambda seen: jnp.zeros(2), world, 5, key=KEY, n_samples=1)
    assert rollouts.lengths[0] == 3 and rollouts.done[0]
    assert rollouts.observations[0, :, 0].tolist() == [0, 1, 2, 3, 3, 3]
    assert (sign * rollouts.states.reward[0, :4]).tolist() == [0, 2, 4, 6]
    with pytest.raises(ValueError, match="3 numbered actions, but the environment has 2"):
        tx.rollout(lambda seen: jnp.zeros(3), world, 5, key=KEY)
