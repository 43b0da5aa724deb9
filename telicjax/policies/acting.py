"""What a rollout needs from a policy, and how each kind of policy is brought to that form."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from telicjax.core.checks import as_float, require_count, require_shape
from telicjax.core.random import thresholds
from telicjax.policies.distributions import AbstractCategorical, Categorical, Normal, TableRow
from telicjax.policies.gaussian import GaussianPolicy
from telicjax.policies.tabular import TabularPolicy
from telicjax.worlds.environment import Environment

ActionSpace = int | tuple[int, ...]
"""A number of actions, or the shape of a continuous one."""


class AbstractPolicy(eqx.Module):
    """A policy that can be rolled out. One with a memory also defines `start` and `update`.

    In a finite environment the observation is the state's index.
    """

    @abc.abstractmethod
    def __call__(self, observation: PyTree, memory: PyTree = None) -> Any:
        """The distribution of the next action: a `Categorical`, a `Normal`, or any with their methods."""

    def start(self, observation: PyTree) -> PyTree:
        """The memory once the first observation is seen."""
        return None

    def update(self, memory: PyTree, observation: PyTree, action: Array, next_observation: PyTree) -> PyTree:
        """The memory after one more step."""
        return memory


class AbstractConditionedPolicy(AbstractPolicy):
    """Sorts the history into `n_contexts` classes; an inner policy sees `(class, observation)`."""

    policy: eqx.AbstractVar[Any]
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

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Any:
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


def as_policy(policy: Any) -> AbstractPolicy:
    """Accept also a table, a `GaussianPolicy`, and any function from an observation to logits."""
    if isinstance(policy, AbstractPolicy):
        return policy
    if isinstance(policy, TabularPolicy):
        return _Table(policy.log_probs)
    if isinstance(policy, GaussianPolicy):
        return _Constant(Normal(policy.mean, policy.log_scale))
    if not callable(policy):
        raise TypeError(
            f"policy must be a policy or a function of the observation, not {type(policy).__name__}"
        )
    return _Function(policy)


def tabulate(policy: Any, *shape: int) -> TabularPolicy:
    """A policy without memory as a table over `S` states, or over `C, S` contexts and states.

    The table is differentiable in the policy, so a network can be used wherever a table can.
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


def acting_in(policy: Any, env: Any, decisions: int, contexts: tuple[int, ...] = ()) -> AbstractPolicy:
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
    table = tabulate(policy, *shape)
    require_actions("policy", table.logits.shape[-1], env.n_actions, "the environment")
    return _Table(table.log_probs_within(env.legal))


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


def _log_probs(choice: Any) -> Array:
    if not isinstance(choice, AbstractCategorical):
        raise ValueError("policy must choose among numbered actions in a finite environment")
    return choice.log_probs


class _Table(AbstractPolicy):
    log_probs: Float[Array, "*C S A"]
    edges: Float[Array, "*C S A"]

    def __init__(self, log_probs: Float[Array, "*C S A"]) -> None:
        self.log_probs, self.edges = log_probs, thresholds(jnp.exp(jax.lax.stop_gradient(log_probs)))

    def __call__(self, observation: PyTree, memory: PyTree = None) -> TableRow:
        index, (*shape, size) = list(map(jnp.asarray, jax.tree.leaves(observation))), self.log_probs.shape
        if len(index) != len(shape) or any(i.ndim or i.dtype.kind not in "iu" for i in index):
            raise ValueError(f"policy is a table of shape {[*shape, size]}, which the observation must index")
        row, inside = jnp.int32(0), True
        for i, length in zip(index, shape, strict=True):
            row, inside = row * length + i.astype(jnp.int32), inside & (i >= 0) & (i < length)
        return TableRow(  # pyright: ignore[reportCallIssue]
            self.log_probs.reshape(-1, size), self.edges.reshape(-1, size), jnp.where(inside, row, -1)
        )


class _Constant(AbstractPolicy):
    choice: Normal

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Normal:
        return self.choice


class _Function(AbstractPolicy):
    function: Callable[[PyTree], Any]

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Any:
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
