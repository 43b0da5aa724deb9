"""Experiences with a closed form at any horizon: pulls of a bandit, and the end of a Gaussian walk."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.checks import Valid, as_float, require_distribution, require_shape
from telicjax.core.information import Cumulants, kl
from telicjax.core.logspace import log_normalize, logsumexp, normalize, safe_log
from telicjax.numerics.linear.dense import matmul
from telicjax.policies.gaussian import GaussianPolicy
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.experiences.base import AbstractExperiences, AbstractTilted, Standard, require_untilted
from telicjax.telic.experiences.causal import CausalExperiences
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.worlds.bandit import Bandit
from telicjax.worlds.gaussian_walk import GaussianWalk, gaussian_log_density, gaussian_log_mass


class BanditExperiences(AbstractTilted):
    """Independent pulls with fixed odds of each arm (Amir et al., Eq. 13). The feature is the number of wins.

    Attributes:
        pull: one pull, as the outcomes (arm 0, loss), (arm 0, win), (arm 1, loss) and so on.

    Examples:
        >>> print(tx.BanditExperiences([0.5, 0.5], tx.Bandit([0.75, 0.25], horizon=10)).moments.round(3))
        [5.]
    """

    pull: FiniteExperiences
    bandit: Bandit
    tilt: Float[Array, " 1"] | None
    _absent: Float[Array, " 2*A"] = eqx.field(repr=False)
    _default: Float[Array, " A"] = eqx.field(repr=False)
    horizon: int = eqx.field(static=True)

    def __init__(self, choice_probs: Float[ArrayLike, " A"], bandit: Bandit) -> None:
        choice_probs = as_float(choice_probs)
        require_shape("choice_probs", choice_probs, bandit.win_probs.shape)
        valid = require_distribution("choice_probs", choice_probs) & bandit.valid()
        probs = (normalize(choice_probs)[:, None] * bandit.outcome_probs).reshape(-1)
        log_probs, self._absent = safe_log(probs), jnp.where(probs == 0, probs, 0)
        wins = np.tile(np.array([0, 1], log_probs.dtype), len(choice_probs))
        self.pull = FiniteExperiences(jnp.where(valid, log_probs, jnp.nan), wins)
        self.bandit, self.horizon, self.tilt, self._default = bandit, bandit.horizon, None, choice_probs

    @property
    def n_features(self) -> int:
        return 1

    @property
    def choice_probs(self) -> Float[Array, " A"]:
        """Each arm's expected share of pulls. Those of a projection are one iteration of Eq. 18."""
        return self.pull.probs.reshape(-1, 2).sum(1)

    def log_partition(self, multipliers: Float[Array, " 1"]) -> Float[Array, ""]:
        return self.horizon * _WithZeros(self.pull, self._absent).log_partition(as_float(multipliers))

    def divergence(self, other: "BanditExperiences") -> Float[Array, ""]:
        if not isinstance(other, BanditExperiences) or other.horizon != self.horizon:
            raise ValueError("other must be BanditExperiences with the same horizon")
        return self.horizon * self.pull.divergence(other.pull)

    def tilted(self, multipliers: Float[Array, " 1"]) -> "BanditExperiences":
        multipliers = as_float(multipliers)
        growth = _capped(matmul(self.pull.features, multipliers) - self.pull.log_partition(multipliers))
        parts = self.pull.tilted(multipliers), self._absent * jnp.exp(growth)
        return eqx.tree_at(lambda e: (e.pull, e._absent), super().tilted(multipliers), parts)

    def causal(self) -> CausalExperiences:
        require_untilted(self)
        policy = TabularPolicy.from_probs(jnp.stack([self._default] * 2))
        wins = jnp.arange(2, dtype=self.pull.features.dtype)[:, None]
        return CausalExperiences(policy, self.bandit.environment, wins, self.horizon, True)

    def policy_divergence(self) -> Float[Array, ""]:
        return self.horizon * kl(self.choice_probs, self._default)

    def cumulants(self, multipliers: Float[Array, " 1"]) -> Cumulants:
        return Cumulants(*(self.horizon * value for value in self.pull.cumulants(multipliers)))

    def standardized(self) -> Standard:
        return Standard(self, max_distance=self.horizon * self.pull.standardized().max_distance, counts=True)

    def valid(self) -> Valid:
        return self.pull.valid()


class WalkExperiences(AbstractExperiences):
    """The paths of a Gaussian walk (Amir et al., Eq. 24). Each feature is ending in one of its regions.

    `divergence` is over whole paths, and so is `horizon` times that of one step.

    Examples:
        >>> walk = tx.GaussianWalk([[0.0, np.inf]], horizon=30)
        >>> print(tx.WalkExperiences(tx.GaussianPolicy(), walk).moments.round(4))
        [0.5]
    """

    policy: GaussianPolicy
    walk: GaussianWalk

    def __init__(self, policy: GaussianPolicy, walk: GaussianWalk) -> None:
        if not isinstance(policy, GaussianPolicy):
            raise TypeError(f"policy must be a GaussianPolicy, not {type(policy).__name__}")
        require_shape("policy.mean", policy.mean, ())
        self.policy, self.walk = policy, walk

    @property
    def n_features(self) -> int:
        return self.walk.regions.shape[-2]

    @property
    def horizon(self) -> int:
        """The number of steps."""
        return self.walk.horizon

    @property
    def log_probs(self) -> Float[Array, " K"]:
        """The log-probability of ending in each region, however small."""
        return gaussian_log_mass(*self.walk.regions.T, *self._end())

    def log_partition(self, multipliers: Float[Array, " K"]) -> Float[Array, ""]:
        return self.standardized().experiences.log_partition(as_float(multipliers))

    def divergence(self, other: "WalkExperiences") -> Float[Array, ""]:
        if not isinstance(other, WalkExperiences) or other.horizon != self.horizon:
            raise ValueError("other must be WalkExperiences with the same horizon")
        return self.horizon * self.policy.divergence(other.policy)

    def standardized(self) -> Standard:
        low, high, inside = self.walk.cells
        mean, scale = self._end()
        touching = (low == high) & jnp.isfinite(low)
        low_end, high_end = jnp.where(touching, low, 0), jnp.where(touching, high, 0)
        slivers = (high_end - low_end) / scale * jnp.exp(gaussian_log_density((low_end - mean) / scale))
        cells = FiniteExperiences(log_normalize(gaussian_log_mass(low, high, mean, scale)), inside)
        return Standard(
            _WithZeros(cells, slivers), max_distance=cells.standardized().max_distance, counts=True
        )

    def valid(self) -> Valid:
        return self.policy.valid() & self.walk.valid()

    def _end(self) -> tuple[Array, Array]:
        return self.horizon * self.policy.mean, math.sqrt(self.horizon) * self.policy.scale


class _WithZeros(AbstractExperiences):
    """A list whose probabilities of 0 keep their derivative, which no logarithm can, in `slivers`."""

    cells: FiniteExperiences
    slivers: Float[Array, " C"]

    def log_partition(self, multipliers: Float[Array, " K"]) -> Float[Array, ""]:
        tilts = matmul(self.cells.features, multipliers)
        total = logsumexp(self.cells.log_probs + tilts)
        return total + jnp.log1p(jnp.sum(self.slivers * jnp.expm1(_capped(tilts - total))))

    def cumulants(self, multipliers: Float[Array, " K"]) -> Cumulants:
        return self.cells.cumulants(multipliers)

    def divergence(self, other: "_WithZeros") -> Float[Array, ""]:
        return self.cells.divergence(other.cells)


def _capped(exponents: Array) -> Array:
    """Small enough that 0 times their exponential is still 0."""
    return jnp.minimum(exponents, math.log(jnp.finfo(exponents.dtype).max) / 2)
