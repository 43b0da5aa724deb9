"""An eager search compiles its fallbacks only once it needs them, since they are most of its code.

They are for saturated policies, for bounds that a direct search cannot meet, and for projections that need
twice the precision. A search without them fails where it cannot do without one.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.core.checks import is_traced
from telicjax.core.status import AbstractResult, Status
from telicjax.numerics.settings import Settings
from telicjax.telic.control.solver.family import TracedFamily
from telicjax.telic.control.solver.softening import SATURATED
from telicjax.telic.experiences.base import AbstractExperiences, behavior_of_kind
from telicjax.telic.projection.project import Options, Projection, project_in_stages
from telicjax.telic.state import TelicState


def lean(given: TracedFamily) -> TracedFamily:
    """The family without fallbacks, unless its parameters are so large that it will likely need them."""
    leaves = map(np.asarray, filter(eqx.is_inexact_array, jax.tree.leaves(given.policy)))
    large = any(np.abs(leaf).max(where=np.isfinite(leaf), initial=0) > SATURATED for leaf in leaves)
    return given if large else dataclasses.replace(given, thorough=False)


def settled(status: ArrayLike) -> bool:
    """Whether fallbacks could change nothing. Without them, only a projection's proof gives `INFEASIBLE`."""
    return set(np.asarray(status).ravel().tolist()) <= {Status.CONVERGED, Status.INFEASIBLE}


def in_stages[Result: AbstractResult](
    search: Callable[..., Result], given: TracedFamily, *arguments: PyTree
) -> Result:
    """`search(given, *arguments)`, without fallbacks if nothing is traced and that settles every lane."""
    if not is_traced((given, arguments)) and not (first := lean(given)).thorough:
        found = search(first, *arguments)
        if not is_traced(found.status) and settled(found.status):
            return found
    return search(given, *arguments)


def projection(
    experiences: AbstractExperiences, state: TelicState, initial: Float[Array, " K"] | None, thorough: bool
) -> Projection:
    """`project`, which unless it is `thorough` leaves unsolved what needs its precise stage."""
    options = Options(initial, Settings.of(None, 500), behavior_of_kind(experiences, len(state.lower)), True)
    return project_in_stages(experiences, state, options, thorough)[0]
