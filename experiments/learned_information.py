"""Relevant information from simulators alone: `python -m experiments.learned_information NAME ...`.

The names are four_rooms, six_rooms, point_mass and xland, which needs the `xminigrid` extra. Grid worlds are
judged by exact values, which the learner never sees.
"""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import telicjax as tx

HORIZON = 100
# At beta 0.1 and 1, the least objectives that alternating the policy and its default has found.
BEST_KNOWN = {(2, 2, 3): {0.1: 1.778, 1.0: 9.225}, (2, 3, 5): {0.1: 3.8836, 1.0: 17.5212}}


def trained(tasks, betas, seeds, **options):
    """Each beta and seed with its result, from one compiled run."""

    def learn(beta, key):
        return tx.learn_relevant_information(tasks, beta=beta, key=key, **options)

    keys = jax.random.split(jax.random.key(2027), seeds)
    found = eqx.filter_jit(jax.vmap(jax.vmap(learn, (None, 0)), (0, None)))(jnp.array(betas), keys)
    for place in np.ndindex(len(betas), seeds):
        yield betas[place[0]], place[1], jax.tree.map(lambda leaf, place=place: leaf[place], found)


def summary(learned):
    return (
        f"beta {learned.beta:g}: {tx.Status(int(learned.status)).name} after {learned.steps} updates, "
        f"residual {learned.residual:.3f}, J {learned.objective:.3f} ± {learned.objective_error:.3f}, "
        f"{learned.information:.2f} nats, utility {learned.utility:.2f}, cut {learned.cut:.3f}"
    )


def in_rooms(shape, seeds):
    world = tx.GridWorld.rooms(*shape)
    family = tx.TaskFamily.navigation(world.environment)
    for beta, _, learned in trained(family.simulated(HORIZON), [0.1, 1.0], seeds):
        table = tx.tabulate(learned.policy, *family.weights.shape)
        exact = tx.lagrangian(table, family, beta=beta, weighting="visits")
        print(f"{summary(learned)}; exactly {exact:.3f}, {exact / BEST_KNOWN[shape][beta] - 1:+.1%}")
        yield world, family, table


def four_rooms():
    list(in_rooms((2, 2, 3), 5))


def six_rooms():
    for world, family, table in in_rooms((2, 3, 5), 1):
        labels, cells = (
            tx.cluster_goals(table, family, 6, key=jax.random.key(0)).labels,
            np.array(world.cells),
        )
        cells -= cells.min(0)
        inside, counts = (cells % 6 < 5).all(1), np.zeros((6, 6), int)
        np.add.at(counts, ((cells // 6 @ [3, 1])[inside], np.asarray(labels)[inside]), 1)
        print(f"  {len(set(counts.argmax(1)))} clusters lead a room, with {counts.max(1).sum()} of 150 cells")


def point_mass():
    tasks = tx.point_mass(tx.GridWorld.rooms(2, 2, 3), HORIZON, "anywhere")
    for _, _, learned in trained(tasks, [0.1, 1.0], 1, steps=2000, test_episodes=32768):
        print(summary(learned))


def xland():
    import xminigrid  # an extra, which the other parts do without

    tasks = tx.xland_tasks(*xminigrid.make("XLand-MiniGrid-R1-9x9"), 3, horizon=HORIZON, step_cost=1.0)
    for _, _, learned in trained(tasks, [0.1, 1.0], 1, steps=600, n_samples=32, test_episodes=2048):
        print(f"{summary(learned)}; utility {np.nanmean(learned.utilities[:20]):.1f} at first")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (four_rooms, six_rooms, point_mass, xland)}
    for name in sys.argv[1:] or parts:
        parts[name]()
