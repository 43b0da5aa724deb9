"""Steps and CPU time to a target, against rejax's PPO: `pip install gymnax rejax`, then run this module.

Both sides train in compiled pieces and are judged alike between them, by the means of 128 fresh episodes of
the stochastic policy. Judging is neither counted nor timed, compiling is timed apart, and a run that never
passes counts as its budget. Pin the process to one core, as with `taskset -c 0`.
"""

import argparse
import time
from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import rejax

import telicjax as tx

EPISODES = 128
# Each look at a policy comes after 8% more training than the last, and at least 1,000 steps more.
SPACING, LEAST = 0.08, 1000


def ppo(activation, envs, steps, epochs, minibatches, rate, clip, discount, trace, entropy, normalize=False):
    return {
        "agent_kwargs": {"activation": activation},
        "num_envs": envs,
        "num_steps": steps,
        "num_epochs": epochs,
        "num_minibatches": minibatches,
        "learning_rate": rate,
        "max_grad_norm": clip,
        "gamma": discount,
        "gae_lambda": trace,
        "ent_coef": entropy,
        "normalize_observations": normalize,
    }


class Task(NamedTuple):
    name: str
    target: float
    budget: int
    settings: dict
    limits: tuple = ()


# PPO's settings are from github.com/keraJLi/rejax: configs/gymnax/*.yaml and benchmark/breakout_1m.yaml.
# Its authors call those for MountainCar not fitted, and have none for SpaceInvaders.
MINATAR = ppo("tanh", 32, 32, 4, 4, 2.5674e-4, 1, 0.995, 0.95, 0.01)
PENDULUM = ppo("swish", 100, 100, 10, 10, 1e-3, 10, 0.995, 0.95, 0, True)
TASKS = {
    "cartpole": Task("CartPole-v1", 475, 200_000, ppo("tanh", 5, 100, 5, 5, 7.5e-4, 0.5, 0.99, 0.95, 0.01)),
    "acrobot": Task(
        "Acrobot-v1", -100, 200_000, ppo("tanh", 5, 100, 5, 5, 7.5e-4, 0.5, 0.99, 0.95, 0.01, True)
    ),
    "mountaincar": Task(
        "MountainCar-v0", -150, 250_000, ppo("tanh", 10, 20, 5, 5, 2.5e-4, 0.5, 0.99, 0.98, 0)
    ),
    "pendulum": Task("Pendulum-v1", -250, 1_000_000, PENDULUM),
    "breakout": Task("Breakout-MinAtar", 6, 1_000_000, MINATAR),
    # Limits on the two `costs`, at three quarters of what PPO spends without them.
    "bounded": Task("Pendulum-v1", -300, 1_500_000, PENDULUM, (170, 12)),
    # Our defaults were fixed before these two were first run.
    "continuouscar": Task(
        "MountainCarContinuous-v0", 90, 200_000, ppo("relu", 5, 100, 10, 10, 3e-4, 10, 0.9, 0.95, 0)
    ),
    "invaders": Task("SpaceInvaders-MinAtar", 25, 500_000, MINATAR),
}


def costs(task, observation, action):
    """On a pendulum, a step's squared torque and whether it swings faster than 4 radians a second."""
    if not task.limits:
        return jnp.zeros(0)
    return jnp.stack([jnp.sum(jnp.clip(action, -2, 2) ** 2), jnp.abs(observation[2]) > 4])


class Penalized:
    """A gymnax environment as rejax takes it, which charges `multipliers` for the costs and sums those."""

    default_params = None

    def __init__(self, task):
        self.task, (self.env, self.params) = task, gymnax.make(task.name)

    def __deepcopy__(self, memo):
        return self

    def action_space(self, multipliers):
        return self.env.action_space(self.params)

    def observation_space(self, multipliers):
        return self.env.observation_space(self.params)

    def reset(self, key, multipliers):
        observation, inner = self.env.reset(key, self.params)
        return observation, (
            inner,
            observation if self.task.limits else None,
            0 * multipliers,
            0 * multipliers,
        )

    def step(self, key, state, action, multipliers):
        inner, seen, total, last = state
        observation, inner, reward, terminated, truncated, info = self.env.step(
            key, inner, action, self.params
        )
        cost, done = costs(self.task, seen, action), terminated | truncated
        totals = jnp.where(done, 0, total + cost), jnp.where(done, total + cost, last)
        state = inner, observation if self.task.limits else None, *totals
        return observation, state, reward - multipliers @ cost, done, info


def peer(task, keys, dual_rate):
    """Each seed's first state, one piece of training, its steps, and the way from a state to its actions."""
    limits = jnp.array(task.limits, float)
    algorithm = rejax.PPO.create(env=Penalized(task), env_params=0 * limits, **task.settings)

    def advance(state):
        inner, multipliers, rate = state
        inner = algorithm.replace(env_params=multipliers).train_iteration(inner)
        excess = inner.env_state[-1].mean(0) / limits - 1
        # A multiplier's unit is that in which its limit weighs as much as the target return.
        return inner, jnp.maximum(multipliers + rate * excess * abs(task.target) / limits, 0), rate

    first = jax.jit(jax.vmap(lambda key: (algorithm.init_state(key), 0 * limits, jnp.float32(dual_rate))))(
        keys
    )
    return first, advance, algorithm.iteration_size, lambda state: algorithm.make_act(state[0])


def ours(task, keys, _):
    """The same, with every default but the test on fresh episodes, whose place the judge takes."""
    env, params = gymnax.make(task.name)
    world, inputs = tx.Simulator.from_gymnax(env, params), int(np.prod(env.observation_space(params).shape))
    gaussian = isinstance(world.action_space, tuple)
    actions = world.action_space[0] if gaussian else world.action_space
    state = tx.TelicState([task.target, *[-np.inf] * len(task.limits)], [np.inf, *task.limits])

    def features(episode):
        if not task.limits:
            return episode.rewards.sum()
        each = jax.vmap(lambda *step: costs(task, *step))(episode.observations[:-1], episode.actions)
        return jnp.append(episode.rewards.sum(), episode.mask @ each)

    def train(policy, key, resume, steps):
        problem = policy, world, features, int(params.max_steps_in_episode), state
        learned = tx.learn_from_rollouts(*problem, key=key, steps=steps, test_episodes=0, resume=resume)
        return policy, key, learned.checkpoint, learned.policy

    def begin(key):
        first, second = jax.random.split(key)
        return train(tx.MLPPolicy(inputs, actions, key=first, gaussian=gaussian), second, None, 0)

    def acting(state):
        return lambda observation, key: state[-1](observation).sample(key)

    return jax.jit(jax.vmap(begin))(keys), lambda state: train(*state[:3], 2), 2 * 512, acting


def means(task, act, key):
    """The return and the costs of fresh episodes."""
    env, params = gymnax.make(task.name)

    def step(carry):
        key, observation, state, totals, _ = carry
        key, ours, theirs = jax.random.split(key, 3)
        action = act(observation, ours)
        seen, state, reward, terminated, truncated, _ = env.step(theirs, state, action, params)
        return (
            key,
            seen,
            state,
            totals + jnp.append(reward, costs(task, observation, action)),
            terminated | truncated,
        )

    def episode(key):
        key, first = jax.random.split(key)
        start = key, *env.reset(first, params), jnp.zeros(1 + len(task.limits)), False
        return jax.lax.while_loop(lambda carry: ~carry[-1], step, start)[3]

    return jax.vmap(episode)(jax.random.split(key, EPISODES)).mean(0)


def race(name, side, seeds, dual_rate):
    """Print and return the geometric means of the steps and seconds that the seeds took."""
    task = TASKS[name]
    first, advance, size, acting = side(task, jax.random.split(jax.random.key(0), seeds), dual_rate)
    judge = jax.jit(lambda state, key: means(task, acting(state), key))
    states = [jax.tree.map(lambda leaf, seed=seed: leaf[seed], first) for seed in range(seeds)]
    began = time.process_time()
    train = jax.jit(lambda state, n: jax.lax.fori_loop(0, n, lambda _, state: advance(state), state))
    train = train.lower(states[0], 1).compile()
    compiling, rows = time.process_time() - began, []
    for seed, state in enumerate(states):
        pieces, seconds, passed = 0, 0.0, False
        while not passed and pieces * size < task.budget:
            more = min(max(round(pieces * SPACING), -(-LEAST // size)), -(-task.budget // size) - pieces)
            began = time.process_time()
            state = jax.block_until_ready(train(state, more))
            seconds, pieces = seconds + time.process_time() - began, pieces + more
            found = np.asarray(judge(state, jax.random.fold_in(jax.random.key(seed + 1), pieces)))
            passed = found[0] >= task.target and np.all(found[1:] <= task.limits)
        rows.append((pieces * size, seconds, passed, *found))
    steps, seconds, passed, *found = np.array(rows).T
    typical = np.exp(np.log([steps, seconds]).mean(1))
    print(
        f"{name}, {side.__name__}: {passed.sum():.0f} of {seeds} passed; {typical[0]:,.0f} steps "
        f"({steps.min():,.0f} to {steps.max():,.0f}), {typical[1]:.3f} s, {compiling:.1f} s to compile; "
        f"last means {np.mean(found, 1).round(1)}",
        flush=True,
    )
    return typical


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=TASKS, help="by default all")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", choices=["peer", "ours"])
    # The best of 0.001, 0.003, 0.01, 0.03, 0.1 and 0.3, on one seed.
    parser.add_argument("--dual-rate", type=float, default=0.003, help="of PPO's Lagrange multipliers")
    options = parser.parse_args()
    sides = [side for side in (peer, ours) if options.only in (None, side.__name__)]
    for name in options.tasks or TASKS:
        found = [race(name, side, options.seeds, options.dual_rate) for side in sides]
        if len(found) == 2:
            print("  PPO's over ours: {:.1f} in steps, {:.1f} in time".format(*found[0] / found[1]))


if __name__ == "__main__":
    main()
