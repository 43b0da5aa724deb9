"""Where an episode can be ended with probability 1, for many goals at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from telicjax.core.logspace import normalize
from telicjax.core.sharding import auto_sharded
from telicjax.worlds.environment import Environment


@jax.jit
@auto_sharded
def surely_ending(
    environment: Environment, terminal: Bool[Array, "G S"], done_counts: Bool[Array, ""]
) -> tuple[Bool[Array, "G S"], Bool[Array, "G S A"]]:
    """The pairs from which some policy surely ends well, and the actions that cannot leave them.

    An episode ends well in a terminal state and, if `done_counts`, on any `done` outcome.
    """
    # Eight goals share a byte, so that the sweeps of a large map stay cheap.
    ends = jnp.packbits(terminal.T, axis=1)
    everyone, nobody = jnp.uint8(255), jnp.uint8(0)
    possible = ((environment.probs > 0) & environment.legal[..., None])[..., None]
    done, successors = environment.done[..., None], environment.successors
    finished = jnp.where(done_counts, everyone, ends[successors])

    def arrives(states: Array) -> Array:
        return jnp.where(done, finished, states[successors])

    def safe_actions(states: Array) -> Array:
        stays = jnp.bitwise_and.reduce(jnp.where(possible, arrives(states), everyone), axis=2)
        return jnp.where(environment.legal[..., None], stays, nobody)

    def shrink(candidates: Array) -> Array:
        usable = jnp.where(possible, safe_actions(candidates)[:, :, None], nobody)
        any_of = jnp.bitwise_or.reduce
        return _fixed_point(lambda seen: ends | any_of(any_of(usable & arrives(seen), axis=2), axis=1), ends)

    def by_goal(bits: Array) -> Array:
        return jnp.moveaxis(jnp.unpackbits(bits, axis=-1, count=len(terminal)), -1, 0).astype(bool)

    solvable = _fixed_point(shrink, jnp.full_like(ends, everyone))
    return by_goal(solvable), by_goal(safe_actions(solvable))


@jax.jit
@auto_sharded
def restrict(
    environment: Environment,
    weights: Array,
    terminal: Array,
    goals: Array | None,
    discount: Array,
    valid: Array,
) -> tuple[Array, ...]:
    """A task family's `weights`, `terminal`, `solvable`, `allowed` and `unreachable`."""
    shape = (len(weights), environment.n_states)
    terminal = jnp.broadcast_to(terminal, shape)
    if goals is not None:
        terminal |= goals[:, None] == jnp.arange(shape[1])[None]
        valid &= jnp.all((goals >= 0) & (goals < shape[1]))
    # With a discount every pair has a value, as if each state were an end.
    solvable, safe = surely_ending(environment, terminal | (discount < 1), jnp.array(goals is None))
    free = terminal | ~solvable | (discount < 1)
    allowed = jnp.where(free[..., None], environment.legal[None], safe)
    weights = jnp.broadcast_to(weights.reshape(shape[0], -1), shape)
    kept = jnp.where(valid, normalize(jnp.where(solvable, weights, 0), None), jnp.nan)
    return kept, terminal, solvable, allowed, jnp.sum(~solvable & (weights > 0))


def _fixed_point(update: Callable[[Array], Array], start: Array) -> Array:
    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        new = update(carry[0])
        return new, jnp.any(new != carry[0])

    return jax.lax.while_loop(lambda carry: carry[1], step, (start, jnp.array(True)))[0]
