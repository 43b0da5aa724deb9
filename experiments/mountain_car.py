"""An MLP learns gymnax's MountainCar with no reward: `pip install gymnax`, then run this module.

The goal is an event, reaching the flag within 200 steps, which a new policy all but never does.
"""

import gymnax
import jax
import jax.numpy as jnp
import optax

import telicjax as tx

HORIZON = 200


def scaled(observation):
    return (observation + jnp.array([0.5, 0.0])) * jnp.array([2.0, 50.0])


def furthest(episode):
    return episode.observations[:, 0].max()


def main():
    env = tx.Simulator.from_gymnax(*gymnax.make("MountainCar-v0"))
    goal, state = tx.reach(lambda observation: observation[0] >= 0.5), tx.TelicState(0.95)
    keys = jax.random.split(jax.random.key(0), 3)
    policy = tx.MLPPolicy(2, 3, key=keys[0], encode=scaled)
    learned = tx.learn_from_rollouts(
        policy,
        env,
        goal,
        HORIZON,
        state,
        optax.adam(0.01),
        key=keys[1],
        steps=200,
        n_samples=256,
        progress=furthest,
    )
    for name, actor in (("before", policy), (f"after {learned.steps} updates", learned.policy)):
        sampled = tx.SampledExperiences(actor, env, goal, HORIZON, key=keys[2])
        result = tx.project(sampled, state)
        status = tx.Status(int(result.status)).name
        print(
            f"{name}: {sampled.features.sum():.0f} of {len(sampled.features)} episodes reach the flag; "
            f"distance {result.distance:.4f} ± {result.standard_error:.4f}, {status}"
        )


if __name__ == "__main__":
    main()
