"""What `learn_relevant_information` returns."""

from typing import ClassVar

import numpy as np
from jaxtyping import Array, Float, PyTree

from telicjax.core.printing import describe
from telicjax.core.status import AbstractResult, Status


class LearnedInformation(AbstractResult):
    """A trained policy and its defaults, with means over fresh episodes, in nats an episode.

    Information is measured against the defaults, so it is an upper bound, as the objective is. The residual
    is the largest of three shares of `information + β |utility|`: a confidence bound on what one more step
    of policy improvement would gain, what episodes that were cut cost beyond the others, and how far the
    objective fell in the last round's second half. It cannot tell a local minimum from the best.

    Attributes:
        policy: `π(a|s, g)`, which observes `(goal, observation)`.
        default: `q(a|s)`, which is blind to the goal.
        goal_default: `q(a|g)`, which sees only the goal.
        objective: `information - β utility`.
        goal_information: `E[Σ_t γ^t KL(π || q(·|s_t))]`.
        state_information: `E[Σ_t γ^t KL(π || q(·|g))]`.
        utility: the mean return.
        objective_error: a standard error, as the next three are.
        cut: the share of episodes that the horizon ended.
        objectives: after each update, the objective over recent training episodes; NaN at the very start.
        utilities: the same for the return.
        env_steps: after each update, the environment steps that training has used.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> tasks, key = tasks.simulated(20), jax.random.key(0)
        >>> learned = tx.learn_relevant_information(tasks, beta=1.0, key=key, steps=20, n_samples=16)
        >>> print(learned.env_steps[:2], learned.objectives[-1] < learned.objectives[1])
        [ 512. 1024.] True
    """

    policy: PyTree
    default: PyTree
    goal_default: PyTree
    goal_information: Float[Array, ""]
    state_information: Float[Array, ""]
    utility: Float[Array, ""]
    objective: Float[Array, ""]
    goal_information_error: Float[Array, ""]
    state_information_error: Float[Array, ""]
    utility_error: Float[Array, ""]
    objective_error: Float[Array, ""]
    cut: Float[Array, ""]
    objectives: Float[Array, " steps"]
    utilities: Float[Array, " steps"]
    env_steps: Float[Array, " steps"]
    beta: Float[Array, ""]
    alpha: Float[Array, ""]
    _advice: ClassVar[dict[Status, str]] = {
        Status.STEP_LIMIT: "The numbers are this policy's, but it is not shown to be near a minimum. Raise "
        "steps if objectives was still falling, steps or the horizon if cut is not near 0, and else "
        "test_episodes.",
        Status.TOO_FEW_SAMPLES: "Every episode had the same return, so there was nothing to learn from. "
        "Raise the horizon or steps, or give a bonus.",
        Status.INVALID_INPUT: "A setting is out of range, or a reward, an observation or a policy gave NaN "
        "or an infinite value. Call outside jit and vmap to learn which.",
    }

    @property
    def information(self) -> Float[Array, ""]:
        """`α state_information + (1 - α) goal_information`."""
        return self.alpha * self.state_information + (1 - self.alpha) * self.goal_information

    def _shown(self) -> dict[str, object]:
        names = "objective", "objective_error", "information", "utility", "cut", "beta", "alpha"
        return {name: getattr(self, name) for name in (*names, "policy", "default")}

    def _lines(self) -> list[str]:
        """The numbers are true of the policy, whether or not it is the best."""
        lines, measured = super()._lines(), np.asarray(self.status) != Status.INVALID_INPUT
        if measured.any():
            lines[1 : 1 + 2 * bool(np.any(self.converged))] = describe(self._shown(), measured)
        return lines
