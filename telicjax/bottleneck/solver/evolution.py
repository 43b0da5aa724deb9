"""The search for a multivariate bottleneck: a population whose best are varied to replace the rest.

An update moves an item in one bottleneck at a time, so it cannot exchange two groups' codes, and independent
starts end far apart. Variations of a good start take a few updates each, and make such moves.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from telicjax.bottleneck.solver.networks import Codes, Encoders, Networks
from telicjax.bottleneck.solver.reseeding import tidy
from telicjax.bottleneck.solver.seeding import draw_once, redraw
from telicjax.bottleneck.solver.soft import accelerate, tolerance_of
from telicjax.bottleneck.solver.source import floored
from telicjax.core.arrays import gather
from telicjax.numerics.loop import Outcome
from telicjax.numerics.settings import Settings

_RUNGS, _GENERATIONS = 2, 14
_MOST_UPDATES = 30
# A generation is judged once an update gains less than this share of the Lagrangian.
_PRECISION = 5e-4
_KINDS = _SWAP, _SHIFT, _SHAKE, _SEED = range(4)


def best_encoders(
    networks: Networks, beta: Array, sizes: tuple[int, ...], key: PRNGKeyArray, count: int, settings: Settings
) -> Outcome[Encoders]:
    """The best encoders into clusters of these sizes that `count` random starts lead to."""
    masses = tuple(mass.ravel() for mass in networks.mass)
    shapes = [(count, size, len(mass)) for size, mass in zip(sizes, masses, strict=True)]
    choices, *noise = draw_once(key, [(count, 5), *shapes], beta.dtype)
    lanes, kept = np.arange(count), -(-count // 4)
    # Every other start is annealed up to beta, since at a high one the updates stall at once.
    lowest = np.where(lanes % 2, lanes / count, 1).astype(beta.dtype)

    def lower(at: Codes, change: Codes) -> Codes:
        return jax.tree.map(lambda m, a, c: jnp.broadcast_to(m, a.shape) * c / a, masses, at, change)

    def generation(carry: tuple, age: Array) -> tuple[tuple, None]:
        codes, costs, steps = carry
        selecting = age > _RUNGS
        best, order = jax.lax.top_k(-costs, kept)
        parents = jnp.where(selecting, gather(order, lanes % kept), lanes)
        kinds = jnp.where(
            selecting, jnp.where(lanes < kept, -1, (lanes // kept + lanes + age) % len(_KINDS)), -1
        )
        shaken = jnp.where(age == 0, 1, jnp.where(selecting, 0, 0.1)).astype(beta.dtype)
        draws = jax.tree.map(lambda each: redraw(each, age), (choices, tuple(noise)))
        codes = tuple(gather(code, parents) for code in codes)
        codes = jax.vmap(functools.partial(_vary, networks, shaken))(codes, kinds, *draws)
        betas = jnp.minimum(beta, beta ** (lowest + (1 - lowest) * age.astype(beta.dtype) / _RUNGS))
        goal = count * _PRECISION * jnp.where(selecting, jnp.maximum(jnp.abs(best[0]), 0.1), 2)
        brief = Settings(goal, jnp.minimum(settings.max_steps, _MOST_UPDATES), settings.valid)
        found = accelerate(lambda codes: jax.vmap(networks.sweep)(codes, betas), lower, codes, beta, brief)
        relevance, complexity = jax.vmap(networks.informations)(found.state)
        return (found.state, complexity - beta * relevance, steps + found.steps), None

    start = (
        tuple(jnp.ones(shape, beta.dtype) for shape in shapes),
        jnp.zeros(count, beta.dtype),
        jnp.int32(0),
    )
    codes, costs, steps = jax.lax.scan(generation, start, jnp.arange(_GENERATIONS, dtype=jnp.int32))[0]
    goal = tolerance_of(settings, beta)

    def finish(last: Outcome, _: None) -> tuple[Outcome, None]:
        start = tuple(tidy(mass, code, goal)[0] for mass, code in zip(masses, last.state, strict=True))
        exact = dataclasses.replace(settings, tolerance=goal)
        found = accelerate(lambda codes: networks.sweep(codes, beta), lower, start, beta, exact)
        return found._replace(steps=last.steps + found.steps), None

    # The first pass converges, and the second merges the copies which that leaves.
    winner = Outcome(
        tuple(code[jnp.argmin(costs)] for code in codes), jnp.int32(0), jnp.zeros_like(beta), steps
    )
    found = jax.lax.scan(finish, winner, length=2)[0]
    return found._replace(state=networks.to_encoders(found.state))


def _vary(
    networks: Networks, shaken: Array, codes: Codes, kind: Array, choices: Float[Array, " 5"], noise: Codes
) -> Codes:
    """The encoders after one random change of this kind, if any, and with the share `shaken` made random."""

    def pick(choice: int, size: int) -> Array:
        return ((1 - choices[choice]) * size).astype(jnp.int32)

    def kin(index: int, choice: int) -> Float[Array, "1 P"]:
        """How surely each item has the same clusters as a random one, in all bottlenecks of these parents."""
        item, shares = pick(choice, codes[index].shape[1]), 1
        for mate in networks.mates(index):
            shares *= jnp.sum(codes[mate] * gather(codes[mate].T, item)[:, None], 0, keepdims=True)
        return jnp.asarray(shares)

    varied = []
    for index, code in enumerate(codes):
        (size, items), chosen = code.shape, pick(0, len(codes)) == index
        others, shakes = [mate for mate in networks.mates(index) if mate != index], kind == _SHAKE
        if others:
            # Two groups exchange their codes.
            first, second = kin(index, 1), kin(index, 2)
            one, other = (gather(code.T, pick(choice, items))[:, None] for choice in (1, 2))
            swapped = code * jnp.maximum(1 - first - second, 0) + first * other + second * one
            # Within one cluster of another bottleneck, this one's clusters are renumbered.
            within = gather(codes[others[0]], pick(3, len(codes[others[0]])))[None]
            shifted = code + within * (gather(code, (np.arange(size) + 1 + pick(4, size - 1)) % size) - code)
            code = jnp.where(kind == _SWAP, swapped, jnp.where(chosen & (kind == _SHIFT), shifted, code))
        else:
            shakes |= kind == _SWAP
        # One cluster starts again from a single item.
        seeds = chosen & ((kind == _SEED) | (kind == _SHIFT) & (not others))
        replaced = seeds & (np.arange(size)[:, None] == pick(3, size))
        code = jnp.where(replaced, np.arange(items)[None] == pick(1, items), code)
        share = jnp.where(chosen & shakes, 0.7, shaken)
        varied.append(floored((1 - share) * code + share * noise[index] ** 6 * 7 / size + 1e-3 * (kind >= 0)))
    return tuple(varied)
