"""The reward–complexity frontier of a one-step choice, where utilities do not depend on the policy."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import as_float, require_distribution, require_finite, require_shape, require_within
from telicjax.core.information import conditional_information
from telicjax.core.logspace import log_normalize, normalize
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status
from telicjax.numerics.implicit import OnFailure, Rule, implicit
from telicjax.numerics.linear.dense import solve_dense
from telicjax.numerics.settings import Settings
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.solver.blahut import best_marginal, growth

_MAX_STEPS = 2000


class OneStepFrontier(AbstractResult):
    """For each beta, the global minimum of `I(S;A) - β E[Q]`. The residual is the duality gap.

    Attributes:
        policy: `π(a|s) ∝ p(a) exp(β Q(s, a))`, with logits `[B, S, A]`.
        information: `I(S;A)`, in nats.
        utility: `E[Q]`.

    Examples:
        >>> np.round(tx.one_step_frontier([0.75, 0.25], np.eye(2), [0, np.inf]).information.tolist(), 3)
        array([0.   , 0.562])
    """

    policy: TabularPolicy
    information: Float[Array, " B"]
    utility: Float[Array, " B"]
    _advice: ClassVar[dict[Status, str]] = dict.fromkeys(
        (Status.STEP_LIMIT, Status.NO_PROGRESS), "The gap stays open. Use float64 (JAX_ENABLE_X64=1)."
    )


def one_step_frontier(
    state_probs: Float[ArrayLike, " S"],
    action_values: Float[ArrayLike, "S A"],
    betas: Float[ArrayLike, " B"],
    *,
    on_failure: OnFailure = "nan",
) -> OneStepFrontier:
    """Minimize `I(S;A) - β E[Q]` at each beta, given `p(s)` and `Q(s, a)`, by Blahut–Arimoto.

    Betas run from 0, which gives the best single action, to infinity.

    Examples:
        >>> tx.one_step_frontier([0.75, 0.25], np.eye(2), [0, np.inf]).utility.round(2).tolist()
        [0.75, 1.0]
    """
    state_probs, action_values = as_float(state_probs), as_float(action_values)
    require_shape("state_probs", state_probs, ("S",))
    require_shape("action_values", action_values, (len(state_probs), "A"))
    require_shape("betas", betas, ("B",))
    valid = require_distribution("state_probs", state_probs) & require_finite("action_values", action_values)
    dtype = jnp.result_type(state_probs, action_values)
    betas = as_float(betas).astype(dtype)
    require_within("betas", betas, 0, np.inf)
    settings = Settings.of(None, _MAX_STEPS, on_failure, valid=valid)
    return _frontier(state_probs.astype(dtype), action_values.astype(dtype), betas, settings)


_Args = tuple[Array, Array, Array]


@jit
def _frontier(state_probs: Array, action_values: Array, betas: Array, settings: Settings) -> OneStepFrontier:
    limits = jnp.finfo(betas.dtype)

    def solve(beta: Array) -> OneStepFrontier:
        args = (normalize(state_probs), action_values, beta)
        kernel = jnp.exp(_log_kernel(args))
        marginal, status, residual, steps = best_marginal(args[0], kernel, settings.only_if(beta >= 0))
        # As beta falls to 0 the marginal gathers on the best action, which the gap becomes too small to show.
        means = jnp.sum(args[0][:, None] * (action_values - action_values.max(1, keepdims=True)), 0)
        blind = jnp.maximum(normalize((means == means.max()).astype(means.dtype)), limits.tiny**0.4)
        certain = jnp.max(growth(args[0], kernel, blind)) <= 1 + 4 * limits.eps
        marginal = jnp.where(certain & (beta < jnp.inf), blind, marginal)
        solution = jnp.where(status == Status.INVALID_INPUT, jnp.nan, jnp.log(marginal))
        rule = Rule(_gradient, solve_dense, _read)
        log_probs, information, utility = implicit(
            rule, _read(solution, args), solution, args, status=status, on_failure=settings.on_failure
        )
        return OneStepFrontier(status, residual, steps, TabularPolicy(log_probs), information, utility)

    return jax.vmap(solve)(betas)


def _log_kernel(args: _Args) -> Float[Array, "S A"]:
    _, action_values, beta = args
    gaps = jax.lax.stop_gradient(action_values.max(1, keepdims=True)) - action_values
    return jnp.where(jnp.isinf(beta) & (gaps > 0), -jnp.inf, -jnp.where(jnp.isinf(beta), 0, beta) * gaps)


def _gradient(log_marginal: Array, args: _Args) -> Array:
    marginal = jnp.exp(log_marginal)
    return marginal * (1 - growth(args[0], jnp.exp(_log_kernel(args)), marginal))


def _read(log_marginal: Array, args: _Args) -> tuple[Array, Array, Array]:
    log_probs = log_normalize(log_marginal[None] + _log_kernel(args))
    joint = args[0][:, None] * jnp.exp(log_probs)
    return log_probs, conditional_information(joint), jnp.sum(joint * args[1])
