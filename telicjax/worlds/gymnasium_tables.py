"""Gymnasium's transition tables as padded arrays. Gymnasium itself is never imported."""

import collections
import copy
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

Outcomes = list[list[list[tuple[float, int, float, bool]]]]

# Gymnasium's classes whose `step` and `reset` only record, check, draw, or cut an episode short.
_CHECKING = {"Wrapper", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset"}
_PASSIVE = _CHECKING | {"RecordEpisodeStatistics", "RenderCollection", "RecordVideo", "HumanRendering"}
_TRIAL_STEPS = 2048


class GymnasiumTable(NamedTuple):
    """Every listed outcome keeps its own slot, so two that share a successor keep their own rewards."""

    probs: Float[np.ndarray, "S A M"]
    successors: Int[np.ndarray, "S A M"]
    rewards: Float[np.ndarray, "S A M"]
    done: Bool[np.ndarray, "S A M"]
    initial: Float[np.ndarray, " S"]


def gymnasium_table(gym_env: object) -> GymnasiumTable:
    """Read the outermost `P[state][action] = [(probability, successor, reward, done), ...]`.

    Wrappers around it that map rewards or actions are applied, and others that change a step are refused.
    The start is the environment's `initial_state_distrib`, or uniform if it has none.
    """
    layers = _layers(gym_env)
    depth = next((i for i, layer in enumerate(layers) if getattr(layer, "P", None)), None)
    if depth is None:
        raise ValueError(f"gym_env has no transition table P: {type(layers[-1]).__name__} is not tabular")
    if getattr(layers[-1], "fickle_passenger", False) and layers[-1].fickle_probability > 0:
        raise ValueError("gym_env has a fickle passenger, whose change of mind is not in its table P")
    # The user's own code may do anything, and is run on a copy so that their environment stays as it was.
    custom = any(_author(layers[-1], method) == "" for method in ("step", "reset")) or any(
        hasattr(wrapper, "P") or not _is_passive(wrapper) for wrapper in layers[:-1]
    )
    custom &= any(kind.__module__.startswith("gymnasium.") for kind in type(gym_env).__mro__)
    layers = _layers(copy.deepcopy(gym_env)) if custom else layers
    table = layers[depth].P
    outcomes = [[list(table[s][a]) for a in range(len(table[s]))] for s in range(len(table))]
    for wrapper in reversed(layers[:depth]):
        outcomes = _through(wrapper, outcomes)
    starts = [layer.initial_state_distrib for layer in layers if hasattr(layer, "initial_state_distrib")]
    initial = np.asarray(starts[0] if starts else np.full(len(table), 1 / len(table)), float)
    if custom:
        _require_steps_agree(layers, outcomes, initial)
    width = max(len(listed) for actions in outcomes for listed in actions)
    padded = np.zeros((4, len(outcomes), max(map(len, outcomes)), width))
    for state, actions in enumerate(outcomes):
        padded[1, state] = state
        for action, listed in enumerate(actions):
            padded[:, state, action, : len(listed)] = np.array(listed, float).reshape(-1, 4).T
    return GymnasiumTable(padded[0], padded[1].astype(np.int32), padded[2], padded[3] != 0, initial)


def _layers(gym_env: Any) -> list[Any]:
    """The wrappers from the outside in, and then the environment."""
    wrapped = getattr(gym_env, "unwrapped", gym_env) is not gym_env
    return [gym_env, *_layers(gym_env.env)] if wrapped else [gym_env]


def _author(layer: object, method: str) -> str | None:
    """The class of Gymnasium's that defines a method; "" if another does, and `None` if there is none."""
    function = getattr(layer, method, None)
    if function is None:
        return None
    return function.__qualname__.split(".")[0] if function.__module__.startswith("gymnasium.") else ""


def _is_passive(wrapper: object) -> bool:
    return {_author(wrapper, "step"), _author(wrapper, "reset")} <= _PASSIVE


def _through(wrapper: Any, outcomes: Outcomes) -> Outcomes:
    """The outcomes as seen from outside a wrapper."""
    # A wrapper with something to reset has a memory.
    author = _author(wrapper, "step") if _author(wrapper, "reset") == "Wrapper" else None
    if _is_passive(wrapper):
        return outcomes
    if author == "RewardWrapper":
        return [
            [[(p, s, wrapper.reward(r), done) for p, s, r, done in listed] for listed in actions]
            for actions in outcomes
        ]
    if author == "ActionWrapper" and hasattr(wrapper.action_space, "n"):
        return [[actions[wrapper.action(a)] for a in range(wrapper.action_space.n)] for actions in outcomes]
    raise ValueError(
        f"gym_env's wrapper {type(wrapper).__name__} may change steps in ways that P does not show. "
        "Give the wrapper a table P of its own, or pass gym_env.unwrapped to ignore it"
    )


def _require_steps_agree(layers: list[Any], outcomes: Outcomes, initial: np.ndarray) -> None:
    """Step at random, and from every state if it can be set, and raise unless the table explains it all."""
    env, rng = layers[0], np.random.default_rng(0)
    counts = collections.defaultdict(collections.Counter)

    def reset(seed: int | None = None) -> int:
        state = env.reset(seed=seed)[0]
        if not (isinstance(state, int | np.integer) and 0 <= state < len(initial) and initial[state] > 0):
            raise ValueError(f"gym_env starts in {state!r}, which its table P and initial_state_distrib lack")
        return int(state)

    def step(state: int, action: int) -> int:
        arrival, reward, done, truncated, _ = env.step(action)
        listed = tuple(
            p > 0 and np.array_equal(s, arrival) and math.isclose(r, reward, rel_tol=1e-6) and ends == done
            for p, s, r, ends in outcomes[state][action]
        )
        if not any(listed):
            raise ValueError(
                f"gym_env does not follow its table P: action {action} in state {state} gave state "
                f"{arrival}, reward {reward} and terminated={done}"
            )
        counts[state, action][listed] += 1
        return reset() if done or truncated else int(arrival)

    legal = [[a for a, listed in enumerate(actions) if listed] for actions in outcomes]
    state = reset(0)
    # Gymnasium's tabular environments keep their state in `s`.
    holders = [layer for layer in layers if np.array_equal(getattr(layer, "s", -1), state)]
    for _ in range(_TRIAL_STEPS):
        state = step(state, int(rng.choice(legal[state])))
    entered = {s for actions in outcomes for listed in actions for p, s, _, done in listed if p and not done}
    for state in sorted(entered) if len(holders) == 1 else ():
        for action in legal[state]:
            for _ in range(8 * len(outcomes[state][action]) - 7):
                reset()
                holders[0].s = state
                step(state, action)
    for (state, action), seen in counts.items():
        for listed, count in seen.items():
            chance = sum(p for p, *_ in itertools.compress(outcomes[state][action], listed))
            # By Hoeffding's bound a true table is refused here once in 1e12.
            if abs(count - chance * seen.total()) > math.sqrt(14 * seen.total()):
                raise ValueError(f"gym_env does not follow the odds in its table P[{state}][{action}]")
