"""What one decision says of the goal, and the sums from which a policy's information follows."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from telicjax.core.logspace import normalize
from telicjax.mdp.process import sum_actions
from telicjax.numerics.linear.dense import matmul
from telicjax.policies.distributions import AbstractCategorical, Distribution
from telicjax.relevance.sampled.census import Census
from telicjax.relevance.sampled.setting import Move

GROUPS = 64
"""Independent groups of episodes, whose spread gives the standard errors."""


class Evidence(NamedTuple):
    """Every numbered action, or the one continuous action that was taken, under every goal.

    Attributes:
        likelihoods: `π(a|s, g)`; for a continuous action, as a share of the largest.
        joint: the weight of each action and goal in a mean over both.
        own: the sum over actions of `joint · log likelihoods`.
    """

    likelihoods: Float[Array, "A G"]
    joint: Float[Array, "A G"]
    own: Float[Array, " G"]

    @classmethod
    def of(cls, choices: Distribution, truth: Float[Array, " G"], action: PyTree) -> Self:
        """For an action taken by a goal drawn from `truth`."""
        if isinstance(choices, AbstractCategorical):
            logs = choices.log_probs.T
            joint = (likelihoods := jnp.exp(logs)) * truth[None]
        else:
            logs = log_densities(choices, action).astype(truth.dtype)[None]
            logs -= jax.lax.stop_gradient(jnp.max(logs))
            joint = normalize((likelihoods := jnp.exp(logs)) * truth[None])
        return cls(likelihoods, joint, sum_actions(joint * jnp.where(logs == -jnp.inf, 0, logs)))

    def by_goal(self, belief: Float[Array, " G"]) -> Float[Array, " G"]:
        """Each goal's part of the `information`."""
        return self.own - sum_actions(self.joint * self._log_marginal(belief)[:, None])

    def information(self, belief: Float[Array, " G"]) -> Float[Array, ""]:
        """`E log π(a|s, g) / Σ_g' belief(g') π(a|s, g')`: `I(G;A)` if the belief is true, and else more."""
        return total(self.own) - sum_actions(total(self.joint) * self._log_marginal(belief))

    def after(self, belief: Float[Array, " G"], action: PyTree) -> Float[Array, " G"]:
        """The belief times the likelihood of the action taken."""
        return belief * self.likelihoods[0 if len(self.likelihoods) == 1 else action]

    def _log_marginal(self, belief: Array) -> Float[Array, " A"]:
        return floored_log(total(self.likelihoods * belief[None]))


class Sums(NamedTuple):
    """Sums over decisions, for each goal.

    Attributes:
        weight: the decisions.
        goal: their goal information.
        own: their mean `log π`, or for continuous actions their `log π / p(a|g)`.
        flows: their actions, or for continuous ones a single row of `log π / p(a)`.
    """

    weight: Float[Array, "*groups G"]
    goal: Float[Array, "*groups G"]
    own: Float[Array, "*groups G"]
    flows: Float[Array, "*groups A G"]

    @classmethod
    def of(
        cls, evidence: Evidence, goal: Array, index: Int[Array, ""], move: Move, census: Census | None
    ) -> Self:
        """For one decision, made for the goal at an index."""
        if census is None or census.choices is None:
            return cls(sum_actions(evidence.joint), goal, evidence.own, evidence.joint)
        taken = jax.nn.one_hot(index, len(goal), dtype=goal.dtype)
        own, overall = (
            taken * census.contrast(row, move.action, move.log_prob) for row in (index, len(goal))
        )
        return cls(taken, goal, own, overall[None])


def log_densities(choices: Distribution, action: PyTree) -> Float[Array, " G"]:
    """Of one action under each goal's choice."""
    return jax.vmap(lambda choice: choice.log_prob(action))(choices)


def floored_log(probs: Array) -> Array:
    """The logarithm, which a weight of 0 can cancel."""
    return jnp.log(jnp.maximum(probs, float(jnp.finfo(probs.dtype).tiny) ** 0.9))


def total(values: Float[Array, "*rest G"]) -> Float[Array, "*rest"]:
    """The sum over goals, which a CPU does several times faster as a product."""
    return matmul(values, jnp.ones(values.shape[-1], values.dtype))


def grouped[Tree](readings: Tree, counted: Array) -> Tree:
    """The sums over the counted lanes of each group. A lane's group is its number modulo `GROUPS`."""
    kept = jax.vmap(lambda tree, flag: jax.tree.map(lambda x: jnp.where(flag, x, 0), tree))(readings, counted)
    return jax.tree.map(lambda x: x.reshape(-1, GROUPS, *x.shape[1:]).sum(0), kept)
