"""Running a learner through trials: scoring observed choices, or making its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from telicjax.behavior.learners import AbstractLearner
from telicjax.core.checks import as_float, require, require_count, require_shape, require_within
from telicjax.core.logspace import log_normalize
from telicjax.worlds.episodes import Episodes


class Trials(NamedTuple):
    """One learner's trials in order. Action -1 is no trial, and `first` marks the start of an episode."""

    states: Int[Array, " T"]
    actions: Int[Array, " T"]
    rewards: Float[Array, " T"]
    first: Bool[Array, " T"] | None = None


def choice_log_probs(
    model: AbstractLearner, episodes: Episodes, *, n_states: int | None = None, n_actions: int | None = None
) -> Float[Array, "E T"]:
    """The log-probability of each choice given the trials before it, and 0 outside `episodes.mask`.

    Each of the model's parameters is one number, or one for each subject.
    """
    sizes = task_size(episodes, n_states, n_actions)
    valid = require_parameters(model, episodes.n_subjects)
    return _choice_log_probs(model, trials_of(model, episodes), episodes.subject, sizes, jnp.asarray(valid))


def simulate_choices(
    model: AbstractLearner,
    win_probs: Float[ArrayLike, "..."],
    design: Episodes | int,
    *,
    key: PRNGKeyArray,
) -> Episodes:
    """Let the model play bandits that pay 1 or 0.

    Args:
        model: each of its parameters is one number, or one for each subject.
        win_probs: each arm's chance to pay: `[A]`, by episode `[E, A]`, or by episode and state `[E, S, A]`.
        design: episodes whose subjects, blocks, states and missed trials are kept. Or a number of trials, for
            one episode of each subject.
    """
    require_shape("win_probs", win_probs, ("A",), ("E", "A"), ("E", "S", "A"))
    odds = as_float(win_probs)
    odds = odds.reshape(len(odds) if odds.ndim > 1 else 1, -1, odds.shape[-1])
    if not isinstance(design, Episodes):
        subjects = max(len(odds), *(np.size(getattr(model, name)) for name in model.bounds))
        blank = np.zeros((subjects, require_count("design", design)), np.int32)
        design = Episodes(None, blank, subject=np.arange(subjects))
    require_shape("win_probs", odds, (1, "S", "A"), (len(design), "S", "A"))
    valid = require_parameters(model, design.n_subjects) & require_within("win_probs", odds, 0, 1)
    states = odds.shape[1]
    message = f"design has a state beyond the {states} of win_probs"
    valid &= require(lambda _, s: s < states, design.states, message=message)
    actions, rewards = _simulate(model, odds, design.states, design.mask, design.subject, key)
    named = design.labels.action
    return Episodes(
        design.states,
        actions,
        rewards=rewards if valid is True else jnp.where(valid, rewards, jnp.nan),
        subject=design.subject,
        condition=design.condition,
        block=design.block,
        dropped=design.dropped,
        labels=design.labels._replace(
            state=design.labels.state or tuple(range(states)),
            action=named if named and len(named) == odds.shape[2] else tuple(range(odds.shape[2])),
        ),
    )


def task_size(episodes: Episodes, n_states: int | None, n_actions: int | None) -> tuple[int, int]:
    """The numbers of states and actions."""
    if not isinstance(episodes, Episodes) or episodes.actions is None or episodes.rewards is None:
        raise ValueError("episodes must be Episodes with actions and rewards")
    if n_actions is None and episodes.count("action") < 2:
        raise ValueError("episodes hold only one action; list all in action_labels, or give n_actions")

    def size(role: str, given: int | None, codes: Any) -> int:
        count = episodes.count(role) if given is None else require_count(f"n_{role}s", given)
        require(lambda _, c: c < count, codes, message=f"episodes hold a code beyond n_{role}s={count}")
        return count

    return size("state", n_states, episodes.states), size("action", n_actions, episodes.actions)


def require_parameters(model: AbstractLearner, subjects: int) -> Any:
    """`require` that each parameter is within its bounds, for everyone or for each subject."""
    if not isinstance(model, AbstractLearner):
        raise ValueError(f"model must be an instance of AbstractLearner, such as QLearner(), not {model!r}")
    valid = True
    for name, (low, high) in model.bounds.items():
        require_shape(name, getattr(model, name), (), (subjects,))
        valid &= require_within(name, getattr(model, name), low, high)
    return valid


def trials_of(model: AbstractLearner, episodes: Episodes) -> Any:
    """Each episode's `Trials`, with the rewards that the model expects."""
    rewards = unit_rewards(episodes.rewards, episodes.actions) if model.unit_rewards else episodes.rewards
    return Trials(episodes.states, episodes.actions, rewards)  # pyright: ignore[reportArgumentType]


@jax.jit
def unit_rewards(rewards: Any, actions: Any) -> Float[Array, "E T"]:
    """Rewards scaled to span 0 to 1, unless they are grades within that range already."""
    taken = actions >= 0
    low, high = (
        jnp.min(rewards, where=taken, initial=jnp.inf),
        jnp.max(rewards, where=taken, initial=-jnp.inf),
    )
    # Nothing or ten cents is a loss or a win, whether it is written 10 or 0.1.
    small_prize = (high > 0) & (high < 1) & (low == 0) & jnp.all((rewards == 0) | (rewards == high))
    inside = (low >= 0) & (high <= 1) & ~small_prize
    low, span = jnp.where(inside, 0, low), jnp.where(inside | (high == low), 1, high - low)
    return jnp.where(taken, (rewards - low) / span, 0)


def of_subject(model: AbstractLearner, subject: Int[Array, ""]) -> Any:
    """The model with one subject's parameters."""
    values = {name: getattr(model, name) for name in model.bounds}
    return model.replace(**{name: value[subject] for name, value in values.items() if jnp.ndim(value)})


def run_trials(model: AbstractLearner, trials: Trials, sizes: tuple[int, int], choose: Callable) -> Any:
    """Scan over trials, where `action, reward, output = choose(log_probs, trial)`, and stack the outputs."""
    fresh = jax.tree.map(jnp.asarray, model.initial(*sizes))

    def where(condition: Array, chosen: Any, other: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(b.dtype), chosen, other)

    def step(memory: Any, trial: Trials) -> tuple[Any, Any]:
        memory = memory if trial.first is None else where(trial.first, fresh, memory)
        state = jnp.maximum(trial.states, 0)
        logits = model.logits(memory, state)
        require_shape(f"the result of {type(model).__name__}.logits", logits, sizes[1:])
        action, reward, output = choose(log_normalize(logits), trial)
        learned = model.update(memory, state, jnp.maximum(action, 0), reward)
        return where(action >= 0, learned, memory), output

    return jax.lax.scan(step, fresh, trials)[1]


def score(log_probs: Float[Array, " A"], trial: Trials) -> tuple[Array, Array, Array]:
    """The `choose` of `run_trials` that follows the observed choice and gives its log-probability."""
    chosen = jnp.arange(len(log_probs)) == trial.actions
    return trial.actions, trial.rewards, jnp.sum(jnp.where(chosen, log_probs, 0))


@eqx.filter_jit
def _choice_log_probs(model: Any, trials: Trials, subject: Array, sizes: tuple, valid: Array) -> Array:
    scores = jax.vmap(lambda trials, who: run_trials(of_subject(model, who), trials, sizes, score))
    return jnp.where(valid, scores(trials, subject), jnp.nan)


@eqx.filter_jit
def _simulate(model: Any, odds: Array, states: Array, mask: Array, subject: Array, key: Array) -> Any:
    def episode(odds: Array, trials: Trials, who: Array) -> Any:
        def play(log_probs: Array, trial: Trials) -> tuple:
            # The slot of the reward holds this trial's two uniform draws.
            pick, luck = trial.rewards
            action = jnp.sum(jnp.cumsum(jnp.exp(log_probs))[:-1] <= pick, dtype=jnp.int32)
            reward = (luck < odds[trial.states, action]).astype(odds.dtype)
            action = jnp.where(trial.actions < 0, -1, action)
            return action, reward, (action, reward)

        return run_trials(of_subject(model, who), trials, (odds.shape[0], odds.shape[1]), play)

    trials = Trials(states, jnp.where(mask, 0, -1), jax.random.uniform(key, (*states.shape, 2)))
    return jax.vmap(episode)(jnp.broadcast_to(odds, (len(states), *odds.shape[1:])), trials, subject)
