"""Letting a learner make its own choices: in a bandit that is given, or in the one that a subject met."""

import dataclasses
from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from telicjax.behavior.learners.likelihood import (
    Trials,
    as_share,
    of_subject,
    require_parameters,
    run_trials,
    scaled_rewards,
    task_size,
    trials_of,
)
from telicjax.behavior.learners.models import AbstractLearner
from telicjax.behavior.learners.traced import as_traced
from telicjax.core.checks import (
    Valid,
    as_float,
    is_traced,
    require,
    require_count,
    require_key,
    require_shape,
    require_within,
    shape_of,
)
from telicjax.core.random import draw, uniforms
from telicjax.core.sharding import jit
from telicjax.worlds.episodes import Episodes

# An arm that was not chosen pays as on one of this many pulls: few enough to follow a reversal, and enough
# that the loss which made the subject leave it does not decide.
_NEAREST = 6

Schedule = Float[ArrayLike, "*E T A"] | None
"""A number for each arm on each trial, for all episodes or for each."""


def simulate_choices(
    model: AbstractLearner,
    win_probs: Float[ArrayLike, "..."],
    design: Episodes | int,
    *,
    key: PRNGKeyArray,
    by_trial: bool = False,
) -> Episodes:
    """Let the model play bandits that pay 1 or 0.

    Args:
        model: each of its parameters is one number, or one for each subject.
        win_probs: each arm's chance to pay: `[A]`, by episode `[E, A]`, or by episode and state `[E, S, A]`.
        design: episodes whose subjects, blocks, states and missed trials are kept. Or a number of trials, for
            one episode of each subject.
        by_trial: whether `win_probs` is a schedule, such as a reversal: `[T, A]`, `[E, T, A]` or
            `[E, T, S, A]`.

    Examples:
        >>> played = tx.simulate_choices(tx.QLearner(), [1.0, 0.0], 20, key=jax.random.key(0))
        >>> bool(jnp.all(played.rewards == (played.actions == 0)))  # only the first arm pays
        True
    """
    require_parameters(model, "subjects")
    trials = design.states.shape[1] if isinstance(design, Episodes) else require_count("design", design)
    odds = as_float(win_probs)
    if by_trial:
        require_shape("win_probs", odds, (trials, "A"), ("E", trials, "A"), ("E", trials, "S", "A"))
    else:
        require_shape("win_probs", odds, ("A",), ("E", "A"), ("E", "S", "A"))
        _refuse_schedule(odds.shape, design, trials)
    rows = len(odds) if odds.ndim > 1 + by_trial else 1
    odds = odds.reshape(rows, trials if by_trial else 1, -1, odds.shape[-1])
    if not isinstance(design, Episodes):
        subjects = max([len(odds), *(np.size(getattr(model, name)) for name in model.bounds)])
        design = Episodes(None, np.zeros((subjects, trials), np.int32), subject=np.arange(subjects))
    if len(odds) not in (1, len(design)):
        raise ValueError(f"win_probs is given for {len(odds)} episodes, but the design has {len(design)}")
    valid = require_parameters(model, design.n_subjects) & require_within("win_probs", odds, 0, 1)
    states, arms = odds.shape[2:]
    message = f"design has a state beyond the {states} of win_probs"
    valid &= require(lambda _, s: s < states, design.states, message=message)
    learner = as_traced(model, (states, arms))
    played = _simulate(learner, odds, design.states, design.mask, design.subject, require_key(key))
    return _as_episodes(design, played, valid, (states, arms))


class Task(eqx.Module):
    """The trials that subjects met, with what every arm would have paid, or its chance to, where known."""

    trials: Trials
    subject: Int[Array, " E"]
    payoffs: Float[Array, "E T A"] | None
    win_probs: Float[Array, "E T A"] | None
    ends: Float[Array, "subjects 2"]
    valid: Valid
    sizes: tuple[int, int] = eqx.field(static=True)
    unit_rewards: bool = eqx.field(static=True)


def replay_task(
    model: AbstractLearner,
    episodes: Episodes,
    *,
    key: PRNGKeyArray,
    payoffs: Schedule = None,
    win_probs: Schedule = None,
    reward_range: Float[ArrayLike, "*subjects 2"] | None = None,
    n_states: int | None = None,
    n_actions: int | None = None,
) -> Episodes:
    """Let the model make its own choices on the trials that the subjects answered.

    By default the arm that the subject chose pays what it did, and any other what it paid on one of its
    nearest pulls in that episode and state, so that graded rewards, drifts and reversals carry over. Episodes
    without rewards are a task yet to be run, and need `payoffs` or `win_probs`. `fit_model` explains the
    other options.

    Args:
        model: each of its parameters is one number, or one for each subject.
        payoffs: what every arm would have paid on each trial.
        win_probs: or its chance to pay the top of the subject's `reward_range` and not the bottom.

    Examples:
        >>> design = tx.Episodes(None, [[0, 0, 0]])
        >>> payoffs = [[10, 10], [25, 25], [40, 40]]  # both arms drift upward
        >>> tx.replay_task(tx.QLearner(), design, key=jax.random.key(0), payoffs=payoffs).rewards.tolist()
        [[10.0, 25.0, 40.0]]
    """
    task = task_of(model, episodes, payoffs, win_probs, reward_range, n_states, n_actions)
    played = play_task(as_traced(model, task.sizes), task, require_key(key))
    return _as_episodes(episodes, played, task.valid, task.sizes)


def task_of(
    model: AbstractLearner,
    episodes: Episodes,
    payoffs: Schedule,
    win_probs: Schedule,
    reward_range: ArrayLike | None,
    n_states: int | None,
    n_actions: int | None,
) -> Task:
    """The arguments of `replay_task`, checked."""
    if payoffs is not None and win_probs is not None:
        raise ValueError("give payoffs or win_probs, not both")
    name, given = ("payoffs", payoffs) if win_probs is None else ("win_probs", win_probs)
    if given is not None and isinstance(episodes, Episodes):
        shape = episodes.states.shape
        require_shape(name, given, (shape[1], "A"), (*shape, "A"))
        given = jnp.broadcast_to(as_float(given), (*shape, shape_of(given)[-1]))
        if episodes.rewards is None:
            n_actions = n_actions or given.shape[-1]
            episodes, reward_range = _as_if_run(episodes, None if payoffs is None else given, reward_range)
    sizes = task_size(episodes, n_states, n_actions)
    _, ends, checked = trials_of(model, episodes, reward_range)
    valid = checked if is_traced(checked) else True
    if given is not None:
        require_shape(name, given, (*episodes.states.shape, sizes[1]))
        given = jnp.where(episodes.mask[..., None], jnp.asarray(given, ends.dtype), 0)

        def covered(_: ModuleType, values: Array, ends: Array, mask: Array) -> Array:
            return ~mask | ((ends[:, :1] <= values.min(-1)) & (values.max(-1) <= ends[:, 1:]))

        if payoffs is None:
            valid &= require_within(name, given, 0, 1)
        else:
            message = "payoffs holds NaN or a reward outside the fit's range; give the task's reward_range"
            valid &= require(covered, given, ends[episodes.subject], episodes.mask, message=message)
    schedules = (None, given) if payoffs is None else (given, None)
    return Task(Trials.of(episodes), episodes.subject, *schedules, ends, valid, sizes, model.unit_rewards)


def range_of_payoffs(
    payoffs: Float[Array | np.ndarray, "E T A"], episodes: Episodes
) -> Float[Array, "subjects 2"]:
    """The `reward_range` that each subject would have by default, had they seen every arm's payoff."""
    pulls = jnp.repeat(jnp.where(episodes.mask, 0, -1), payoffs.shape[-1], axis=1)
    return scaled_rewards(
        jnp.reshape(payoffs, pulls.shape), pulls, episodes.subject, None, episodes.n_subjects
    )[1]


def _as_if_run(design: Episodes, payoffs: Array | None, ends: ArrayLike | None) -> tuple[Episodes, ArrayLike]:
    """A design with the least reward on every trial, and a range that holds its payoffs."""
    actions = jnp.where(design.states >= 0, 0, -1) if design.actions is None else design.actions
    if ends is None and payoffs is not None:
        ends = range_of_payoffs(payoffs, dataclasses.replace(design, actions=actions))
    ends = as_float([0, 1] if ends is None else ends)
    require_shape("reward_range", ends, (2,), (design.n_subjects, 2))
    least = jnp.broadcast_to(ends, (design.n_subjects, 2))[design.subject, :1]
    return dataclasses.replace(design, actions=actions, rewards=jnp.broadcast_to(least, actions.shape)), ends


def _refuse_schedule(shape: tuple[int, ...], design: Episodes | int, trials: int) -> None:
    """Chances by trial have the shape of those by episode or state, and would be played as another task."""
    hint = "if it gives the chances on each trial, set by_trial=True"
    if len(shape) == 2 and shape[0] == trials > 1:
        raise ValueError(
            f"win_probs has as many rows as there are trials: {hint}; "
            "if in each episode, pass win_probs[:, None]"
        )
    if len(shape) == 3 and not (isinstance(design, Episodes) and is_traced(design.states)):
        states = design.count("state") if isinstance(design, Episodes) else 1
        if shape[1] > states and (states == 1 or shape[1] == trials):
            raise ValueError(f"win_probs has {shape[1]} states, but the design has {states}; {hint}")


def _as_episodes(design: Episodes, played: tuple, valid: Valid, sizes: tuple[int, int]) -> Episodes:
    (actions, rewards), named = played, design.labels.action
    arms = named if named and len(named) == sizes[1] else tuple(range(sizes[1]))
    labels = design.labels._replace(state=design.labels.state or tuple(range(sizes[0])), action=arms)
    rewards = rewards if valid is True else jnp.where(valid, rewards, jnp.nan)
    return dataclasses.replace(design, actions=actions, rewards=rewards, labels=labels)


def _play(
    model: AbstractLearner,
    states: Array,
    mask: Array,
    draws: Array,
    payoffs: Array,
    ends: Array | None,
    n_states: int,
) -> tuple[Array, Array]:
    """One episode's choices and rewards, given a uniform number and every arm's payoff for each trial."""

    def choose(log_probs: Array, trial: Trials) -> tuple:
        uniform, paid = trial.rewards
        action = draw(jnp.exp(log_probs), uniform)
        reward, action = paid[action], jnp.where(trial.actions < 0, -1, action)
        return action, reward if ends is None else as_share(reward, ends), (action, reward)

    # The slot of the reward holds what decides it.
    trials = Trials(states, jnp.where(mask, 0, -1), (draws, payoffs))  # pyright: ignore[reportArgumentType]
    return run_trials(model, trials, (n_states, payoffs.shape[1]), choose)


@jit
def _simulate(
    model: AbstractLearner, odds: Array, states: Array, mask: Array, subject: Array, key: Array
) -> tuple:
    def episode(index: Array, states: Array, mask: Array, draws: Array) -> tuple:
        chances = odds[index % len(odds), jnp.arange(len(states)) % odds.shape[1], states]
        learner, payoffs = of_subject(model, subject[index]), (draws[:, 1:] < chances).astype(odds.dtype)
        return _play(learner, states, mask, draws[:, 0], payoffs, None, odds.shape[2])

    draws = jax.random.uniform(key, (*states.shape, 2))
    return jax.vmap(episode)(jnp.arange(len(states)), states, mask, draws)


@jit
def play_task(model: AbstractLearner, task: Task, key: PRNGKeyArray) -> tuple[Array, Array]:
    """The choices and rewards of every episode."""

    def episode(trials: Trials, who: Array, payoffs: Array | None, odds: Array | None, draws: Array) -> tuple:
        learner, ends = of_subject(model, who), task.ends[who]
        if odds is not None:
            payoffs = jnp.where(draws[:, 1:] < odds, ends[1], ends[0])
        elif payoffs is None:
            payoffs = _resampled(trials, draws[:, 1:], task.sizes)
        scale = ends if task.unit_rewards else None
        return _play(learner, trials.states, trials.actions >= 0, draws[:, 0], payoffs, scale, task.sizes[0])

    draws = uniforms(key, (*task.trials.states.shape, 2), task.ends.dtype)
    return jax.vmap(episode)(task.trials, task.subject, task.payoffs, task.win_probs, draws)


def _resampled(trials: Trials, draws: Float[Array, "T 1"], sizes: tuple[int, int]) -> Float[Array, "T A"]:
    """What each arm pays on each trial. One never pulled in a state pays the least or the most, evenly."""
    states, actions, rewards, _ = trials
    taken, pulled = actions >= 0, actions[:, None] == jnp.arange(sizes[1])[None]
    # With the pulls listed by arm, state and time, those of one arm in one state are a slice of the list.
    listed = rewards[jnp.lexsort((states, jnp.where(taken, actions, sizes[1])))]
    counts = jnp.zeros(sizes, jnp.int32).at[states].add(pulled)
    offsets = (jnp.cumsum(counts.sum(0)) - counts.sum(0))[None]
    stop, count = offsets + jnp.cumsum(counts, 0)[states], counts[states]
    order = jnp.argsort(states, stable=True)
    now = offsets + jnp.cumsum(pulled[order], 0)[jnp.argsort(order)]
    width = jnp.minimum(count, _NEAREST)
    nearby = jnp.clip(now - _NEAREST // 2, stop - count, stop - width) + (draws * width).astype(width.dtype)
    least, most = rewards.min(where=taken, initial=jnp.inf), rewards.max(where=taken, initial=-jnp.inf)
    guess = jnp.where(count > 0, listed[nearby], jnp.where(draws < 0.5, least, most))
    return jnp.where(taken[:, None], jnp.where(pulled, rewards[:, None], guess), 0)
