"""Goal and synergy clusters under default settings against the best known scores; exits with 1 on a miss.

    python -m experiments.best_known_clusters [--keys 5] [--every-size]

The scores, in bits, come from an independent local search, on the optimal policy with least goal information.
`cluster_goals` compiles once for each size, so only `--every-size` calls it at other sizes than the rooms'.
"""

import argparse
import sys

import jax
import numpy as np

import telicjax as tx
from experiments.benchmarks.relevance import UNEVEN_ROOMS

# For 2 to 10 clusters.
BEST_KNOWN = {
    (2, 2): [0.14151, 0.24426, 0.32001, 0.34308, 0.36493, 0.38058, 0.39468, 0.4069, 0.4189],
    (2, 3): [0.1293, 0.21154, 0.27446, 0.3127, 0.34713, 0.36162, 0.37566, 0.38539, 0.39347],
    (3, 3): [0.11649, 0.19446, 0.24701, 0.28105, 0.31321, 0.33779, 0.35972, 0.37913, 0.38616],
    "uneven": [0.11462, 0.19612, 0.25041, 0.28229, 0.30677, 0.32684, 0.3379, 0.34816, 0.35642],
}
BEST_KNOWN_SYNERGY = {4: 1.371, 9: 1.48171}


def checks(name, keys, every_size):
    world = tx.GridWorld.from_file(UNEVEN_ROOMS) if name == "uneven" else tx.GridWorld.rooms(*name)
    rooms, peak = (6, 7) if name == "uneven" else (np.prod(name), np.prod(name))
    tasks = tx.TaskFamily.navigation(world.environment)
    policy = tx.relevant_information(tasks, beta=np.inf).policy

    def shares(results, best):
        return np.array([tx.bits(np.where(found.converged, found.relevance, 0)) / best for found in results])

    def within(what, shares, margin):
        return (
            f"{name}, {what}: {shares.min():.2%} to {shares.max():.2%} of the best known",
            shares.min() >= 1 - margin,
        )

    curves = [tx.efficiency_curve(policy, tasks, key=key) for key in keys]
    yield within("efficiency_curve", shares(curves, BEST_KNOWN[name]), 0.003)
    peaks = sorted({int(curve.natural) for curve in curves})
    yield f"{name}: efficiency peaks at {peaks}, and in the paper at {peak}", peaks == [peak]
    for size, best in enumerate(BEST_KNOWN[name], 2):
        if size != rooms and not every_size:
            continue
        results = [tx.cluster_goals(policy, tasks, size, key=key) for key in keys]
        yield within(f"{size} clusters", shares(results, best), 0.001 if size == rooms else 0.003)
    for size, best in BEST_KNOWN_SYNERGY.items() if name == (3, 3) else ():
        results = [tx.cluster_goals(policy, tasks, size, key=key, synergy=True) for key in keys]
        yield within(f"{size} synergy clusters", shares(results, best), 0.003)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keys", type=int, default=5)
    parser.add_argument("--every-size", action="store_true")
    options = parser.parse_args()
    keys, missed = [jax.random.key(seed) for seed in range(options.keys)], False
    for name in BEST_KNOWN:
        for claim, holds in checks(name, keys, options.every_size):
            print("ok    " if holds else "MISSED", claim, flush=True)
            missed |= not holds
    sys.exit(missed)


if __name__ == "__main__":
    main()
