"""Neural policies. They hold only floating-point arrays, so plain `jax.jit` and `jax.grad` take them."""

import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from telicjax.core.checks import require_count
from telicjax.numerics.linear.dense import matmul
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import Categorical, Normal

# A small last layer makes a new policy nearly uniform, or nearly a standard normal.
_OUTPUT_GAIN = 0.01


class MLPPolicy(AbstractPolicy):
    """A network of `depth` tanh layers, from the observation to `n_actions` logits.

    With `gaussian=True` it gives the mean and scale of a continuous action with `n_actions` components.
    `inputs` is the observation's size, where an integer observation stands for a one-hot vector of that size;
    for an observation in several parts, such as `(context, state)`, give one size per part. `encode` is a
    fixed function applied to the observation first, such as from a state to its coordinates.

    Examples:
        >>> print(tx.MLPPolicy(157, 2, key=jax.random.key(0))(3).probs.round(1))  # nearly uniform at first
        [0.5 0.5]
    """

    layers: tuple["Layer", ...]
    gaussian: bool = eqx.field(static=True)
    encode: Callable[[PyTree], PyTree] | None = eqx.field(static=True)

    def __init__(
        self,
        inputs: int | Sequence[int],
        n_actions: int,
        *,
        key: PRNGKeyArray,
        width: int = 32,
        depth: int = 2,
        gaussian: bool = False,
        encode: Callable[[PyTree], PyTree] | None = None,
    ) -> None:
        sizes = [inputs, *[require_count("width", width)] * require_count("depth", depth, 0)]
        *keys, last = jax.random.split(key, len(sizes))
        hidden = (Layer(size, width, key) for size, key in zip(sizes[:-1], keys, strict=True))
        self.layers = (*hidden, _output_layer(sizes[-1], n_actions, gaussian, last))
        self.gaussian, self.encode = gaussian, encode

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Categorical | Normal:
        value = observation if self.encode is None else self.encode(observation)
        for layer in self.layers[:-1]:
            value = jnp.tanh(layer(value))
        return _distribution(self.layers[-1](value), self.gaussian)


class RecurrentPolicy(AbstractPolicy):
    """A gated recurrent network of `width` units, which remembers past observations and actions.

    The other arguments are those of `MLPPolicy`.

    Examples:
        >>> policy = tx.RecurrentPolicy(157, 2, key=jax.random.key(0))
        >>> print(policy(3, policy.start(3)).probs.round(1))
        [0.5 0.5]
    """

    seen: "Layer"
    done: "Layer"
    recalled: "Layer"
    output: "Layer"
    gaussian: bool = eqx.field(static=True)
    encode: Callable[[PyTree], PyTree] | None = eqx.field(static=True)

    def __init__(
        self,
        inputs: int | Sequence[int],
        n_actions: int,
        *,
        key: PRNGKeyArray,
        width: int = 32,
        gaussian: bool = False,
        encode: Callable[[PyTree], PyTree] | None = None,
    ) -> None:
        keys = jax.random.split(key, 4)
        self.output = _output_layer(require_count("width", width), n_actions, gaussian, keys[0])
        self.seen, self.done, self.recalled = (
            Layer(size, 3 * width, key)
            for size, key in zip((inputs, n_actions, width), keys[1:], strict=True)
        )
        self.gaussian, self.encode = gaussian, encode

    def __call__(self, observation: PyTree, memory: PyTree = None) -> Categorical | Normal:
        return _distribution(
            self.output(self.start(observation) if memory is None else memory), self.gaussian
        )

    def start(self, observation: PyTree) -> Float[Array, " width"]:
        return self._remember(jnp.zeros_like(self.output.weights[0][:, 0]), observation, 0.0)

    def update(self, memory: PyTree, observation: PyTree, action: Array, next_observation: PyTree) -> PyTree:
        return self._remember(memory, next_observation, self.done(action))

    def _remember(self, memory: Array, observation: PyTree, acted: Array | float) -> Array:
        seen = self.seen(observation if self.encode is None else self.encode(observation))
        new, old = jnp.split(seen + acted, 3), jnp.split(self.recalled(memory), 3)
        reset, keep = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
        return keep * memory + (1 - keep) * jnp.tanh(new[2] + reset * old[2])


class Layer(eqx.Module):
    """An affine map of several parts. An integer part stands for its one-hot vector, and costs one row.

    `equinox.nn.Linear` would multiply in TF32 on a GPU, too coarsely for importance weights.
    """

    weights: tuple[Float[Array, "inputs outputs"], ...]
    bias: Float[Array, " outputs"]

    def __init__(
        self, inputs: int | Sequence[int], outputs: int, key: PRNGKeyArray, gain: float = 1.0
    ) -> None:
        sizes = [require_count("inputs", n) for n in (inputs if isinstance(inputs, Sequence) else [inputs])]
        self.weights = tuple(
            jax.random.normal(jax.random.fold_in(key, part), (size, outputs)) * (gain / math.sqrt(size))
            for part, size in enumerate(sizes)
        )
        self.bias = jnp.zeros(outputs)

    def with_rows(self, indexed: Sequence[bool], spread: float) -> "Layer":
        """A new layer, with entries of this standard deviation in the rows of the parts that are indices."""
        pairs = zip(self.weights, indexed, strict=True)
        weights = tuple(part * (spread * math.sqrt(len(part))) if index else part for part, index in pairs)
        return eqx.tree_at(lambda layer: layer.weights, self, weights)

    def __call__(self, value: PyTree) -> Float[Array, " outputs"]:
        parts, total = [jnp.asarray(part) for part in jax.tree.leaves(value)], self.bias
        found = f"the observation has parts of shapes {[part.shape for part in parts]}"
        message = f"inputs gives the sizes {[len(weights) for weights in self.weights]}, but {found}"
        if len(parts) != len(self.weights):
            raise ValueError(message)
        for part, weights in zip(parts, self.weights, strict=True):
            if part.ndim == 0 and part.dtype.kind in "iu":
                total += weights.at[part].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
            elif part.size == len(weights):
                total += matmul(part.reshape(-1).astype(weights.dtype), weights)
            else:
                raise ValueError(message)
        return total


def _output_layer(inputs: int | Sequence[int], n_actions: int, gaussian: bool, key: PRNGKeyArray) -> Layer:
    return Layer(inputs, require_count("n_actions", n_actions) * (2 if gaussian else 1), key, _OUTPUT_GAIN)


def _distribution(output: Array, gaussian: bool) -> Categorical | Normal:
    return Normal(*jnp.split(output, 2)) if gaussian else Categorical.from_logits(output)
