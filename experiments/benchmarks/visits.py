"""Relevant information weighted by visits, against plain alternation in NumPy on the one-inverse form."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import telicjax as tx
from experiments.benchmarks.harness import Row, Timing, duration, measure

BETAS = (0.01, 0.1, 1.0)
# The best of a few runs of alternation, in nats for each episode: upper bounds.
BEST_KNOWN = {(2, 2, 3): (0.2727, 1.778, 9.225), (2, 3, 5): (0.8001, 3.8836, 17.5212)}
PEER = "NumPy alternation"


def alternate(successors, beta, prior):
    """The objective after each round: the soft Bellman policy for `prior`, then its marginal over goals."""
    states = len(successors)
    places = (states * np.arange(states)[:, None] + successors).ravel()
    while True:
        moves = np.bincount(places, np.exp(-beta) * prior.ravel(), states**2).reshape(states, states)
        reach = np.linalg.inv(np.eye(states) - moves)
        own = np.diagonal(reach)
        yield np.log(own).mean() - np.log(reach).mean()
        demand = reach.T @ (1 / reach - np.diag(states / own)) @ reach.T
        prior = np.maximum(prior * demand.ravel()[places].reshape(prior.shape), 1e-40)
        prior /= prior.sum(1, keepdims=True)


def run_alternation(successors, beta, best, ours, seed):
    """Seconds, the value reached, and the seconds until it was first within 0.5% of the best known.

    A run ends within 0.01% of our value, or when a round gains under a millionth, which is our tolerance.
    The first starts uniform; runs from random priors follow until one ends within 0.5% of the best known.
    """
    rng, began, near, noise = np.random.default_rng(seed), time.perf_counter(), None, 0.0
    while near is None:
        prior, last, noise = np.exp(noise * rng.normal(size=successors.shape)), np.inf, 0.4
        for value in alternate(successors, beta, prior / prior.sum(1, keepdims=True)):
            if near is None and value <= 1.005 * best:
                near = time.perf_counter() - began
            if value <= min(1.0001 * ours, 1.005 * best) or last - value < 1e-6 * value:
                break
            last = value
    return time.perf_counter() - began, value, near


def alternation():
    totals = np.zeros(3)
    for rooms, known in BEST_KNOWN.items():
        environment = tx.GridWorld.rooms(*rooms).environment
        tasks, successors = tx.TaskFamily.navigation(environment), np.asarray(environment.successors[..., 0])
        for beta, best in zip(BETAS, known, strict=True):
            ours = measure(functools.partial(tx.relevant_information, tasks, beta=beta, weighting="visits"))
            least = float(ours.result.lagrangian)
            runs = [run_alternation(successors, beta, best, least, seed) for seed in range(3)]
            seconds, reached, near = np.median(runs, 0)
            accuracy = f"{least / best - 1:+.2%} and {reached / best - 1:+.2%} from the best known"
            accuracy += f"; peer within 0.5% after {duration(near)}"
            job = f"information along episodes, {len(successors)} states, beta {beta:g}"
            totals += ours.seconds, seconds, near
            yield Row(job, "eager", ours, PEER, Timing(seconds, 0, None), accuracy)
    ours, theirs = (Timing(total, 0, None) for total in totals[:2])
    yield Row("all six", "eager", ours, PEER, theirs, f"peer within 0.5% after {duration(totals[2])}")


def interfaces():
    tasks, betas = tx.TaskFamily.navigation(tx.GridWorld.rooms(2, 3).environment), np.geomspace(0.01, 10, 12)
    slippery = tx.TaskFamily.navigation(tx.GridWorld.rooms(2, 3, slip=0.1).environment)

    def information(beta, tasks=tasks):
        return tx.relevant_information(tasks, beta=beta, weighting="visits").information

    job = "information along episodes, 157 states"
    yield Row(f"{job}, beta 0.1", "jit", measure(jax.jit(information), 0.1))
    yield Row(f"{job}, beta 0.1", "grad", measure(jax.jit(jax.grad(information)), 0.1))
    yield Row(f"{job}, beta 0.1, slip 0.1", "eager", measure(information, 0.1, slippery))
    yield Row(f"{job}, 12 betas", "vmap", measure(jax.jit(jax.vmap(information)), jnp.asarray(betas)))
    yield Row(f"{job}, 12 betas", "frontier", measure(lambda: tx.frontier(tasks, betas, weighting="visits")))


JOBS = {"alternation": alternation, "interfaces": interfaces}
