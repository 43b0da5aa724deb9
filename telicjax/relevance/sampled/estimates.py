"""Means with standard errors, and the marks of those that only bound what they stand for."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from telicjax.core.logspace import safe_divide
from telicjax.core.printing import describe
from telicjax.core.status import AbstractResult, Status
from telicjax.relevance.sampled.setting import Faults

OVER, UNDER = 1, 2
"""The ways in which an estimate can be off on average, as bits."""
EITHER = OVER | UNDER

_KINDS = "estimate", "upper bound", "lower bound", "approximation"


class AbstractEstimates(AbstractResult):
    """A result whose field `NAME` has the standard error `NAME_error`, if it is among the `biases`."""

    biases: dict[str, Int[Array, ""]] = eqx.field(repr=False, kw_only=True)

    @property
    def kinds(self) -> dict[str, str]:
        """What each is: an "estimate", an "upper bound", a "lower bound", or else an "approximation"."""
        return {name: _KINDS[np.bitwise_or.reduce(np.ravel(bias))] for name, bias in self.biases.items()}

    def _lines(self) -> list[str]:
        """Single numbers stand with their errors, and bounds are named."""
        lines = super()._lines()
        if not np.any(self.converged):
            return lines
        if not np.ndim(self.status):
            shown, alone = self._shown(), []
            for name in self.biases:
                error = shown.pop(f"{name}_error", None)
                if name in shown and not np.ndim(error):
                    alone.append(f"{name} = {float(shown.pop(name)):.4g} ± {float(error):.2g}")  # pyright: ignore[reportArgumentType]
            rest = {name: x for name, x in shown.items() if name not in ("status", "residual", "steps")}
            lines[1:] = [*alone, *describe(rest, np.array(True))]
        named = {kind: [name for name, its in self.kinds.items() if its == kind] for kind in _KINDS[1:]}
        return [
            *lines,
            *(
                f"only an {kind}: {', '.join(names)}".replace("an l", "a l")
                for kind, names in named.items()
                if names
            ),
        ]


def bias_of(*, over: ArrayLike = False, under: ArrayLike = False) -> Int[Array, ""]:
    """The bits."""
    return (OVER * jnp.asarray(over) + UNDER * jnp.asarray(under)).astype(jnp.int32)


def ratio(sums: Float[Array, "groups ..."], counts: Float[Array, "groups ..."]) -> tuple[Array, Array]:
    """The sum for each one counted, and its standard error from the spread of independent groups."""
    mean, groups = safe_divide(sums.sum(0), counts.sum(0)), len(sums)
    squares = jnp.sum(jax.lax.stop_gradient(sums - mean[None] * counts) ** 2, 0) * (groups / (groups - 1))
    return mean, safe_divide(jnp.sqrt(squares), jax.lax.stop_gradient(counts).sum(0))


def drawn_error(parts: Float[Array, "*rest G"]) -> Float[Array, "*rest"]:
    """What drawing the goals adds to the error of a sum with one part for each."""
    return jnp.sqrt(parts.shape[-1] * jax.lax.stop_gradient(parts).var(-1))


def combined(*errors: ArrayLike) -> Array:
    """Independent errors as one, which has no derivative."""
    return jnp.sqrt(jax.lax.stop_gradient(sum(jnp.square(error) for error in errors)))


def rounding(value: Array) -> Array:
    """An allowance for it, in an information that is a long sum of differences."""
    return 256 * jnp.finfo(value.dtype).eps * (1 + jnp.abs(value))


def status_of(faults: Faults, valid: ArrayLike = True) -> Int[Array, ""]:
    """Sampling has no other way to fail."""
    return jnp.where(faults.any() | ~jnp.asarray(valid), Status.INVALID_INPUT, Status.CONVERGED).astype(
        jnp.int32
    )


def unless_invalid(status: Array, numbers: Any) -> Any:
    """The numbers, or NaN."""
    return jax.tree.map(lambda x: jnp.where(status == Status.INVALID_INPUT, jnp.nan, x), numbers)
