"""Which telic states a policy can reach by steps of bounded complexity, and splitting the others."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from telicjax.core.checks import is_traced, require_count, require_shape, require_within
from telicjax.core.status import AbstractResult, Status
from telicjax.telic.explorer import Attempt, Explorer, Node
from telicjax.telic.family import as_policy, flatten
from telicjax.telic.policy_search import require_experiences
from telicjax.telic.representation import Representation, require_states
from telicjax.telic.state import TelicState

MAX_SEARCHED_STATES = 1000


class Reason(enum.StrEnum):
    """Why a state was or was not reached. Only the first three are proofs."""

    REACHED = "reached"
    INFEASIBLE = "infeasible: no distribution that the policy can be changed into is in the state"
    NO_BUDGET = "delta is 0, so the policy cannot change"
    NOT_FOUND = "not reached by local search, which is not a proof"
    NO_PROGRESS = "no progress: local search found no policy within delta that is nearer to the state"
    SPLIT_LIMIT = "max_splits states were inserted before this one was reached"
    UNSOLVED = "a step toward the state was not solved"


class Reachability(AbstractResult):
    """For each state, a chain of policies that proves it reachable, or the reason that there is none.

    `steps` counts the optimizations run, and `residual` is the largest of `distances`.

    Attributes:
        states: the states, from least to most preferred.
        chains: policies from the default one, which comes first, to one in the state; empty if not reached.
        divergences: `KL(next || previous)` for each step of each chain, all at most `delta`.
        distances: the least telic distance to each state from any policy tried; 0 if it was reached.
        reasons: a `Reason` for each state.
        inserted: whether each state was added by `make_controllable`.
    """

    states: list[TelicState]
    chains: list[list[PyTree]]
    divergences: list[list[float]]
    distances: list[float]
    reasons: list[Reason]
    inserted: list[bool]

    @property
    def reachable(self) -> list[bool]:
        """Whether each state has a chain."""
        return [reason == Reason.REACHED for reason in self.reasons]

    @property
    def controllable(self) -> bool:
        """Whether every state has one (Eq. 23)."""
        return all(self.reachable)

    @property
    def representation(self) -> Representation:
        """The states as a representation in which inserted ones, and the later of them, win overlaps."""
        size = len(self.states)
        later = [
            size + len(chain) if new else i
            for i, (new, chain) in enumerate(zip(self.inserted, self.chains, strict=True))
        ]
        return Representation(self.states, precedence=np.array(later))


def reachable_states(
    experiences_of: Callable[[PyTree], Any],
    policy: PyTree,
    states: Sequence[TelicState] | Representation,
    *,
    delta: ArrayLike,
    per_step: bool = False,
    tolerance: ArrayLike | None = None,
    max_steps: int = 1000,
) -> Reachability:
    """Algorithm 2: the states that steps of at most `delta` nats lead to, each step entering a new state.

    `experiences_of(policy)` gives the experiences of any policy shaped like `policy`, a pytree of arrays. The
    default state, which holds whatever is in none of `states`, is never new. This is a search on the host, so
    it cannot be traced. It has converged if every step was solved, whether or not every state was reached.

    Args:
        per_step: whether `delta` is for one time step instead of a whole experience.
        tolerance: how far outside a bound a policy may be and still be in the state. By default it is 1.2e-5
            in float32 and 1e-8 in float64, times the feature's standard deviation under `policy` plus its
            mean's distance from the bound.
        max_steps: the most evaluations in one step's optimization.
    """
    explorer, policy, states = _start(experiences_of, policy, states, delta, per_step, tolerance, max_steps)
    explorer.exhaust()
    entries = [_entry(explorer, i, state, Reason.NOT_FOUND) for i, state in enumerate(states)]
    return _result(explorer, policy, entries, splitting=False)


def make_controllable(
    experiences_of: Callable[[PyTree], Any],
    policy: PyTree,
    states: Sequence[TelicState] | Representation,
    *,
    delta: ArrayLike,
    epsilon: ArrayLike,
    per_step: bool = False,
    tolerance: ArrayLike | None = None,
    max_steps: int = 1000,
    max_splits: int = 1000,
) -> Reachability:
    """Algorithm 1: insert states until every one of `states` is reachable, or there is a reason why not.

    From the reached policy nearest to an unreached state, the step within `delta` that comes nearest to it
    gives a new state: that policy's expected features `± epsilon`, a number or one for each feature. New
    states are listed beside the state that they lead to, and dropped if it turns out to be out of reach. The
    result has converged if all are reached. Other arguments are those of `reachable_states`.
    """
    explorer, policy, states = _start(experiences_of, policy, states, delta, per_step, tolerance, max_steps)
    margin = _setting("epsilon", epsilon, (), states[0].lower.shape) * np.array([[-1], [1]])
    require_count("max_splits", max_splits, 0)
    splits: dict[Node, int] = {}
    stuck: set[int] = set()
    explorer.exhaust()
    while (targets := set(explorer.open()) - stuck) and len(splits) < max_splits:
        nearest = {target: min(explorer.attempts[target], key=_before) for target in sorted(targets)}
        target, attempt = min(nearest.items(), key=lambda item: _before(item[1]))
        gain = attempt.before - attempt.after
        if (
            attempt.node in splits
            or not explorer.lawful(attempt.node)
            or not gain > 8 * explorer.eps * (1 + attempt.before)
        ):
            stuck.add(target)
            continue
        splits[attempt.node] = target
        explorer.add([attempt.node], attempt.node.moments + margin)
        explorer.explore()

    ends = [*explorer.reached.values(), *(node for node in splits if splits[node] in targets)]
    needed = {node for end in ends for node in end.path()}
    home = max((i for i, node in explorer.reached.items() if node is explorer.root), default=-1)
    entries = []
    for i, state in enumerate(states):
        leading = [
            (TelicState(*(node.moments + margin).astype(node.x.dtype)), node, 0.0, Reason.REACHED, True)
            for node, target in splits.items()
            if target == i and node in needed
        ]
        leading.append(_entry(explorer, i, state, Reason.NO_PROGRESS if i in stuck else Reason.SPLIT_LIMIT))
        entries += leading[::-1] if i < home else leading
    return _result(explorer, policy, entries, splitting=True)


def _before(attempt: Attempt) -> float:
    return math.inf if math.isnan(attempt.before) else attempt.before


def _setting(name: str, value: Any, *shapes: tuple[int, ...], high: float = 1e300) -> np.ndarray:
    require_shape(name, value, *shapes)
    require_within(name, np.asarray(value, float), 0, high)
    return np.asarray(value, float)


def _start(
    experiences_of: Callable,
    policy: PyTree,
    states: Any,
    delta: Any,
    per_step: bool,
    tolerance: Any,
    steps: int,
) -> tuple[Explorer, PyTree, list[TelicState]]:
    if is_traced((policy, states, delta, tolerance)):
        raise ValueError(
            "policy, states and delta must be concrete; best_policy is the step that can be traced"
        )
    states = states.states if isinstance(states, Representation) else states
    require_states(states)
    if len(states) > MAX_SEARCHED_STATES:
        raise ValueError(f"states has {len(states):,} states; the limit is {MAX_SEARCHED_STATES:,}")
    policy, delta = as_policy(policy), float(_setting("delta", delta, (), high=math.inf))
    require_experiences(experiences_of, policy)
    tolerance = None if tolerance is None else _setting("tolerance", tolerance, (), states[0].lower.shape)
    steps = require_count("max_steps", steps)
    return Explorer(experiences_of, policy, states, delta, per_step, tolerance, steps), policy, list(states)


def _entry(explorer: Explorer, index: int, state: TelicState, otherwise: Reason) -> tuple:
    """A given state with its node, distance and reason, and that it was not inserted."""
    if index in explorer.reached:
        return state, explorer.reached[index], 0.0, Reason.REACHED, False
    attempts = explorer.attempts[index]
    if attempts[0].status == Status.INFEASIBLE:
        return state, None, math.inf, Reason.INFEASIBLE, False
    if explorer.delta == 0:
        otherwise = Reason.NO_BUDGET
    elif min(attempts, key=_before).status != Status.CONVERGED:
        otherwise = Reason.UNSOLVED
    return state, None, float(np.fmin.reduce([attempt.after for attempt in attempts])), otherwise, False


def _result(explorer: Explorer, policy: PyTree, entries: list[tuple], *, splitting: bool) -> Reachability:
    states, nodes, distances, reasons, inserted = map(list, zip(*entries, strict=True))
    paths = [[] if node is None else node.path() for node in nodes]
    rebuild = flatten(policy)[1]
    policies = {node: rebuild(jax.device_put(node.x)) for node in set().union(*paths)} | {
        explorer.root: policy
    }
    failures = [
        max(attempt.status for attempt in explorer.attempts[i])
        for i, reason in enumerate(reason for reason, new in zip(reasons, inserted, strict=True) if not new)
        if reason == Reason.UNSOLVED
    ]
    if splitting:
        codes = {Reason.INFEASIBLE: Status.INFEASIBLE, Reason.SPLIT_LIMIT: Status.STEP_LIMIT}
        codes |= {Reason.NO_BUDGET: Status.INFEASIBLE, Reason.NO_PROGRESS: Status.NO_PROGRESS}
        failures += [codes[reason] for reason in reasons if reason in codes]
    summary = (
        np.int32(max(failures, default=Status.CONVERGED)),
        np.max(distances),
        np.int32(explorer.solves),
    )
    chains = [[policies[node] for node in path] for path in paths]
    divergences = [[node.divergence for node in path[1:]] for path in paths]
    status, residual, steps = jax.device_put(summary)
    return Reachability(status, residual, steps, states, chains, divergences, distances, reasons, inserted)
