"""Gathers and short sums in the forms that XLA compiles to tight loops."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

UNROLLED = 16
"""Sums of up to this many arrays are written out."""


def gather(values: Array, index: ArrayLike) -> Array:
    """`values[index]` for indices known to be in range."""
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def entry(table: Array, index: Int[ArrayLike, "..."]) -> Array:
    """The table at a flat index, which is several times faster than one index per axis."""
    return table.reshape(-1).at[index].get(mode="clip", wrap_negative_indices=False)


def fold(combine: Any, rows: Array) -> Array:
    """The sum or maximum over the first axis. Written out, a short one fuses with its neighbours."""
    if len(rows) <= UNROLLED:
        return functools.reduce(combine, (rows[j] for j in range(len(rows))))
    return {jnp.add: jnp.sum, jnp.maximum: jnp.max}[combine](rows, 0)


def rows_of(*stacks: Array) -> list[tuple[Array, ...]] | tuple[Array, ...]:
    """The stacks as `total_of` takes them: row by row if they are short, so that each loop is a plain one."""
    return stacks if len(stacks[0]) > UNROLLED else list(zip(*stacks, strict=True))


def total_of(term: Callable[..., Any], rows: list[tuple[Array, ...]] | tuple[Array, ...]) -> Any:
    """The sum of `term`, a tree of arrays, over `rows_of` some stacks."""
    if isinstance(rows, tuple):
        return jax.tree.map(lambda terms: terms.sum(0), term(*rows))
    return jax.tree.map(lambda *terms: functools.reduce(jnp.add, terms), *(term(*row) for row in rows))
