"""Steps and CPU time to a target return, against rejax's PPO: `pip install gymnax rejax`, then run this module.

Name tasks to run only those. Both sides train in compiled pieces and are judged alike between them, by the
mean of 128 fresh episodes of the stochastic policy. Judging is neither counted nor timed, compiling is timed
apart, and a run that never passes counts as its budget. Pin the process to one core, as with `taskset -c 0`.
"""

import argparse
import functools
import json
import time
from typing import NamedTuple

import equinox as eqx
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import rejax
from rejax.evaluate import evaluate

import telicjax as tx

EPISODES = 128
# Each look at a policy comes after this much more training than the last.
SPACING = 1.08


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


# PPO's settings are from github.com/keraJLi/rejax: configs/gymnax/*.yaml and benchmark/breakout_1m.yaml.
# Its authors call those for MountainCar not fitted, and have none for SpaceInvaders.
MINATAR = ppo("tanh", 32, 32, 4, 4, 2.5674e-4, 1, 0.995, 0.95, 0.01)
PENDULUM = ppo("swish", 100, 100, 10, 10, 1e-3, 10, 0.995, 0.95, 0, True)
TASKS = {
    "cartpole": Task("CartPole-v1", 475, 200_000, ppo("tanh", 5, 100, 5, 5, 7.5e-4, 0.5, 0.99, 0.95, 0.01)),
    "acrobot": Task("Acrobot-v1", -100, 200_000, ppo("tanh", 5, 100, 5, 5, 7.5e-4, 0.5, 0.99, 0.95, 0.01, True)),
    "mountaincar": Task("MountainCar-v0", -150, 250_000, ppo("tanh", 10, 20, 5, 5, 2.5e-4, 0.5, 0.99, 0.98, 0)),
    "pendulum": Task("Pendulum-v1", -250, 1_000_000, PENDULUM),
    "breakout": Task("Breakout-MinAtar", 6, 1_000_000, MINATAR),
    # Our defaults were fixed before these two were first run.
    "continuouscar": Task(
        "MountainCarContinuous-v0", 90, 200_000, ppo("relu", 5, 100, 10, 10, 3e-4, 10, 0.9, 0.95, 0)
    ),
    "invaders": Task("SpaceInvaders-MinAtar", 25, 500_000, MINATAR),
}


class FiveValues:
    """A gymnax environment with the one `done` flag that rejax expects."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def __deepcopy__(self, memo):
        return self

    def step(self, key, state, action, params):
        observation, state, reward, terminated, truncated, info = self.env.step(key, state, action, params)
        return observation, state, reward, terminated | truncated, info


def mean_return(act, env, params, key):
    return evaluate(act, key, FiveValues(env), params, EPISODES, params.max_steps_in_episode)[1].mean()


def peer(task, seeds):
    """Each seed's first state, one piece of training, its steps, and the way from a state to its actions."""
    env, params = gymnax.make(task.name)
    algorithm = rejax.PPO.create(env=FiveValues(env), env_params=params, **task.settings)
    first = jax.jit(jax.vmap(algorithm.init_state))(seeds)
    return first, algorithm.train_iteration, algorithm.iteration_size, algorithm.make_act


def race(task, side, seeds):
    env, params = gymnax.make(task.name)
    first, advance, size, acting = side(task, jax.random.split(jax.random.key(0), seeds))
    judge = jax.jit(lambda state, key: mean_return(acting(state), env, params, key))
    states = [jax.tree.map(lambda leaf, seed=seed: leaf[seed], first) for seed in range(seeds)]
    began = time.process_time()
    train = jax.jit(lambda state, n: jax.lax.fori_loop(0, n, lambda _, s: advance(s), state))
    train = train.lower(states[0], 1).compile()
    compiling, rows = time.process_time() - began, []
    for seed, state in enumerate(states):
        pieces, seconds, score = 0, 0.0, -np.inf
        while score < task.target and pieces * size < task.budget:
            more = max(round(pieces * (SPACING - 1)), -(-1000 // size))
            began = time.process_time()
            state = jax.block_until_ready(train(state, more))
            seconds, pieces = seconds + time.process_time() - began, pieces + more
            score = float(judge(state, jax.random.fold_in(jax.random.key(seed + 1), pieces)))
            if seeds == 1: print(pieces * size, round(seconds, 2), round(score, 1), end="; ")
        rows.append((pieces * size, seconds, score))
    return rows, compiling


if __name__ == "__main__":
    import sys
    for a in sys.argv[1:]:
        n, s = a.split(":")
        print(n, race(TASKS[n], peer, int(s)))
