"""The one line search: whether to take a move, and how far to shorten it if not.

Solvers call it once for each evaluation, so that the lanes of a batch never wait for each other's searches.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

Scalar = Float[Array, ""]


def sufficient(rise: Scalar, slope: Scalar, onward: Scalar, noise: ArrayLike) -> Bool[Array, ""]:
    """Armijo's test of a move that changed the value by `rise`, with `slope` at its start.

    Once the change is within rounding `noise`, the slope at its end, `onward`, decides (Hager and Zhang).
    """
    return (rise <= 1e-4 * slope) | ((rise <= noise) & (onward <= -0.8 * slope))


def shortening(rise: Scalar, slope: Scalar) -> Scalar:
    """The share of a failed move to try next: to the foot of the parabola through what is known."""
    return jnp.clip(jnp.nan_to_num(-slope / (2 * (rise - slope)), nan=0.2), 0.1, 0.5)
