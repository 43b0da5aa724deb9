"""Several passes over one segment, which fit the critic to its targets and the policy to its tilt."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.logspace import safe_divide
from telicjax.numerics.loop import choose
from telicjax.numerics.training import Optimizer
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import Distribution
from telicjax.telic.learning.actor_critic.collection import Segment
from telicjax.telic.learning.actor_critic.critic import Critic, predict
from telicjax.telic.learning.actor_critic.scaling import Adam

MINIBATCHES = 4
# Only a guard against overflow: no step is meant to come near it.
_MOST_LOG_RATIO = 3.0


def fit_critic(
    critic: Critic,
    memory: PyTree,
    optimizer: Adam,
    inputs: PyTree,
    targets: Float[Array, "L N H"],
    epochs: ArrayLike,
) -> tuple[Critic, PyTree]:
    """The critic and its optimizer's memory, after passes of least squares."""

    def loss(layers: PyTree, batch: tuple) -> Array:
        return jnp.mean((jax.vmap(lambda x: predict(layers, x))(batch[0]) - batch[1]) ** 2)

    targets = safe_divide(targets - critic.mean[None, None], critic.spread[None, None])
    layers, memory = _descend(loss, critic.layers, memory, optimizer, _by_step((inputs, targets)), epochs)
    return eqx.tree_at(lambda c: c.layers, critic, layers), memory


def fit_policy(
    build: Callable[[PyTree], AbstractPolicy],
    parameters: PyTree,
    memory: PyTree,
    optimizer: Adam | Optimizer,
    segment: Segment,
    tilt: Float[Array, "L N"],
    pull: ArrayLike,
    epochs: ArrayLike,
) -> tuple[PyTree, PyTree]:
    """Move toward `π ∝ π_old^(1 - pull) π_0^pull exp(E[tilt | s, a])`, for the segment's two `choices`.

    For a small step that is the minimum of `(1 - pull) KL(π_old || π) + pull KL(π || π_0) - E_π[tilt]`. Being
    linear in the sampled tilt, and unclipped, it gives an action no credit for the spread of its outcomes.
    """

    def cost(choice: Distribution, step: tuple) -> Array:
        (old, first), action, log_prob, tilt = step
        # In the other direction the first term would let a Gaussian's scale collapse.
        divergence = (1 - pull) * old.divergence(choice) + pull * choice.divergence(first)
        return divergence - tilt * jnp.exp(jnp.minimum(choice.log_prob(action) - log_prob, _MOST_LOG_RATIO))

    def of_steps(parameters: PyTree, batch: tuple) -> Array:
        actor = build(parameters)
        return jax.vmap(lambda seen, step: cost(actor(*seen), step))(*batch).mean()

    def of_lanes(parameters: PyTree, batch: tuple) -> Array:
        actor = build(parameters)

        def advance(memory: PyTree, inputs: tuple) -> tuple[PyTree, Array]:
            seen, arrival, ended, step = inputs
            later = choose(ended, actor.start(arrival), actor.update(memory, seen, step[1], arrival))
            return later, cost(actor(seen, memory), step)

        def lane(memory: PyTree, new: Array, inputs: tuple) -> Array:
            first = actor.start(jax.tree.map(lambda leaf: leaf[0], inputs[0]))
            return jax.lax.scan(advance, choose(new, first, memory), inputs)[1]

        return jax.vmap(lane)(*batch).mean()

    views, steps = segment.views, (segment.choices, segment.actions, segment.log_probs, tilt)
    seen, memories = jax.tree.map(lambda leaf: leaf[:-1], (views.observation, views.memory))
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(memories))):
        return _descend(of_steps, parameters, memory, optimizer, _by_step(((seen, memories), steps)), epochs)
    # A memory that is learned is replayed, and derivatives reach back to the start of the segment.
    arrivals = jax.tree.map(lambda leaf: leaf[1:], views.observation)
    inputs = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), (seen, arrivals, segment.ended, steps))
    lanes = jax.tree.map(lambda leaf: leaf[0], memories), views.time[0] == 0, inputs
    parts = max(n for n in range(1, MINIBATCHES + 1) if tilt.shape[1] % n == 0)
    batches = jax.tree.map(lambda leaf: leaf.reshape(parts, len(leaf) // parts, *leaf.shape[1:]), lanes)
    return _descend(of_lanes, parameters, memory, optimizer, batches, epochs)


def fit_default(
    build: Callable[[PyTree], AbstractPolicy],
    parameters: PyTree,
    memory: PyTree,
    optimizer: Adam,
    steps: tuple[PyTree, Distribution, Float[Array, "L N"]],
    epochs: ArrayLike,
) -> tuple[PyTree, PyTree]:
    """Lower `Σ w KL(π || default)` over steps, each an observation, the choice `π` and a weight `w`."""

    def loss(parameters: PyTree, batch: tuple) -> Array:
        default = build(parameters)
        return jax.vmap(lambda seen, choice, weight: weight * choice.divergence(default(seen)))(*batch).mean()

    return _descend(loss, parameters, memory, optimizer, _by_step(steps), epochs)


def _by_step(steps: PyTree) -> PyTree:
    """Minibatches that take turns in time, and so each cover every lane evenly with no need to shuffle."""

    def dealt(leaf: Array) -> Array:
        (length, lanes), rest = leaf.shape[:2], leaf.shape[2:]
        turns = leaf.reshape(length // MINIBATCHES, MINIBATCHES, lanes, *rest)
        return jnp.swapaxes(turns, 0, 1).reshape(MINIBATCHES, length // MINIBATCHES * lanes, *rest)

    return jax.tree.map(dealt, steps)


def _descend(
    loss: Callable[[PyTree, PyTree], Array],
    first: PyTree,
    memory: PyTree,
    optimizer: Adam | Optimizer,
    batches: PyTree,
    epochs: ArrayLike,
) -> tuple[PyTree, PyTree]:
    count = len(jax.tree.leaves(batches)[0])

    def step(index: Array, carry: tuple) -> tuple:
        batch = jax.tree.map(lambda leaf: leaf[index % count], batches)
        value, gradient = jax.value_and_grad(loss)(carry[0], batch)
        return optimizer.step(carry[0], carry[1], value, gradient, lambda parameters: loss(parameters, batch))

    return jax.lax.fori_loop(0, epochs * count, step, (first, memory))
