"""Running a learner through trials: scoring observed choices."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from telicjax.behavior.learners.models import AbstractLearner
from telicjax.behavior.learners.traced import as_traced
from telicjax.core.checks import Valid, as_float, require, require_count, require_shape, require_within
from telicjax.core.logspace import log_normalize
from telicjax.core.sharding import jit
from telicjax.worlds.episodes import Episodes


class Trials(NamedTuple):
    """One learner's trials in order. Action -1 is no trial, and `first` marks the start of an episode."""

    states: Int[Array, " T"]
    actions: Int[Array, " T"]
    rewards: Float[Array, " T"]
    first: Bool[Array, " T"] | None = None

    @staticmethod
    def of(episodes: Episodes) -> "Trials":
        """Each episode's, once `task_size` has checked that they have actions and rewards."""
        return Trials(episodes.states, cast(Array, episodes.actions), cast(Array, episodes.rewards))


def choice_log_probs(
    model: AbstractLearner,
    episodes: Episodes,
    *,
    reward_range: Float[ArrayLike, "*subjects 2"] | None = None,
    n_states: int | None = None,
    n_actions: int | None = None,
) -> Float[Array, "E T"]:
    """The log-probability of each choice given the trials before it, and 0 outside `episodes.mask`.

    Each of the model's parameters is one number, or one for each subject. `fit_model` explains the options.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 0, 0, 1]], rewards=[[1, 1, 1, 1, 0]])
        >>> [round(p, 2) for p in jnp.exp(tx.choice_log_probs(tx.WinStayLoseShift(), episodes))[0].tolist()]
        [0.5, 0.8, 0.8, 0.8, 0.2]
    """
    sizes = task_size(episodes, n_states, n_actions)
    trials, _, valid = trials_of(model, episodes, reward_range)
    return _choice_log_probs(as_traced(model, sizes), trials, episodes.subject, sizes, valid)


def task_size(episodes: Episodes, n_states: int | None, n_actions: int | None) -> tuple[int, int]:
    """The numbers of states and actions."""
    if not isinstance(episodes, Episodes) or episodes.actions is None or episodes.rewards is None:
        raise ValueError("episodes must be Episodes with actions and rewards")
    if n_actions is None and episodes.count("action") < 2:
        raise ValueError("episodes hold only one action; list all in action_labels, or give n_actions")

    def size(role: str, given: int | None, codes: Array) -> int:
        count = episodes.count(role) if given is None else require_count(f"n_{role}s", given)
        require(lambda _, c: c < count, codes, message=f"episodes hold a code beyond n_{role}s={count}")
        return count

    return size("state", n_states, episodes.states), size("action", n_actions, episodes.actions)


def require_parameters(model: AbstractLearner, subjects: int | str) -> Valid:
    """`require` that each parameter is within its bounds, for everyone or for each subject."""
    if not isinstance(model, AbstractLearner):
        raise ValueError(f"model must be an instance of AbstractLearner, such as QLearner(), not {model!r}")
    valid = True
    for name, (low, high) in model.bounds.items():
        require_shape(name, getattr(model, name), (), (subjects,))
        valid &= require_within(name, getattr(model, name), low, high)
    return valid


def trials_of(
    model: AbstractLearner, episodes: Episodes, reward_range: ArrayLike | None
) -> tuple[Trials, Float[Array, "subjects 2"], Bool[Array, ""]]:
    """Each episode's trials with the rewards that the model expects, each subject's range, and validity."""
    valid, subjects = require_parameters(model, episodes.n_subjects), episodes.n_subjects
    (states, actions, rewards, _), subject = Trials.of(episodes), episodes.subject
    if reward_range is not None:
        require_shape("reward_range", reward_range, (2,), (subjects, 2))
        reward_range = jnp.broadcast_to(as_float(reward_range).astype(rewards.dtype), (subjects, 2))

        def covers(xp: ModuleType, ends: Array, rewards: Array, actions: Array, subject: Array) -> Array:
            low, high = ends[subject, :1], ends[subject, 1:]
            between = (low <= rewards) & (rewards <= high)
            return (low < high) & xp.isfinite(high - low) & ((actions < 0) | between)

        message = "reward_range must be a least and a greater reward, with every reward between them"
        valid &= require(covers, reward_range, rewards, actions, subject, message=message)
    shares, ends = scaled_rewards(rewards, actions, subject, reward_range, subjects)
    return Trials(states, actions, shares if model.unit_rewards else rewards), ends, jnp.asarray(valid)


def as_share(rewards: Float[Array, "..."], ends: Float[Array, " 2"]) -> Float[Array, "..."]:
    """Rewards on the scale where the two ends are 0 and 1."""
    return (rewards - ends[0]) / (ends[1] - ends[0])


@jit
def scaled_rewards(
    rewards: Array, actions: Array, subject: Array, ends: Array | None, subjects: int
) -> tuple:
    """The rewards as shares, and each subject's two ends, by default as `AbstractLearner` describes."""
    taken = actions >= 0

    def least(values: Array, among: Array) -> Array:
        return jax.ops.segment_min(jnp.min(values, 1, where=among, initial=jnp.inf), subject, subjects)

    if ends is None:
        low, high = least(rewards, taken), -least(-rewards, taken)
        # Nothing or ten cents is a loss or a win, whether it is written 10 or 0.1.
        one_prize = (high > 0) & (least(rewards, taken & (rewards != 0)) == high)
        grades = (low >= 0) & (high <= 1) & ~one_prize
        # A subject who only ever got one amount always won if it is positive, and else always lost.
        low, high = jnp.where(one_prize, 0, low), jnp.where((low == high) & (high < 0), 0, high)
        ends = jnp.stack([jnp.where(grades, 0, low), jnp.where(grades, 1, high)], 1)
    return jnp.where(taken, jax.vmap(as_share)(rewards, ends[subject]), 0), ends


def of_subject(model: AbstractLearner, subject: Int[Array, ""]) -> AbstractLearner:
    """The model with one subject's parameters."""
    values = {name: getattr(model, name) for name in model.bounds}
    return model.replace(**{name: value[subject] for name, value in values.items() if jnp.ndim(value)})


def run_trials(
    model: AbstractLearner,
    trials: Trials,
    sizes: tuple[int, int],
    choose: Callable,
    observe: Callable | None = None,
) -> PyTree:
    """Scan over trials, where `action, reward, output = choose(log_probs, trial)`, and stack the outputs.

    `observe` takes the arguments of `update`, and its results are stacked beside the outputs.
    """
    fresh = jax.tree.map(jnp.asarray, model.initial(*sizes))

    def where(condition: Array, chosen: PyTree, other: PyTree) -> PyTree:
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(b.dtype), chosen, other)

    def step(memory: PyTree, trial: Trials) -> tuple[PyTree, PyTree]:
        memory = memory if trial.first is None else where(trial.first, fresh, memory)
        state = jnp.maximum(trial.states, 0)
        logits = model.logits(memory, state)
        action, reward, output = choose(log_normalize(logits), trial)
        lived = (memory, state, jnp.maximum(action, 0), reward)
        output = output if observe is None else (output, observe(*lived))
        return where(action >= 0, model.update(*lived), memory), output

    return jax.lax.scan(step, fresh, trials)[1]


def score(log_probs: Float[Array, " A"], trial: Trials) -> tuple[Array, Array, Array]:
    """The `choose` of `run_trials` that follows the observed choice and gives its log-probability."""
    chosen = jnp.arange(len(log_probs)) == trial.actions
    return trial.actions, trial.rewards, jnp.sum(jnp.where(chosen, log_probs, 0))


@jit
def _choice_log_probs(
    model: AbstractLearner, trials: Trials, subject: Array, sizes: tuple, valid: Array
) -> Array:
    scores = jax.vmap(lambda trials, who: run_trials(of_subject(model, who), trials, sizes, score))
    return jnp.where(valid, scores(trials, subject), jnp.nan)
