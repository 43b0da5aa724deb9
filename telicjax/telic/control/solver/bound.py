"""A global lower bound for searches over a policy family, from the causal projection."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from telicjax.core.status import Status
from telicjax.numerics.implicit import detach
from telicjax.telic.control.solver.family import Family
from telicjax.telic.experiences.arrival import ArrivalExperiences
from telicjax.telic.experiences.base import is_tilted
from telicjax.telic.experiences.causal import CausalExperiences
from telicjax.telic.projection.project import project
from telicjax.telic.state import TelicState


def least_complexity(family: Family, state: TelicState) -> Float[Array, ""]:
    """No policy at all is in the state for less. It is infinite if none is, and 0 if nothing is known."""
    family, state = detach((family, state))
    if not _changes_only_the_policy(family):
        return jnp.zeros((), family.origin.dtype)
    experiences = family.experiences_at(family.origin)
    found = project(experiences.causal(), state)
    # Arrival experiences measure divergence on arriving alone, which can be less than on whole episodes.
    coarse = isinstance(_unwrapped(experiences), ArrivalExperiences)
    bound = jnp.where(coarse, 0, jnp.nan_to_num(found.last_distance) / family.horizon)
    return jnp.where(found.status == Status.INFEASIBLE, jnp.inf, bound).astype(family.origin.dtype)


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
