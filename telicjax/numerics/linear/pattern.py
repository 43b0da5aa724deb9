"""A sparsity pattern with its plan of elimination, in the form that compiles least often."""

import functools

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from telicjax.core.memory import device_memory
from telicjax.core.widths import elimination_widths
from telicjax.numerics.linear.elimination_plan import MAX_PRODUCTS, TERMS, Plan, Program, elimination_plan
from telicjax.numerics.linear.graph import Graph

# Rows that are reserved for other walls must be cleared in each factorization, which beyond this shows.
_MOST_RESERVED = 2**23
_MOST_STATES = 1024


class Pattern(eqx.Module):
    """A small pattern and its plan as arrays, padded to shapes that any map of as many cells shares."""

    neighbours: Int[Array, "S N"]
    plan: Plan


def pattern_of(successors: Int[ArrayLike, "S A M"], columns: int) -> Pattern | Graph:
    """For systems with this many right-hand sides. A large one is static, and planned only when needed."""
    states, actions, _ = np.shape(successors)
    graph = Graph(successors, max(1, min(actions, 8, states - 1)))
    width, block = elimination_widths(states)
    room = _room(states, graph.neighbours.shape[1], width)
    if states > _MOST_STATES or room[0] * width * columns > _MOST_RESERVED:
        return graph
    plan = _padded_plan(graph, width, block, room)
    if plan is None:
        return graph
    return Pattern(jnp.asarray(graph.neighbours), Plan(*(Program(*map(jnp.asarray, p)) for p in plan)))


def plan_of(pattern: Pattern | Graph | None, columns: int) -> Plan | None:
    """The plan for this many right-hand sides, or `None` if they must be solved iteratively."""
    if not isinstance(pattern, Graph):
        return pattern and pattern.plan
    width = elimination_widths(len(pattern.neighbours))[0]
    # Idle instructions take room too.
    while (plan := elimination_plan(pattern, width)) and width > 32:
        if plan.factor.rows * columns * 8 < device_memory() / 8:
            break
        width //= 2
    return plan


def _room(states: int, degree: int, width: int) -> tuple[int, int, int]:
    """Batches that hold each program of an open square, which fills in most, by a fit to such squares."""
    denser = max(1, degree / 4)
    factor = max(states**1.65 / width, 0.7 * states**1.08) * denser**1.3
    solve = max(2 * states**1.2 / width, 2 * states**0.7) * denser**0.7
    return int(1.3 * factor + 8), int(1.3 * solve + 8), int(1.3 * solve + 8)


@functools.lru_cache(maxsize=16)
def _padded_plan(graph: Graph, width: int, block: int, room: tuple[int, ...]) -> Plan | None:
    plan = elimination_plan(graph, width, min(MAX_PRODUCTS, TERMS * room[0] * width))
    if plan is None or any(program.code.shape[1] > size for program, size in zip(plan, room, strict=True)):
        return None

    def pad(program: Program, batches: int) -> Program:
        (code,), blocks = program.code, -(-batches // block)
        padded = np.pad(code, ((0, blocks * block - len(code)), (0, 0), (0, 0)))
        used = np.int32(-(-len(code) // block))
        return Program(padded.reshape(blocks, block, *code.shape[1:]), program.outputs, used)

    return Plan(*map(pad, plan, room))
