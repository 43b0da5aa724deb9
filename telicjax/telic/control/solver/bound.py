"""A global lower bound for searches over a policy family, from the causal projection."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.sharding import jit
from telicjax.core.status import Status
from telicjax.numerics.implicit import detach
from telicjax.numerics.sqp.model import precision
from telicjax.numerics.sqp.quadratic import facing
from telicjax.telic.control.solver.family import Family, TracedFamily
from telicjax.telic.control.solver.stages import projection
from telicjax.telic.experiences.arrival import ArrivalExperiences
from telicjax.telic.experiences.base import is_tilted
from telicjax.telic.experiences.causal import CausalExperiences
from telicjax.telic.state import TelicState


def least_complexity(family: Family, state: TelicState) -> Float[Array, ""]:
    """No policy at all is in the state for less. It is infinite if none is, and 0 if nothing is known.

    Unless the family is thorough, it is NaN where the projection was not solved.
    """
    family, state = detach((family, state))
    if not _changes_only_the_policy(family):
        return jnp.zeros((), family.origin.dtype)
    experiences = family.experiences_at(family.origin)
    found = projection(experiences.causal(), state, None, family.thorough)
    bound = jnp.where(_is_coarse(experiences), 0, jnp.nan_to_num(found.last_distance) / family.horizon)
    bound = jnp.where(found.converged | family.thorough, bound, jnp.nan)
    return jnp.where(found.status == Status.INFEASIBLE, jnp.inf, bound).astype(family.origin.dtype)


def attained(family: Family, state: TelicState, complexity: Array, multipliers: Array) -> Float[Array, ""]:
    """`least_complexity` if a search's answer shows it with no projection, and else NaN.

    The dual at any multipliers is below the bound, so where it meets a policy's complexity it is the bound.
    """
    experiences = family.experiences_at(family.origin)
    if not _changes_only_the_policy(family) or _is_coarse(experiences):
        return jnp.zeros_like(complexity)
    terms = multipliers * facing(multipliers, state.lower, state.upper)
    dual = terms.sum() - experiences.causal().log_partition(family.horizon * multipliers) / family.horizon
    error = jnp.abs(dual - complexity) + 2 * jnp.finfo(dual.dtype).eps * jnp.abs(terms).sum()
    met = error <= precision(complexity.dtype) * (1 + 4 * complexity)
    return jnp.where(met, jnp.clip(dual, 0, complexity), jnp.nan).astype(complexity.dtype)


def least_complexities(given: TracedFamily, bounds: Float[np.ndarray, "states 2 K"]) -> np.ndarray:
    """`least_complexity` for each pair of lower and upper bounds, on the host."""
    found = np.asarray(_least_complexities(replace(given, thorough=False), bounds))
    if np.isnan(found).any():
        return np.asarray(_least_complexities(replace(given, thorough=True), bounds))
    return found


@jit
def _least_complexities(given: TracedFamily, bounds: ArrayLike) -> Array:
    family = Family(given)
    return jax.lax.map(lambda pair: least_complexity(family, TelicState(*pair)), bounds)


def _is_coarse(experiences: PyTree) -> bool:
    """Arrival experiences measure divergence on arriving alone, which can be less than on whole episodes."""
    return isinstance(_unwrapped(experiences), ArrivalExperiences)


def _changes_only_the_policy(family: Family) -> bool:
    """Whether the experiences have a causal form, in which the parameters reach no dynamics or feature."""

    def all_but_the_policy(x: Array) -> PyTree:
        causal = family.experiences_at(x).causal()
        if not isinstance(_unwrapped(causal), CausalExperiences) or is_tilted(causal):
            raise TypeError("a kind that is not known, or no longer its default policy's")
        return eqx.tree_at(lambda e: _unwrapped(e).default, causal, None)

    try:
        # `vmap` refuses to leave unmapped an output that depends on its input in any way.
        jax.eval_shape(jax.vmap(all_but_the_policy, out_axes=None), family.origin[None])
    except (TypeError, ValueError):
        return False
    return True


def _unwrapped(experiences: PyTree) -> PyTree:
    return _unwrapped(experiences.base) if hasattr(experiences, "base") else experiences
