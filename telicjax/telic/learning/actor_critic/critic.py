"""A network that predicts what is left of several sums of rewards, and the advantages that it gives."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from telicjax.core.logspace import safe_divide
from telicjax.policies.networks import Layer


class Critic(eqx.Module):
    """`H` values, each predicted in units of its own spread so that the rewards' units do not matter.

    Its inputs are in parts, as for `MLPPolicy`.
    """

    layers: tuple[Layer, ...]
    mean: Float[Array, " H"]
    spread: Float[Array, " H"]

    def __init__(
        self, inputs: Sequence[int], heads: int, width: int, key: PRNGKeyArray, dtype: jnp.dtype
    ) -> None:
        keys = jax.random.split(key, 3)
        layers = (
            Layer(inputs, width, keys[0]),
            Layer(width, width, keys[1]),
            Layer(width, heads, keys[2], 0.0),
        )
        self.layers = jax.tree.map(lambda leaf: leaf.astype(dtype), layers)
        self.mean = self.spread = jnp.zeros(heads, dtype)

    def __call__(self, inputs: PyTree) -> Float[Array, " H"]:
        return self.mean + self.spread * predict(self.layers, inputs)

    def rescaled(self, targets: Float[Array, "N H"], share: ArrayLike) -> "Critic":
        """The same values, in units moved by this share toward those of the targets, as in PopArt."""
        mean = self.mean + share * (targets.mean(0) - self.mean)
        variance = (1 - share) * (self.spread**2 + (mean - self.mean) ** 2)
        spread = jnp.sqrt(variance + share * jnp.mean((targets - mean[None]) ** 2, 0))
        last, ratio = self.layers[-1], safe_divide(self.spread, spread)
        bias = last.bias * ratio + safe_divide(self.mean - mean, spread)
        return eqx.tree_at(
            lambda c: (c.layers[-1].weights[0], c.layers[-1].bias, c.mean, c.spread),
            self,
            (last.weights[0] * ratio[None], bias, mean, spread),
        )


def predict(layers: Sequence[Layer], inputs: PyTree) -> Float[Array, " H"]:
    """A critic's values in its own units."""
    for layer in layers[:-1]:
        inputs = jax.nn.relu(layer(inputs))
    return layers[-1](inputs)


class Credit(NamedTuple):
    """How much better than expected each step went, and the values to fit."""

    advantages: Float[Array, "L N H"]
    targets: Float[Array, "L N H"]


def assign_credit(
    values: Float[Array, "L+1 N H"],
    rewards: Float[Array, "L N H"],
    ended: Bool[Array, "L N"],
    discount: ArrayLike,
    trace: ArrayLike,
) -> Credit:
    """Generalized advantage estimates (Schulman et al.), for each of `H` rewards."""
    onward = jnp.where(ended, 0, discount).astype(values.dtype)[..., None]

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + step[1] * later
        return advantage, advantage

    errors = rewards + onward * values[1:] - values[:-1]
    advantages = jax.lax.scan(back, jnp.zeros_like(values[0]), (errors, onward * trace), reverse=True)[1]
    return Credit(advantages, advantages + values[:-1])
