"""A plain learner on which to measure whether options and starting policies help with new goals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.bottleneck.solver.seeding import draw
from telicjax.core.checks import require_count, require_key, require_shape, require_within
from telicjax.core.sharding import jit
from telicjax.numerics.implicit import detach
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.measures import require_policy
from telicjax.transfer.options import Options
from telicjax.worlds.environment import Environment
from telicjax.worlds.tasks import TaskFamily, require_tasks


class _Settings(NamedTuple):
    rate: Array
    discount: Array
    exploration: Array


def learn_to_arrive(
    tasks: TaskFamily,
    *,
    key: PRNGKeyArray,
    options: Options | None = None,
    start: TabularPolicy | None = None,
    checkpoints: int = 40,
    steps_between: int = 250,
    rate: ArrayLike = 0.25,
    discount: ArrayLike = 0.95,
    exploration: ArrayLike = 0.1,
) -> Float[Array, "G checkpoints"]:
    """How often a new Q-learner for each task has arrived, at each checkpoint; NaN for traced invalid input.

    Values start at 0, and the only reward is 1 for arriving in a terminal state. Each episode begins from
    `p(s|g)` outside those states. Every step also teaches the options that would have taken it (intra-option
    Q-learning). The counts have no derivative.

    Args:
        tasks: the new goals, usually `TaskFamily.navigation(environment, goals)`.
        key: seeds the episodes.
        options: further choices beside the single actions.
        start: `[G, S, A]` or `[S, A]`; breaks ties between actions, and so leads where nothing is known yet.
            An option weighs as much as the average action.
        checkpoints: how many times to report.
        steps_between: single actions from one checkpoint to the next.
        rate: the learning rate.
        discount: the learner's own discount.
        exploration: the chance of a uniformly random choice.
    """
    require_tasks(tasks)
    states, actions = tasks.environment.legal.shape
    start = TabularPolicy.uniform(states, actions) if start is None else start
    require_policy("start", start, tasks)
    if options is None:
        options = Options(*(jnp.zeros((0, states), dtype) for dtype in (jnp.int32, bool, bool)))
    require_shape("options.actions", options.actions, ("O", states))
    settings = {"rate": rate, "discount": discount, "exploration": exploration}
    valid = jnp.asarray(tasks.valid() & start.valid())
    for name, value in settings.items():
        valid &= require_within(name, value, 0, 1)
    shape = (require_count("checkpoints", checkpoints), require_count("steps_between", steps_between))
    settings = _Settings(*(jnp.asarray(value, tasks.weights.dtype) for value in settings.values()))
    return jnp.where(
        valid, _learn_all(*detach((tasks, options, start, settings)), shape, require_key(key)), jnp.nan
    )


@jit
def _learn_all(
    tasks: TaskFamily,
    options: Options,
    start: TabularPolicy,
    settings: _Settings,
    shape: tuple[int, int],
    key: PRNGKeyArray,
) -> Array:
    environment = tasks.environment
    priors = jnp.exp(start.log_probs_within(environment.legal)).astype(tasks.weights.dtype)
    priors = jnp.broadcast_to(priors, tasks.allowed.shape)
    starts = jnp.where(tasks.terminal, 0, tasks.weights)
    keys = jax.random.split(key, (tasks.n_goals, shape[0]))
    arrivals = jax.vmap(lambda *task: _learn(environment, options, settings, shape[1], *task))(
        tasks.terminal, starts, priors, keys
    )
    return jnp.where(starts.sum(1, keepdims=True) > 0, jnp.cumsum(arrivals, axis=1), 0)


def _learn(
    environment: Environment,
    options: Options,
    settings: _Settings,
    steps: int,
    terminal: Array,
    starts: Array,
    prior: Array,
    keys: PRNGKeyArray,
) -> Float[Array, " checkpoints"]:
    # A single action is an option that ends at once, so one table holds both.
    states, actions = environment.legal.shape
    offered = jnp.concatenate([environment.legal, options.initiation.T], axis=1)
    takes = jnp.concatenate(
        [jnp.broadcast_to(jnp.arange(actions), (states, actions)), options.actions.T], axis=1
    )
    goes_on = jnp.pad(~options.termination.T, ((0, 0), (actions, 0)))
    average = 1 / environment.legal.sum(1, keepdims=True).astype(prior.dtype)
    prior = jnp.concatenate([prior, average * options.initiation.T], axis=1)

    def step(carry: tuple, chance: tuple[Array, Array]) -> tuple[tuple, Array]:
        values, state, choice, free = carry
        uniforms, restart = chance
        row = values[state]
        greedy = offered[state] & (row == jnp.where(offered[state], row, 0).max())
        odds = jnp.where(jnp.any(greedy * prior[state] > 0), greedy * prior[state], greedy)
        odds = jnp.where(uniforms[0] < settings.exploration, offered[state], odds)
        choice = jnp.where(free, draw(odds, uniforms[1:2])[0], choice)
        action = takes[state, choice]
        outcome = (state, action, draw(environment.probs[state, action], uniforms[2:3])[0])
        landed = environment.successors[outcome]
        arrived = terminal[landed].astype(row.dtype)
        over = terminal[landed] | environment.done[outcome]
        ahead = jnp.where(
            goes_on[landed], values[landed], jnp.where(offered[landed], values[landed], 0).max()
        )
        target = arrived + jnp.where(over, 0, settings.discount * ahead)
        values = values.at[state].set(row + settings.rate * (takes[state] == action) * (target - row))
        return (values, jnp.where(over, restart, landed), choice, over | ~goes_on[landed, choice]), arrived

    def stretch(carry: tuple, key: PRNGKeyArray) -> tuple[tuple, Array]:
        uniforms = jax.random.uniform(key, (steps, 4), prior.dtype)
        carry, arrived = jax.lax.scan(step, carry, (uniforms, draw(starts, uniforms[:, 3])))
        return carry, arrived.sum()

    first = draw(starts, jax.random.uniform(jax.random.fold_in(keys[0], 0), (1,), prior.dtype))[0]
    return jax.lax.scan(stretch, (jnp.zeros_like(prior), first, jnp.int32(0), jnp.array(True)), keys)[1]
