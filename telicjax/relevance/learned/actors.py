"""The policy and its two defaults: made if the user gave none, checked, and traced for compiled code."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from telicjax.core.checks import require_shape
from telicjax.core.tracing import Traced, traced
from telicjax.numerics.parameters import strongly_typed
from telicjax.policies.acting import ActionSpace, as_policy, require_actions
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import Categorical, Distribution
from telicjax.policies.networks import MLPPolicy
from telicjax.policies.rollouts import action_space
from telicjax.policies.snapshots import parametrized
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.learning.actor_critic.scaling import is_index
from telicjax.worlds.simulated_tasks import SimulatedTasks, described

WIDTH = 64
SPREAD = 0.5
"""That of an index's row in a new network. Smaller rows leave it linear, slow to relate goal to state."""


class Actor(NamedTuple):
    """A policy's arrays, and the way from such arrays to something that acts."""

    parameters: PyTree
    build: Callable[[PyTree], AbstractPolicy]


class Cast(NamedTuple):
    """`π(a|s, g)`, `q(a|s)` and `q(a|g)`, as given and as actors, and the ranges of indices."""

    policies: tuple[PyTree, PyTree, PyTree]
    actors: tuple[Actor, Actor, Actor]
    ranges: tuple[int, ...]


def cast(
    tasks: SimulatedTasks,
    seen: PyTree,
    policy: PyTree,
    default: PyTree,
    learn_default: bool,
    key: PRNGKeyArray,
) -> Cast:
    """For tasks whose `(goal, observation)` has the shapes `seen`."""
    (goal, observation), keys, sizes = seen, jax.random.split(key, 3), tasks.input_sizes()
    parts = len(jax.tree.leaves(goal))
    if policy is None:
        if (space := tasks.simulator.action_space) is None:
            raise ValueError(
                "give the Simulator an action_space, or pass a policy, to say what the actions are"
            )
        policy = network(seen, sizes, space, keys[0], WIDTH, 2)
    actor, space = prepared("policy", policy, seen, "(goal, observation)")
    _require_rows("policy", policy, seen, sizes)
    if default is None:
        default = _new_default(observation, sizes[parts:], space, keys[1], 2)
    blind = default_actor("default", default, observation, "the observation alone", space)
    _require_rows("default", default, observation, sizes[parts:])
    for name, learner in {"policy": actor, **({"default": blind} if learn_default else {})}.items():
        if not any(leaf.size for leaf in jax.tree.leaves(learner.parameters)):
            raise ValueError(
                f"{name} holds no floating-point array to learn. "
                "Keep its parameters in an equinox module or an equinox.Partial, not in a closure"
            )
    goal_default = _new_default(goal, sizes[:parts], space, keys[2], 1)
    by_goal = default_actor("goal_default", goal_default, goal, "the goal", space)
    ranges = tuple(size for size, part in zip(sizes, jax.tree.leaves(seen), strict=True) if is_index(part))
    return Cast(
        (policy, default, goal_default), (kept_legal(actor, tasks, seen, space), blind, by_goal), ranges
    )


def _require_rows(name: str, policy: PyTree, seen: PyTree, sizes: tuple[int, ...]) -> None:
    """A table or network too small for an integer's range would give NaN, perhaps only late in training."""
    if isinstance(policy, TabularPolicy):
        rows = policy.logits.shape[:-1]
    elif isinstance(policy, MLPPolicy) and policy.encode is None:
        rows = tuple(map(len, policy.layers[0].weights))
    else:
        return
    if any(
        is_index(x) and has < size for x, has, size in zip(jax.tree.leaves(seen), rows, sizes, strict=True)
    ):
        raise ValueError(f"{name} has too few inputs for these tasks: {rows}, where they need {sizes}")


def _new_default(
    seen: PyTree, sizes: tuple[int, ...], space: ActionSpace, key: PRNGKeyArray, depth: int
) -> PyTree:
    """One index needs only a table."""
    if len(sizes) == 1 and is_index(jax.tree.leaves(seen)[0]) and not isinstance(space, tuple):
        return TabularPolicy.uniform(sizes[0], space)
    return network(seen, sizes, space, key, WIDTH * depth // 2, depth)


def network(
    seen: PyTree, sizes: tuple[int, ...], space: ActionSpace, key: PRNGKeyArray, width: int, depth: int
) -> MLPPolicy:
    """A new one for observations shaped like `seen`, with parts of these sizes."""
    gaussian = isinstance(space, tuple)
    if gaussian and len(space) > 1:
        raise ValueError(f"actions have shape {list(space)}, and our networks give vectors: pass a policy")
    actions = (space or (1,))[0] if gaussian else space
    policy = MLPPolicy(sizes, actions, key=key, width=width, depth=depth, gaussian=gaussian)
    first = policy.layers[0].with_rows(list(map(is_index, jax.tree.leaves(seen))), SPREAD)
    return eqx.tree_at(lambda p: p.layers[0], policy, first)


def prepared(name: str, policy: PyTree, seen: PyTree, takes: str) -> tuple[Actor, ActionSpace]:
    """A policy as compiled code takes it, and its actions. `takes` says what `seen` is the shapes of."""
    try:
        as_policy(policy)
        parameters, build = parametrized(strongly_typed(policy), seen)
        return Actor(parameters, build), action_space(build(parameters), None, seen)
    except (TypeError, ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{name} must take {takes}, which here is {described(seen)}. But {cause}") from error


def default_actor(name: str, policy: PyTree, seen: PyTree, takes: str, space: ActionSpace) -> Actor:
    """The same for a default, which has no memory and the policy's actions."""
    actor, found = prepared(name, policy, seen, takes)
    require_actions(name, found, space, "the policy")
    start = eqx.filter_eval_shape(
        lambda actor, seen: as_policy(actor.build(actor.parameters)).start(seen), actor, seen
    )
    if jax.tree.leaves(start):
        raise ValueError(f"{name} must have no memory")
    return actor


def kept_legal(actor: Actor, tasks: SimulatedTasks, seen: PyTree, space: ActionSpace) -> Actor:
    """The policy, renormalized over the tasks' legal actions."""
    if (allowed := tasks.legal) is None:
        return actor
    if isinstance(space, tuple):
        raise ValueError("legal needs numbered actions, but the policy's are continuous")
    legal = traced(lambda *seen: jnp.asarray(allowed(*seen), bool), *seen, name="legal(goal, observation)")
    require_shape("what legal returns", legal.output, (space,))
    return actor._replace(build=eqx.Partial(_legal, actor.build, legal))


class Partly(AbstractPolicy):
    """A default, which sees only one part of `(goal, observation)`."""

    policy: AbstractPolicy
    part: int = eqx.field(static=True)

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Distribution:
        return self.policy(observation[self.part])


class _Legal(AbstractPolicy):
    policy: AbstractPolicy
    legal: Traced

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Categorical:
        log_probs, legal = self.policy(observation, memory).log_probs, self.legal(*observation)  # pyright: ignore[reportAttributeAccessIssue]
        # Where an episode is already over, no action need be legal.
        return Categorical.from_logits(jnp.where(legal | ~legal.any(), log_probs, -jnp.inf))

    def start(self, observation: PyTree) -> PyTree:
        return self.policy.start(observation)

    def update(self, memory: PyTree, observation: PyTree, action: Array, next_observation: PyTree) -> PyTree:
        return self.policy.update(memory, observation, action, next_observation)


def _legal(build: Callable, legal: Traced, parameters: PyTree) -> AbstractPolicy:
    return _Legal(as_policy(build(parameters)), legal)
