"""A simulator's goals as a table to cluster, and the clusters' relevance on fresh states."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from telicjax.bottleneck.clusters import GoalClusters, SampledClusters
from telicjax.bottleneck.solver.source import table_information
from telicjax.core.checks import Valid, require_count
from telicjax.core.information import non_negative
from telicjax.core.logspace import logsumexp, safe_divide, safe_log
from telicjax.core.memory import require_memory
from telicjax.core.random import draw
from telicjax.core.sharding import jit
from telicjax.core.status import Status
from telicjax.numerics.linear.dense import einsum
from telicjax.policies.acting import PolicyLike
from telicjax.policies.distributions import Distribution
from telicjax.relevance.sampled.estimates import bias_of, combined, ratio, rounding, unless_invalid
from telicjax.relevance.sampled.evidence import Evidence, floored_log, log_densities
from telicjax.relevance.sampled.regions import Place
from telicjax.relevance.sampled.setting import Faults, Setting, faults_of, prepare, require_sound
from telicjax.relevance.sampled.starts import draw_start, first_decision
from telicjax.worlds.simulated_tasks import SimulatedTasks

Table = tuple[Float[Array, "G S A"], Float[Array, "G S"], Bool[Array, "S A"]]
"""A policy's logits, `p(g, s)` and the legal actions."""

# Arrays of G × S × A numbers at the search's peak, the policy included.
_COPIES = 6
_STATES, _STARTS_EACH = 512, 32
# How many drawn actions stand for continuous ones in the search.
_ACTIONS = 16
_BATCHES, _BATCH = 32, 128


def require_room(goals: int, states: int, actions: int, dtype: DTypeLike) -> None:
    """Raise unless the search fits on the device."""
    each = _COPIES * states * actions * jnp.dtype(dtype).itemsize
    require_memory(f"clustering on {states:,} states", each, goals, "goals")


def sample_table(
    policy: PolicyLike, tasks: SimulatedTasks, n_samples: int | None, synergy: bool, key: PRNGKeyArray
) -> tuple[Table, Valid, Callable[[GoalClusters], SampledClusters]]:
    """The table, whether it is sound, and the way to judge its clusters."""
    size = _STATES if n_samples is None else require_count("n_samples", n_samples, 2)
    setting, key = prepare(policy, tasks, key)
    (table_key, key), size = jax.random.split(key), min(size, setting.observations or size)
    require_room(setting.n_goals, size, setting.actions or _ACTIONS, setting.probs.dtype)
    table, faults = _table(setting, size, synergy and not setting.actions, table_key)
    require_sound(faults)

    def finish(found: GoalClusters) -> SampledClusters:
        judged, faults = _judge(setting, found, synergy, key)
        require_sound(faults)
        return judged

    return table, ~faults.any(), finish


def _distinct_starts(setting: Setting, size: int, key: PRNGKeyArray) -> tuple[PRNGKeyArray, Array]:
    """The keys of distinct starts, and unbiased weights, by priority sampling (Duffield et al., 2007).

    If there are no more than `size`, each is kept with its count.
    """

    def code(key: PRNGKeyArray) -> Array:
        state = draw_start(setting, key)[1]
        return Place.of((setting.observe(state), () if setting.plain else setting.prior(state))).code

    start_key, luck_key = jax.random.split(key)
    keys = jax.random.split(start_key, (_STARTS_EACH, max(size, _STATES)))
    codes = jax.lax.map(jax.vmap(code), keys).ravel()
    codes = codes[order := jnp.argsort(codes)]
    first, last = (jnp.searchsorted(codes, codes, side) for side in ("left", "right"))
    counts = jnp.where(first == jnp.arange(len(codes)), last - first, 0).astype(setting.probs.dtype)
    luck = 1 - jax.random.uniform(luck_key, counts.shape, counts.dtype)
    priorities, kept = jax.lax.top_k(counts / luck, size + 1)
    weights = jnp.where(priorities > 0, jnp.maximum(counts[kept], priorities[-1]), 0)
    return keys.reshape(-1)[order[kept[:-1]]], weights[:-1] / weights[:-1].sum()


@jit
def _table(setting: Setting, size: int, shared: bool, key: PRNGKeyArray) -> tuple[Table, Faults]:
    """Continuous actions become a few drawn ones: each state's own, or if `shared` the same for all."""
    start_key, action_key = jax.random.split(key)
    keys, weights = _distinct_starts(setting, size, start_key)
    _, priors, choices, moves = jax.vmap(functools.partial(first_decision, setting))(keys)
    if setting.actions:
        logits = choices.log_probs  # pyright: ignore[reportAttributeAccessIssue]
    elif shared:
        # Synergy compares actions across states, so all must have the same to choose from.
        pairs = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), choices)
        logits = _drawn_logits(pairs, (weights[:, None] * priors).ravel(), action_key)
        logits = logits.reshape(*priors.shape, -1)
    else:
        logits = jax.vmap(_drawn_logits)(choices, priors, jax.random.split(action_key, size))
    faults = moves.faults.any(0) | faults_of(choice=logsumexp(logits, 2)) & ~moves.faults[:, 3].any()
    legal = jnp.ones((size, logits.shape[2]), bool)
    return (logits.swapaxes(0, 1), (weights[:, None] * priors).T, legal), faults


def _drawn_logits(choices: Distribution, weights: Float[Array, " N"], key: PRNGKeyArray) -> Array:
    """Each choice's importance weights, as logits, on actions drawn from the mixture of them all."""
    pick_key, action_key = jax.random.split(key)
    evenly = (jnp.arange(_ACTIONS) + jax.random.uniform(pick_key, dtype=weights.dtype)) / _ACTIONS
    index = draw(weights, jnp.minimum(evenly, 1 - jnp.finfo(weights.dtype).epsneg).astype(weights.dtype))
    picked = jax.tree.map(lambda leaf: leaf[index], choices)
    actions = jax.vmap(lambda choice, key: choice.sample(key))(picked, jax.random.split(action_key, _ACTIONS))
    logs = jax.vmap(log_densities, (None, 0), 1)(choices, actions).astype(weights.dtype)
    # A policy of bounded support may rule all of them out, and then has no preference among them.
    logs = jnp.maximum(logs, -(jnp.finfo(logs.dtype).max ** 0.5))
    return logs - logsumexp(logs + safe_log(weights)[:, None], 0, keepdims=True)


@jit
def _judge(
    setting: Setting, found: GoalClusters, synergy: bool, key: PRNGKeyArray
) -> tuple[SampledClusters, Faults]:
    setting, encoders = setting.tabulated(), found.encoder.reshape(-1, *found.encoder.shape[-2:])

    def pooled(values: Float[Array, "*rest G"]) -> Float[Array, "*rest K C"]:
        return einsum("...g,kgc->...kc", values, encoders)

    @jax.checkpoint
    def batch(keys: PRNGKeyArray) -> tuple[Array, Array, Faults]:
        _, priors, choices, moves = jax.vmap(functools.partial(first_decision, setting))(keys)
        joint = pooled(jax.vmap(Evidence.of)(choices, priors, moves.action).joint)
        masses = pooled(priors)
        if synergy and not setting.actions:
            # p(a|c) is a mean over this batch's states, the action's own among them (InfoNCE).
            logs = jax.vmap(lambda a: jax.vmap(log_densities, (0, None))(choices, a))(moves.action)
            logs = logs.astype(priors.dtype) + safe_log(priors)[None]
            flows = jnp.exp(logs - jax.lax.stop_gradient(logs.max((1, 2), keepdims=True)))
            here = safe_divide(pooled(flows[jnp.arange(_BATCH), jnp.arange(_BATCH)]), masses)
            anywhere = safe_divide(pooled(flows.sum(1)), masses.sum(0, keepdims=True))
            gains = (floored_log(here) - floored_log(anywhere))[:, None]
        else:
            gains = floored_log(safe_divide(joint, masses[:, None]))
            gains -= 0 if synergy else floored_log(joint.sum(3, keepdims=True))
        return jnp.sum(joint * gains, (0, 1, 3)), joint.sum(0), moves.faults.any(0)

    sums, flows, faults = jax.lax.map(batch, jax.random.split(key, (_BATCHES, _BATCH)))
    if synergy and setting.actions:
        usual = floored_log(safe_divide(flows.sum(0), flows.sum((0, 1))[None]))
        sums -= jnp.sum(flows * usual[None], (1, 3))
    relevance, error = ratio(sums, jnp.full_like(sums, _BATCH))
    complexity = jax.vmap(lambda encoder: table_information(setting.probs[:, None] * encoder))(encoders)
    status = jnp.where(faults.any(), Status.INVALID_INPUT, found.status).astype(jnp.int32)
    numbers = (
        non_negative(relevance),
        complexity,
        combined(error, setting.reach / (_BATCHES * _BATCH), rounding(relevance)),
    )
    relevance, complexity, error = unless_invalid(status, [x.reshape(status.shape) for x in numbers])
    # The search's own relevance carries the NaN derivative of a lane that it did not solve.
    relevance += 0 * found.relevance
    rough = setting.drawn or not setting.knows_starts
    biases = {"relevance": bias_of(over=rough, under=rough or (synergy and not setting.actions))}
    fields = found.residual, found.steps, found.encoder, relevance, complexity, found.n_clusters, error
    return SampledClusters(
        status, *fields, setting.goals, getattr(found, "sufficient", None), biases=biases
    ), faults.any(0)
