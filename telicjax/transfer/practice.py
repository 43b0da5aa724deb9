"""A plain learner on which to measure whether options and starting policies help with new goals."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from telicjax.core.checks import require_count, require_key, require_shape, require_within
from telicjax.core.random import draw
from telicjax.core.sharding import jit
from telicjax.numerics.implicit import detach
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.inputs import require_policy
from telicjax.transfer.options import Options
from telicjax.worlds.tasks import TaskFamily, require_tasks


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

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("..").environment, [1])
        >>> east = tx.TabularPolicy.from_probs(np.eye(4)[[1, 1]])
        >>> tx.learn_to_arrive(tasks, key=jax.random.key(0), start=east, exploration=0)[0, :2].tolist()
        [250.0, 500.0]
    """
    require_tasks(tasks)
    states, actions = tasks.environment.legal.shape
    start = TabularPolicy.uniform(states, actions) if start is None else start
    require_policy("start", start, tasks)
    if options is None:
        options = Options(*(jnp.zeros((0, states), dtype) for dtype in (jnp.int32, bool, bool)))
    require_shape("options.actions", options.actions, ("O", states))
    valid = jnp.asarray(tasks.valid() & start.valid())
    for name, value in ("rate", rate), ("discount", discount), ("exploration", exploration):
        valid &= require_within(name, value, 0, 1)
    shape = (require_count("checkpoints", checkpoints), require_count("steps_between", steps_between))
    learner = jnp.asarray([rate, discount, exploration], tasks.weights.dtype)
    arrivals = _learn(*detach((tasks, options, start, learner)), shape, require_key(key))
    return jnp.where(valid, arrivals, jnp.nan)


@jit
def _learn(
    tasks: TaskFamily, options: Options, start: TabularPolicy, learner: Array, shape: tuple, key: PRNGKeyArray
) -> Array:
    environment, (rate, discount, exploration), (checkpoints, steps) = tasks.environment, learner, shape
    # A single action is an option that ends at once, so one table holds both.
    states, actions = environment.legal.shape
    offered = jnp.concatenate([environment.legal, options.initiation.T], axis=1)
    singles = jnp.broadcast_to(jnp.arange(actions), (states, actions))
    takes = jnp.concatenate([singles, options.actions.T], axis=1)
    goes_on = jnp.pad(~options.termination.T, ((0, 0), (actions, 0)))
    average = 1 / environment.legal.sum(1, keepdims=True).astype(rate.dtype)

    def one_task(terminal: Array, starts: Array, prior: Array, keys: PRNGKeyArray) -> Array:
        prior = jnp.concatenate([prior, average * options.initiation.T], axis=1)

        def step(carry: tuple, chance: tuple[Array, Array]) -> tuple[tuple, Array]:
            (values, state, choice, free), (uniforms, restart) = carry, chance
            row = values[state]
            greedy = offered[state] & (row == jnp.where(offered[state], row, 0).max())
            odds = jnp.where(jnp.any(greedy * prior[state] > 0), greedy * prior[state], greedy)
            odds = jnp.where(uniforms[0] < exploration, offered[state], odds)
            choice = jnp.where(free, draw(odds, uniforms[1]), choice)
            action = takes[state, choice]
            outcome = (state, action, draw(environment.probs[state, action], uniforms[2]))
            landed = environment.successors[outcome]
            arrived, over = terminal[landed].astype(row.dtype), terminal[landed] | environment.done[outcome]
            best = jnp.where(offered[landed], values[landed], 0).max()
            target = arrived + jnp.where(over, 0, discount * jnp.where(goes_on[landed], values[landed], best))
            values = values.at[state].set(row + rate * (takes[state] == action) * (target - row))
            free = over | ~goes_on[landed, choice]
            return (values, jnp.where(over, restart, landed), choice, free), arrived

        def stretch(carry: tuple, key: PRNGKeyArray) -> tuple[tuple, Array]:
            uniforms = jax.random.uniform(key, (steps, 4), prior.dtype)
            carry, arrived = jax.lax.scan(step, carry, (uniforms, draw(starts, uniforms[:, 3])))
            return carry, arrived.sum()

        first = draw(starts, jax.random.uniform(jax.random.fold_in(keys[0], 0), (), prior.dtype))
        return jax.lax.scan(stretch, (jnp.zeros_like(prior), first, jnp.int32(0), jnp.array(True)), keys)[1]

    priors = jnp.exp(start.log_probs_within(environment.legal)).astype(rate.dtype)
    starts = jnp.where(tasks.terminal, 0, tasks.weights)
    keys = jax.random.split(key, (tasks.n_goals, checkpoints))
    arrivals = jax.vmap(one_task)(tasks.terminal, starts, jnp.broadcast_to(priors, tasks.allowed.shape), keys)
    return jnp.where(starts.sum(1, keepdims=True) > 0, jnp.cumsum(arrivals, axis=1), 0)
