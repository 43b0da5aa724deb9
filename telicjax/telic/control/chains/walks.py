"""The chain whose largest step is least, in one loop whose every trip solves one link.

The first trip goes straight to the target. After that the chain is walked again and again, through the
moments of guides: policies, so that each waypoint can be met however the features depend on each other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from telicjax.core.status import RUNNING, Status, verdict
from telicjax.numerics.loop import Outcome, choose, converge, when
from telicjax.numerics.parameters import finite
from telicjax.numerics.settings import Settings
from telicjax.numerics.sqp.model import Bounds, Minimum
from telicjax.numerics.training import Optimizer
from telicjax.telic.control.chains.bending import Bending, bend, blank_bending
from telicjax.telic.control.chains.derivatives import Chain, Problem
from telicjax.telic.control.chains.spacing import space_evenly, unevenness
from telicjax.telic.control.solver.family import Family
from telicjax.telic.control.solver.programs import blank_outcome, bounds_of, enter
from telicjax.telic.state import TelicState

_LINK_STEPS = 1000
# In walks. A user's optimizer may wander for as long as it has steps.
_PATIENCE = 20


class _Walk(NamedTuple):
    links: Outcome[Minimum]
    guides: Float[Array, "links N"]
    link: Int[Array, ""]  # the one to solve next, or -1 for the way straight to the target
    home: Float[Array, " K"]  # the moments at the origin
    direct: Float[Array, ""]
    bending: Bending | None
    walks: Int[Array, ""]
    record: Float[Array, ""]
    idle: Int[Array, ""]


def best_chain(
    family: Family,
    state: TelicState,
    count: Int[Array, ""],
    slots: int,
    optimizer: Optimizer | None,
    settings: Settings,
) -> Outcome[Chain]:
    """The last chain that was walked, without derivatives. The outcome's `steps` are walks."""
    origin, target, size = family.origin, bounds_of(family, state), len(state.lower)
    tolerance, index = settings.tolerance_in(origin.dtype, 1e-3, 1e-3), jnp.arange(slots + 1)
    even = ((index <= count) / (count + 1)).astype(origin.dtype)

    def trip(old: _Walk) -> tuple[_Walk, Array, Array]:
        straight, place = old.link < 0, jnp.where(old.link < 0, count, old.link)
        link, home = _solve_link(family, target, old, place, place == count)
        links = jax.tree.map(lambda every, one: every.at[place].set(one), old.links, link)
        chain, ended = Chain(links, count, even), place == count
        walked, points = ended & ~straight, links.state.point.x
        direct = jnp.where(straight, link.state.point.values[0], old.direct)
        residual, bending, kept, bent = unevenness(chain.costs, count), old.bending, jnp.asarray(True), False
        if bending is not None:
            # A quadratic model pays once the steps are roughly equal.
            ready = walked & ((bending.gain < jnp.inf) | (residual < 0.3)) & (direct > 0) & (count > 0)
            problem = Problem(family, state, chain)
            bending, kept = when(ready, lambda now: bend(now[0], problem, optimizer), (bending, kept))
            bent = bending.gain < jnp.inf
            residual = jnp.maximum(residual, jnp.where(ready, bending.gain, 0))
            kept &= bending.weights.min() >= -tolerance
        line = origin[None] + jnp.cumsum(even)[:, None] * finite(link.state.point.x - origin)[None]
        solved = kept & jnp.all(links.status == Status.CONVERGED)
        converged = walked & solved & (residual <= tolerance)
        sliding = ended & ~converged & jnp.logical_not(bent)
        guides = space_evenly(
            family, jnp.where(straight, line, points), count, direct, tolerance / 32, sliding
        )
        guides = guides if bending is None else jnp.where(bent, bending.guides, guides)

        progress = walked & solved & (residual < 0.9 * old.record)
        idle, walks = jnp.where(progress, 0, old.idle + walked), old.walks + walked
        stalled = (idle >= _PATIENCE) & jnp.logical_not(optimizer is not None and bent)
        status = verdict(converged, stalled=stalled)
        status = jnp.where((status == RUNNING) & (walks >= settings.max_steps), Status.STEP_LIMIT, status)
        status = jnp.where(_is_fatal(link.status, family.thorough, bent), link.status, status)
        new = _Walk(
            links=links,
            guides=jnp.where(ended, guides, old.guides),
            link=jnp.where(ended, 0, place + 1),
            home=home,
            direct=direct,
            bending=bending,
            walks=walks,
            record=jnp.where(progress, residual, old.record),
            idle=idle,
        )
        return new, finite(residual), status

    links = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, (slots + 1, *leaf.shape)), blank_outcome(family, size)
    )
    bending = blank_bending(Chain(links, count, even), optimizer) if size > 1 else None
    zero, none = jnp.zeros((), origin.dtype), jnp.int32(0)
    start = _Walk(
        links, links.state.point.x, none - 1, target.slack, zero, bending, none, zero + jnp.inf, none
    )
    valid = settings.valid & family.valid() & state.valid()
    last, status, residual, _ = converge(trip, start, max_steps=jnp.iinfo(jnp.int32).max, valid=valid)
    # A walk that was cut short leaves no chain.
    links = last.links._replace(status=jnp.where(status >= Status.INFEASIBLE, status, last.links.status))
    weights = even if last.bending is None else last.bending.weights
    return Outcome(Chain(links, count, weights), status, residual, last.walks)


def _solve_link(
    family: Family, target: Bounds, walk: _Walk, place: Array, final: Array
) -> tuple[Outcome[Minimum], Array]:
    """The nearest policy to the last one at the next waypoint, and the moments at the chain's origin."""
    points, guide, leaving = walk.links.state.point, walk.guides[place], walk.link <= 0
    centre = family.moments(guide)
    home = jnp.where(walk.link < 0, centre, walk.home)
    lower, upper = centre, centre
    if len(centre) == 1:
        # A waypoint that lies behind costs nothing, so that equal steps never include one the wrong way.
        lower = jnp.where(home < target.lower, centre, -jnp.inf)
        upper = jnp.where(home > target.upper, centre, jnp.inf)
    bounds = choose(final, target, target._replace(lower=lower, upper=upper))
    origin, before = choose(
        leaving, (family.origin, home), (points.x[place - 1], points.values[place - 1, 1:])
    )
    settings = Settings.of(None, _LINK_STEPS)
    return enter(family.around(origin), bounds, guide, settings, before, inside=True)[0], home


def _is_fatal(status: Array, thorough: bool, bent: Array | bool) -> Bool[Array, ""]:
    """Whether a link's status ends the search. A sideways move that fails is only shortened."""
    return (status >= Status.INFEASIBLE) & jnp.logical_not(bent) if thorough else status != Status.CONVERGED
