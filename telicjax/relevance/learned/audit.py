"""What fresh episodes say of a trained policy: its objective, and what one more improvement would gain."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import choose
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import Distribution, Normal
from telicjax.policies.rollouts import World
from telicjax.relevance.learned.trade_off import TradeOff
from telicjax.telic.learning.actor_critic.learner import Problem, cast_like
from telicjax.worlds.simulated_tasks import TaskState
from telicjax.worlds.simulator import Simulator

BRANCHES = 4
"""From a decision there are two trials, each of two actions."""


class Audit(NamedTuple):
    """Means over episodes.

    Attributes:
        means: of the goal's information, the state's, the return and the objective.
        errors: their standard errors.
        gain: an upper confidence bound on what a step of soft policy improvement would save, or if it is
            more, what the episodes that were cut cost beyond the others.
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
        score: the `_score` of its first action.
    """

    place: _Place
    sums: Float[Array, " 4"]
    kept: _Place
    weight: Float[Array, ""]
    score: Float[Array, " D"]


def audit(
    problem: Problem[TradeOff], actors: Sequence[AbstractPolicy], size: int, key: PRNGKeyArray
) -> Audit:
    """From `size` episodes of the first actor against the others, and as many branches off them."""
    (start_key, *keys), policy, count = jax.random.split(key, 3), actors[0], size // BRANCHES
    reset, observe, _ = _functions(problem.env)

    def begin(key: PRNGKeyArray) -> _Place:
        state = reset(key)
        return _Place(state, policy.start(observe(state)), jnp.int32(0))

    def first_score(place: _Place) -> Array:
        choice = policy(observe(place.state), place.memory)
        return _score(choice, choice.sample(key))

    places, lanes = jax.vmap(begin)(jax.random.split(start_key, size)), jnp.arange(size)
    (_, parts), dtype = eqx.filter_eval_shape(jax.vmap(first_score), places).shape, places.state.reward.dtype

    def stage(places: _Place, inputs: tuple) -> tuple[_Place, tuple]:
        zeros = (jnp.zeros((size, *shape), dtype) for shape in ((4,), (), (parts,)))
        walks = _walked(problem, actors, _Walk(places, next(zeros), places, *zeros), *inputs)
        kept = jax.tree.map(lambda leaf: leaf[lanes // BRANCHES], walks.kept)
        return kept, (walks.sums, walks.weight, walks.score, ~walks.place.state.over)

    # Among four branches the luck is x, x, y, y, and the first action a, b, a, b, or if Gaussian a, b, c, d.
    firsts = jnp.stack([lanes, lanes if parts else lanes - (lanes & 2)])
    lucks = jnp.stack([lanes, lanes // 2])
    sums, weights, scores, cut = jax.lax.scan(stage, places, (firsts, lucks, jnp.stack(keys)))[1]

    gain = _gain(
        weights[0, :count], sums[1, :, 3].reshape(count, 2, 2), scores[1].reshape(count, 2, 2, parts)
    )
    values = sums[0].at[:, 3].set(matmul(sums[0, :, :3], problem.aim.prices.astype(dtype)))
    # No small change finds a goal that the policy has given up, so the branches cannot show that loss.
    lost = values[:, 3].mean() - values[:, 3].mean(where=~cut[0])
    gain = jnp.where(cut[0].all(), gain, jnp.maximum(gain, lost))
    return Audit(values.mean(0), values.std(0, ddof=1) / size**0.5, gain, cut[0].mean(dtype=dtype))


def _gain(
    weights: Float[Array, " N"], costs: Float[Array, "N 2 2"], scores: Float[Array, "N 2 2 D"]
) -> Array:
    """One trial chooses and the other pays, so that luck gains nothing.

    Small advantages give half their variance, which is what a step of soft policy iteration saves. A Gaussian
    can use only their projection on its scores.
    """
    first, second = (costs[..., 0] - costs[..., 1]).T
    gains = weights * (first * jnp.tanh(second / 2) + second * jnp.tanh(first / 2)) / 4
    if scores.size:
        gains *= (scores[:, :, 0] - scores[:, :, 1]).prod(1).sum(-1) / 2
    # The largest difference stands for one that was too rare to show in both trials.
    rare = jnp.max(weights * first * jnp.tanh(first / 2)) / (4 * len(gains))
    return jnp.maximum(gains.mean(), 0) + 2 * gains.std() / len(gains) ** 0.5 + rare


def _score(choice: Distribution, action: Array) -> Float[Array, " D"]:
    """For a Gaussian, the derivatives of an action's log-density, scaled to unit variance. Else nothing."""
    if not isinstance(choice, Normal):
        return jnp.zeros(0)
    noise = ((action - choice.mean) / choice.scale).reshape(-1)
    return jnp.concatenate([noise, (noise**2 - 1) / 2**0.5])


def _walked(
    problem: Problem[TradeOff],
    actors: Sequence[AbstractPolicy],
    walks: _Walk,
    firsts: Int[Array, " N"],
    lucks: Int[Array, " N"],
    key: PRNGKeyArray,
) -> _Walk:
    """To each episode's end. Lanes share the noise of their first action, or all other noise, by number."""
    (policy, *defaults), aim, (_, observe, move) = actors, problem.aim, _functions(problem.env)

    def running(place: _Place) -> Bool[Array, ""]:
        return ~place.state.over & (place.time < problem.horizon)

    def step(walk: _Walk, keys: tuple, uniform: Array, taken: Array) -> _Walk:
        (state, memory, time), seen, discount = walk.place, observe(walk.place.state), aim.discount**taken
        choice, usual = policy(seen, memory), [default(seen) for default in defaults]
        action = choice.sample(keys[0])
        arrival = cast_like(move(keys[1], state, action)[0], state)
        ratios = jnp.stack([*(choice.log_prob(action) - q.log_prob(action) for q in usual), arrival.reward])
        terms = jnp.stack([*map(choice.divergence, usual), arrival.reward, jnp.sum(ratios * aim.prices)])
        onward = _Place(arrival, policy.update(memory, seen, action, observe(arrival)), time + 1)
        weight, score = walk.weight + discount, jnp.where(taken == 0, _score(choice, action), walk.score)
        kept = choose(uniform * weight < discount, walk.place, walk.kept)
        moved = cast_like(_Walk(onward, walk.sums + discount * terms, kept, weight, score), walk)
        return choose(running(walk.place), moved, walk)

    def advance(carry: tuple[_Walk, Array]) -> tuple[_Walk, Array]:
        walks, taken = carry
        action_key, world_key, keep_key = jax.random.split(jax.random.fold_in(key, taken), 3)
        keyed = jax.vmap(jax.random.fold_in, (None, 0))
        keys = keyed(action_key, jnp.where(taken == 0, firsts, lucks)), keyed(world_key, lucks)
        uniforms = jax.random.uniform(keep_key, lucks.shape, walks.weight.dtype)
        return jax.vmap(step, (0, 0, 0, None))(walks, keys, uniforms, taken), taken + 1

    return jax.lax.while_loop(lambda c: running(c[0].place).any(), advance, (walks, jnp.int32(0)))[0]


def _functions(env: World) -> tuple:
    """`reset`, `observe` and `step`, all of which the tasks' world has."""
    simulator = cast(Simulator, env)
    return simulator.reset, simulator.observe, simulator.step
