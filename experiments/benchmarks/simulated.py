"""The sampled verbs on a point mass in four rooms, with a Gaussian network 64 wide and 40 goals.

The NumPy baseline is in float32, shares the first layer between goals, and drops episodes as they end. It
gives only the goal information, or only the new, where telicjax gives every field of the result.
"""

import jax
import numpy as np

import telicjax as tx
from experiments.benchmarks.harness import Row, measure

HORIZON, EPISODES, STARTS, CHUNK = 30, 2048, 2**14, 256
WORLD = tx.GridWorld.rooms(2, 2, 3)
CELLS = np.asarray(WORLD.cells, np.float32)


def network():
    """Untrained, but with an output large enough that goals differ in their actions."""
    policy = tx.MLPPolicy((2, 2), 2, key=jax.random.key(0), width=64, gaussian=True)
    return jax.tree.map(lambda x: 100 * x if x.shape == (64, 4) else x, policy)


class Observer:
    def __init__(self, policy):
        self.first, self.second, self.last = jax.device_get(policy.layers)
        self.by_goal, self.rng = CELLS @ self.first.weights[0] + self.first.bias, np.random.default_rng(0)

    def starts(self, count):
        goals, cells = self.rng.integers(len(CELLS), size=(2, count))
        return goals, CELLS[cells] + self.rng.uniform(-0.49, 0.49, (count, 2)).astype(np.float32)

    def decide(self, goals, states, beliefs):
        """The actions, the posteriors, and their divergence from the beliefs."""
        hidden = np.tanh(self.by_goal[None] + (states @ self.first.weights[1])[:, None]).reshape(-1, 64)
        hidden = np.tanh(hidden @ self.second.weights[0] + self.second.bias)
        output = (hidden @ self.last.weights[0] + self.last.bias).reshape(len(states), -1, 4)
        own = output[np.arange(len(goals)), goals]
        actions = own[:, :2] + np.exp(own[:, 2:]) * self.rng.standard_normal((len(goals), 2), np.float32)
        logs = -(
            output[..., 2:] + ((actions[:, None] - output[..., :2]) / np.exp(output[..., 2:])) ** 2 / 2
        ).sum(2)
        logs -= logs.max(1, keepdims=True)
        joint = beliefs * np.exp(logs)
        chance = joint.sum(1, keepdims=True)
        return actions, joint / chance, np.sum(joint / chance * (logs - np.log(chance)), 1)


def numpy_information(policy):
    observer, prior = Observer(policy), np.float32(1 / len(CELLS))
    values = np.concatenate(
        [observer.decide(*observer.starts(CHUNK), prior)[2] for _ in range(STARTS // CHUNK)]
    )
    return values.mean(), values.std() / STARTS**0.5


def numpy_new(policy):
    observer, free, index = (
        Observer(policy),
        np.zeros(WORLD.grid.shape, bool),
        np.zeros(WORLD.grid.shape, int),
    )
    free[tuple(CELLS.astype(int).T)], index[tuple(CELLS.astype(int).T)] = True, np.arange(len(CELLS))
    sums, counts = np.zeros((2, len(CELLS)))
    for _ in range(EPISODES // CHUNK):
        (goals, states), beliefs = observer.starts(CHUNK), np.ones((CHUNK, len(CELLS)), np.float32)
        for _ in range(HORIZON):
            over = np.sum((states[:, None] - CELLS[None]) ** 2, 2) <= 0.25
            going = ~over[np.arange(len(goals)), goals]
            goals, states, beliefs = goals[going], states[going], (beliefs * ~over)[going]
            actions, beliefs, new = observer.decide(goals, states, beliefs / beliefs.sum(1, keepdims=True))
            here = index[tuple(states.round().astype(int).T)]
            sums, counts = (
                sums + np.bincount(here, new, len(CELLS)),
                counts + np.bincount(here, None, len(CELLS)),
            )
            moves = actions / np.maximum(np.linalg.norm(actions, axis=1, keepdims=True), 1)
            for axis, along in enumerate(np.eye(2, dtype=int)):
                cell = states.round().astype(int)
                before, after = (free[tuple((cell + sign * along).T)] for sign in (-1, 1))
                limits = cell[:, axis] - 0.49 - before, cell[:, axis] + 0.49 + after
                states[:, axis] = np.clip(states[:, axis] + moves[:, axis], *limits)
    return sums / counts


def verbs():
    policy, tasks, key = network(), tx.point_mass(WORLD, HORIZON), jax.random.key(1)

    def information(policy):
        return tx.policy_information(policy, tasks, key=key, episodes=STARTS)

    def transitions(policy):
        return tx.goal_transitions(policy, tasks, key=key, episodes=EPISODES, states=CELLS)

    def alone(policy):
        return information(policy).goal_information

    theirs, job = measure(numpy_information, policy), "policy information, point mass, 16,384 starts"
    for interface, function in ("eager, all fields", information), ("jit, one field", jax.jit(alone)):
        ours = measure(function, policy)
        value = float(getattr(ours.result, "goal_information", ours.result))
        accuracy = f"{value:.3f} and {theirs.result[0]:.3f}, each ± {theirs.result[1]:.3f}"
        yield Row(job, interface, ours, "vectorized NumPy", theirs, accuracy)
    ours, theirs = measure(transitions, policy), measure(numpy_new, policy)
    apart = np.sqrt(np.mean((ours.result.new - theirs.result) ** 2))
    accuracy = f"errors {np.sqrt(np.mean(ours.result.new_error**2)):.3f}; estimates {apart:.3f} apart"
    yield Row(
        "goal transitions, point mass, 2,048 episodes", "eager", ours, "vectorized NumPy", theirs, accuracy
    )


JOBS = {"verbs": verbs}
