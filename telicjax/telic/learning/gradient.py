"""Policy learning by descending the telic distance."""

from collections.abc import Callable
from typing import ClassVar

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
from telicjax.numerics.parameters import as_parameters, strongly_typed
from telicjax.numerics.training import Assessment, Optimizer, train
from telicjax.telic.experiences.base import AbstractExperiences, require_experiences
from telicjax.telic.experiences.sampled import SampledExperiences
from telicjax.telic.learning.evidence import Evidence, examine, margin_penalty
from telicjax.telic.projection.project import project
from telicjax.telic.state import TelicState

_TOLERANCE = 1e-5
# Within this many nats a shift that rests on a few rare episodes is noise for descent to average out.
NEAR = 0.1


class LearnedPolicy(AbstractResult):
    """A policy after descent. It has converged if its distance, the `residual`, met the tolerance.

    For sampled experiences `residual` is an upper confidence bound on the distance.

    Attributes:
        policy: the last policy.
        distances: the telic distance before each update and after the last; once descent has stopped, the
            last value repeats.

    Examples:
        >>> def coin(logits):
        ...     return tx.FiniteExperiences(jax.nn.log_softmax(logits), jnp.arange(2.0))
        >>> learned = tx.learn_policy(coin, jnp.zeros(2), tx.TelicState(0.75), optax.sgd(2.0), steps=20)
        >>> print(f"{learned.distances[0]:.4f} {learned.distances[-1]:.4f}")
        0.1308 0.0000
    """

    policy: PyTree
    distances: Float[Array, " steps+1"]
    _advice: ClassVar = {
        Status.STEP_LIMIT: "Raise steps or change the learning rate; distances shows how learning went.",
        Status.TOO_FEW_SAMPLES: "The state was too rare to sample. In learn_from_rollouts, raise steps or "
        "n_samples or give progress; in learn_policy, pass a key or use learn_from_rollouts.",
    }


def learn_policy(
    experiences_of: Callable[..., AbstractExperiences],
    policy: PyTree,
    state: TelicState,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    tolerance: ArrayLike | None = None,
    key: PRNGKeyArray | None = None,
) -> LearnedPolicy:
    """Take up to `steps` updates `θ ← θ - η ∇ KL(P* || P_θ)` (Amir et al., Eq. 8) with any optax optimizer.

    `experiences_of(policy)` gives the policy's experiences; with a `key` it is called as
    `experiences_of(policy, key)`, with a new key at each step. The floating-point arrays of `policy` are
    learned. Descent stops within `tolerance` nats of the state, 1e-5 by default, or when a projection fails,
    whose status it then reports. Derivatives of the result are those of the updates as taken.

    `SampledExperiences` are judged on fresh episodes as in `learn_from_rollouts`, whose default tolerance
    they have. Without a `key` there are no fresh ones, so at best the status is `TOO_FEW_SAMPLES`.

    Examples:
        >>> def coin(logits):
        ...     return tx.FiniteExperiences(jax.nn.log_softmax(logits), jnp.arange(2.0))
        >>> learned = tx.learn_policy(coin, jnp.zeros(2), tx.TelicState(0.75), optax.sgd(2.0), steps=20)
        >>> print(learned.converged, jax.nn.softmax(learned.policy).round(2))
        True [0.25 0.75]
    """
    steps = require_count("steps", steps, 0)
    as_parameters(policy)  # only for its check: a Python float in the policy is not learned
    policy = strongly_typed(policy)
    key = None if key is None else threefry_key(require_key(key))
    experiences_of = traced(experiences_of, policy, *(() if key is None else (key,)), name="experiences_of")
    require_experiences(experiences_of.output, "what experiences_of returns")
    updates = Optimizer(optimizer, eqx.filter(policy, eqx.is_inexact_array))
    within = None if tolerance is None else as_setting(tolerance)
    return _learn(experiences_of, policy, state, updates, steps, within, key)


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

    def assess(parameters: PyTree, carried: tuple, step: Array) -> Assessment[tuple]:
        warm, evidence = carried
        (value, found), gradient = jax.value_and_grad(loss, has_aux=True)(parameters, warm, step)
        distance, inner, warm, batch = found
        if evidence is not None and key is not None:
            draw = eqx.Partial(*detach((experiences_of, eqx.combine(parameters, fixed))))
            fresh = jax.random.fold_in(key, ~step)
            evidence = examine(
                evidence, batch, distance, draw, state, tolerance, step=step, steps=steps, key=fresh
            )
            arrived, distance = evidence.shown, jnp.where(evidence.shown, evidence.distance, distance)
        else:
            arrived = distance <= (_TOLERANCE if tolerance is None else tolerance)
        status = jnp.where(
            arrived, Status.TOO_FEW_SAMPLES if sampled and not tested else Status.CONVERGED, RUNNING
        )
        status = jnp.where(inner == Status.CONVERGED, status, inner)
        return Assessment(
            value, gradient, lambda p: loss(p, warm, step)[0], status, distance, (warm, evidence)
        )

    dtype = eqx.filter_eval_shape(loss, parameters, None, jnp.int32(0))[1][0].dtype
    warm, evidence = jnp.zeros(state.lower.shape, dtype), Evidence.none(state, dtype) if tested else None
    parameters, (_, evidence), distances, status, trips = train(
        assess,
        parameters,
        optimizer,
        (warm, evidence),
        warm[0],
        length=steps + 1,
        stochastic=key is not None,
        differentiable=True,
    )
    residual = distances[-1] if evidence is None else evidence.bound
    return LearnedPolicy(status, residual, trips - 1, eqx.combine(parameters, fixed), distances)
