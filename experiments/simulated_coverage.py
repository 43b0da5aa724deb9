"""How often the sampled verbs' errors cover the exact values, on grid worlds offered only as simulators.

`python -m experiments.simulated_coverage` prints two Markdown tables. New and old information have no exact
values, so the table's own estimates from 200,000 episodes stand in for them.
"""

import argparse
import collections

import jax
import numpy as np

import telicjax as tx

HORIZON = 2000


def policies(tasks):
    """Optimal, near it, and wandering. The last two are softmaxes of the first's probabilities."""
    best = tx.relevant_information(tasks, beta=np.inf).policy
    return [best, *(tx.TabularPolicy(sharpness * best.probs) for sharpness in (3.0, 1.0))]


def coverage(keys):
    tasks = tx.TaskFamily.navigation(tx.GridWorld.rooms(2, 2, 3, slip=0.1).environment)
    simulated, misses, errors = tasks.simulated(HORIZON), *(collections.defaultdict(list) for _ in range(2))

    def note(label, found, exact):
        for name in found.biases:
            error = np.ravel(getattr(found, f"{name}_error"))
            misses[label, name] += list(np.ravel(getattr(found, name) - getattr(exact, name)) / error)
            errors[label, name] += list(error)

    for policy in policies(tasks):
        exact = {name: tx.policy_information(policy, tasks, weighting=name) for name in ("fixed", "visits")}
        moves = tx.goal_transitions(policy, tasks, key=jax.random.key(keys), episodes=200_000)
        for key in map(jax.random.key, range(keys)):
            for name, values in exact.items():
                note(name, tx.policy_information(policy, simulated, weighting=name, key=key), values)
            note("transitions", tx.goal_transitions(policy, simulated, key=key), moves)
    print("| call | field | estimates | median error | within 1 error | 2 | 3 |\n" + "| --- " * 7 + "|")
    for (label, name), scores in misses.items():
        shares = " | ".join(f"{np.mean(np.abs(scores) <= count):.1%}" for count in (1, 2, 3))
        print(f"| {label} | `{name}` | {len(scores):,} | {np.median(errors[label, name]):.2g} | {shares} |")


def information(joint):
    """`I(X;Y|Z)` of a table `[Z, X, Y]`."""
    apart = joint.sum(1, keepdims=True) * joint.sum(2, keepdims=True)
    held = joint > 0
    return np.sum(joint[held] * np.log((joint * joint.sum((1, 2), keepdims=True))[held] / apart[held]))


def rooms(keys):
    world = tx.GridWorld.rooms(2, 3)
    tasks, cells = tx.TaskFamily.navigation(world.environment), np.asarray(world.cells)
    policy, inside = policies(tasks)[0], np.all(cells % 6 > 0, 1)
    joint = np.asarray(tasks.weights[..., None] * policy.probs, float)
    print(
        "\n| clusters | natural number is 6 | the 6 are the rooms | within 2 errors | 3 |\n"
        + "| --- " * 5
        + "|"
    )
    for synergy in False, True:
        natural, matched, scores = 0, 0, []
        for key in map(jax.random.key, range(keys)):
            curve = tx.efficiency_curve(policy, tasks.simulated(HORIZON), key=key, synergy=synergy)
            labels = np.asarray(curve.labels[4])[inside]
            natural += curve.natural == 6
            matched += (
                len(set(zip(map(tuple, cells[inside] // 6), labels, strict=True))) == len(set(labels)) == 6
            )
            pooled = np.einsum("gsa,kgc->kcsa", joint, curve.encoder, optimize=True)
            exact = [information(table if synergy else table.swapaxes(0, 1)) for table in pooled]
            scores += list(np.abs(curve.relevance - np.array(exact)) / curve.relevance_error)
        shares = " | ".join(f"{np.mean(np.array(scores) <= count):.1%}" for count in (2, 3))
        print(
            f"| {'synergy' if synergy else 'goal'} | {natural} of {keys} | {matched} of {keys} | {shares} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10)
    arguments = parser.parse_args()
    coverage(arguments.keys)
    rooms(arguments.keys)
