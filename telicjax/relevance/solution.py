"""The result of a relevant-information solve."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status
from telicjax.numerics.loop import Outcome
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.solver.derivatives import read
from telicjax.relevance.solver.objective import Point, Problem


class RelevantInformation(AbstractResult):
    """A policy that trades information for utility. Information is in nats and means are under `p(g, s)`.

    With `weighting="visits"` the informations are sums over an episode.

    Attributes:
        policy: `π(a|s, g)`, with logits `[G, S, A]`.
        state_information: `I(S;A|G)`.
        goal_information: `I(G;A|S)`.
        utility: `E[V]`.
        lagrangian: `information - β utility`, or the information alone at infinite beta.
        excess: `lagrangian + β E[V*]`, on which solutions at one beta are best compared.
        values: `V(g, s)`, which is `-inf` where the pair is unsolvable.
        beta: the price of utility, in nats for each unit of reward.
        alpha: the share of the state's information in the cost.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> round(float(tx.relevant_information(tasks, beta=np.inf).utility), 3)  # 0, 1 or 2 steps
        -1.0
    """

    policy: TabularPolicy
    state_information: Float[Array, ""]
    goal_information: Float[Array, ""]
    utility: Float[Array, ""]
    lagrangian: Float[Array, ""]
    excess: Float[Array, ""]
    values: Float[Array, "G S"]
    beta: Float[Array, ""]
    alpha: Float[Array, ""]
    _advice: ClassVar[dict[Status, str]] = {
        Status.STEP_LIMIT: 'Raise max_steps in relevant_information or frontier, with method="descent".',
        Status.NO_PROGRESS: "Rounding hides further gains. Use float64 (JAX_ENABLE_X64=1).",
        Status.INFEASIBLE: "No policy meets the bound, or rewards never end and need a discount below 1.",
    }

    @property
    def information(self) -> Float[Array, ""]:
        """`α I(S;A|G) + (1 - α) I(G;A|S)`."""
        return self.alpha * self.state_information + (1 - self.alpha) * self.goal_information

    def _shown(self) -> dict[str, object]:
        return {"information": self.information, **super()._shown()}


@jit
def report(problem: Problem, beta: Array, outcome: Outcome[Point]) -> RelevantInformation:
    """The result for a policy found at this beta, in the public layout and with its derivatives."""
    status = jnp.maximum(outcome.status, problem.optimal.status)
    log_probs, (state, goal, utility, values), lagrangian, excess = read(problem, beta, outcome.state, status)
    policy, values = TabularPolicy(log_probs.T), problem.process.public(values)
    return RelevantInformation(
        status, *outcome[2:], policy, state, goal, utility, lagrangian, excess, values, beta, problem.alpha
    )
