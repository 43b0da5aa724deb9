"""How a solve ended. Failure is data, so that one lane of a batch cannot stop the others."""

import enum
import functools
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from telicjax.core.printing import AbstractSummary, describe


class Status(enum.IntEnum):
    """The codes found in a result's `status`, from the best outcome to the worst.

    Examples:
        >>> print(tx.Status(3).name)
        INFEASIBLE
    """

    CONVERGED = 0
    STEP_LIMIT = 1
    NO_PROGRESS = 2
    INFEASIBLE = 3
    TOO_FEW_SAMPLES = 4
    INVALID_INPUT = 5


RUNNING = -1
"""What a step reports while its loop should go on. No result holds it."""

_ADVICE = {
    Status.STEP_LIMIT: "Raise max_steps, or loosen tolerance.",
    Status.NO_PROGRESS: "Rounding hides further gains. Use float64 (JAX_ENABLE_X64=1), or loosen tolerance.",
    Status.INFEASIBLE: "Nothing meets the bounds. Check them, and their units.",
    Status.TOO_FEW_SAMPLES: "Raise n_samples, or give a proposal under which the state is less rare.",
    Status.INVALID_INPUT: "A traced input is NaN or out of range. Call outside jit and vmap to learn which.",
}


class AbstractResult(AbstractSummary):
    """What every solver reports, per lane under `vmap`.

    It prints its status, then its main numbers if it is solved and what to try if not. A batch prints
    counts by status, and the range of each number over the solved lanes.

    Attributes:
        status: a `Status` code.
        residual: the quantity that the solver compared with its tolerance.
        steps: the steps taken.

    Examples:
        >>> print(tx.AbstractResult(jnp.array(tx.Status.STEP_LIMIT), jnp.array(0.25), jnp.array(10)))
        AbstractResult: STEP_LIMIT after 10 steps, residual 0.25
          Raise max_steps, or loosen tolerance.
    """

    status: Int[Array, ""]
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    _advice: ClassVar[dict[Status, str]] = {}
    """What to try after a failure, where the general advice does not fit this solver."""

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the residual met the tolerance."""
        return self.status == Status.CONVERGED

    def _lines(self) -> list[str]:
        status = np.asarray(self.status)
        counts = {Status(code): count for code, count in zip(*np.unique_counts(status), strict=True)}
        if status.ndim:
            title = ", ".join([f"batch of {status.size:,}", *(f"{n:,} {s.name}" for s, n in counts.items())])
        else:
            title = f"{Status(status).name} after {self.steps} step{'s' * int(self.steps != 1)}"
            title += f", residual {float(self.residual):.2g}" * int(status <= Status.NO_PROGRESS)
        solved = status == Status.CONVERGED
        shown = {name: x for name, x in self._shown().items() if name not in ("status", "residual", "steps")}
        advice = [f"{s.name}: " * bool(status.ndim) + (_ADVICE | self._advice)[s] for s in counts if s]
        return [
            f"{type(self).__name__}: {title}",
            *(describe(shown, solved) if solved.any() else ()),
            *advice,
        ]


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
