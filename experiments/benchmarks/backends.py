"""Large sweeps on the default device beside the same machine's CPU, with the share of bandwidth reached."""

import jax
import jax.numpy as jnp
import numpy as np

import telicjax as tx
from experiments.benchmarks.harness import Row, measure
from experiments.benchmarks.projection import problems


def projections():
    log_probs, features, targets = problems(4096, 10_000, 5)
    experiences = jax.vmap(tx.FiniteExperiences, (0, None))(jnp.asarray(log_probs), jnp.asarray(features))
    solve = jax.jit(jax.vmap(lambda one, target: tx.project(one, tx.TelicState(target, target))))
    return "4,096 projections, 10,000 outcomes", lambda: solve(experiences, targets), 10_000


def lagrangians():
    tasks = tx.TaskFamily.navigation(tx.GridWorld.rooms(2, 3).environment)
    solve = jax.jit(jax.vmap(lambda beta: tx.relevant_information(tasks, beta=beta, alpha=0.5)))
    return (
        "relevant information at 128 betas, six rooms",
        lambda: solve(np.geomspace(0.01, 10, 128)),
        tasks.allowed.size,
    )


def bottlenecks():
    joint = np.random.default_rng(0).dirichlet(np.full(64, 0.3), 256)
    solve = jax.jit(jax.vmap(lambda beta: tx.information_bottleneck(joint, beta=beta, key=jax.random.key(0))))
    return "bottlenecks at 128 betas, 256 × 64", lambda: solve(np.geomspace(2, 50, 128)), 256 * 256


def scale_against_the_cpu():
    """The share counts each step as reading and writing its main array once, so it is a lower bound."""
    if jax.default_backend() == "cpu":
        return
    block = jnp.ones(2**28)
    bandwidth = 2 * block.nbytes / measure(jax.jit(lambda x: x + 1), block).seconds
    for build in (projections, lagrangians, bottlenecks):
        job, solve, elements = build()
        ours = measure(solve)
        with jax.default_device("cpu"):
            theirs = measure(build()[1])
        share = 2 * 4 * elements * int(ours.result.steps.sum()) / ours.seconds / bandwidth
        unsolved = int((~ours.result.converged).sum())
        note = f"{unsolved} unsolved; at least {share:.0%} of {bandwidth / 1e9:,.0f} GB/s"
        yield Row(job, "jit(vmap), float32", ours, "the CPU backend", theirs, note)


JOBS = {"scale_against_the_cpu": scale_against_the_cpu}
