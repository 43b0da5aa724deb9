"""What fresh episodes say of a trained policy: its objective, and what one more improvement would gain."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import choose
from telicjax.policies.base import AbstractPolicy
from telicjax.relevance.learned.trade_off import TradeOff
from telicjax.telic.learning.actor_critic.learner import Problem, cast_like
from telicjax.worlds.simulated_tasks import TaskState

BRANCHES = 4
"""Two actions are each tried twice from a decision."""


class Audit(NamedTuple):
    """Means over episodes.

    Attributes:
        means: of the goal's information, the state's, the return and the objective.
        errors: their standard errors.
        gain: an upper confidence bound on what the better of two actions at each decision would save.
        cut: the share of episodes that the horizon ended.
    """

    means: Float[Array, " 4"]
    errors: Float[Array, " 4"]
    gain: Float[Array, ""]
    cut: Float[Array, ""]


class _Place(NamedTuple):
    state: TaskState
    memory: PyTree
    time: Int[Array, ""]


class _Walk(NamedTuple):
    """An episode from some place on.

    Attributes:
        sums: the three sums, with information as KL, and the objective with it as sampled ratios.
        kept: one of its decisions, drawn by their discounts, whose sum is `weight`.
    """

    place: _Place
    sums: Float[Array, " 4"]
    kept: _Place
    weight: Float[Array, ""]


def audit(
    problem: Problem[TradeOff], actors: Sequence[AbstractPolicy], size: int, key: PRNGKeyArray
) -> Audit:
    """From `size` episodes of the first actor against the others, and as many branches off them."""
    (start_key, *keys), env, count = jax.random.split(key, 3), problem.env, size // BRANCHES

    def begin(key: PRNGKeyArray) -> _Place:
        state = env.reset(key)  # pyright: ignore[reportAttributeAccessIssue]
        return _Place(state, actors[0].start(env.observe(state)), jnp.int32(0))  # pyright: ignore

    def stage(places: _Place, inputs: tuple) -> tuple[_Place, tuple]:
        walks = _walk(problem, actors, places, *inputs)
        kept = jax.tree.map(lambda leaf: leaf[lanes // BRANCHES], walks.kept)
        return kept, (walks.sums, walks.weight, ~walks.place.state.over)

    # Among four branches the first action is a, b, a, b, and the luck after it x, x, y, y.
    lanes = jnp.arange(size)
    firsts, lucks = jnp.stack([lanes, lanes - (lanes & 2)]), jnp.stack([lanes, lanes // 2])
    places = jax.vmap(begin)(jax.random.split(start_key, size))
    sums, weights, cut = jax.lax.scan(stage, places, (firsts, lucks, jnp.stack(keys)))[1]

    costs = sums[1, :, 3].reshape(count, 2, 2)
    first, second = (costs[..., 0] - costs[..., 1]).T
    # Each trial chooses and the other pays. Small differences give half their variance, as a soft step gains.
    gains = weights[0, :count] * (first * jnp.tanh(second / 2) + second * jnp.tanh(first / 2)) / 4
    # The largest difference stands for one that was too rare to show in both trials.
    rare = jnp.max(weights[0, :count] * jnp.abs(first * jnp.tanh(first / 2))) / (4 * count)
    gain = jnp.maximum(gains.mean(), 0) + 2 * gains.std() / count**0.5 + rare
    values = sums[0].at[:, 3].set(matmul(sums[0, :, :3], problem.aim.prices.astype(sums.dtype)))
    return Audit(values.mean(0), values.std(0, ddof=1) / size**0.5, gain, cut[0].mean(dtype=gain.dtype))


def _walk(
    problem: Problem[TradeOff],
    actors: Sequence[AbstractPolicy],
    places: _Place,
    firsts: Int[Array, " N"],
    lucks: Int[Array, " N"],
    key: PRNGKeyArray,
) -> _Walk:
    """To each episode's end. Lanes share the noise of their first action, or all other noise, by number."""
    (policy, *defaults), aim, env = actors, problem.aim, problem.env
    dtype = places.state.reward.dtype

    def running(place: _Place) -> Bool[Array, ""]:
        return ~place.state.over & (place.time < problem.horizon)

    def step(walk: _Walk, keys: tuple, uniform: Array, discount: Array) -> _Walk:
        (state, memory, time), seen = walk.place, env.observe(walk.place.state)  # pyright: ignore
        choice, usual = policy(seen, memory), [default(seen) for default in defaults]
        action = choice.sample(keys[0])
        arrival = cast_like(env.step(keys[1], state, action)[0], state)  # pyright: ignore[reportAttributeAccessIssue]
        ratios = jnp.stack([*(choice.log_prob(action) - q.log_prob(action) for q in usual), arrival.reward])
        terms = jnp.stack([*map(choice.divergence, usual), arrival.reward, jnp.sum(ratios * aim.prices)])
        onward = _Place(arrival, policy.update(memory, seen, action, env.observe(arrival)), time + 1)  # pyright: ignore
        weight = walk.weight + discount
        kept = choose(uniform * weight < discount, walk.place, walk.kept)
        moved = cast_like(_Walk(onward, walk.sums + discount * terms, kept, weight), walk)
        return choose(running(walk.place), moved, walk)

    def advance(carry: tuple[_Walk, Array]) -> tuple[_Walk, Array]:
        walks, taken = carry
        action_key, world_key, keep_key = jax.random.split(jax.random.fold_in(key, taken), 3)
        keyed = jax.vmap(jax.random.fold_in, (None, 0))
        keys = keyed(action_key, jnp.where(taken == 0, firsts, lucks)), keyed(world_key, lucks)
        uniforms = jax.random.uniform(keep_key, lucks.shape, dtype)
        return jax.vmap(step, (0, 0, 0, None))(walks, keys, uniforms, aim.discount**taken), taken + 1

    first = _Walk(places, jnp.zeros((len(lucks), 4), dtype), places, jnp.zeros(len(lucks), dtype))
    return jax.lax.while_loop(lambda c: running(c[0].place).any(), advance, (first, jnp.int32(0)))[0]
