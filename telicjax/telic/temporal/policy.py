"""A policy whose memory is what a temporal goal says to remember."""

from typing import cast

from jaxtyping import Array, Float, Int, PyTree

from telicjax.policies.acting import AbstractConditionedPolicy, PolicyLike
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.temporal.automaton import Automaton


class AutomatonPolicy(AbstractConditionedPolicy):
    """A policy that observes `(automaton state, observation)`.

    The inner policy may be a `TabularPolicy` of shape `[Q, S, A]`, or a network with `inputs=(Q, size)`.

    Examples:
        >>> automaton = tx.Automaton(tx.reach(2), tx.GridWorld.from_text("S..").environment)
        >>> tx.AutomatonPolicy(tx.TabularPolicy.uniform(2, 3, 4), automaton).n_contexts  # reached, or not yet
        2
    """

    policy: PolicyLike
    automaton: Automaton

    @property
    def n_contexts(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.automaton.n_states

    @property
    def probs(self) -> Float[Array, "*T Q S A"]:
        """Those of the inner policy, if it is a table."""
        return cast(TabularPolicy, self.policy).probs

    def first_record(self, observation: PyTree) -> Int[Array, ""]:
        return self.automaton.start(observation)

    def next_record(self, record: Array, observation: PyTree, action: Array, arrival: PyTree) -> Array:
        return self.automaton.step(record, arrival)

    def context(self, record: Array) -> Int[Array, ""]:
        return record
