"""Iterating on only the clusters in use, which are often few. Shapes are fixed, so there are three widths."""

import dataclasses
import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from telicjax.bottleneck.solver.soft import relax
from telicjax.bottleneck.solver.source import Source
from telicjax.numerics.loop import Outcome, when
from telicjax.numerics.settings import Settings

# Narrower encoders take too little time to pay for compiling the iteration three times.
_WIDE = 128
_LEAST_SEEDS = 12


def relax_in_use(source: Source, beta: Array, encoder: Float[Array, "X T"], settings: Settings) -> Outcome:
    """`relax`, up to the order of the clusters."""
    total, in_use = encoder.shape[1], encoder.sum(0) > 0
    if total < _WIDE:
        return relax(source, beta, encoder, settings)
    order, chosen = jnp.argsort(~in_use), _width_for(in_use.sum(), total)

    def at(width: int, _: Outcome) -> Outcome:
        narrow = encoder if width == total else encoder[:, order[:width]]
        # Under `vmap` every width runs that any lane chose, and the other lanes take no step.
        limit = jnp.where(chosen == width, settings.max_steps, 0)
        found = relax(source, beta, narrow, dataclasses.replace(settings, max_steps=limit))
        return found._replace(state=jnp.pad(found.state, ((0, 0), (0, total - width))))

    found = Outcome(encoder, jnp.int32(0), jnp.zeros((), encoder.dtype), jnp.int32(0))
    for width in _widths(total):
        found = when(chosen == width, functools.partial(at, width), found)
    return found


def room_for_seeds(encoder: Float[Array, "X T"]) -> Int[Array, ""]:
    """How many new clusters to try: an eighth more and a few, and as many again as then cost nothing."""
    total, in_use = encoder.shape[1], jnp.sum(encoder.sum(0) > 0)
    return _width_for(jnp.minimum(in_use + in_use // 8 + _LEAST_SEEDS, total), total) - in_use


def _widths(total: int) -> list[int]:
    return [total] if total < _WIDE else [total // 4, total // 2, total]


def _width_for(needed: Array, total: int) -> Array:
    widths = jnp.asarray(_widths(total))
    return widths[jnp.sum(widths < needed)]
