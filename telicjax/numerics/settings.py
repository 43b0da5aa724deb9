"""The one bundle of a solver's settings."""

import dataclasses
import math
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.core.checks import Valid, as_setting, require_shape, require_within
from telicjax.numerics.implicit import OnFailure


class Settings(eqx.Module):
    """When a solver stops, whether it starts, and what a failure's derivative is. No number recompiles.

    Attributes:
        tolerance: on the solver's residual, or `None` for its own default.
        valid: whether every check of traced input has passed.
    """

    tolerance: Float[Array, ""] | None
    max_steps: Int[Array, ""]
    valid: Bool[Array, ""]
    on_failure: OnFailure = eqx.field(static=True, default="nan")

    @classmethod
    def of(
        cls,
        tolerance: ArrayLike | None,
        max_steps: ArrayLike,
        on_failure: OnFailure = "nan",
        *,
        valid: Valid = True,
        largest: float = math.inf,
    ) -> Self:
        """From a user's arguments, checked. `largest` bounds a tolerance that is a share."""
        if tolerance is not None:
            require_shape("tolerance", tolerance, ())
            valid &= require_within("tolerance", tolerance, 0, largest)
            tolerance = as_setting(tolerance)
        valid &= require_within("max_steps", max_steps, 0, 2**31 - 1)
        return cls(tolerance, as_setting(max_steps, np.int32), as_setting(valid, bool), on_failure)  # pyright: ignore[reportArgumentType]

    def tolerance_in(self, dtype: DTypeLike, float32: float, float64: float) -> Float[Array, ""]:
        """The tolerance in the solver's precision, given its default for each."""
        default = float64 if jnp.finfo(dtype).bits == 64 else float32
        return jnp.asarray(default if self.tolerance is None else self.tolerance, dtype)

    def only_if(self, valid: Valid) -> Self:
        """The same, for a solve that takes no step unless this holds too."""
        return dataclasses.replace(self, valid=self.valid & valid)
