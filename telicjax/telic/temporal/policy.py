"""A policy whose memory is what a temporal goal says to remember."""

from typing import Any

from jaxtyping import Array, Int, PyTree

from telicjax.policies.acting import AbstractConditionedPolicy
from telicjax.telic.temporal.automaton import Automaton


class AutomatonPolicy(AbstractConditionedPolicy):
    """A policy that observes `(automaton state, observation)`.

    The inner policy may be a `TabularPolicy` of shape `[Q, S, A]`, or a network with `inputs=(Q, size)`.
    """

    policy: Any
    automaton: Automaton

    @property
    def n_contexts(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.automaton.n_states

    def first_record(self, observation: PyTree) -> Int[Array, ""]:
        return self.automaton.start(observation)

    def next_record(
        self, record: Array, observation: PyTree, action: Array, arrival: PyTree
    ) -> Int[Array, ""]:
        return self.automaton.step(record, arrival)

    def context(self, record: Array) -> Int[Array, ""]:
        return record
