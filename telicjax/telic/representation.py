"""Telic state representations: ordered lists of telic states, and which of them something is in."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from telicjax.core.checks import as_float, is_traced, require, require_count, require_shape
from telicjax.core.sharding import jit
from telicjax.telic.goals import moments_of
from telicjax.telic.state import TelicState

DEFAULT_STATE = -1
"""The index of the default state, which holds every distribution that is in no listed state."""

MAX_STATES = 100_000


class Representation(eqx.Module):
    """`N` telic states from least to most preferred, plus the default state, index -1, for everything else.

    It stands for the goal's partition of experience distributions (Amir et al., Eq. 1).

    Attributes:
        lower, upper: each state's bounds.
        mask: the slots that hold a state. The others only keep shapes fixed.
        precedence: where states overlap the highest wins; by default, the most preferred.

    Examples:
        >>> bins = tx.Representation.bins(0.25)
        >>> int(bins.index(0.6)), bins.best.lower.tolist()
        (2, [0.75])
    """

    lower: Float[Array, "N K"]
    upper: Float[Array, "N K"]
    mask: Bool[Array, " N"]
    precedence: Int[Array, " N"]

    def __init__(
        self,
        states: Sequence[TelicState] | TelicState,
        *,
        mask: Bool[ArrayLike, " N"] | None = None,
        precedence: Int[ArrayLike, " N"] | None = None,
    ) -> None:
        """From a list of states, or from one whose bounds have a leading axis, as `vmap` returns."""
        if isinstance(states, TelicState):
            self.lower, self.upper = jnp.atleast_2d(states.lower), jnp.atleast_2d(states.upper)
        else:
            require_states(states)
            self.lower = jnp.stack([state.lower for state in states])
            self.upper = jnp.stack([state.upper for state in states])
        size = len(self.lower)
        self.mask = jnp.asarray(np.ones(size, bool) if mask is None else mask, bool)
        self.precedence = jnp.asarray(np.arange(size) if precedence is None else precedence, jnp.int32)
        require_shape("mask", self.mask, (size,))
        require_shape("precedence", self.precedence, (size,))

    @classmethod
    def bins(
        cls, epsilon: ArrayLike, *, low: ArrayLike = 0.0, high: ArrayLike = 1.0, max_states: int | None = None
    ) -> Self:
        """Bins of width `epsilon` of one feature that ranges from `low` to `high`, by default a probability.

        They are laid down from the top, so the best starts at `high - epsilon` and the worst may be narrower.
        The two end bins are open outward, so every value is in a bin. A traced `epsilon` needs `max_states`;
        if that is too few, the bounds are NaN, which solvers report as invalid input.
        """
        for name, value in (("epsilon", epsilon), ("low", low), ("high", high)):
            require_shape(name, value, ())
        valid = require(lambda _, e: (e > 0) & (e < math.inf), epsilon, message="epsilon must be positive")
        message = "low must be finite and below high"
        valid &= require(lambda xp, a, b: xp.isfinite(b - a) & (a < b), low, high, message=message)
        if max_states is None and is_traced((epsilon, low, high)):
            raise ValueError("max_states is needed when epsilon, low or high is traced")
        limit = MAX_STATES if max_states is None else require_count("max_states", max_states)
        message = f"epsilon makes more than {limit:,} bins; raise epsilon or max_states"
        valid &= require(lambda xp, *given: _count(xp, *given) <= limit, epsilon, low, high, message=message)
        size = int(_count(np, epsilon, low, high)) if max_states is None else limit
        lower, upper, mask = _bins(as_float(epsilon), as_float(low), as_float(high), jnp.asarray(valid), size)
        stacked = eqx.tree_at(lambda s: (s.lower, s.upper), TelicState(), (lower[:, None], upper[:, None]))
        return cls(stacked, mask=mask)

    def __len__(self) -> int:
        return self.lower.shape[-2]

    @property
    def n_states(self) -> Int[Array, ""]:
        """How many slots hold a state."""
        return self.mask.sum(-1)

    @property
    def states(self) -> list[TelicState]:
        """The states as a list, without the empty slots; the mask must be concrete."""
        return [self.state(index) for index in np.flatnonzero(self.mask)]

    @property
    def best(self) -> TelicState:
        """The most preferred state."""
        return self.state(len(self) - 1 - jnp.argmax(self.mask[::-1]))

    def state(self, index: Int[ArrayLike, ""]) -> TelicState:
        """The state in a slot. The default state is no set of bounds, so a traced -1 gives NaN ones."""
        message = f"index must be from 0 to {len(self) - 1}"
        listed = require(lambda _, i: (i >= 0) & (i < len(self)), index, message=message)
        return TelicState(*(jnp.where(listed, bound[index], jnp.nan) for bound in (self.lower, self.upper)))

    def index(self, experiences: PyTree, *, tolerance: ArrayLike = 0.0) -> Int[Array, "*batch"]:
        """The state of a policy's experiences, or of expected features `[*batch, K]`; -1 is the default.

        Bounds are widened by `tolerance`.
        """
        return _index(self, moments_of(experiences, self.lower.shape[-1]), as_float(tolerance))

    def index_of_episodes(
        self, features: Float[ArrayLike, "E *T K"], *, tolerance: ArrayLike = 0.0
    ) -> Int[Array, ""]:
        """The state of the empirical distribution (Amir et al., Eq. 6), from features by episode or step."""
        size = self.lower.shape[-1]
        require_shape("features", features, ("E", size), ("E", "T", size), *([("E",)] * (size == 1)))
        if not np.shape(features)[0]:
            raise ValueError("features holds no episode")
        features = as_float(features)
        return self.index(features.reshape(-1, size).sum(0) / len(features), tolerance=tolerance)

    def index_of_history(
        self, features: Float[ArrayLike, "*E T K"], *, tolerance: ArrayLike = 0.0
    ) -> Int[Array, "*E T"]:
        """The state of the features summed up to each step (Amir et al., Eq. 19), given each step's own."""
        size = self.lower.shape[-1]
        require_shape("features", features, ("T", size), ("E", "T", size), *([("T",)] * (size == 1)))
        features = as_float(features)
        totals = jnp.cumsum(features if features.ndim > 1 else features[:, None], axis=-2)
        return self.index(totals, tolerance=tolerance)


def require_states(states: Sequence[TelicState]) -> None:
    """Raise unless these are one or more telic states over the same features."""
    if not (isinstance(states, Sequence) and states and all(isinstance(s, TelicState) for s in states)):
        raise ValueError("states must be a list of one or more TelicState")
    if len({state.lower.shape for state in states}) > 1:
        raise ValueError("states must all bound the same number of features")


def _count(xp: ModuleType, epsilon: ArrayLike, low: ArrayLike, high: ArrayLike) -> Array:
    # The slack keeps 1 / 0.1, rounded up in float32, from making an eleventh bin.
    return xp.maximum(xp.ceil(xp.subtract(high, low) / epsilon * (1 - 1e-6)), 1)


@jit
def _bins(epsilon: Array, low: Array, high: Array, valid: Array, size: int) -> tuple[Array, Array, Array]:
    count = jnp.where(valid, _count(jnp, epsilon, low, high), size)
    slots = jnp.arange(size)
    above = jnp.maximum(count - 1 - slots, 0).astype(epsilon.dtype)
    lower = jnp.where(above == count - 1, -jnp.inf, high - (above + 1) * epsilon)
    upper = jnp.where(above == 0, jnp.inf, high - above * epsilon)
    return jnp.where(valid, lower, jnp.nan), jnp.where(valid, upper, jnp.nan), slots < count


@jit
def _index(representation: Representation, moments: Array, tolerance: Array) -> Array:
    def one(point: Array) -> Array:
        # A value that is on an edge but for rounding, as 0.7 is with bins of 0.1, counts as on it.
        slack = (tolerance + 4 * jnp.finfo(point.dtype).eps * jnp.abs(point))[None]
        within = (point[None] >= representation.lower - slack) & (point[None] <= representation.upper + slack)
        inside = representation.mask & within.all(1)
        rank = jnp.where(inside, representation.precedence, jnp.iinfo(jnp.int32).min)
        return jnp.where(inside.any(), jnp.argmax(rank), DEFAULT_STATE).astype(jnp.int32)

    return jnp.vectorize(one, signature="(k)->()")(moments)
