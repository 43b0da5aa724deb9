"""Policies that run a user's code, traced so that compiled rollouts see the values that it reads today."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from telicjax.core.tracing import Traced, is_users, traced
from telicjax.policies.acting import AbstractConditionedPolicy, PolicyLike, as_policy
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import Distribution


def snapshot(policy: PyTree, observation: PyTree) -> PyTree:
    """The policy as it acts now on observations shaped like this one, with no code of the user's in it."""
    if not runs_users_code(policy):
        return policy
    parameters, build = parametrized(policy, observation)
    return build(parameters)


def parametrized(policy: PyTree, observation: PyTree) -> tuple[PyTree, Callable[[PyTree], AbstractPolicy]]:
    """The arrays that a policy can learn, laid out like it, and the way from such arrays to a `snapshot`."""
    parameters, fixed = eqx.partition(policy, _learnable(policy))
    if not runs_users_code(policy):
        return parameters, eqx.Partial(eqx.combine, fixed)
    if isinstance(policy, AbstractConditionedPolicy):
        # The inner policy stays apart, since it may become a table.
        seen = (jax.ShapeDtypeStruct((), jnp.int32), observation)
        inner, build = parametrized(policy.policy, seen)
        action = eqx.filter_eval_shape(lambda p, seen: decide(as_policy(build(p)), seen)[1], inner, seen)
        first = traced(policy.first_record, observation)
        later = traced(policy.next_record, first.output, observation, action, observation, name="policy")
        methods = first, later, traced(policy.context, first.output)
        return parameters, eqx.Partial(_conditioned, build, methods, policy.n_contexts)

    def method(name: str, *examples: PyTree) -> Traced:
        def call(parameters: PyTree, *args: PyTree) -> PyTree:
            output = getattr(as_policy(eqx.combine(parameters, fixed)), name)(*args)
            return output if name == "__call__" else jax.tree.map(jnp.asarray, output)

        return traced(call, parameters, *examples, name="policy" if name == "__call__" else f"policy.{name}")

    start = method("start", observation)
    choose = method("__call__", observation, start.output)
    action = eqx.filter_eval_shape(lambda choice: choice.sample(jax.random.key(0)), choose.output)
    update = method("update", start.output, observation, action, observation)
    return parameters, eqx.Partial(_Snapshot, (start, choose, update))


def decide(policy: AbstractPolicy, observation: PyTree) -> tuple[Distribution, PyTree, Array]:
    """A first choice, an action and its log-probability, for their shapes."""
    choice = policy(observation, policy.start(observation))
    action = choice.sample(jax.random.key(0))
    return choice, action, choice.log_prob(action)


def runs_users_code(tree: PyTree) -> bool:
    """`is_users`, looking also in modules' static fields, such as a network's `encode`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, eqx.Module))
    return is_users(tree) or any(
        runs_users_code(list(vars(node).values())) for node in nodes if isinstance(node, eqx.Module)
    )


def _learnable(policy: PyTree) -> PyTree:
    """Floating-point arrays, but not those that sort histories into contexts."""
    if isinstance(policy, AbstractConditionedPolicy):
        nothing = jax.tree.map(lambda _: False, policy)
        return eqx.tree_at(lambda outer: outer.policy, nothing, _learnable(policy.policy))
    return jax.tree.map(eqx.is_inexact_array, policy)


class _Snapshot(AbstractPolicy):
    methods: tuple[Traced, Traced, Traced]
    parameters: list[Array]

    def __init__(self, methods: tuple[Traced, Traced, Traced], parameters: PyTree) -> None:
        self.methods, self.parameters = methods, jax.tree.leaves(parameters)

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Distribution:
        memory = self.start(observation) if memory is None else memory
        return self.methods[1](self.parameters, observation, memory)

    def start(self, observation: PyTree) -> PyTree:
        return self.methods[0](self.parameters, observation)

    def update(self, memory: PyTree, observation: PyTree, action: Array, next_observation: PyTree) -> PyTree:
        return self.methods[2](self.parameters, memory, observation, action, next_observation)


class _ConditionedSnapshot(AbstractConditionedPolicy):
    policy: PolicyLike
    methods: tuple[Traced, Traced, Traced]
    n_contexts: int = eqx.field(static=True)

    def first_record(self, observation: PyTree) -> PyTree:
        return self.methods[0](observation)

    def next_record(self, record: PyTree, observation: PyTree, action: Array, arrival: PyTree) -> PyTree:
        return self.methods[1](record, observation, action, arrival)

    def context(self, record: PyTree) -> Int[Array, ""]:
        return self.methods[2](record)


def _conditioned(build: Callable, methods: tuple, n_contexts: int, parameters: PyTree) -> AbstractPolicy:
    return _ConditionedSnapshot(policy=build(parameters.policy), methods=methods, n_contexts=n_contexts)
