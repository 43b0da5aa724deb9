"""Policy learning by descending the telic distance."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from telicjax.core.checks import as_setting, require_count, require_key
from telicjax.core.loop import choose
from telicjax.core.optimizers import Optimizer
from telicjax.core.status import RUNNING, AbstractResult, Status
from telicjax.core.tracing import traced
from telicjax.telic.parameters import as_parameters, strongly_typed
from telicjax.telic.projection import project
from telicjax.telic.state import TelicState


class LearnedPolicy(AbstractResult):
    """A policy after descent. It has converged if its distance, the `residual`, met the tolerance.

    Attributes:
        policy: the last policy.
        distances: the telic distance before each update and after the last; once descent has stopped, the
            last value repeats.
    """

    policy: PyTree
    distances: Float[Array, " steps+1"]


def learn_policy(
    experiences_of: Callable[..., Any],
    policy: PyTree,
    state: TelicState,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    tolerance: ArrayLike = 1e-5,
    key: PRNGKeyArray | None = None,
) -> LearnedPolicy:
    """Take up to `steps` updates `θ ← θ - η ∇ KL(P* || P_θ)` with any optax optimizer, in one compiled loop.

    `experiences_of(policy)` gives the policy's experiences; with a `key` it is called as
    `experiences_of(policy, key)`, with a new key at each step. The floating-point arrays of `policy` are
    learned. Descent stops within `tolerance` nats of the state, or when a projection fails, whose status it
    then reports. Derivatives of the result are those of the updates as taken.
    """
    steps = require_count("steps", steps, 0)
    as_parameters(policy)  # only for its check: a Python float in the policy is not learned
    policy = strongly_typed(policy)
    experiences_of = traced(experiences_of, policy, *(() if key is None else (require_key(key),)))
    updates = Optimizer(optimizer, eqx.filter(policy, eqx.is_inexact_array))
    return _learn(experiences_of, policy, state, updates, steps, as_setting(tolerance), key)


@eqx.filter_jit
def _learn(
    experiences_of: Callable[..., Any],
    policy: PyTree,
    state: TelicState,
    optimizer: Optimizer,
    steps: int,
    tolerance: Array,
    key: Array | None,
) -> LearnedPolicy:
    parameters, fixed = eqx.partition(policy, eqx.is_inexact_array)

    def distance(parameters: PyTree, warm: Array | None, step: Array) -> tuple[Array, tuple[Array, Array]]:
        keys = () if key is None else (jax.random.fold_in(key, step),)
        result = project(experiences_of(eqx.combine(parameters, fixed), *keys), state, initial=warm)
        return result.distance, (result.status, jax.lax.stop_gradient(result.multipliers))

    def update(carry: tuple) -> tuple:
        parameters, memory, warm, _, _, step = carry
        (value, (inner, warm)), gradient = jax.value_and_grad(distance, has_aux=True)(parameters, warm, step)
        status = jnp.where(step == steps, Status.STEP_LIMIT, RUNNING)
        status = jnp.where(value <= tolerance, Status.CONVERGED, status)
        status = jnp.where(inner == Status.CONVERGED, status, inner).astype(jnp.int32)
        moved = (
            *optimizer.step(parameters, memory, value, gradient, lambda p: distance(p, warm, step)[0]),
            step + 1,
        )
        parameters, memory, step = choose(status == RUNNING, moved, (parameters, memory, step))
        return parameters, memory, warm, value, status, step

    def advance(carry: tuple, _: None) -> tuple[tuple, Array]:
        carry = jax.lax.cond(carry[4] == RUNNING, update, lambda same: same, carry)
        return carry, carry[3]

    value = jax.eval_shape(distance, parameters, None, jnp.int32(0))[0]
    warm = jnp.zeros(state.lower.shape, value.dtype)
    start = (parameters, optimizer.init(parameters), warm, warm[0], jnp.int32(RUNNING), jnp.int32(0))
    (parameters, _, _, value, status, taken), distances = jax.lax.scan(advance, start, length=steps + 1)
    return LearnedPolicy(status, value, taken, eqx.combine(parameters, fixed), distances)
