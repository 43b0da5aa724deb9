"""Goals and states that a user lists along a first axis, checked."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from telicjax.core.checks import (
    as_float,
    require,
    require_count,
    require_distribution,
    require_finite,
    require_shape,
)
from telicjax.core.logspace import normalize


def described(tree: PyTree) -> str:
    """The shapes and kinds of a tree's arrays, for a message."""

    def one(leaf: Any) -> str:
        kind = "float" if jnp.issubdtype(leaf.dtype, jnp.inexact) else "integer"
        return f"{kind}s of shape {list(leaf.shape)}" if leaf.shape else f"one {kind}"

    return str(jax.tree.map(one, tree)).replace("'", "")


def no_probs(probs: ArrayLike | None) -> None:
    """Raise if goals from a sampler were given any."""
    if probs is not None:
        raise ValueError("probs goes with listed goals; a sampler draws them with its own probabilities")


def checked_goals(goals: Any, probs: ArrayLike | None) -> tuple[PyTree, Array]:
    """The goals as arrays, and their probabilities."""
    if isinstance(goals, int | np.integer):
        goals = np.arange(require_count("goals", goals), dtype=np.int32)
    message = "goals must be a number of goals, a sampler, or arrays whose first axis lists the goals"
    try:
        # Goals known in advance stay so inside jit, where their range is still needed.
        with jax.ensure_compile_time_eval():
            goals = jax.tree.map(jnp.asarray, goals, is_leaf=lambda node: isinstance(node, list))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{message}, all of one shape") from error
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(goals)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(f"{message}, not {described(goals)}")
    for leaf in jax.tree.leaves(goals):
        require_finite("goals", leaf)
    (count,) = lengths.pop()
    probs = np.full(count, 1 / count) if probs is None else probs
    require_shape("probs", probs, (count,))
    probs = as_float(probs)
    return goals, jnp.where(require_distribution("probs", probs), normalize(probs), jnp.nan)


def checked_states(states: PyTree, example: PyTree, numbered: int | None) -> PyTree:
    """States shaped like the example, of which there are `numbered` many if each is one integer."""
    shapes, structure = jax.tree.flatten(example)
    wanted = f"states must list the simulator's states along a first axis. One is {described(example)}"
    try:
        with jax.ensure_compile_time_eval():
            leaves = [jnp.asarray(leaf) for leaf in structure.flatten_up_to(states)]
    except (TypeError, ValueError) as error:
        raise ValueError(wanted) from error
    count = leaves[0].shape[:1]
    for leaf, shape in zip(leaves, shapes, strict=True):
        rounded = eqx.is_inexact_array(leaf) and not jnp.issubdtype(shape.dtype, jnp.inexact)
        if count in ((), (0,)) or leaf.shape != count + shape.shape or rounded:
            raise ValueError(f"{wanted}, but they are {described(structure.unflatten(leaves))}")
        if eqx.is_inexact_array(leaf):
            require_finite("states", leaf)
        elif numbered and len(leaves) == 1 == leaf.ndim:
            message = f"states must be from 0 to {numbered - 1}"
            require(lambda _, index: (index >= 0) & (index < numbered), leaf, message=message)
    return structure.unflatten(leaves)
