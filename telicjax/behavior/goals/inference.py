"""Inferring the goal behind observed episodes, by maximum likelihood."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.behavior.goals.policies import Planning, as_table, centred, planning_of
from telicjax.behavior.goals.soft_values import Dynamics, dynamics_of, soft_log_probs, solve_values
from telicjax.behavior.goals.tally import Tally, tally
from telicjax.core.checks import as_float, require, require_finite, require_shape, require_within
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status, bare
from telicjax.core.tracing import Traced, traced
from telicjax.numerics.descent import descend
from telicjax.numerics.implicit import OnFailure, detach
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.minimize import at_minimum
from telicjax.numerics.refine import refine
from telicjax.numerics.settings import Settings
from telicjax.policies.tabular import TabularPolicy
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.layouts import Layouts, stack_layouts
from telicjax.worlds.observed import Steps, observe


class InferredGoal(AbstractResult):
    """The likeliest goal. `residual` is the loss's largest gradient, for features scaled to a unit range.

    Attributes:
        weights: `w`, the worth of each feature.
        rewards: `w · f(s)`, shaped like the features without their last axis.
        policy: `π(a|s) ∝ π₀(a|s) exp(γ E[V(s')])`: `[S, A]`, or `[L, S, A]` for a list of layouts.
        log_likelihood: `Σ log π(a|s)` over all steps, or without actions `Σ log p(s'|s)`.
        n_steps: how many steps that sum has.
        network: the trained feature map, if one was given.

    Examples:
        >>> fork = tx.Environment.from_dense([[[1, 0], [0, 1]]] * 2, initial=[1, 0])
        >>> episodes = tx.Episodes([[0, 1, 1, 1]], [[1, 1, 1, 0]])
        >>> goal = tx.infer_goal(episodes, fork, discount=0.5, regularization=1e-6)
        >>> round(float(goal.policy.probs[0, 1]), 2)  # three choices in four
        0.75
    """

    weights: Float[Array, " K"]
    rewards: Float[Array, "*L S"]
    policy: TabularPolicy
    log_likelihood: Float[Array, ""]
    n_steps: Int[Array, ""]
    network: PyTree

    def _shown(self) -> dict[str, PyTree]:
        return super()._shown() | {"log_likelihood_per_step": self.log_likelihood_per_step}

    @property
    def log_likelihood_per_step(self) -> Float[Array, ""]:
        """`log_likelihood / n_steps`."""
        return self.log_likelihood / self.n_steps


def infer_goal(
    episodes: Episodes,
    env: Layouts,
    features: Float[ArrayLike, "*L S K"] | None = None,
    *,
    discount: ArrayLike,
    regularization: ArrayLike = 1e-3,
    network: Callable[[Array], Array] | None = None,
    default_policy: TabularPolicy | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = 5000,
    on_failure: OnFailure = "nan",
) -> InferredGoal:
    """Find the weights `w` under which `goal_policy(features @ w, env)` makes the episodes likeliest.

    The loss is the mean negative log-likelihood per step plus `regularization · ‖w‖²`. Episodes without
    actions are scored by their moves. The result has implicit derivatives in every floating-point input.

    Args:
        env: one environment, or layouts that share the goal, of which `episodes.condition` picks one.
        features: of each state, or of each layout and state. Without them each state has its own weight.
        network: a smooth equinox module that maps a state's features to those that are weighted. It is
            trained along with the weights, under the same penalty.
        default_policy: `π₀`; uniform over the legal actions unless given.
        tolerance: the largest `residual` allowed. By default it is 1e-9 in float64 and 1e-5 in float32, but
            the weights of plain features, whose units may be any, are refined as by `minimize`.

    Examples:
        >>> fork = tx.Environment.from_dense([[[1, 0], [0, 1]]] * 2, initial=[1, 0])
        >>> episodes = tx.Episodes([[0, 1, 1, 1]], [[1, 1, 1, 0]])
        >>> goal = tx.infer_goal(episodes, fork, discount=0.5, regularization=1e-6)
        >>> round(float(goal.weights[1] - goal.weights[0]), 1)  # log(3) / discount
        2.2
    """
    settings = Settings.of(tolerance, max_steps, on_failure)
    problem = pose(episodes, env, features, discount, regularization, default_policy, settings)[0]
    if network is not None and problem.features is None:
        raise ValueError("a network needs features to read")
    arrays, rest = eqx.partition(network, eqx.is_inexact_array)
    read = None
    if network is not None and problem.features is not None:
        row = jax.ShapeDtypeStruct(problem.features.shape[-1:], problem.features.dtype)
        read = traced(lambda arrays, row: eqx.combine(arrays, rest)(row), arrays, row)
    goal = solve(problem, None, arrays, read)
    return dataclasses.replace(goal, network=eqx.combine(goal.network, rest))


class GoalProblem(NamedTuple):
    """`infer_goal`'s checked arguments. No shape depends on the episodes, so others need no compilation."""

    planning: Planning
    seen: Tally
    features: Array | None
    penalty: Array
    settings: Settings


def pose(
    episodes: Episodes,
    env: Layouts,
    features: Float[ArrayLike, "*L S K"] | None,
    discount: ArrayLike,
    regularization: ArrayLike,
    default_policy: TabularPolicy | None,
    settings: Settings,
) -> tuple[GoalProblem, Steps]:
    """The problem, and the steps that it counts."""
    stack = stack_layouts(env)
    layouts, states, _ = stack.legal.shape
    require_shape("regularization", regularization, ())
    valid = require_within("regularization", regularization, 0, 1e30)
    if features is not None:
        features = as_float(features)
        require_shape("features", features, (states, "K"), (layouts, states, "K"))
        if not features.size:
            raise ValueError("features must have at least one column")
        valid &= require_finite("features", features)
    dtype = (stack.probs if features is None else features).dtype
    planning = planning_of(env, stack, discount, default_policy, dtype)
    steps = observe(episodes, stack)
    valid &= steps.valid & require(lambda _, m: m.any(), episodes.mask, message="episodes holds no step")
    settings = settings.only_if(valid & planning.valid)
    penalty = jnp.asarray(regularization, planning.discount.dtype)
    seen = tally(steps, stack.probs.shape, by_move=episodes.actions is None)
    return GoalProblem(planning, seen, features, penalty, settings), steps


class _Loss(eqx.Module):
    """The loss as a function of flat parameters, for which `values` must be the solved soft values."""

    dynamics: Dynamics
    features: Float[Array, "*L S K"] | None
    seen: Tally
    regularization: Array
    scale: Array
    frame: PyTree
    read: Traced | None
    values: Float[Array, " N"]
    status: Array

    def goal(self, x: Array) -> tuple[Array, PyTree]:
        return ravel_pytree(self.frame)[1](x / self.scale)

    def rewards(self, x: Array, features: Array | None) -> Array:
        weights, network = self.goal(x)
        if features is None:
            return weights
        rows = features.reshape(-1, features.shape[-1])
        if self.read is not None:
            rows = jax.vmap(self.read, (None, 0))(network, rows).reshape(len(rows), -1)
        return matmul(rows, weights).reshape(features.shape[:-1])

    def spread(self, x: Array) -> Float[Array, " N"]:
        rewards = self.rewards(x, self.features).ravel()
        return jnp.tile(rewards, len(self.values) // len(rewards))

    def solved(self, x: Array, start: Array) -> "_Loss":
        outcome = solve_values(self.dynamics, self.spread(x), start)
        return eqx.tree_at(lambda loss: (loss.values, loss.status), self, outcome[:2])

    def log_probs(self, x: Array) -> Float[Array, "A N"]:
        return soft_log_probs(self.dynamics, self.spread(x), self.values, self.status)

    def __call__(self, x: Array) -> Array:
        return self.regularization * jnp.sum((x / self.scale) ** 2) - self.seen.per_step(self.log_probs(x))


@jit
def solve(
    problem: GoalProblem, near: Array | None, network: PyTree = None, read: Traced | None = None
) -> InferredGoal:
    """The likeliest goal, sought from the weights `near` if they are given."""
    planning, seen, features, penalty, settings = problem
    dynamics = dynamics_of(*planning[:3])
    places, dtype = dynamics.arriving.shape[-1], dynamics.arriving.dtype
    given, total = features, seen.counts.sum()
    if features is None:
        weights, scale = jnp.zeros(planning.stack.legal.shape[1], dtype), jnp.sqrt(1 + penalty)
    elif read is None:
        features = centred(features.astype(dtype), planning.stack, -2)
        weights = jnp.zeros(features.shape[-1], dtype)
        scale = jnp.sqrt(jnp.ptp(features.reshape(-1, len(weights)), 0) ** 2 + penalty)
    else:
        # Weights of 0 would hide the network from the gradient.
        size = read.output.size
        weights, scale = jnp.full(size, size**-0.5, dtype), jnp.ones((), dtype)
    values, scale = jnp.zeros(places, dtype), detach(jnp.where(scale > 0, scale, 1))
    start = ravel_pytree((weights, network))[0] if near is None else near * scale
    loss = _Loss(dynamics, features, seen, penalty, scale, (weights, network), read, values, jnp.int32(0))

    def loss_at(x: Array, values: Array) -> tuple:
        here = detach(loss).solved(x, values)
        return lambda x: bare(here(x), here.status), here.values

    def evaluate(x: Array, values: Array) -> tuple:
        here, values = loss_at(x, values)
        return *jax.value_and_grad(here)(x), values

    tolerance, max_steps, valid = settings.tolerance, settings.max_steps, settings.valid
    if features is not None and read is None and tolerance is None:
        # No scaling fixed in advance suits features with outliers, or ones that are nearly alike.
        outcome = refine(loss_at, start, values, max_steps=max_steps, valid=valid)
    else:
        outcome = descend(evaluate, start, values, tolerance=tolerance, max_steps=max_steps, valid=valid)
    loss = eqx.tree_at(lambda loss: loss.values, loss, outcome.state.carry)
    x, _ = at_minimum(loss, outcome, settings.on_failure)
    x = jnp.where(outcome.status == Status.INVALID_INPUT, jnp.nan, x)
    log_probs = loss.log_probs(x)
    (weights, network), likelihood = loss.goal(x), seen.per_step(log_probs) * total
    policy = as_table(log_probs, planning)
    return InferredGoal(*outcome[1:], weights, loss.rewards(x, given), policy, likelihood, total, network)
