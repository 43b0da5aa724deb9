"""Relevant information from samples in four rooms, against soft Q-learning on a table in NumPy."""

import jax
import numpy as np

import telicjax as tx
from experiments.benchmarks.harness import Row, measure, measure_once
from experiments.learned_information import BEST_KNOWN, HORIZON


def soft_q_learning(moves, beta, steps=3000, lanes=512):
    """With the default fitted to recent actions. It needs a row for each goal and state, and no slip."""
    random, (states, actions) = np.random.default_rng(0), moves.shape
    values, counts = np.zeros((states, states, actions)), np.ones((states, actions))
    goal, state = random.integers(states, size=(2, lanes))
    for _ in range(steps):
        default = counts / counts.sum(1, keepdims=True)
        odds = (default[state] * np.exp(values[goal, state])).cumsum(1)
        action = (odds < random.random((lanes, 1)) * odds[:, -1:]).sum(1)
        arrival = moves[state, action]
        onward = np.log((default[arrival] * np.exp(values[goal, arrival])).sum(1))
        values[goal, state, action] = np.where(arrival == goal, 0, onward) - beta
        taken = np.bincount(state * actions + action, state != goal, counts.size).reshape(counts.shape)
        counts = 0.98 * counts + taken + 1e-3
        over = (arrival == goal) | (state == goal)
        goal, state = np.where(over, random.integers(states, size=(2, lanes)), (goal, arrival))
    return tx.TabularPolicy(np.log(counts) + values)


def four_rooms():
    family = tx.TaskFamily.navigation(tx.GridWorld.rooms(2, 2, 3).environment)
    tasks, moves = family.simulated(HORIZON), np.asarray(family.environment.successors)[..., 0]

    def learn(beta):
        return tx.learn_relevant_information(tasks, beta=beta, key=jax.random.key(5)).policy

    for beta, best in BEST_KNOWN[2, 2, 3].items():
        ours, theirs = measure(learn, beta), measure_once(soft_q_learning, moves, beta)
        tables = (tx.tabulate(timing.result, *family.weights.shape) for timing in (ours, theirs))
        gaps = [tx.lagrangian(table, family, beta=beta, weighting="visits") / best - 1 for table in tables]
        accuracy = f"{gaps[0]:+.1%} and {gaps[1]:+.1%} on the best known"
        job = f"learned relevant information, four rooms, beta {beta:g}"
        yield Row(job, "eager, a network", ours, "NumPy soft Q-learning, a table", theirs, accuracy)


JOBS = {"four_rooms": four_rooms}
