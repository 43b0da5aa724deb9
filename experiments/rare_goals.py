"""MLP policies learn rare goals in six rooms from rollouts alone: `python -m experiments.rare_goals`.

The probabilities printed are exact; the learner never sees them.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import telicjax as tx
from experiments.benchmarks.rollout_peers import ordered_visits

SEEDS = 10


def report(name, make_policy, env, goal, horizon, optimizer, n_samples):
    @eqx.filter_jit
    def chance(policy):
        return jnp.exp(tx.TemporalExperiences(policy, env, goal, horizon).log_probability[0])

    rows = []
    for seed in range(SEEDS):
        first, second = jax.random.split(jax.random.key(seed))
        task = make_policy(first), env, goal, horizon, tx.TelicState(0.95), optimizer
        learned = tx.learn_from_rollouts(*task, key=second, steps=1500, n_samples=n_samples)
        rows.append((chance(task[0]), chance(learned.policy), learned.steps))
    before, after, steps = np.array(rows).T
    print(
        f"{name}: {np.sum(after > 0.8)} of {SEEDS} seeds above 0.8; "
        f"from {before.min():.1e}-{before.max():.1e} to {after.min():.2f}-{after.max():.2f}, "
        f"in {steps.min():.0f}-{steps.max():.0f} batches of {n_samples} (median {np.median(steps):.0f})"
    )


def main():
    env, visits = ordered_visits()
    cells = env.n_states
    corner = tx.Automaton(tx.reach(cells - 1), env)
    report("far corner", lambda key: tx.MLPPolicy(cells, 4, key=key), env, corner, 60, optax.adam(0.01), 1024)

    def stage_and_cell(observation):
        return visits.remaining[observation[0], 0] * cells + observation[1]

    def remembering(key):
        return tx.AutomatonPolicy(tx.MLPPolicy(6 * cells, 4, key=key, encode=stage_and_cell), visits)

    report("five ordered locations", remembering, env, visits, 120, optax.adam(0.003), 256)


if __name__ == "__main__":
    main()
