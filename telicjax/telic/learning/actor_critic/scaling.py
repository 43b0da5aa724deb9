"""Running statistics of observations, by which the critic's inputs and the policy's steps are normalized."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.loop import choose
from telicjax.policies.acting import AbstractConditionedPolicy
from telicjax.policies.networks import Layer, MLPPolicy, RecurrentPolicy
from telicjax.policies.tabular import TabularPolicy

# Learning rates are for layers this wide, and fall with the square root of a greater width.
_WIDTH = 32
# A logit or a mean must move by whole units, where a network's many weights share the work.
_TABLE_SPEED = 10
_RANGE_SHARE = 0.2


class Moments(NamedTuple):
    """The mean, variance and range of each column of all the rows seen."""

    seen: Float[Array, ""]
    mean: Float[Array, " D"]
    variance: Float[Array, " D"]
    low: Float[Array, " D"]
    high: Float[Array, " D"]

    @classmethod
    def none(cls, size: int, dtype: jnp.dtype) -> "Moments":
        """Before the first row."""
        zeros = jnp.zeros(size, dtype)
        return cls(jnp.zeros((), dtype), zeros, zeros, zeros + jnp.inf, zeros - jnp.inf)

    def including(self, rows: Float[Array, "N D"]) -> "Moments":
        """With these rows too."""
        share, mean = len(rows) / (self.seen + len(rows)), rows.mean(0)
        change, variance = mean - self.mean, jnp.mean((rows - mean[None]) ** 2, 0)
        variance = (1 - share) * (self.variance + share * change**2) + share * variance
        ends = jnp.minimum(self.low, rows.min(0)), jnp.maximum(self.high, rows.max(0))
        return Moments(self.seen + len(rows), self.mean + share * change, variance, *ends)

    @property
    def scale(self) -> Float[Array, " D"]:
        """The standard deviation, but at least a share of the range: a rarely lit pixel is not magnified."""
        scale = jnp.maximum(jnp.sqrt(self.variance), _RANGE_SHARE * (self.high - self.low))
        return jnp.where(self.high > self.low, scale, jnp.maximum(jnp.abs(self.mean), 1))


def is_index(part: Array, batch_axes: int = 0) -> bool:
    """Whether a part of an observation stands for a one-hot vector, as it does for a network."""
    return part.ndim == batch_axes and part.dtype.kind in "iu"


def split(tree: PyTree, dtype: jnp.dtype) -> tuple[Float[Array, " D"], list[Int[Array, ""]]]:
    """One observation's numbers in one vector, and its indices."""
    parts = jax.tree.leaves(tree)
    numbers = [part.reshape(-1).astype(dtype) for part in parts if not is_index(part)]
    return jnp.concatenate([jnp.zeros(0, dtype), *numbers]), list(filter(is_index, parts))


def first_layer(policy: PyTree) -> Layer | None:
    """The layer of one of our networks that takes the observation as it is."""
    if isinstance(policy, AbstractConditionedPolicy):
        return first_layer(policy.policy)
    if not isinstance(policy, MLPPolicy | RecurrentPolicy) or policy.encode is not None:
        return None
    return policy.layers[0] if isinstance(policy, MLPPolicy) else policy.seen


class Standard(NamedTuple):
    """The mean and scale of each of an observation's parts, or `None` for an index."""

    parts: list[tuple[Array, Array] | None]

    @classmethod
    def of(cls, observation: PyTree, mean: Array, scale: Array) -> "Standard":
        """From vectors that begin as `split` lays out this observation."""
        parts, start = [], 0
        for part in jax.tree.leaves(observation):
            end = start + (0 if is_index(part) else part.size)
            parts.append(None if is_index(part) else (mean[start:end], scale[start:end]))
            start = end
        return cls(parts)

    def folded(self, tree: PyTree, shrink: bool = False) -> PyTree:
        """Weights for normalized observations, as those that do the same to raw ones.

        A change of weights may `shrink` with the number of inputs.
        """
        if (layer := first_layer(tree)) is None:
            return tree
        weights, bias = list(layer.weights), layer.bias
        for i, (mean, scale) in self._placed(layer):
            weights[i] = weights[i] / scale[:, None] * (min(1, _WIDTH / len(mean)) ** 0.5 if shrink else 1)
            bias = bias - matmul(mean, weights[i])
        return _with_first(tree, weights, bias)

    def adopted(self, tree: PyTree) -> PyTree:
        """A network that has never learned has no biases, and weights drawn for inputs of unit size."""
        layer = first_layer(tree)
        return tree if layer is None else choose(layer.bias.any(), tree, self.folded(tree))

    def pulled_back(self, gradient: PyTree) -> PyTree:
        """A gradient in the weights for raw observations, as that in the weights for normalized ones."""
        if (layer := first_layer(gradient)) is None:
            return gradient
        weights = list(layer.weights)
        for i, (mean, scale) in self._placed(layer):
            weights[i] = (weights[i] - jnp.outer(mean, layer.bias)) / scale[:, None]
        return _with_first(gradient, weights, layer.bias)

    def _placed(self, layer: Layer) -> list[tuple[int, tuple[Array, Array]]]:
        # A context, if there is one, comes before the observation.
        places = enumerate(self.parts, len(layer.weights) - len(self.parts))
        return [(i, optax.tree.cast(part, layer.bias.dtype)) for i, part in places if part is not None]  # pyright: ignore[reportReturnType]


def _with_first(tree: PyTree, weights: list[Array], bias: Array) -> PyTree:
    return eqx.tree_at(lambda t: (first_layer(t).weights, first_layer(t).bias), tree, (tuple(weights), bias))  # pyright: ignore[reportOptionalMemberAccess]


class Adam(NamedTuple):
    """Adam as if observations were normalized, though the policy goes on taking raw ones."""

    rate: ArrayLike
    standard: Standard = Standard([])

    def init(self, parameters: PyTree) -> PyTree:
        """The first memory."""
        return optax.scale_by_adam().init(parameters)

    def step(self, parameters: PyTree, memory: PyTree, _: Array, gradient: PyTree, __: object) -> tuple:
        """As `Optimizer.step`."""
        changes, memory = optax.scale_by_adam().update(self.standard.pulled_back(gradient), memory)
        rate = self.rate * (_TABLE_SPEED if _is_table(parameters) else 1)

        def scaled(change: Array) -> Array:
            width = min(change.shape) if change.ndim > 1 else 1
            return (-rate * min(1, _WIDTH / max(width, 1)) ** 0.5 * change).astype(change.dtype)

        changes = self.standard.folded(jax.tree.map(scaled, changes), shrink=True)
        return optax.apply_updates(parameters, changes), memory


def _is_table(policy: PyTree) -> bool:
    if isinstance(policy, AbstractConditionedPolicy):
        return _is_table(policy.policy)
    leaves = jax.tree.leaves(policy)
    return isinstance(policy, TabularPolicy) or len(leaves) == 1 or all(leaf.ndim < 2 for leaf in leaves)
