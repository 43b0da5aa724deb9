"""Policies and goals as parameters to optimize, in forms that do not recompile for new values."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from telicjax.core.checks import as_setting


def as_parameters(tree: PyTree, name: str = "policy") -> PyTree:
    """The tree with Python floats as arrays. Those inside a module are its settings, and stay."""
    tree = jax.tree.map(
        lambda leaf: as_setting(leaf) if isinstance(leaf, float) else leaf,
        tree,
        is_leaf=lambda node: isinstance(node, eqx.Module),
    )
    if not any(eqx.is_inexact_array(leaf) and leaf.size for leaf in jax.tree.leaves(tree)):
        hint = "; arrays that a function closes over are not its own, so hold them in an equinox module"
        raise ValueError(f"{name} holds no floating-point array to optimize{hint * callable(tree)}")
    return strongly_typed(tree)


def strongly_typed(tree: PyTree) -> PyTree:
    """A weakly typed array would compile apart from the same values once they have been through a solver."""
    return jax.tree.map(
        lambda leaf: as_setting(leaf, leaf.dtype) if getattr(leaf, "weak_type", False) else leaf, tree
    )


def flatten(tree: PyTree) -> tuple[Float[Array, " N"], Callable[[Array], PyTree]]:
    """A tree's floating-point arrays as one vector, and the way back."""
    parameters, rest = eqx.partition(tree, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(parameters)
    return flat, lambda x: eqx.combine(unravel(x.astype(flat.dtype)), rest)


def finite(x: Array) -> Array:
    """The array with 0 for what is not finite, such as the logit of an action that is never taken."""
    return jnp.where(jnp.isfinite(x), x, 0)


def rebuild_all(tree: PyTree, vectors: list[np.ndarray]) -> list[PyTree]:
    """The way back from `flatten` for many vectors on the host, with one transfer."""
    parameters, rest = eqx.partition(tree, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(parameters)
    ends = np.cumsum([leaf.size for leaf in leaves])
    rows = [
        [x[end - a.size : end].reshape(a.shape).astype(a.dtype) for a, end in zip(leaves, ends, strict=True)]
        for x in vectors
    ]
    return [eqx.combine(structure.unflatten(row), rest) for row in jax.device_put(rows)]
