"""Which telic states a policy can reach by steps of bounded complexity, and splitting the others."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from telicjax.core.checks import as_float, require_count
from telicjax.core.status import Status
from telicjax.telic.control.reachability import Finding, Reachability, Reason, finding_for, summarize
from telicjax.telic.control.solver.explorer import Explorer, Node, nonnegative
from telicjax.telic.control.solver.family import ExperiencesOf
from telicjax.telic.representation import Representation
from telicjax.telic.state import TelicState

_UNCONTROLLABLE = {
    Reason.INFEASIBLE: Status.INFEASIBLE,
    Reason.NO_BUDGET: Status.INFEASIBLE,
    Reason.NO_PROGRESS: Status.NO_PROGRESS,
    Reason.SPLIT_LIMIT: Status.STEP_LIMIT,
}


def reachable_states(
    experiences_of: ExperiencesOf,
    policy: PyTree,
    states: Sequence[TelicState] | Representation,
    *,
    delta: ArrayLike,
    per_step: bool = False,
    tolerance: ArrayLike | None = None,
    max_steps: int = 1000,
) -> Reachability:
    """The states that steps of `KL(next || previous) <= delta` lead to, each step entering a new state.

    This is Algorithm 2 of Amir et al., except that line 7 adds the new policy's state.

    `experiences_of(policy)` gives the experiences of any policy shaped like `policy`, a pytree of arrays. The
    default state, which holds whatever is in none of `states`, is never new. This is a search on the host, so
    it cannot be traced. It has converged if every step was solved, whether or not every state was reached.

    Args:
        per_step: whether `delta` is for one time step instead of a whole experience.
        tolerance: how far outside a bound a policy may be and still be in the state. By default it is 1.2e-5
            in float32 and 1e-8 in float64, times the feature's standard deviation under `policy` plus its
            mean's distance from the bound, or times the bound plus the policy's own spread if that is less.
        max_steps: the most evaluations in one step's optimization.

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> states = [tx.TelicState(0.6, 0.65), tx.TelicState(0.7)]
        >>> found = tx.reachable_states(coin, jnp.zeros(2), states, delta=0.05)
        >>> found.reachable, [len(steps) for steps in found.divergences]
        ([True, True], [1, 2])
    """
    explorer = Explorer(experiences_of, policy, states, delta, per_step, tolerance, max_steps)
    explorer.exhaust()
    reason = Reason.TOO_FAR if explorer.stranded() else Reason.NOT_FOUND
    findings = [finding_for(explorer, i, reason) for i in range(len(explorer.states))]
    return summarize(explorer, findings, {})


def make_controllable(
    experiences_of: ExperiencesOf,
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
    """Insert states until every one of `states` is reachable, or there is a reason why not.

    This follows Algorithm 1 of Amir et al., with a policy in the place of its mixture of distributions.
    From the reached policy nearest to an unreached state, the step within `delta` that comes nearest to it
    gives a new state: that policy's expected features `± epsilon`, a number or one for each feature. New
    states are listed beside the state that they lead to, and dropped if it turns out to be out of reach. The
    result has converged if all are reached. Other arguments are those of `reachable_states`.

    Examples:
        >>> coin = lambda logits: tx.FiniteExperiences(jax.nn.log_softmax(logits), [0, 1])
        >>> found = tx.make_controllable(coin, jnp.zeros(2), [tx.TelicState(0.9)], delta=0.1308, epsilon=0.05)
        >>> print(found.inserted, f"{found.states[0].lower[0]:.3f}")  # the first step ends at 0.75
        [True, False] 0.700
    """
    explorer = Explorer(experiences_of, policy, states, delta, per_step, tolerance, max_steps)
    margin = nonnegative("epsilon", epsilon, (), explorer.states[0].lower.shape) * np.array([[-1], [1]])
    require_count("max_splits", max_splits, 0)
    splits: dict[Node, int] = {}
    stuck: set[int] = set()
    explorer.exhaust()
    while (targets := set(explorer.open()) - stuck) and len(splits) < max_splits:
        target = min(sorted(targets), key=lambda target: explorer.nearest(target).before)
        node, before, after, _ = explorer.nearest(target)
        nearer = before - after > 8 * explorer.eps * (1 + after)
        if node in splits or not (nearer and node.divergence <= explorer.delta):
            stuck.add(target)
            continue
        splits[node] = target
        explorer.add([node], node.moments + margin)
        explorer.explore()

    ends = [*explorer.reached.values(), *(node for node in splits if splits[node] in targets)]
    needed = {node for end in ends for node in end.path()}
    home = max((i for i, node in explorer.reached.items() if node is explorer.root), default=-1)
    findings = []
    for i in range(len(explorer.states)):
        leading = [
            Finding(
                _state_like(explorer.states[i], (node.moments + margin).astype(node.x.dtype)),
                node,
                inserted=True,
            )
            for node, target in splits.items()
            if target == i and node in needed
        ]
        leading.append(finding_for(explorer, i, Reason.NO_PROGRESS if i in stuck else Reason.SPLIT_LIMIT))
        findings += leading[::-1] if i < home else leading
    return summarize(explorer, findings, _UNCONTROLLABLE)


def _state_like(state: TelicState, bounds: np.ndarray) -> TelicState:
    """A state with bounds that need no checks, which would take longer than the step that found them."""
    return jax.tree.structure(state).unflatten(map(as_float, bounds))
