"""The probability of each way in which temporal goals can turn out, however small it is."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from telicjax.core.logspace import log_normalize, logsumexp, normalize, safe_log
from telicjax.mdp.absorption import Chain, Links, absorption
from telicjax.mdp.paths import Paths, Weights
from telicjax.mdp.recursions import log_path_sum
from telicjax.numerics.linear.dense import einsum
from telicjax.numerics.loop import when
from telicjax.telic.temporal.automaton import Automaton
from telicjax.worlds.environment import Environment

# One minus the other outcomes keeps its digits down to here; a rarer first outcome gets its own recursion.
_LEAST_COMPLEMENT = 0.1


def log_outcome_probs(
    log_policy: Float[Array, "*Q S A"],
    env: Environment,
    automaton: Automaton,
    links: Links | None,
    horizon: int,
) -> Float[Array, " C"]:
    """The log-probability of each row of `automaton.outcomes`."""
    size, count = max(automaton.n_open, 1), len(automaton.outcomes)
    log_policy = log_policy[:size] if log_policy.ndim == 3 else log_policy[None]
    log_policy = log_policy.astype(jnp.result_type(log_policy, env.probs))
    limits = jnp.finfo(log_policy.dtype)
    wanted = automaton.outcome[None] == jnp.arange(count)[:, None]
    begins, initial = automaton.start(jnp.arange(env.n_states)), normalize(env.initial).astype(limits.dtype)
    start = (begins[:, None] == jnp.arange(size)[None]) * initial[:, None]
    at_once = jnp.sum(initial[None] * ((begins >= size)[None] & wanted[:, begins]), 1)

    def carefully(outcome: Array) -> Array:
        moving = _log_chance(log_policy, env, automaton, start, wanted[outcome], horizon)
        return logsumexp(jnp.stack([moving, safe_log(at_once[outcome])]))

    if links is None:
        return log_normalize(_each_outcome(carefully, count, limits.dtype))

    def quickly(outcome: Array) -> Array:
        chain, reads = _chain(jnp.exp(log_policy), env, automaton, links, start, wanted[outcome])
        chance = at_once[outcome] + absorption(chain, links, reads, automaton.merges, horizon)
        # Scaling first keeps the square of a tiny chance out of the second derivative.
        unit = jax.lax.stop_gradient(jnp.maximum(chance, limits.tiny))
        return safe_log(chance * (1 / unit)) + jnp.log(unit)

    log_probs = _each_outcome(quickly, count, limits.dtype)
    # Above this, all that can have underflowed is lost in rounding anyway.
    doubtful = jnp.any(log_probs < jnp.log(limits.tiny / limits.eps**2))

    def again(_: Array) -> Array:
        return jax.lax.map(eqx.filter_checkpoint(carefully), jnp.arange(count))

    return log_normalize(when(doubtful, again, log_probs))


def _each_outcome(log_chance: Callable[[Array], Array], count: int, dtype: jnp.dtype) -> Array:
    """The first outcome, usually that no goal holds, is what the others leave."""

    def add(left: Array, outcome: Array) -> tuple[Array, Array]:
        needed = (outcome > 0) | (left < _LEAST_COMPLEMENT)
        value = when(needed, lambda _: log_chance(outcome), jnp.log(jnp.where(needed, 1, left)))
        return left - jnp.exp(value), value

    return jax.lax.scan(add, jnp.ones((), dtype), jnp.arange(count), reverse=True)[1]


def _chain(
    policy: Array,
    env: Environment,
    automaton: Automaton,
    links: Links,
    start: Array,
    wanted: Bool[Array, " Q"],
) -> tuple[Chain, Array]:
    states, size = start.shape
    own = jnp.arange(states)
    real = (links.targets != own[None]) | (jnp.arange(len(links.targets)) == 0)[:, None]
    leads = (env.successors[None] == links.targets[..., None, None]) & real[..., None, None]
    probs = leads * normalize(env.probs)[None]
    going, ending = (
        einsum("nsa,qsa->nsq", jnp.sum(probs * kind[None], -1), policy) for kind in (~env.done, env.done)
    )
    after = automaton.step(jnp.arange(size)[None], own[:, None])
    final, good = (after >= size)[links.targets], wanted[after][links.targets]
    exits = jnp.sum(good * (ending + going * final), 0)
    last = jnp.broadcast_to(wanted[None, :size], start.shape).astype(start.dtype)
    return Chain(going * ~final, exits, last, start), jnp.where(
        after < size, own[:, None] * size + after, start.size
    )


def _log_chance(
    log_policy: Array, env: Environment, automaton: Automaton, start: Array, wanted: Array, horizon: int
) -> Array:
    states, size = start.shape
    after = automaton.step(jnp.arange(size)[:, None, None, None], env.successors[None])
    stops = env.done[None] | (after >= size)

    def edges_first(values: Array) -> Array:
        return jnp.broadcast_to(values, after.shape).reshape(size * states, -1).T

    log_scale = jnp.where(stops & ~wanted[after], -jnp.inf, log_policy[..., None])
    edges = Weights.of(edges_first(normalize(env.probs)[None]), edges_first(log_scale))
    successors = edges_first(jnp.where(stops, size * states, after * states + env.successors[None]))
    unfinished = jnp.repeat(jnp.where(wanted[:size], 0, -jnp.inf), states)
    return log_path_sum(
        Paths(successors, edges, Weights.of(start.T.reshape(-1))), horizon, unfinished=unfinished
    )
