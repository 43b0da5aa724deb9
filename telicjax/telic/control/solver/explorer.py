"""The search of Algorithm 2: a tree of policies, grown on the host by batches of compiled steps."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from telicjax.core.sharding import jit
from telicjax.core.status import Status
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.parameters import finite, flatten
from telicjax.telic.control.solver.family import Family
from telicjax.telic.control.solver.programs import Limits, spend
from telicjax.telic.state import TelicState

# Every batch has this many lanes, so that its size never recompiles; unused lanes take no step.
_LANES = 8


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


class _Group(NamedTuple):
    """The policies that entered one state together, and that state's `[2, K]` bounds."""

    nodes: list[Node]
    bounds: np.ndarray | None


class Explorer:
    """Finds `reached`, a node in each state that it can, and keeps every attempt on the others."""

    def __init__(
        self,
        experiences_of: Callable[[PyTree], Any],
        policy: PyTree,
        states: Sequence[TelicState],
        delta: float,
        per_step: bool,
        tolerance: np.ndarray | None,
        max_steps: int,
    ) -> None:
        self.bounds = np.array([(state.lower, state.upper) for state in states], float)
        described = _describe(experiences_of, policy, self.bounds.shape[-1])
        x, moments, deviations, spread, offset, one_sided, valid = map(np.asarray, described)
        if not (valid and np.isfinite(moments).all()):
            raise ValueError("experiences_of gives invalid experiences for policy, such as NaN probabilities")
        self.root, self.delta, self.eps = Node(x, moments, deviations), delta, float(np.finfo(x.dtype).eps)
        finite = np.where(np.isfinite(self.bounds), self.bounds, moments)
        self.relative, rounding = max(100 * self.eps, 1e-8), 4 * self.eps * np.abs(finite)
        self.loosest = self.relative * (np.abs(finite - moments) + spread) + rounding
        # The default policy's spread may be all an outlier's, which says nothing of a policy that avoids it.
        # But the end of a feature's range, such as a probability of 0, is only ever approached.
        own = np.where(one_sided & (finite == offset), np.inf, self.relative * np.abs(finite - offset))
        self.slack = np.minimum(self.loosest, own + rounding)
        if tolerance is not None:
            self.slack = self.loosest = np.broadcast_to(tolerance, finite.shape)
        self.units = np.where(spread > 0, spread, 1)
        self.policy, self.experiences_of, self.per_step = policy, experiences_of, per_step
        self.limits = np.asarray(delta, x.dtype), np.asarray(max_steps, np.int32)
        self.reached = dict.fromkeys(self._holding(self.root), self.root)
        self.attempts: list[list[Attempt]] = [[] for _ in states]
        self.untried: list[list[_Group]] = [[] for _ in states]
        self.solves = 0
        self.add([self.root], None)

    def add(self, nodes: list[Node], bounds: np.ndarray | None) -> None:
        """Continue from nodes that have entered a new state with these bounds."""
        for target in self.open():
            self.untried[target].append(_Group(nodes, bounds))

    def open(self) -> list[int]:
        """The states that are neither reached nor proved to be out of reach."""
        return [
            target
            for target, tried in enumerate(self.attempts)
            if target not in self.reached and not (tried and tried[0].status == Status.INFEASIBLE)
        ]

    def nearest(self, target: int) -> Attempt:
        """The attempt on a target that began nearest to it."""
        return min(self.attempts[target], key=lambda attempt: attempt.before)

    def explore(self) -> None:
        """Step toward every open state from the nearest state not yet tried, until none is left."""
        while targets := [target for target in self.open() if self.untried[target]]:
            jobs = []
            for target in targets:
                pairs = [(i, node) for i, group in enumerate(self.untried[target]) for node in group.nodes]
                place, node = pairs[np.argmin(self._gaps([node for _, node in pairs], target))]
                jobs.append((target, node, self.untried[target].pop(place).bounds))
            self._attempt(jobs)

    def exhaust(self) -> None:
        """`explore`, and while that leaves states open, try them again by way of others' far edges."""
        known = len(self.reached)
        self.explore()
        while self.open() and known < len(self.reached):
            known = len(self.reached)
            self._attempt(self._far_edges())
            self.explore()

    def _far_edges(self) -> list[tuple[int, Node, Any]]:
        """Walk toward each open state through the reached ones, going as far into each as a step allows.

        The first policy found in a state is at its near edge, from where the next state may be too far.
        """
        states = [state for state, node in self.reached.items() if node is not self.root]
        fronts: dict[int, tuple[Node, Any]] = dict.fromkeys(self.open(), (self.root, None))
        routes = {}
        for target in fronts:
            gaps = self._gaps([self.root, *(self.reached[state] for state in states)], target)
            routes[target] = [states[i] for i in np.argsort(gaps[1:]) if gaps[1 + i] < gaps[0]]
        while legs := [(target, route.pop()) for target, route in routes.items() if route]:
            legs = [
                (target, state) for target, state in legs if state not in self._holding(fronts[target][0])
            ]
            steps = [
                (fronts[t][0], self.bounds[t], _inset(self.bounds[s], 2 * self.slack[s])) for t, s in legs
            ]
            for (target, state), attempt in zip(legs, self._solve(steps), strict=True):
                if self.lawful(attempt.node) and state in self._holding(attempt.node):
                    fronts[target] = (attempt.node, self.bounds[state])
        return [(target, *front) for target, front in fronts.items() if front[0] is not self.root]

    def _gaps(self, nodes: list[Node], target: int) -> np.ndarray:
        """How far each node's moments are from the target, in squared standard deviations."""
        moments = np.array([node.moments for node in nodes])
        return np.sum(((moments - np.clip(moments, *self.bounds[target])) / self.units) ** 2, 1)

    def _holding(self, node: Node) -> list[int]:
        slack = np.minimum(self.loosest, self.slack + self.relative * node.deviations)
        lower, upper = np.moveaxis(self.bounds + slack * [[-1], [1]], 1, 0)
        return np.flatnonzero(np.all((lower <= node.moments) & (node.moments <= upper), 1)).tolist()

    def _aim(self, target: int, node: Node, home: np.ndarray | None) -> np.ndarray:
        """The target's bounds, drawn in past rounding error and any overlap with the state being left."""
        lower, upper = self.bounds[target]
        if home is not None:
            lower = np.where((node.moments < lower) & (home[1] < upper), np.maximum(lower, home[1]), lower)
            upper = np.where((node.moments > upper) & (home[0] > lower), np.minimum(upper, home[0]), upper)
        return _inset(np.array([lower, upper]), 2 * self.slack[target])

    def lawful(self, node: Node) -> bool:
        """Whether the step to a node is within the budget."""
        return bool(node.divergence <= self.delta)

    def _attempt(self, jobs: list[tuple[int, Node, Any]]) -> None:
        """Step toward each target from a node in a state with the given bounds; record what is entered."""
        attempts = self._solve([(node, self._aim(target, node, home)) for target, node, home in jobs])
        # A state on the edge of what is achievable has no inside to aim at.
        again = [i for i, attempt in enumerate(attempts) if attempt.status != Status.CONVERGED]
        exact = self._solve([(jobs[i][1], self.bounds[jobs[i][0]]) for i in again])
        for i, attempt in zip(again, exact, strict=True):
            attempts[i] = attempt
        for depth in 4, 32:
            self._deepen(jobs, attempts, depth)
        entered: dict[int, list[Node]] = {}
        for (target, _, _), attempt in zip(jobs, attempts, strict=True):
            self.attempts[target].append(attempt)
            for state in self._holding(attempt.node) if self.lawful(attempt.node) else ():
                if state not in self.reached:
                    entered.setdefault(state, []).append(attempt.node)
        self.reached |= {state: min(nodes, key=lambda n: len(n.path())) for state, nodes in entered.items()}
        for state, nodes in entered.items():
            self.add(nodes, self.bounds[state])

    def _deepen(self, jobs: list[tuple[int, Node, Any]], attempts: list[Attempt], depth: float) -> None:
        """Aim further in where a step just missed: behind an outlier, a miss has no measurable distance."""
        steps = {}
        for i, ((target, parent, home), (node, _, distance, _)) in enumerate(
            zip(jobs, attempts, strict=True)
        ):
            if distance < 100 * self.eps and target not in self._holding(node):
                miss = np.abs(node.moments - np.clip(node.moments, *self.bounds[target]))
                steps[i] = parent, _inset(self._aim(target, parent, home), depth * miss)
        for i, attempt in zip(steps, self._solve(list(steps.values())), strict=True):
            if self.lawful(attempt.node) and jobs[i][0] in self._holding(attempt.node):
                attempts[i] = attempts[i]._replace(node=attempt.node)

    def _solve(self, steps: list[tuple]) -> list[Attempt]:
        """Each step is a parent, the bounds to aim at and perhaps bounds to stay in."""
        attempts = []
        for first in range(0, len(steps), _LANES):
            batch = steps[first : first + _LANES]
            rows = [(parent.x, *rest) for parent, *rest in batch]
            columns = zip(*rows, *[rows[0]] * (_LANES - len(rows)), strict=True)
            arrays = [np.array(column, self.root.x.dtype) for column in columns]
            used = np.arange(_LANES) < len(batch)
            found = _steps(self.experiences_of, self.policy, *self.limits, self.per_step, used, *arrays)
            results = zip(batch, *map(np.asarray, found), strict=False)
            for (parent, *_), x, moments, deviations, values, before, status in results:
                divergence = math.nan if status >= Status.INFEASIBLE else max(float(values[1]), 0)
                node = Node(x, moments, deviations, parent, divergence)
                before = math.inf if math.isnan(before) else float(before)
                attempts.append(Attempt(node, before, float(values[0]), Status(status)))
        self.solves += len(steps)
        return attempts


def _inset(bounds: np.ndarray, margin: np.ndarray) -> np.ndarray:
    return bounds + np.minimum(margin, (bounds[1] - bounds[0]) / 4) * [[1], [-1]]


@jit
def _describe(experiences_of: Callable, policy: PyTree, n_features: int) -> tuple[Any, ...]:
    family = Family(experiences_of, policy, n_features, False)
    model, _, scale, *_ = family.experiences_at(family.origin).standardized()
    _, mean, covariance = model.cumulants(jnp.zeros(n_features, family.origin.dtype))
    spread = scale * jnp.sqrt(jnp.maximum(jnp.diagonal(covariance), 0))
    signs = jnp.kron(jnp.eye(n_features, dtype=mean.dtype), jnp.array([[1], [-1]], mean.dtype))
    one_sided = (jax.lax.map(model.log_partition, 1e18 * signs) <= 1).reshape(-1, 2).any(1)
    return *_point(family, family.origin), spread, family.offset, one_sided, family.valid()


def _point(family: Family, x: Array) -> tuple[Array, Array, Array]:
    moments, jacobian = family.sensitivities(x)
    sizes = jnp.maximum(jnp.abs(finite(x)) / 8, 1)
    return x, family.to_user(moments), family.scale * matmul(jnp.abs(jacobian), sizes)


@jit
def _steps(
    experiences_of: Callable, policy: PyTree, delta: Any, max_steps: Any, per_step: bool, *lanes: Any
) -> tuple[Array, ...]:
    def step(used: Array, origin: Array, aim: Array, home: Array | None = None) -> tuple:
        family = Family(experiences_of, flatten(policy)[1](origin), aim.shape[1], per_step)
        inside = None if home is None else TelicState(*home)
        outcome = spend(family, TelicState(*aim), delta, Limits(None, max_steps, used), inside)
        x, values = outcome.state.point[:2]
        return *_point(family, x), values, outcome.state.initial, outcome.status

    return jax.lax.map(lambda lane: step(*lane), lanes, batch_size=_batch_size())


def _batch_size() -> int | None:
    """A CPU gains nothing from running lanes side by side, and compiles them faster one after another."""
    return None if jax.default_backend() == "cpu" else _LANES
