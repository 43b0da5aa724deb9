"""What a search for reachable states found, with its proofs and reasons."""

import enum
import math
import reprlib
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from telicjax.core.status import AbstractResult, Status
from telicjax.numerics.parameters import rebuild_all
from telicjax.telic.control.policy_search import SEARCH_ADVICE
from telicjax.telic.control.solver.explorer import Explorer, Node
from telicjax.telic.representation import Representation
from telicjax.telic.state import TelicState


class Reason(enum.StrEnum):
    """Why a state was or was not reached. Only the first four are proofs.

    Examples:
        >>> print(tx.Reason.NO_BUDGET)
        delta is 0, so the policy cannot change
    """

    REACHED = "reached"
    INFEASIBLE = "infeasible: nothing that the policy can be changed into is in the state"
    NO_BUDGET = "delta is 0, so the policy cannot change"
    TOO_FAR = "no policy within delta of the default is in a new state"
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
        lower_bounds: each state's, as in `NearestPolicy`; 0 for an inserted one.

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> found = tx.reachable_states(coin, jnp.zeros(2), [tx.TelicState(0.6)], delta=0.05)
        >>> found.controllable, len(found.chains[0])
        (True, 2)
    """

    states: list[TelicState]
    chains: list[list[PyTree]]
    divergences: list[list[float]]
    distances: list[float]
    reasons: list[Reason]
    inserted: list[bool]
    lower_bounds: list[float]
    _advice: ClassVar = SEARCH_ADVICE | {
        Status.STEP_LIMIT: "Raise delta or max_splits, or max_steps if a step was not solved.",
        Status.NO_PROGRESS: "Check that some policy is in each state, or use float64 (JAX_ENABLE_X64=1).",
        Status.INFEASIBLE: "Check delta, and the states' bounds and their units.",
    }

    @property
    def reachable(self) -> list[bool]:
        """Whether each state has a chain."""
        return [reason == Reason.REACHED for reason in self.reasons]

    @property
    def controllable(self) -> bool:
        """Whether every state has one (Amir et al., Eq. 23)."""
        return all(self.reachable)

    @property
    def representation(self) -> Representation:
        """The states as a representation in which inserted ones, and the later of them, win overlaps."""
        size, lengths = len(self.states), np.array([len(chain) for chain in self.chains])
        return Representation(self.states, precedence=np.where(self.inserted, size + lengths, range(size)))

    def _shown(self) -> dict[str, object]:
        return {}

    def _lines(self) -> list[str]:
        title, *advice = super()._lines()
        lines = [
            f"states reached: {sum(self.reachable)} of {len(self.states)}, inserted: {sum(self.inserted)}"
        ]
        lines[0] += f", steps in the longest chain: {max(map(len, self.divergences))}"
        for reason in list(Reason)[1:]:
            if which := [i for i, found in enumerate(self.reasons) if found == reason]:
                least = min(self.distances[i] for i in which)
                lines.append(f"states {reprlib.repr(which)}, least distance {least:.3g}: {reason}")
        return [title, *lines, *advice]


class Finding(NamedTuple):
    """One state's part of a `Reachability`. `status` is that of its steps, if they were not solved."""

    state: TelicState
    node: Node | None
    distance: float = 0.0
    reason: Reason = Reason.REACHED
    inserted: bool = False
    status: Status = Status.CONVERGED


def finding_for(explorer: Explorer, index: int, otherwise: Reason) -> Finding:
    """What is known of one of the given states."""
    state, attempts = explorer.states[index], explorer.attempts[index]
    if index in explorer.reached:
        return Finding(state, explorer.reached[index])
    if explorer.infeasible(index):
        return Finding(state, None, math.inf, Reason.INFEASIBLE)
    distance = float(np.fmin.reduce([attempt.after for attempt in attempts]))
    if explorer.delta == 0:
        return Finding(state, None, distance, Reason.NO_BUDGET)
    if explorer.nearest(index).status != Status.CONVERGED:
        return Finding(state, None, distance, Reason.UNSOLVED, status=max(a.status for a in attempts))
    return Finding(state, None, distance, otherwise)


def summarize(explorer: Explorer, findings: list[Finding], failures: dict[Reason, Status]) -> Reachability:
    """Join the findings. `failures` gives the status of each reason that the search counts as one."""
    states, ends, distances, reasons, inserted, statuses = map(list, zip(*findings, strict=True))
    paths = [[] if end is None else end.path() for end in ends]
    nodes = list(set().union(*paths))
    policies = dict(zip(nodes, rebuild_all(explorer.given.policy, [node.x for node in nodes]), strict=True))
    chains = [[policies[node] for node in path] for path in paths]
    divergences = [[node.divergence for node in path[1:]] for path in paths]
    worst = max(*statuses, *(failures.get(reason, Status.CONVERGED) for reason in reasons))
    given = iter(explorer.least.tolist())
    bounds = [0.0 if new else next(given) for new in inserted]
    status, residual, steps = jax.device_put((np.int32(worst), np.max(distances), np.int32(explorer.solves)))
    return Reachability(
        status, residual, steps, states, chains, divergences, distances, reasons, inserted, bounds
    )
