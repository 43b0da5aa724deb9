"""The causal projection in slippery rooms, against a NumPy recursion and an occupancy program."""

import time

import cvxpy
import jax
import numpy as np
import scipy.optimize

import telicjax as tx
from experiments.benchmarks.harness import Row, Timing, measure
from tests.telic.experiences.causal_oracles import occupancy_program, tables

HORIZON = 200


def problem(world, size):
    """A random default policy, features by state, and their means under a tilt of that policy."""
    env, cells = world.environment, np.asarray(world.cells)
    policy = tx.TabularPolicy(0.5 * np.random.default_rng(0).normal(size=env.legal.shape))
    columns = [cells[:, 1] > 0.7 * cells.max(), cells[:, 0] / cells.max(), cells.sum(1) % 7 == 0]
    features = np.stack(columns, 1)[:, :size]
    dual = numpy_dual(policy, env, features)
    return policy, env, features, dual(np.array([0.2, 0.3, -0.5])[:size])[1]


def numpy_dual(policy, env, features):
    """`E[V_0]` by a backward pass, and its gradient by a forward one, with actions first in memory."""
    moves, means = tables(env, features[np.asarray(env.successors)])
    order = np.arange(env.legal.size).reshape(env.legal.shape).T.ravel()
    moves, means, log_default = moves[order], means[order], np.asarray(policy.log_probs).T.ravel()
    arrivals, initial = moves.T.tocsr(), np.asarray(env.initial)

    def dual(multipliers):
        logits, values, policies = log_default + means @ multipliers, np.zeros(env.n_states), []
        for _ in range(HORIZON):
            q = (logits + moves @ values).reshape(env.n_actions, -1)
            peak = q.max(0)
            odds = np.exp(q - peak)
            total = odds.sum(0)
            values = peak + np.log(total)
            policies.append(odds / total)
        visits, occupancy = initial, 0
        for step in reversed(policies):
            pairs = (step * visits).ravel()
            visits, occupancy = arrivals @ pairs, occupancy + pairs
        return initial @ values, occupancy @ means

    return dual


def under_bfgs(dual, target):
    def loss(multipliers):
        value, mean = dual(multipliers)
        return (value - multipliers @ target) / HORIZON, (mean - target) / HORIZON

    return (
        -HORIZON
        * scipy.optimize.minimize(loss, 0 * target, jac=True, method="BFGS", options={"gtol": 1e-7}).fun
    )


def distance(env, features):
    def solve(logits, target):
        experiences = tx.MarkovExperiences(tx.TabularPolicy(logits), env, features, HORIZON)
        return tx.telic_distance(experiences.causal(), tx.TelicState(target, target))

    return solve


def against_numpy():
    jax.config.update("jax_enable_x64", True)
    for rooms, size in (2, 1), (2, 3), (7, 1), (7, 3):
        policy, env, features, target = problem(tx.GridWorld.rooms(rooms, rooms, 8, slip=0.2), size)
        solve = distance(env, features)
        theirs = measure(under_bfgs, numpy_dual(policy, env, features), target)
        job = f"causal distance, {env.n_states:,} states, horizon {HORIZON}, K = {size}"
        for interface, function in ("eager", solve), ("jit", jax.jit(solve)):
            ours = measure(function, policy.logits, target)
            accuracy = f"within {abs(ours.result / theirs.result - 1):.0e}"
            yield Row(job, interface, ours, "NumPy soft Bellman under BFGS", theirs, accuracy)
        with jax.enable_x64(False):
            single = measure(
                jax.jit(distance(*jax.tree.map(np.asarray, (env, features)))),
                np.asarray(policy.logits),
                target,
            )
        accuracy = f"within {abs(float(single.result) / theirs.result - 1):.0e}"
        yield Row(job, "jit, float32", single, "the same, in float64", theirs, accuracy)
        slope = measure(jax.jit(jax.grad(solve)), policy.logits, target)
        yield Row(job, "jit(grad)", slope, accuracy=f"{slope.seconds / ours.seconds:.1f}× the value's time")


def scale_against_cvxpy():
    jax.config.update("jax_enable_x64", True)
    for size in 1, 3:
        policy, env, features, target = problem(tx.GridWorld.rooms(2, 2, 8, slip=0.2), size)
        ours = measure(jax.jit(distance(env, features)), policy.logits, target)
        start, by_outcome = time.perf_counter(), features[np.asarray(env.successors)]
        try:
            found = occupancy_program(policy.probs, env, by_outcome, HORIZON, target, target, time_limit=60.0)
            accuracy = f"within {abs(ours.result / found - 1):.0e}"
        except cvxpy.SolverError:
            accuracy = "the peer failed"
        job = f"causal distance, {env.n_states} states, horizon {HORIZON}, K = {size}"
        theirs = Timing(time.perf_counter() - start, 0, None)
        yield Row(job, "jit", ours, "CVXPY with Clarabel, for at most 60 s", theirs, accuracy)


def scale_memory():
    policy, env, features, target = problem(tx.GridWorld.rooms(27, 27, 8, slip=0.2), 3)

    def solve(target):
        experiences = tx.MarkovExperiences(policy, env, features, HORIZON).causal()
        found = tx.project(experiences, tx.TelicState(target, target))
        return found.converged, found.experiences.policy.logits

    ours = measure(solve, target)
    job = f"causal projection and its policy, {env.n_states:,} states, K = 3"
    yield Row(job, "eager, float32", ours, accuracy=f"converged: {ours.result[0]}")


JOBS = {
    "against_numpy": against_numpy,
    "scale_against_cvxpy": scale_against_cvxpy,
    "scale_memory": scale_memory,
}
