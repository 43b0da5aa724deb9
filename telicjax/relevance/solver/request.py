"""The checked inputs that every relevant-information solver shares."""

from typing import Any, Literal, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.core.checks import as_setting, is_traced, require, require_count, require_shape, require_within
from telicjax.core.memory import require_memory
from telicjax.core.status import Status
from telicjax.mdp.optimal import Optimum, solve_optimal
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.numerics.linear.elimination_plan import elimination_plan
from telicjax.numerics.loop import Outcome
from telicjax.relevance.solver.objective import Objective
from telicjax.worlds.tasks import TaskFamily, require_tasks

Method = Literal["descent", "self_consistent"]

# Arrays of G × S × A numbers that a descent holds at its peak, besides the factors.
_DESCENT_COPIES = 30


class Request(eqx.Module):
    """A task family with its optimal values, and the solver's settings as arrays, which never recompile."""

    tasks: TaskFamily
    optimal: Outcome[Optimum]
    alpha: Float[Array, ""]
    tolerance: Float[Array, ""]
    max_steps: Int[Array, ""]
    valid: Bool[Array, ""]
    method: Method = eqx.field(static=True)
    on_failure: OnFailure = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        tasks: TaskFamily,
        beta: ArrayLike,
        alpha: ArrayLike,
        method: Method,
        tolerance: ArrayLike | None,
        max_steps: ArrayLike,
        on_failure: OnFailure,
    ) -> Self:
        """Check everything, for one beta or many, before finding the optimal values."""
        valid = require_trade_off(tasks, beta, alpha)
        dtype = tasks.rewards.dtype
        if method not in ("descent", "self_consistent"):
            raise ValueError(f'method must be "descent" or "self_consistent", not {method!r}')
        if tolerance is None:
            tolerance = 1e-16 if dtype == np.float64 else 1e-6
        require_shape("tolerance", tolerance, ())
        valid &= require(lambda _, t: t > 0, tolerance, message="tolerance must be positive")
        if not is_traced(max_steps):
            require_count("max_steps", max_steps)
        _require_room(tasks, beta, alpha)
        optimal = solve_optimal(tasks)
        valid = (
            optimal.status != Status.INVALID_INPUT
            if valid is True
            else valid & (optimal.status != Status.INVALID_INPUT)
        )
        settings = (as_setting(alpha, dtype), as_setting(tolerance, dtype), as_setting(max_steps, np.int32))
        return cls(tasks, optimal, *settings, valid, method, on_failure)

    def detached(self) -> Self:
        """The same, for a search through which no derivative passes."""
        return detach(self)

    def objective(self, beta: Float[Array, ""]) -> Objective:
        """The excess Lagrangian at this beta."""
        return Objective.of(self.tasks, jax.lax.stop_gradient(self.optimal.state), self.alpha, beta)


def require_trade_off(tasks: TaskFamily, beta: ArrayLike, alpha: ArrayLike) -> Any:
    """`require` a task family, and a beta and an alpha that make sense for it."""
    require_tasks(tasks)
    valid = require_within("beta", beta, 0, np.inf) & require_within("alpha", alpha, 0, 1)
    if tasks.n_goals > 1:
        return valid
    message = (
        "with one goal I(G;A|S) is always 0, so alpha=0 asks nothing; use alpha=1 for the state information"
    )
    return valid & require(lambda _, a: a > 0, alpha, message=message)


def _require_room(tasks: TaskFamily, beta: ArrayLike, alpha: ArrayLike) -> None:
    limit = not is_traced(beta) and np.all(np.isinf(beta))
    if limit and np.size(beta) * np.size(alpha) == 1 and not is_traced(alpha) and np.all(np.equal(alpha, 0)):
        return
    environment, itemsize = tasks.environment, tasks.rewards.dtype.itemsize
    request = f"relevant information on {environment.n_states:,} states, at this beta and alpha,"
    rows = (_DESCENT_COPIES + 3 * np.size(beta) * np.size(alpha)) * environment.legal.size
    require_memory(request, rows * itemsize, tasks.n_goals, "goals")
    if not limit and tasks.graph and (plan := elimination_plan(tasks.graph)):
        batches, _, width = plan.factor.code.shape
        require_memory(request, (rows + 2 * batches * width) * itemsize, tasks.n_goals, "goals")
