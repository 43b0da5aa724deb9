"""MLP policies learn rare goals in six rooms from rollouts alone: `python -m experiments.rare_goals`.

The probabilities printed are exact; the learner never sees them. Add `gradient` for that method.
"""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import telicjax as tx
from experiments.benchmarks.rollout_peers import ordered_visits

SEEDS = 10


def report(name, make_policy, env, goal, horizon, rate, n_samples):
    @eqx.filter_jit
    def chance(policy):
        return jnp.exp(tx.TemporalExperiences(policy, env, goal, horizon).log_probability[0])

    rows, gradient = [], "gradient" in sys.argv
    options = {"optimizer": optax.adam(rate), "n_samples": n_samples} if gradient else {}
    for seed in range(SEEDS):
        first, second = jax.random.split(jax.random.key(seed))
        task = make_policy(first), env, goal, horizon, tx.TelicState(0.95)
        learned = tx.learn_from_rollouts(*task, key=second, steps=1500 if gradient else 3000, **options)
        used = float(learned.steps) * n_samples * horizon if gradient else learned.env_steps[-1]
        rows.append((chance(task[0]), chance(learned.policy), used, learned.converged))
    before, after, used, converged = np.array(rows).T
    print(
        f"{name}: {converged.sum():.0f} of {SEEDS} seeds converged; "
        f"from {before.min():.1e}-{before.max():.1e} to {after.min():.2f}-{after.max():.2f}, "
        f"in {used.min():,.0f}-{used.max():,.0f} steps of training (median {np.median(used):,.0f})"
    )


def main():
    env, visits = ordered_visits()
    cells = env.n_states
    corner = tx.Automaton(tx.reach(cells - 1), env)
    report("far corner", lambda key: tx.MLPPolicy(cells, 4, key=key), env, corner, 60, 0.01, 1024)

    def stage_and_cell(observation):
        return visits.remaining[observation[0], 0] * cells + observation[1]

    def remembering(key):
        return tx.AutomatonPolicy(tx.MLPPolicy(6 * cells, 4, key=key, encode=stage_and_cell), visits)

    report("five ordered locations", remembering, env, visits, 120, 0.003, 256)


if __name__ == "__main__":
    main()
