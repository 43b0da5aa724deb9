"""An MLP learns gymnax's MountainCar with no reward: `pip install gymnax`, then run this module.

The goal is an event, reaching the flag within 200 steps, which a new policy all but never does.
"""

import gymnax
import jax

import telicjax as tx


def main():
    env = tx.Simulator.from_gymnax(*gymnax.make("MountainCar-v0"))
    goal, state = tx.reach(lambda observation: observation[0] >= 0.5), tx.TelicState(0.95)
    first, second = jax.random.split(jax.random.key(0))
    learned = tx.learn_from_rollouts(
        tx.MLPPolicy(2, 3, key=first), env, goal, 200, state, key=second, steps=500
    )
    print(learned, f"Training took {learned.env_steps[-1]:,.0f} environment steps.", sep="\n")


if __name__ == "__main__":
    main()
