"""Policy learning by descending the telic distance."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from telicjax.core.checks import as_setting, require_count, require_key
from telicjax.core.random import threefry_key
from telicjax.core.sharding import jit
from telicjax.core.status import RUNNING, AbstractResult, Status
from telicjax.core.tracing import Traced, traced
from telicjax.numerics.implicit import detach
from telicjax.numerics.loop import choose
from telicjax.numerics.parameters import as_parameters, strongly_typed
from telicjax.numerics.training import Optimizer
from telicjax.telic.experiences.sampled import SampledExperiences
from telicjax.telic.learning.evidence import Evidence, examine, margin_penalty
from telicjax.telic.projection.project import project
from telicjax.telic.state import TelicState

_TOLERANCE = 1e-5
# Within this many nats a shift that rests on a few lucky episodes is noise for descent to average out.
NEAR = 0.1


class LearnedPolicy(AbstractResult):
    """A policy after descent. It has converged if its distance, the `residual`, met the tolerance.

    For sampled experiences `residual` is an upper confidence bound on the distance.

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
    tolerance: ArrayLike | None = None,
    key: PRNGKeyArray | None = None,
) -> LearnedPolicy:
    """Take up to `steps` updates `θ ← θ - η ∇ KL(P* || P_θ)` with any optax optimizer, in one compiled loop.

    `experiences_of(policy)` gives the policy's experiences; with a `key` it is called as
    `experiences_of(policy, key)`, with a new key at each step. The floating-point arrays of `policy` are
    learned. Descent stops within `tolerance` nats of the state, 1e-5 by default, or when a projection fails,
    whose status it then reports. Derivatives of the result are those of the updates as taken.

    `SampledExperiences` are judged on fresh episodes as in `learn_from_rollouts`, whose default tolerance
    they have. Without a `key` there are no fresh ones, so at best the status is `TOO_FEW_SAMPLES`.
    """
    steps = require_count("steps", steps, 0)
    as_parameters(policy)  # only for its check: a Python float in the policy is not learned
    policy = strongly_typed(policy)
    key = None if key is None else threefry_key(require_key(key))
    experiences_of = traced(experiences_of, policy, *(() if key is None else (key,)))
    updates = Optimizer(optimizer, eqx.filter(policy, eqx.is_inexact_array))
    within = None if tolerance is None else as_setting(tolerance)
    return _learn(experiences_of, policy, state, updates, steps, within, key)


def on_this_batch(memory: PyTree, loss: Callable[[PyTree], Array]) -> PyTree:
    """An optimizer's memory, with the last gradient of any L-BFGS in it taken again on the present loss.

    The difference of gradients from two batches is mostly noise, which L-BFGS would take for curvature.
    """

    def is_lbfgs(node: Any) -> bool:
        return isinstance(node, optax.ScaleByLBFGSState)

    def rebased(node: Any) -> Any:
        return node._replace(updates=jax.grad(loss)(node.params)) if is_lbfgs(node) else node

    return jax.tree.map(rebased, memory, is_leaf=is_lbfgs)


@jit
def _learn(
    experiences_of: Traced,
    policy: PyTree,
    state: TelicState,
    optimizer: Optimizer,
    steps: int,
    tolerance: Array | None,
    key: Array | None,
) -> LearnedPolicy:
    parameters, fixed = eqx.partition(policy, eqx.is_inexact_array)
    sampled = isinstance(experiences_of.output, SampledExperiences)
    tested = sampled and key is not None

    def loss(parameters: PyTree, warm: Array | None, step: Array) -> tuple[Array, tuple]:
        keys = () if key is None else (jax.random.fold_in(key, step),)
        experiences = experiences_of(eqx.combine(parameters, fixed), *keys)
        if not tested:
            result = project(experiences, state, initial=warm)
            return result.last_distance, (
                result.last_distance,
                result.status,
                detach(result.multipliers),
                None,
            )
        least = experiences.min_effective
        result = project(eqx.tree_at(lambda e: e.min_effective, experiences, 0 * least), state, initial=warm)
        few = result.converged & (result.effective_samples < least) & (result.last_distance > NEAR)
        status = jnp.where(few, Status.TOO_FEW_SAMPLES, result.status)
        value = result.last_distance + margin_penalty(experiences.samples, state, experiences.samples)
        return value, (result.last_distance, status, detach(result.multipliers), experiences)

    def update(carry: tuple) -> tuple:
        parameters, memory, warm, _, _, step, evidence = carry
        (value, found), gradient = jax.value_and_grad(loss, has_aux=True)(parameters, warm, step)
        distance, inner, warm, batch = found
        if tested:
            draw = eqx.Partial(*detach((experiences_of, eqx.combine(parameters, fixed))))
            fresh = jax.random.fold_in(key, ~step)  # pyright: ignore[reportArgumentType]
            evidence = examine(
                evidence, batch, distance, draw, state, tolerance, step=step, steps=steps, key=fresh
            )
            arrived, distance = evidence.shown, jnp.where(evidence.shown, evidence.distance, distance)
        else:
            arrived = distance <= (_TOLERANCE if tolerance is None else tolerance)
        status = jnp.where(step == steps, Status.STEP_LIMIT, RUNNING)
        status = jnp.where(
            arrived, Status.TOO_FEW_SAMPLES if sampled and not tested else Status.CONVERGED, status
        )
        status = jnp.where(inner == Status.CONVERGED, status, inner).astype(jnp.int32)

        def searched(parameters: PyTree) -> Array:
            return loss(parameters, warm, step)[0]

        rebased = memory if key is None else on_this_batch(memory, searched)
        moved = (*optimizer.step(parameters, rebased, value, gradient, searched), step + 1)
        parameters, memory, step = choose(status == RUNNING, moved, (parameters, memory, step))
        return parameters, memory, warm, distance, status, step, evidence

    def advance(carry: tuple, _: None) -> tuple[tuple, Array]:
        carry = jax.lax.cond(carry[4] == RUNNING, update, lambda same: same, carry)
        return carry, carry[3]

    dtype = eqx.filter_eval_shape(loss, parameters, None, jnp.int32(0))[1][0].dtype
    warm, evidence = jnp.zeros(state.lower.shape, dtype), Evidence.none(state, dtype) if tested else None
    start = (
        parameters,
        optimizer.init(parameters),
        warm,
        warm[0],
        jnp.int32(RUNNING),
        jnp.int32(0),
        evidence,
    )
    (parameters, *_, distance, status, taken, evidence), distances = jax.lax.scan(
        advance, start, length=steps + 1
    )
    residual = distance if evidence is None else evidence.bound
    return LearnedPolicy(status, residual, taken, eqx.combine(parameters, fixed), distances)
