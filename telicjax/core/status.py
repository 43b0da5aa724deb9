"""How a solve ended. Failure is data, so that one lane of a batch cannot stop the others."""

import enum
import functools

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int


class Status(enum.IntEnum):
    """The codes found in a result's `status`, from the best outcome to the worst."""

    CONVERGED = 0
    STEP_LIMIT = 1
    NO_PROGRESS = 2
    INFEASIBLE = 3
    TOO_FEW_SAMPLES = 4
    INVALID_INPUT = 5


RUNNING = -1
"""What a step reports while its loop should go on. No result holds it."""


class AbstractResult(eqx.Module):
    """What every solver reports, per lane under `vmap`.

    Attributes:
        status: a `Status` code.
        residual: the quantity that the solver compared with its tolerance.
        steps: the steps taken.
    """

    status: Int[Array, ""]
    residual: Float[Array, ""]
    steps: Int[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the residual met the tolerance."""
        return self.status == Status.CONVERGED


def verdict(
    converged: ArrayLike, *, infeasible: ArrayLike = False, stalled: ArrayLike = False
) -> Int[Array, ""]:
    """The status that a step reports: the first of its arguments to hold, else `RUNNING`."""
    status = jnp.where(stalled, Status.NO_PROGRESS, RUNNING)
    status = jnp.where(infeasible, Status.INFEASIBLE, status)
    return jnp.where(converged, Status.CONVERGED, status).astype(jnp.int32)


def worst(*statuses: ArrayLike) -> Int[Array, ""]:
    """The worst code in any of the arrays, which is how an inner failure reaches an outer result."""
    return functools.reduce(jnp.maximum, (jnp.max(jnp.asarray(status, jnp.int32)) for status in statuses))


def bare(value: Float[Array, "..."], status: Int[Array, ""]) -> Float[Array, "..."]:
    """A value that travels without its status: `+inf` when infeasible and NaN when unsolved."""
    failure = jnp.where(status == Status.INFEASIBLE, jnp.inf, jnp.nan).astype(value.dtype)
    # Adding, unlike selecting, keeps the NaN gradient of an unsolved lane in forward mode too.
    return value + jnp.where(status == Status.CONVERGED, 0, failure)
