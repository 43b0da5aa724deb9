"""Which decisions are pooled: those nearest to each of a fixed number of states, however many there are.

Observations are compared. Their integers must be equal, and their floats are taken as a point.
"""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree, UInt32

from telicjax.core.arrays import UNROLLED
from telicjax.numerics.linear.dense import matmul


class Place(NamedTuple):
    """An observation's floats, a hash of its integers, and a hash of it all."""

    point: Float[Array, "*K D"]
    label: UInt32[Array, "*K"]
    code: UInt32[Array, "*K"]

    @classmethod
    def of(cls, seen: PyTree) -> Self:
        """From one observation."""
        floats, others = (jax.tree.leaves(part) for part in eqx.partition(seen, eqx.is_inexact_array))
        point = jnp.concatenate([jnp.zeros(0, np.float32), *map(jnp.ravel, floats)])
        words = jnp.concatenate([jnp.zeros(0, np.uint32), *(x.ravel().astype(np.uint32) for x in others)])
        bits = jax.lax.bitcast_convert_type(jnp.where(point == 0, 0, point).astype(np.float32), np.uint32)
        return cls(point, _hash(words), _hash(jnp.concatenate([words, bits])))


class Regions(NamedTuple):
    """`K` anchors, and the order of their codes. Of equal ones, the first takes all the decisions."""

    anchors: Place
    order: Int[Array, " K"]
    radius: Float[Array, ""]

    @classmethod
    def around(cls, anchors: Place, radius: ArrayLike = np.inf) -> Self:
        """Each anchor's region holds what is nearest to it and within the radius."""
        return cls(anchors, jnp.argsort(anchors.code), jnp.asarray(radius, anchors.point.dtype))

    @property
    def size(self) -> int:
        """`K`."""
        return len(self.order)

    def locate(self, place: Place) -> tuple[Int[Array, ""], Bool[Array, ""]]:
        """A place's region, or `K` for none, and whether it is the anchor itself."""
        points, labels, codes = self.anchors
        if not points.shape[1]:
            rank = jnp.searchsorted(codes[self.order], place.code, method="scan_unrolled")
            found = self.order[jnp.minimum(rank, self.size - 1)]
            inside = codes[found] == place.code
        else:
            found = jnp.argmin(jnp.where(labels == place.label, _ranks(points, place.point), jnp.inf))
            near = jnp.sum((points[found] - place.point) ** 2) <= self.radius**2
            inside = near & (labels[found] == place.label)
        return jnp.where(inside, found, self.size).astype(jnp.int32), codes[found] == place.code


def spread_out(places: Place, valid: Bool[Array, " N"], count: int) -> Int[Array, " count"]:
    """Places that are each the farthest from all before them. Once all are taken, one is repeated."""

    def take(gaps: Array, _: None) -> tuple[Array, Array]:
        new = jnp.argmax(gaps)
        apart = jnp.sum((places.point - places.point[new][None]) ** 2, 1)
        return jnp.minimum(gaps, jnp.where(places.label == places.label[new], apart, jnp.inf)), new

    return jax.lax.scan(take, jnp.where(valid, jnp.inf, -1).astype(places.point.dtype), length=count)[1]


def _ranks(points: Float[Array, "K D"], point: Float[Array, " D"]) -> Float[Array, " K"]:
    """The squared distances, up to a constant."""
    if len(point) <= UNROLLED:
        return sum(((points[:, d] - point[d]) ** 2 for d in range(len(point))), jnp.zeros((), point.dtype))
    points, point = points - points[:1], point - points[0]
    return jnp.sum(points**2, 1) - 2 * matmul(points, point)


def _hash(words: UInt32[Array, " N"]) -> UInt32[Array, ""]:
    """By MurmurHash3's finalizer, which maps single words one to one."""
    mixed = words + np.arange(1, len(words) + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return mixed.sum(dtype=np.uint32)
