"""`nearest=True` against the causal distance on slippery FrozenLake; it needs Gymnasium.

The chances and divergences printed are exact. So is the best that a table with no memory of the step can do.
"""

import gymnasium
import jax
import numpy as np

import telicjax as tx

SEEDS, TARGETS = 1, (0.05, 0.1, 0.2, 0.3)


def main():
    task = tx.Environment.from_gymnasium(gymnasium.make("FrozenLake-v1")), np.eye(16)[:, 15:], 30
    start = tx.TabularPolicy.uniform(16, 4)

    def exact(policy):
        return tx.MarkovExperiences(policy, *task)

    for target in TARGETS:
        state = tx.TelicState(target)
        least = tx.telic_distance(exact(start).causal(), state)
        best = tx.nearest_policy(exact, start, state).complexity
        print(f"{target}: causal distance {least:.4f}; the best table has {best / least:.3f} of it")
        for key in jax.random.split(jax.random.key(0), SEEDS):
            learned = tx.learn_from_rollouts(
                start, *task, state, key=key, steps=1500, n_samples=64, nearest=True
            )
            divergence = exact(learned.policy).divergence(exact(start))
            print(
                f"  chance {exact(learned.policy).moments[0]:.4f}, divergence {divergence:.3f} "
                f"({divergence / least:.3f} of it), reported as {learned.divergence:.3f} ± "
                f"{learned.divergence_error:.3f}; converged: {learned.converged}"
            )


if __name__ == "__main__":
    main()
