"""What a rollout needs from a policy, and how each kind of policy is brought to that form."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from telicjax.core.checks import as_float, require_count, require_shape
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import AbstractCategorical, Categorical, Distribution
from telicjax.policies.tabular import Table, TabularPolicy
from telicjax.worlds.environment import Environment
from telicjax.worlds.simulator import Simulator

ActionSpace = int | tuple[int, ...]
"""A number of actions, or the shape of a continuous one."""
PolicyLike = AbstractPolicy | Callable[[PyTree], Any]
"""A policy, or any function from an observation to logits or a distribution."""


class AbstractConditionedPolicy(AbstractPolicy):
    """Sorts the history into `n_contexts` classes; an inner policy sees `(class, observation)`."""

    policy: eqx.AbstractVar[PolicyLike]
    n_contexts: eqx.AbstractVar[int]

    @abc.abstractmethod
    def first_record(self, observation: PyTree) -> PyTree:
        """What is kept of a history of one observation."""

    @abc.abstractmethod
    def next_record(self, record: PyTree, observation: PyTree, action: Array, arrival: PyTree) -> PyTree:
        """What is kept of a history one step longer."""

    @abc.abstractmethod
    def context(self, record: PyTree) -> Int[Array, ""]:
        """The history's class."""

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Distribution:
        record, inner = self.start(observation) if memory is None else memory
        return as_policy(self.policy)((self.context(record), observation), inner)

    def start(self, observation: PyTree) -> PyTree:
        record = self.first_record(observation)
        return record, as_policy(self.policy).start((self.context(record), observation))

    def update(self, memory: PyTree, observation: PyTree, action: Array, next_observation: PyTree) -> PyTree:
        record, inner = memory
        new = self.next_record(record, observation, action, next_observation)
        before, after = (self.context(record), observation), (self.context(new), next_observation)
        return new, as_policy(self.policy).update(inner, before, action, after)


def as_policy(policy: PolicyLike) -> AbstractPolicy:
    """The policy in the form that is quickest to call."""
    if isinstance(policy, TabularPolicy):
        return Table(policy.log_probs)
    if isinstance(policy, AbstractPolicy):
        return policy
    if not callable(policy):
        raise TypeError(
            f"policy must be a policy or a function of the observation, not {type(policy).__name__}"
        )
    return _Function(policy)


def tabulate(policy: PolicyLike, *shape: int) -> TabularPolicy:
    """A policy without memory as a table over `S` states, or over `C, S` contexts and states.

    The table is differentiable in the policy, so a network can be used wherever a table can.

    Examples:
        >>> print(tx.tabulate(lambda state: jnp.log(jnp.array([1.0, state])), 4).probs[3].round(2))
        [0.25 0.75]
    """
    if isinstance(policy, TabularPolicy):
        require_shape("policy", policy.logits, (*shape, "A"))
        return policy
    policy = as_policy(policy)
    indices = jnp.indices([require_count("shape", size) for size in shape], jnp.int32).reshape(len(shape), -1)
    if _has_memory(policy, len(shape)):
        raise ValueError("policy has a memory, so it is not a table; use SampledExperiences")
    rows = jax.vmap(lambda seen: _log_probs(policy(seen)))(indices[0] if len(shape) == 1 else tuple(indices))
    return TabularPolicy(rows.reshape(*shape, -1))


def acting_in(
    policy: PolicyLike, env: Environment | Simulator | None, decisions: int, contexts: tuple[int, ...] = ()
) -> AbstractPolicy:
    """The policy kept to legal actions, and as a table if that has fewer rows than there are decisions."""
    if not isinstance(env, Environment):
        return as_policy(policy)
    if isinstance(policy, AbstractConditionedPolicy) and not contexts:
        inner = acting_in(policy.policy, env, decisions, (policy.n_contexts,))
        return eqx.tree_at(lambda outer: outer.policy, policy, inner)
    shape = (*contexts, env.n_states)
    if not isinstance(policy, TabularPolicy) and (
        math.prod(shape) > decisions or _has_memory(as_policy(policy), len(shape))
    ):
        return _Legal(as_policy(policy), env.legal)
    if isinstance(policy, TabularPolicy) and policy.logits.ndim == 3 and not contexts:
        raise ValueError("policy has a table for each goal; pick one with policy.for_goal(goal)")
    table = tabulate(policy, *shape)
    require_actions("policy", table.logits.shape[-1], env.n_actions, "the environment")
    return Table(table.log_probs_within(env.legal))


def require_actions(name: str, found: ActionSpace, wanted: ActionSpace, owner: str) -> None:
    """Raise unless two action spaces are the same."""

    def described(space: ActionSpace) -> str:
        if isinstance(space, tuple):
            return f"continuous actions of shape {list(space)}"
        return f"{space} numbered actions"

    if found != wanted:
        raise ValueError(f"{name} has {described(found)}, but {owner} has {described(wanted)}")


def _has_memory(policy: AbstractPolicy, parts: int) -> bool:
    index = jnp.int32(0)
    return bool(
        jax.tree.leaves(jax.eval_shape(lambda: policy.start(index if parts == 1 else (index,) * parts)))
    )


def _log_probs(choice: Distribution) -> Array:
    if not isinstance(choice, AbstractCategorical):
        raise ValueError("policy must choose among numbered actions in a finite environment")
    return choice.log_probs


class _Function(AbstractPolicy):
    function: Callable[[PyTree], Any]

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Distribution:
        output = self.function(observation)
        if hasattr(output, "log_prob"):
            return output
        require_shape("the logits that policy returns", output, ("A",))
        return Categorical.from_logits(as_float(output))


class _Legal(AbstractPolicy):
    policy: AbstractPolicy
    legal: Bool[Array, "S A"]

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Categorical:
        log_probs = _log_probs(self.policy(observation, memory))
        require_actions("policy", len(log_probs), self.legal.shape[1], "the environment")
        return Categorical.from_logits(
            jnp.where(self.legal[jax.tree.leaves(observation)[-1]], log_probs, -jnp.inf)
        )

    def start(self, observation: PyTree) -> PyTree:
        return self.policy.start(observation)

    def update(self, memory: PyTree, observation: PyTree, action: Array, next_observation: PyTree) -> PyTree:
        return self.policy.update(memory, observation, action, next_observation)
