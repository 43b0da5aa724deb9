"""The search of Algorithm 2: a tree of policies, grown on the host by batches of compiled steps."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, PyTree

from telicjax.core.checks import is_traced, require_count, require_shape, require_within
from telicjax.core.status import Status
from telicjax.numerics.settings import Settings
from telicjax.telic.control.solver.bound import least_complexities
from telicjax.telic.control.solver.family import ExperiencesOf, trace_family
from telicjax.telic.control.solver.steps import Stepper, describe, into, toward
from telicjax.telic.representation import Representation, require_states
from telicjax.telic.state import TelicState

MAX_SEARCHED_STATES = 1000
_INWARD = np.array([[1.0], [-1.0]])


@dataclasses.dataclass(eq=False)
class Node:
    """A policy, one step of this `divergence` from its parent. Its moments round as their `deviations`."""

    x: np.ndarray
    moments: np.ndarray
    deviations: np.ndarray
    parent: "Node | None" = None
    divergence: float = 0.0

    def path(self) -> list["Node"]:
        """The nodes from the default policy to this one."""
        nodes: list[Node] = [self]
        while nodes[-1].parent is not None:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]


class Attempt(NamedTuple):
    """A step toward a target, with the telic distance to it before, or infinity if unknown, and after."""

    node: Node
    before: float
    after: float
    status: Status


type _Job = tuple[int, Node, np.ndarray | None]
"""A target, the node to step from, and the `[2, K]` bounds of the state that it entered."""


class Explorer:
    """Finds `reached`, a node in each state that it can, and keeps every attempt on the others.

    `untried` holds for each target the groups of nodes that entered a state together, with its bounds.
    `least` is a lower bound on each state's divergence from the default policy.
    """

    def __init__(
        self,
        experiences_of: ExperiencesOf,
        policy: PyTree,
        states: Sequence[TelicState] | Representation,
        delta: ArrayLike,
        per_step: bool,
        tolerance: ArrayLike | None,
        max_steps: int,
    ) -> None:
        if is_traced((policy, states, delta, tolerance)):
            raise ValueError("policy, states and delta must be concrete; only best_policy can be traced")
        states = states.states if isinstance(states, Representation) else states
        require_states(states)
        if len(states) > MAX_SEARCHED_STATES:
            raise ValueError(f"states has {len(states):,} states; the limit is {MAX_SEARCHED_STATES:,}")
        self.states, self.delta = list(states), float(nonnegative("delta", delta, (), high=math.inf))
        settings = Settings.of(None, require_count("max_steps", max_steps))
        self.given = trace_family(experiences_of, policy, states[0], per_step)
        self.bounds = np.array([(state.lower, state.upper) for state in states], float)
        x, moments, deviations, spread, offset, one_sided, valid = map(np.asarray, describe(self.given))
        if not (valid and np.isfinite(moments).all()):
            raise ValueError("experiences_of gives invalid experiences for policy, such as NaN probabilities")
        self.root, self.eps = Node(x, moments, deviations), float(np.finfo(x.dtype).eps)
        finite = np.where(np.isfinite(self.bounds), self.bounds, moments)
        self.relative, rounding = max(100 * self.eps, 1e-8), 4 * self.eps * np.abs(finite)
        self.loosest = self.relative * (np.abs(finite - moments) + spread) + rounding
        # The default policy's spread may be all an outlier's, which says nothing of a policy that avoids it.
        # But the end of a feature's range, such as a probability of 0, is only ever approached.
        own = np.where(one_sided & (finite == offset), np.inf, self.relative * np.abs(finite - offset))
        self.slack = np.minimum(self.loosest, own + rounding)
        if tolerance is not None:
            tolerance = nonnegative("tolerance", tolerance, (), states[0].lower.shape)
            self.slack = self.loosest = np.broadcast_to(tolerance, finite.shape)
        self.units = np.where(spread > 0, spread, 1)
        widened = (self.bounds - self.loosest * _INWARD).astype(x.dtype)
        self.least = least_complexities(self.given, widened).astype(float)
        self._toward, self._into = (
            Stepper(search, self.given, settings, np.asarray(self.delta, x.dtype))
            for search in (toward, into)
        )
        self.reached = dict.fromkeys(self._holding(self.root), self.root)
        self.attempts: list[list[Attempt]] = [[] for _ in states]
        self.untried: list[list[tuple[list[Node], np.ndarray | None]]] = [[] for _ in states]
        self.solves = 0
        self.add([self.root], None)

    def add(self, nodes: list[Node], bounds: np.ndarray | None) -> None:
        """Continue from nodes that have entered a new state with these bounds."""
        for target in self.open():
            self.untried[target].append((nodes, bounds))

    def open(self) -> list[int]:
        """The states that are neither reached nor proved to be out of reach."""
        return [i for i in range(len(self.states)) if i not in self.reached and not self.infeasible(i)]

    def infeasible(self, target: int) -> bool:
        """Whether the lower bound or the first step proved that no policy is in the state."""
        first = self.attempts[target][:1]
        return self.least[target] == math.inf or any(attempt.status == Status.INFEASIBLE for attempt in first)

    def stranded(self) -> bool:
        """Whether the lower bounds prove that no first step enters a new state."""
        return all(node is self.root for node in self.reached.values()) and all(
            self.least[target] > self.delta + 1e3 * self.eps * (1 + self.delta) for target in self.open()
        )

    def nearest(self, target: int) -> Attempt:
        """The attempt on a target that began nearest to it."""
        return min(self.attempts[target], key=operator.attrgetter("before"))

    def explore(self) -> None:
        """Step toward every open state from the nearest state not yet tried, until none is left."""
        while targets := [target for target in self.open() if self.untried[target]]:
            jobs = []
            for target in targets:
                pairs = [(i, node) for i, (nodes, _) in enumerate(self.untried[target]) for node in nodes]
                nodes = [node for _, node in pairs]
                place, node = pairs[self._gaps(nodes, target).argmin() if len(nodes) > 1 else 0]
                jobs.append((target, node, self.untried[target].pop(place)[1]))
            self._attempt(jobs)

    def exhaust(self) -> None:
        """`explore`, and while that leaves states open, try them again by way of others' far edges."""
        known = len(self.reached)
        self.explore()
        while self.open() and known < len(self.reached):
            known = len(self.reached)
            self._attempt(self._far_edges())
            self.explore()

    def _far_edges(self) -> list[_Job]:
        """Walk toward each open state through the reached ones, going as far into each as a step allows.

        The first policy found in a state is at its near edge, from where the next state may be too far.
        """
        states = [state for state, node in self.reached.items() if node is not self.root]
        fronts: dict[int, tuple[Node, np.ndarray | None]] = dict.fromkeys(self.open(), (self.root, None))
        routes = {}
        for target in fronts:
            gaps = self._gaps([self.root, *(self.reached[state] for state in states)], target)
            routes[target] = [states[i] for i in np.argsort(gaps[1:]) if gaps[1 + i] < gaps[0]]
        while legs := [(target, route.pop()) for target, route in routes.items() if route]:
            legs = [(t, s) for t, s in legs if s not in self._holding(fronts[t][0])]
            steps = [(fronts[t][0], self.bounds[t], self._aim(s)) for t, s in legs]
            for (target, state), attempt in zip(legs, self._solve(steps), strict=True):
                if state in self._entered(attempt.node):
                    fronts[target] = (attempt.node, self.bounds[state])
        return [(target, *front) for target, front in fronts.items() if front[0] is not self.root]

    def _gaps(self, nodes: list[Node], target: int) -> np.ndarray:
        """How far each node's moments are from the target, in squared standard deviations."""
        moments = np.array([node.moments for node in nodes])
        return np.sum(((moments - np.clip(moments, *self.bounds[target])) / self.units) ** 2, 1)

    def _holding(self, node: Node) -> list[int]:
        slack = np.minimum(self.loosest, self.slack + self.relative * node.deviations)
        inside = (self.bounds - node.moments) * _INWARD <= slack
        return inside.all((1, 2)).nonzero()[0].tolist()

    def _aim(self, target: int, node: Node | None = None, home: np.ndarray | None = None) -> np.ndarray:
        """The target's bounds, drawn in past rounding error and any overlap with the state being left."""
        lower, upper = self.bounds[target]
        if node is not None and home is not None:
            lower = np.where((node.moments < lower) & (home[1] < upper), np.maximum(lower, home[1]), lower)
            upper = np.where((node.moments > upper) & (home[0] > lower), np.minimum(upper, home[0]), upper)
        return _inset(np.array([lower, upper]), 2 * self.slack[target])

    def _entered(self, node: Node) -> list[int]:
        """The states that hold a node, if the step to it is within the budget."""
        return self._holding(node) if node.divergence <= self.delta else []

    def _attempt(self, jobs: list[_Job]) -> None:
        """Step toward each target from a node in a state with the given bounds; record what is entered."""
        attempts = self._solve([(node, self._aim(target, node, home)) for target, node, home in jobs])
        # A state on the edge of what is achievable has no inside to aim at.
        again = [i for i, attempt in enumerate(attempts) if attempt.status != Status.CONVERGED]
        exact = self._solve([(jobs[i][1], self.bounds[jobs[i][0]]) for i in again])
        for i, attempt in zip(again, exact, strict=True):
            attempts[i] = attempt
        self._mend(jobs, attempts)
        entered: dict[int, list[Node]] = {}
        for (target, _, _), attempt in zip(jobs, attempts, strict=True):
            self.attempts[target].append(attempt)
            for state in self._entered(attempt.node):
                if state not in self.reached:
                    entered.setdefault(state, []).append(attempt.node)
        self.reached |= {state: min(nodes, key=lambda n: len(n.path())) for state, nodes in entered.items()}
        for state, nodes in entered.items():
            self.add(nodes, self.bounds[state])

    def _mend(self, jobs: list[_Job], attempts: list[Attempt]) -> None:
        """Try again where a step missed by no measurable distance, as one does that keeps a rare outlier.

        Aiming further in mends a small miss. Otherwise the nearest policy in the state may be in reach.
        """
        missed = [i for i, attempt in enumerate(attempts) if attempt.after < 100 * self.eps]
        for stepper, depth in (self._toward, 4), (self._into, 0):
            if not (missed := [i for i in missed if jobs[i][0] not in self._holding(attempts[i].node)]):
                return
            steps = []
            for i in missed:
                (target, parent, home), moments = jobs[i], attempts[i].node.moments
                miss = np.abs(moments - np.clip(moments, *self.bounds[target]))
                steps.append((parent, _inset(self._aim(target, parent, home), depth * miss)))
            for i, attempt in zip(missed, self._solve(steps, stepper), strict=True):
                if jobs[i][0] in self._entered(attempt.node):
                    attempts[i] = attempts[i]._replace(node=attempt.node)

    def _solve(self, steps: list[tuple], stepper: Stepper | None = None) -> list[Attempt]:
        """Each step is a parent, the bounds to aim at and perhaps bounds to stay in."""
        attempts, found = [], (stepper or self._toward)([(parent.x, *rest) for parent, *rest in steps])
        for (parent, *_), step in zip(steps, found, strict=True):
            divergence = math.nan if step.status >= Status.INFEASIBLE else max(step.divergence, 0)
            node = Node(step.x, step.moments, step.deviations, parent, divergence)
            before = math.inf if math.isnan(step.before) else step.before
            attempts.append(Attempt(node, before, step.after, step.status))
        self.solves += len(steps)
        return attempts


def nonnegative(name: str, value: ArrayLike, *shapes: tuple[int, ...], high: float = 1e300) -> np.ndarray:
    """A setting on the host, checked."""
    require_shape(name, value, *shapes)
    require_within(name, np.asarray(value, float), 0, high)
    return np.asarray(value, float)


def _inset(bounds: np.ndarray, margin: np.ndarray) -> np.ndarray:
    return bounds + np.minimum(margin, (bounds[1] - bounds[0]) / 4) * _INWARD
