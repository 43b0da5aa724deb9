"""Temporal goals: what should happen in an episode, in what order and how soon.

Each goal is a monitor that reads the episode's states one by one. Its own state is any hashable value, or a
`Verdict` once nothing that follows can matter.
"""

import abc
import dataclasses
import enum
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import jax
from jaxtyping import ArrayLike

from telicjax.core.checks import require_count

type Place = ArrayLike | Collection[int] | Callable
Letter = frozenset[int]
"""The places that a state is in, each named by its `id`."""


class Verdict(enum.IntEnum):
    """A monitor's final states."""

    FAILED = 0
    ACHIEVED = 1


class TemporalGoal(abc.ABC):
    """An event made from `reach` and `avoid` with `then`, `within`, `&`, `|` and `~`.

    It is judged on all of an episode's states, from the first to the last.

    Examples:
        >>> goal, env = tx.reach(1).then(tx.reach(2).within(1)), tx.GridWorld.from_text("S..").environment
        >>> walks = tx.TemporalExperiences(tx.TabularPolicy.uniform(3, 4), env, goal, 2)
        >>> print(f"{walks.moments[0]:.4f}")  # east twice
        0.0625
    """

    def within(self, steps: int) -> "TemporalGoal":
        """The goal judged on the first `steps` steps after it begins, or on fewer if the episode ends."""
        return _Within(self, require_count("steps", steps))

    def then(self, goal: "TemporalGoal", *, retry: bool = True) -> "TemporalGoal":
        """This goal, and the other from the next step on.

        A stage is over as soon as it holds; one that holds from the outset, like `avoid(x).within(5)`, is
        over when it can no longer fail. There is one attempt at a time: if a later one expires or fails, the
        sequence returns to its first stage, or with `retry=False` fails. A first stage that fails is final.
        """
        first, second = _Sequence.of(self), _Sequence.of(_require_goal(goal))
        last = first.stages[-1]
        if last.holds(last.start(False)) and Verdict.ACHIEVED not in last.verdicts():
            raise ValueError(
                "a stage that only avoids something is never over, so nothing can follow it; "
                "give it a length with within, or something to reach with &"
            )
        return _Sequence(first.stages + second.stages, (*first.retries, bool(retry), *second.retries[1:]))

    def __and__(self, other: "TemporalGoal") -> "TemporalGoal":
        parts = (goal.parts if isinstance(goal, _All) else (goal,) for goal in (self, _require_goal(other)))
        return _All(sum(parts, ()))

    def __or__(self, other: "TemporalGoal") -> "TemporalGoal":
        return ~(~self & ~_require_goal(other))

    def __invert__(self) -> "TemporalGoal":
        return self.goal if isinstance(self, _Not) else _Not(self)

    def __bool__(self) -> bool:
        raise TypeError("combine temporal goals with &, | and ~, not with and, or and not")

    @abc.abstractmethod
    def start(self, opening: bool) -> Hashable:
        """The monitor's first state. If it is `opening` the episode, its first letter takes no time."""

    @abc.abstractmethod
    def step(self, state: Any, letter: Letter) -> Hashable:
        """The next state, from one that is not a verdict."""

    @abc.abstractmethod
    def presumed(self, state: Any) -> bool:
        """Whether the goal holds if the episode ends in a state that is not a verdict."""

    @abc.abstractmethod
    def verdicts(self) -> set[Verdict]:
        """The verdicts that may come before the episode ends."""

    def places(self) -> Iterator[Place]:
        """Every argument of `reach` and `avoid`."""
        parts = (part for part in jax.tree.leaves(vars(self)) if isinstance(part, TemporalGoal))
        return (place for part in parts for place in part.places())

    def advance(self, state: Hashable, letter: Letter) -> Hashable:
        """The next state."""
        return state if type(state) is Verdict else self.step(state, letter)

    def holds(self, state: Hashable) -> bool:
        """Whether the goal holds if the episode ends in this state."""
        return bool(state) if type(state) is Verdict else self.presumed(state)


def reach(place: Place) -> TemporalGoal:
    """Be in the place at some time; starting there counts.

    A place is a state, a list of states, a boolean mask over the states, or a function that says whether one
    observation is in it. Only a function serves in a `Simulator`.

    Examples:
        >>> tx.Automaton(tx.reach(2), tx.GridWorld.from_text("S..").environment).holds.tolist()
        [[False], [True]]
    """
    if isinstance(place, TemporalGoal):
        raise ValueError("place must be states or a function of an observation, not a goal")
    return _Reach(sorted(place) if isinstance(place, set | frozenset) else place)


def avoid(place: Place) -> TemporalGoal:
    """Never be in the place, which is given as for `reach`.

    Examples:
        >>> tx.Automaton(tx.avoid(2), tx.GridWorld.from_text("S..").environment).holds.tolist()
        [[True], [False]]
    """
    return ~reach(place)


def _require_goal(goal: object) -> TemporalGoal:
    if not isinstance(goal, TemporalGoal):
        raise ValueError(f"goal must be made with reach or avoid, not {type(goal).__name__}")
    return goal


@dataclasses.dataclass(frozen=True, eq=False)
class _Reach(TemporalGoal):
    place: Place

    def start(self, opening: bool) -> Hashable:
        return None

    def step(self, state: Any, letter: Letter) -> Hashable:
        return Verdict.ACHIEVED if id(self.place) in letter else None

    def presumed(self, state: Any) -> bool:
        return False

    def verdicts(self) -> set[Verdict]:
        return {Verdict.ACHIEVED}

    def places(self) -> Iterator[Place]:
        yield self.place


@dataclasses.dataclass(frozen=True, eq=False)
class _Not(TemporalGoal):
    goal: TemporalGoal

    def start(self, opening: bool) -> Hashable:
        return self.goal.start(opening)

    def step(self, state: Any, letter: Letter) -> Hashable:
        state = self.goal.step(state, letter)
        return Verdict(not state) if type(state) is Verdict else state

    def presumed(self, state: Any) -> bool:
        return not self.goal.presumed(state)

    def verdicts(self) -> set[Verdict]:
        return {Verdict(not verdict) for verdict in self.goal.verdicts()}


@dataclasses.dataclass(frozen=True, eq=False)
class _All(TemporalGoal):
    parts: tuple[TemporalGoal, ...]

    def start(self, opening: bool) -> Hashable:
        return tuple(part.start(opening) for part in self.parts)

    def step(self, state: Any, letter: Letter) -> Hashable:
        states = tuple([part.advance(own, letter) for part, own in zip(self.parts, state, strict=True)])
        if Verdict.FAILED in states:
            return Verdict.FAILED
        return Verdict.ACHIEVED if states.count(Verdict.ACHIEVED) == len(states) else states

    def presumed(self, state: Any) -> bool:
        return all(part.holds(own) for part, own in zip(self.parts, state, strict=True))

    def verdicts(self) -> set[Verdict]:
        each = [part.verdicts() for part in self.parts]
        return set.intersection(*each) | (set.union(*each) & {Verdict.FAILED})


@dataclasses.dataclass(frozen=True, eq=False)
class _Within(TemporalGoal):
    goal: TemporalGoal
    steps: int

    def start(self, opening: bool) -> Hashable:
        return self.goal.start(opening), self.steps + opening

    def step(self, state: Any, letter: Letter) -> Hashable:
        inner, left = self.goal.step(state[0], letter), state[1] - 1
        return Verdict(self.goal.holds(inner)) if type(inner) is Verdict or left == 0 else (inner, left)

    def presumed(self, state: Any) -> bool:
        return self.goal.presumed(state[0])

    def verdicts(self) -> set[Verdict]:
        return set(Verdict)


@dataclasses.dataclass(frozen=True, eq=False)
class _Sequence(TemporalGoal):
    stages: tuple[TemporalGoal, ...]
    retries: tuple[bool, ...]

    @staticmethod
    def of(goal: TemporalGoal) -> "_Sequence":
        return goal if isinstance(goal, _Sequence) else _Sequence((goal,), (False,))

    def start(self, opening: bool) -> Hashable:
        return 0, self.stages[0].start(opening)

    def step(self, state: Any, letter: Letter) -> Hashable:
        index, stage = state[0], self.stages[state[0]]
        inner = stage.step(state[1], letter)
        if inner is Verdict.FAILED:
            return self.start(False) if self.retries[index] else inner
        if index == len(self.stages) - 1:
            return inner if inner is Verdict.ACHIEVED else (index, inner)
        over = inner is Verdict.ACHIEVED or (stage.presumed(inner) and not stage.presumed(stage.start(False)))
        return (index + 1, self.stages[index + 1].start(False)) if over else (index, inner)

    def presumed(self, state: Any) -> bool:
        return state[0] == len(self.stages) - 1 and self.stages[-1].presumed(state[1])

    def verdicts(self) -> set[Verdict]:
        final = (stage.verdicts() for i, stage in enumerate(self.stages) if not self.retries[i])
        return (self.stages[-1].verdicts() & {Verdict.ACHIEVED}) | (set.union(*final) & {Verdict.FAILED})
