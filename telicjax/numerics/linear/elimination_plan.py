"""Planning sparse Gaussian elimination on the host, once for each sparsity pattern.

All goals share the pattern, so the plan is a straight-line program whose values are rows, one number per
goal. Every instruction is `base + Σ left · pivot · right`, and a batch of independent ones is a few gathers.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from telicjax.numerics.linear.graph import Graph

MAX_PRODUCTS = 2_000_000
"""Patterns that fill in beyond this many products for each goal are solved iteratively instead."""

ZERO, ONE = 0, 1
TERMS = 3


class Program(NamedTuple):
    """Batches of instructions. Each batch appends its results to the rows written so far.

    Attributes:
        code: for each instruction its base, whether to invert the result, and the three rows of each term.
        outputs: the rows that hold one result for each state.
        used: how many blocks hold instructions, if the rest are padding.
    """

    code: Int[np.ndarray | Array, "blocks batches fields width"]
    outputs: Int[np.ndarray | Array, " S"]
    used: Int[np.int32 | Array, ""] | None = None

    @property
    def rows(self) -> int:
        """How many it appends."""
        return self.code.size // self.code.shape[2]


class Plan(NamedTuple):
    """The factorization, whose outputs are the inverse pivots, and the two substitutions that read it."""

    factor: Program
    solve: Program
    solve_transposed: Program


@functools.lru_cache(maxsize=16)
def elimination_plan(graph: Graph, width: int, max_products: int = MAX_PRODUCTS) -> Plan | None:
    """The plan for `I - P` in batches of `width` instructions, or `None` if it would be too large.

    The factorization's first rows are 0, 1, each state's chance to leave the system, and `P` by neighbour.
    """
    order = _minimum_degree(graph.neighbours, max_products)
    if order is None:
        return None
    states, degree = graph.neighbours.shape
    outside = -1
    rows = {(state, outside): 2 + state for state in range(states)}
    for slot, column in enumerate(graph.neighbours.T.tolist(), 1):
        rows |= {(state, to): 2 + slot * states + state for state, to in enumerate(column) if to != state}
    factor = _Scheduler(2 + (degree + 1) * states, width)
    updates, pivots = defaultdict(list), [ZERO] * states
    for state, later in order:
        onward = [*later, outside]
        for entry in [(state, to) for to in onward] + [(source, state) for source in later]:
            rows[entry] = factor.add(rows.get(entry, ZERO), updates.pop(entry, []))
        # Summing the ways out, where plain elimination subtracts the way back from 1, keeps every digit
        # in float32 (Grassmann, Taksar and Heyman).
        leaving = [(rows[state, to], ONE, ONE) for to in later]
        pivot = pivots[state] = factor.add(rows[state, outside], leaving or [(ZERO, ZERO, ZERO)], invert=True)
        targets = [(to, rows[state, to]) for to in onward if rows[state, to] != ZERO]
        for source in later:
            if (left := rows[source, state]) != ZERO:
                for to, right in targets:
                    if to != source:
                        updates[source, to].append((left, pivot, right))
    transposed = {(to, source): row for (source, to), row in rows.items()}
    return Plan(factor.program(pivots), *(_substitution(order, r, pivots, width) for r in (rows, transposed)))


def _minimum_degree(neighbours: np.ndarray, max_products: int) -> list[tuple[int, list[int]]] | None:
    """Each state in order of elimination, with the states still adjacent to it by then."""
    adjacent = {state: set(row) - {state} for state, row in enumerate(neighbours.tolist())}
    for state, others in adjacent.items():
        for other in others:
            adjacent[other].add(state)
    order, products = [], 0
    while adjacent:
        # A round takes many states that do not touch, so that their instructions can share batches.
        limit = min(map(len, adjacent.values())) + 1
        touched = set()
        candidates = [(len(others), state) for state, others in adjacent.items() if len(others) <= limit]
        for _, state in sorted(candidates):
            if state not in touched:
                later = adjacent.pop(state)
                touched |= later
                for other in later:
                    adjacent[other] |= later
                    adjacent[other] -= {other, state}
                order.append((state, sorted(later)))
                products += len(later) ** 2
                if products > max_products:
                    return None
    return order


def _substitution(order: list, rows: dict, pivots: list[int], width: int) -> Program:
    """Both substitutions, on rows 0, 1 and the right-hand side; `left` and `pivot` read the factors."""
    scheduler = _Scheduler(2 + len(order), width, own_factors=False)
    values, updates = list(range(2, 2 + len(order))), defaultdict(list)
    for state, later in order:
        values[state] = scheduler.add(values[state], updates.pop(state, []))
        for other in later:
            updates[other].append((rows[other, state], pivots[state], values[state]))
    for state, later in reversed(order):
        terms = [(rows[state, other], pivots[other], values[other]) for other in later]
        values[state] = scheduler.add(values[state], terms)
    return scheduler.program(values)


class _Scheduler:
    """Puts each instruction in the first batch that has room and follows those of its operands."""

    def __init__(self, inputs: int, width: int, *, own_factors: bool = True) -> None:
        self.inputs, self.width = inputs, width
        self.latest = max if own_factors else lambda term: term[2]
        self.batches: list[list[list[int]]] = [[]]
        self.skip: dict[int, int] = {}

    def add(self, base: int, terms: list[tuple[int, int, int]], *, invert: bool = False) -> int:
        """The row that will hold the sum. A long sum is a chain that starts with the terms ready first."""
        terms.sort(key=self.latest)
        for end in range((len(terms) - 1) % TERMS + 1, len(terms) + 1, TERMS):
            group = terms[max(end - TERMS, 0) : end]
            ready = (max(base, self.latest(group[-1])) - self.inputs) // self.width + 1
            batch = self._with_room(max(ready, 0))
            fields = [base, invert and end == len(terms), *(row for term in group for row in term)]
            base = self.inputs + batch * self.width + len(self.batches[batch])
            self.batches[batch].append(fields + [ZERO] * (2 + 3 * TERMS - len(fields)))
            if len(self.batches[batch]) == self.width:
                self.skip[batch] = batch + 1
        return base

    def _with_room(self, batch: int) -> int:
        while batch in self.skip:
            self.skip[batch] = self.skip.get(self.skip[batch], self.skip[batch])
            batch = self.skip[batch]
        if batch == len(self.batches):
            self.batches.append([])
        return batch

    def program(self, outputs: list[int]) -> Program:
        code = np.full((len(self.batches), self.width, 2 + 3 * TERMS), ZERO, np.int32)
        for instructions, batch in zip(code, self.batches, strict=True):
            instructions[: len(batch)] = batch or ZERO
        return Program(np.ascontiguousarray(code.transpose(0, 2, 1))[None], np.array(outputs, np.int32))
