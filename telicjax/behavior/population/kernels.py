"""One draw, from two of NumPyro's kernels: jumps of each subject alone, and then NUTS on everything."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from telicjax.behavior.population.coordinates import Coordinates, Position
from telicjax.behavior.population.density import Hierarchy, Likelihood, Subjects

RUN = 50
"""Draws come in runs of this many, so that one compilation serves the warm-up and any number of draws."""
SETTLING = 3
"""The runs over which a step size is adapted."""
# Early trajectories are long only because the coordinates are still poor.
_TREE_DEPTHS = (6, 10)
_JUMPS = 8


class Target(NamedTuple):
    """The posterior in the sampler's coordinates, and the mean acceptance to which NUTS adapts."""

    hierarchy: Hierarchy
    likelihood: Likelihood
    subjects: Subjects
    coordinates: Coordinates
    accept: Float[Array, ""]

    def potential(self, point: Float[Array, " D"], nudge: Float[Array, "K S"] | float = 0.0) -> Array:
        """The negative log density. Its slope in `nudge` is that of the likelihoods in the coefficients."""
        coefficients, log_prior, _ = self.coordinates(self.hierarchy, point)
        return -log_prior - jnp.sum(jax.vmap(self.likelihood, (1, 0))(coefficients - nudge, self.subjects))


class State(NamedTuple):
    """Where a chain is, and NumPyro's record of it."""

    position: Position
    nuts: Any


class Draws(NamedTuple):
    """Positions, the likelihoods' slopes there, and the sampler's statistics under ArviZ's names."""

    position: Position
    slopes: Float[Array, "... K S"]
    stats: dict[str, Array]

    @property
    def usable(self) -> bool:
        """Whether every chain found a finite density, and a finite slope for every subject."""
        energy, slopes = np.asarray(self.stats["energy"]), np.asarray(self.slopes)
        return bool(np.isfinite(energy[:, -1]).all() and np.isfinite(slopes).any(1).all())


def require_numpyro() -> None:
    """Raise unless the extra is installed."""
    try:
        import numpyro  # noqa: F401
    except ModuleNotFoundError as error:
        message = "fitting a population needs NumPyro: pip install 'telicjax[population]'"
        raise ModuleNotFoundError(message, name=error.name) from error


def _nuts(target: Target, key: PRNGKeyArray, step_size: Array) -> tuple[Any, Callable]:
    """NumPyro's first state, whose point is yet to be set, and its function to the next."""
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import ParamInfo

    begin, step = hmc(target.potential, algo="NUTS")
    blank = jnp.zeros(target.hierarchy.size + target.coordinates.pull.size)
    options = {"target_accept_prob": target.accept, "max_tree_depth": _TREE_DEPTHS, "trajectory_length": None}
    start = ParamInfo(blank, jnp.zeros(()), blank)  # pyright: ignore[reportArgumentType]
    return begin(
        start, SETTLING * RUN, cast(float, step_size), adapt_mass_matrix=False, rng_key=key, **options
    ), step


def _jump(target: Target, position: Position, key: PRNGKeyArray) -> Position:
    """Let each subject cross between the peaks of their likelihood, which NUTS seldom does.

    Given the population, subjects are independent, so each gets an HMC chain of their own. Its force is the
    prior's alone, so one leapfrog step of √2 lands on √2 times the fresh momentum, wherever it began.
    The whole density decides whether the step is accepted. Differences between conditions stay as they are.
    """
    from numpyro.infer.hmc import hmc

    means, spreads, _ = target.hierarchy(position.population)
    rows = [(p, j) for p, (_, count) in enumerate(target.likelihood.counts) for j in range(count)]
    moved = [k for k, (_, j) in enumerate(rows) if not j]

    def one(deviations: Array, means: Array, subject: Subjects, key: PRNGKeyArray) -> Array:
        def with_own(own: Array) -> Array:
            return jnp.stack([deviations[k] if j else own[p] for k, (p, j) in enumerate(rows)])

        def potential(own: Array) -> Array:
            score = target.likelihood(means + spreads[:, 0] * with_own(jax.lax.stop_gradient(own)), subject)
            return jnp.sum(own**2) / 2 - jnp.where(jnp.isnan(score), -jnp.inf, score)

        begin, step = hmc(potential, algo="HMC")
        fixed = {
            "adapt_step_size": False,
            "adapt_mass_matrix": False,
            "num_steps": 1,
            "trajectory_length": None,
        }
        state = begin(jnp.stack([deviations[k] for k in moved]), 0, math.sqrt(2), rng_key=key, **fixed)
        return with_own(jax.lax.fori_loop(0, _JUMPS, lambda _, state: step(state), state).z)

    keys = jax.random.split(key, means.shape[1])
    return position._replace(
        deviations=jax.vmap(one, (1, 1, 0, 0), 1)(position.deviations, means, target.subjects, keys)
    )


@eqx.filter_jit
def begin(target: Target, position: Position, key: PRNGKeyArray, step_size: Array) -> State:
    """Chains at these positions, about to adapt their step sizes."""
    keys = jax.random.split(key, len(position.population))
    return State(position, jax.vmap(lambda key: _nuts(target, key, step_size)[0])(keys))


@eqx.filter_jit
def advance(target: Target, states: State) -> tuple[State, Draws]:
    """A run of draws from each chain."""

    def draw(state: State, _: None) -> tuple[State, Draws]:
        key, jumping = jax.random.split(state.nuts.rng_key)
        position = _jump(target, state.position, jumping)
        point, nudge = target.coordinates.locate(target.hierarchy, position), 0 * position.deviations
        potential, (slope, slopes) = jax.value_and_grad(target.potential, (0, 1))(point, nudge)
        step = _nuts(target, key, state.nuts.adapt_state.step_size)[1]
        nuts = step(state.nuts._replace(z=point, z_grad=slope, potential_energy=potential, rng_key=key))
        stats = {"diverging": nuts.diverging, "energy": nuts.energy, "n_steps": nuts.num_steps}
        stats |= {"acceptance_rate": nuts.accept_prob, "step_size": nuts.adapt_state.step_size}
        return State(target.coordinates(target.hierarchy, nuts.z)[2], nuts), Draws(position, slopes, stats)

    def chain(state: State) -> tuple[State, Draws]:
        return jax.lax.scan(draw, state, length=RUN)

    if len(states.position.population) > 1:
        return jax.vmap(chain)(states)
    # Under vmap each of the sampler's branches would become a selection between both.
    return jax.tree.map(lambda x: x[None], chain(jax.tree.map(lambda x: x[0], states)))


@eqx.filter_jit
def relocate(hierarchy: Hierarchy, coordinates: Coordinates, position: Position, slopes: Array) -> tuple:
    """The points of some draws in other coordinates, and the log density's slopes there."""

    def one(draw: tuple[Position, Array]) -> tuple[Array, Array]:
        point = coordinates.locate(hierarchy, draw[0])
        (_, log_prior), pull_back = jax.vjp(lambda point: coordinates(hierarchy, point)[:2], point)
        return point, pull_back((draw[1], jnp.ones_like(log_prior)))[0]

    return jax.lax.map(one, (position, slopes))
