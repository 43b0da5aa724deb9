"""Relevant information, optimal values and goal transitions.

The jobs on MovingAI maps read `room-32-32-4.map`, `room-64-64-8.map` and `Berlin_1_256.map` from the folder
named by the variable `MOVINGAI`; the maps are published at https://movingai.com/benchmarks/mapf.html.
"""

import contextlib
import functools
import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import telicjax as tx
from experiments.benchmarks import relevance_peers as peers
from experiments.benchmarks.harness import Row, Timing, measure, measure_once
from telicjax.relevance.inputs import check, prepare
from telicjax.relevance.solver.runs import start_noise

UNEVEN_ROOMS = Path(__file__).parents[2] / "tests" / "data" / "uneven-six-rooms.txt"
KEY = jax.random.key


def movingai(name, **options):
    if "MOVINGAI" not in os.environ:
        raise SystemExit(f"set MOVINGAI to a folder that holds {name}.map")
    return tx.GridWorld.from_file(Path(os.environ["MOVINGAI"]) / f"{name}.map", **options)


def navigation(world, goals=None):
    states = world.environment.n_states
    chosen = None if goals is None else np.random.default_rng(0).choice(states, goals, replace=False)
    return tx.TaskFamily.navigation(world.environment, chosen)


def status(result):
    return f"{tx.Status(int(result.status.max())).name.lower()} in {int(result.steps.sum()):,} steps"


def against_mirror_descent(world, betas, max_seconds):
    """Both start from the same noise. The baseline stops within 0.01% of our excess, or by our own rule."""
    tasks = navigation(world)
    successors = np.asarray(world.environment.successors[..., 0])
    noise = start_noise(prepare(tasks, *check(tasks, 1.0, 0.0)[1:]), None)[0, ..., 0]
    for alpha in (0, 0.5):
        for beta in betas:
            ours = measure(functools.partial(tx.relevant_information, tasks, beta=beta, alpha=alpha))
            least, excess = float(ours.result.lagrangian), float(ours.result.excess)
            stops = {"target": least + 1e-4 * excess, "tolerance": 1e-6 * excess, "max_seconds": max_seconds}
            history = peers.mirror_descent(successors, alpha, beta, noise, **stops)
            seconds, reached = history[-1]
            near = next((step.seconds for step in history if step.lagrangian <= least + 1e-2 * excess), None)
            accuracy = f"peer's excess {(reached - least) / excess:+.2%} from ours"
            accuracy += ", stopped unfinished" * (seconds >= max_seconds)
            accuracy += f"; within 1% after {near:.2g} s" if near else ""
            job = f"minimize the Lagrangian, {len(successors)} states, alpha {alpha}, beta {beta}"
            yield Row(job, "eager", ours, "mirror descent on SciPy's LU", Timing(seconds, 0, None), accuracy)


def lagrangian():
    yield from against_mirror_descent(tx.GridWorld.rooms(2, 3), (0.01, 0.1, 1), 8)


def scale_lagrangian():
    yield from against_mirror_descent(tx.GridWorld.from_file(UNEVEN_ROOMS), (0.1,), 120)


def interfaces():
    tasks, betas = navigation(tx.GridWorld.rooms(2, 3)), np.geomspace(0.01, 10, 12)

    def solve(beta):
        return tx.relevant_information(tasks, beta=beta, alpha=0.5)

    def information(beta):
        return solve(beta).goal_information

    job = "relevant information, 157 states, alpha 0.5"
    value = measure(jax.jit(information), 0.1)
    yield Row(job, "jit", value)
    slope = measure(jax.jit(jax.grad(information)), 0.1)
    yield Row(job, "grad", slope, accuracy=f"{slope.seconds / value.seconds:.1f}× the value's time")
    yield Row(f"{job}, 12 betas", "vmap", measure(jax.jit(jax.vmap(information)), jnp.asarray(betas)))
    curve = measure(lambda: tx.frontier(tasks, betas, alpha=0.5))
    yield Row("frontier, 157 states, alpha 0.5, 12 betas", "eager", curve, accuracy=status(curve.result))
    inverse = measure(lambda: tx.least_information(tasks, utility=-12, alpha=0.5))
    yield Row(
        "least information for a utility, 157 states", "eager", inverse, accuracy=status(inverse.result)
    )
    limit = measure(lambda: tx.relevant_information(tasks, beta=np.inf))
    yield Row(
        "relevant information, 157 states, infinite beta", "eager", limit, accuracy=status(limit.result)
    )
    cost = functools.partial(tx.lagrangian, tasks=tasks, beta=0.1)
    policy = tx.TabularPolicy.uniform(*tasks.allowed.shape)
    value, slope = measure(cost, policy), measure(jax.jit(jax.grad(cost)), policy)
    job = "the Lagrangian of a policy, 157 states"
    yield Row(job, "eager", value)
    yield Row(job, "grad", slope, accuracy=f"{slope.seconds / value.seconds:.1f}× the value's time")


def optimal_values():
    world = (
        movingai("room-32-32-4", slip=0.2)
        if "MOVINGAI" in os.environ
        else tx.GridWorld.from_file(UNEVEN_ROOMS, slip=0.2)
    )
    successors, probs = np.asarray(world.environment.successors), np.asarray(world.environment.probs)
    ours = measure(tx.optimal_values, navigation(world))
    job, epsilon = f"optimal values for all goals, {len(probs)} states, slip 0.2", 1e-4
    with contextlib.redirect_stdout(io.StringIO()):
        results = {"pymdptoolbox": peers.mdptoolbox_values(successors, probs, range(len(probs)), epsilon)}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results["mdpax"] = pool.submit(peers.mdpax_values, successors, probs, epsilon).result()
    for peer, (seconds, values) in results.items():
        accuracy = f"values within {np.abs(values - ours.result.values).max():.0e}"
        yield Row(job, "eager", ours, peer, Timing(seconds, 0, None), accuracy)


def transitions():
    for world, episodes in (tx.GridWorld.rooms(2, 3), 32_000), (tx.GridWorld.from_file(UNEVEN_ROOMS), 16_000):
        tasks, successors = navigation(world), np.asarray(world.environment.successors[..., 0])
        policy = tx.relevant_information(tasks, beta=np.inf).policy
        theirs = measure_once(peers.numpy_transitions, successors, np.asarray(policy.probs), episodes, 0)
        means, errors = theirs.result

        def run(episodes, policy=policy, tasks=tasks):
            return tx.goal_transitions(policy, tasks, key=KEY(0), episodes=episodes)

        def error(result):
            return np.sqrt(np.mean(np.square([result.new_error, result.old_error])))

        wanted = np.sqrt(np.mean(errors**2))
        needed = episodes // 4
        while error(run(needed)) > wanted:
            needed += needed // 10
        ours = measure(run, needed)
        apart = np.sqrt(np.mean((means - np.array([ours.result.new, ours.result.old])) ** 2))
        accuracy = f"standard errors {error(ours.result):.4f} and {wanted:.4f}; estimates {apart:.4f} apart"
        yield Row(
            f"goal transitions, {len(successors)} states", "eager", ours, "vectorized NumPy", theirs, accuracy
        )


def one_step():
    rng, betas = np.random.default_rng(0), np.geomspace(0.1, 30, 30)
    for states, actions in (32, 4), (320, 16):
        task = rng.dirichlet(np.ones(states)), rng.random((states, actions))
        ours, theirs = (
            measure(tx.one_step_frontier, *task, betas),
            measure(peers.blahut_arimoto, *task, betas, 1e-6),
        )
        accuracy = f"utilities within {np.abs(ours.result.utility - theirs.result).max():.0e}"
        yield Row(
            f"one-step frontier, {states} × {actions}, 30 betas",
            "eager",
            ours,
            "NumPy Blahut–Arimoto",
            theirs,
            accuracy,
        )


def once(job, function):
    """A row whose time includes compilation, and whose peak memory includes the rows before it."""
    timing = measure_once(function)
    return Row(job, "first call", timing, accuracy=status(timing.result))


def scale_all_goals():
    tasks = navigation(movingai("room-64-64-8"))
    job = "room-64-64-8, all 3,232 goals"
    yield (row := once(f"{job}, infinite beta", lambda: tx.relevant_information(tasks, beta=np.inf)))
    policy = row.ours.result.policy
    yield once(f"{job}, transitions", lambda: tx.goal_transitions(policy, tasks, key=KEY(0)))
    yield once(f"{job}, 16 clusters", lambda: tx.cluster_goals(policy, tasks, 16, key=KEY(0)))


def scale_finite_beta():
    tasks = navigation(movingai("room-64-64-8"), 128)
    yield once("room-64-64-8, 128 goals, beta 0.1", lambda: tx.relevant_information(tasks, beta=0.1))


def berlin(goals):
    tasks = navigation(movingai("Berlin_1_256"), goals)
    yield once(
        f"Berlin_1_256, {goals} goals, infinite beta", lambda: tx.relevant_information(tasks, beta=np.inf)
    )


JOBS = {
    "lagrangian": lagrangian,
    "interfaces": interfaces,
    "optimal_values": optimal_values,
    "transitions": transitions,
    "one_step": one_step,
    "scale_lagrangian": scale_lagrangian,
    "scale_all_goals": scale_all_goals,
    "scale_finite_beta": scale_finite_beta,
    **{f"scale_berlin_{goals}": functools.partial(berlin, goals) for goals in (64, 128, 256)},
}
