"""Which telic states a policy can reach by steps of bounded complexity, and splitting the others."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PyTree

from telicjax.core.checks import is_traced, require_count, require_shape, require_within
from telicjax.core.status import Status
from telicjax.numerics.parameters import as_parameters
from telicjax.telic.control.reachability import Finding, Reachability, Reason, finding_for, summarize
from telicjax.telic.control.solver.explorer import Explorer, Node
from telicjax.telic.control.solver.family import CurrentExperiences
from telicjax.telic.representation import Representation, require_states
from telicjax.telic.state import TelicState

MAX_SEARCHED_STATES = 1000
_UNCONTROLLABLE = {
    Reason.INFEASIBLE: Status.INFEASIBLE,
    Reason.NO_BUDGET: Status.INFEASIBLE,
    Reason.NO_PROGRESS: Status.NO_PROGRESS,
    Reason.SPLIT_LIMIT: Status.STEP_LIMIT,
}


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
            mean's distance from the bound, or times the bound plus the policy's own spread if that is less.
        max_steps: the most evaluations in one step's optimization.
    """
    explorer, states = _start(experiences_of, policy, states, delta, per_step, tolerance, max_steps)
    explorer.exhaust()
    findings = [finding_for(explorer, i, state, Reason.NOT_FOUND) for i, state in enumerate(states)]
    return summarize(explorer, findings, {})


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
    explorer, states = _start(experiences_of, policy, states, delta, per_step, tolerance, max_steps)
    margin = _setting("epsilon", epsilon, (), states[0].lower.shape) * np.array([[-1], [1]])
    require_count("max_splits", max_splits, 0)
    splits: dict[Node, int] = {}
    stuck: set[int] = set()
    explorer.exhaust()
    while (targets := set(explorer.open()) - stuck) and len(splits) < max_splits:
        target = min(sorted(targets), key=lambda target: explorer.nearest(target).before)
        attempt = explorer.nearest(target)
        gain = attempt.before - attempt.after
        if (
            attempt.node in splits
            or not explorer.lawful(attempt.node)
            or not gain > 8 * explorer.eps * (1 + attempt.after)
        ):
            stuck.add(target)
            continue
        splits[attempt.node] = target
        explorer.add([attempt.node], attempt.node.moments + margin)
        explorer.explore()

    ends = [*explorer.reached.values(), *(node for node in splits if splits[node] in targets)]
    needed = {node for end in ends for node in end.path()}
    home = max((i for i, node in explorer.reached.items() if node is explorer.root), default=-1)
    findings = []
    for i, state in enumerate(states):
        leading = [
            Finding(TelicState(*(node.moments + margin).astype(node.x.dtype)), node, inserted=True)
            for node, target in splits.items()
            if target == i and node in needed
        ]
        otherwise = Reason.NO_PROGRESS if i in stuck else Reason.SPLIT_LIMIT
        leading.append(finding_for(explorer, i, state, otherwise))
        findings += leading[::-1] if i < home else leading
    return summarize(explorer, findings, _UNCONTROLLABLE)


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
) -> tuple[Explorer, list[TelicState]]:
    if is_traced((policy, states, delta, tolerance)):
        raise ValueError(
            "policy, states and delta must be concrete; best_policy is the step that can be traced"
        )
    states = states.states if isinstance(states, Representation) else states
    require_states(states)
    if len(states) > MAX_SEARCHED_STATES:
        raise ValueError(f"states has {len(states):,} states; the limit is {MAX_SEARCHED_STATES:,}")
    policy, delta = as_parameters(policy), float(_setting("delta", delta, (), high=math.inf))
    experiences_of = CurrentExperiences(experiences_of, policy, len(states[0].lower))
    tolerance = None if tolerance is None else _setting("tolerance", tolerance, (), states[0].lower.shape)
    steps = require_count("max_steps", steps)
    return Explorer(experiences_of, policy, states, delta, per_step, tolerance, steps), list(states)
