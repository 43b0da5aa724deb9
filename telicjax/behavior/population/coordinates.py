"""Coordinates in which the posterior is nearly a standard normal, however much each subject's data say.

Sampling subjects' own values fails where their data are weak, and sampling their standardized deviations
fails where they are strong. With a Gaussian stand-in for each subject's likelihood, we sample the deviation
from what that subject's posterior would be, given the population. The change of variables is exact whatever
the stand-in, which decides only how fast the chains mix.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from telicjax.behavior.population.density import Hierarchy


class Position(NamedTuple):
    """The population's coordinates, and the subjects' deviations in units of spreads."""

    population: Float[Array, "... H"]
    deviations: Float[Array, "... K S"]

    def coefficients(self, hierarchy: Hierarchy) -> Float[np.ndarray, "... K S"]:
        """The subjects' own, on the host."""
        weights, spreads = hierarchy.on_host(np.asarray(self.population))
        return weights @ hierarchy.between + spreads[..., None] * np.asarray(self.deviations)


class Affine(NamedTuple):
    """`origin + axes · x`, for one vector or for one of each subject."""

    origin: Float[np.ndarray, "K *S"]
    axes: Float[np.ndarray, "K K *S"]
    inverse: Float[np.ndarray, "K K *S"]

    @staticmethod
    def identity(size: int, *subjects: int) -> "Affine":
        unit = np.multiply.outer(np.eye(size), np.ones(subjects))
        return Affine(np.zeros((size, *subjects)), unit, unit)

    def __call__(self, x: Float[Array, " n"]) -> Float[Array, "K *S"]:
        return jnp.sum(self.axes * x.reshape(1, *self.origin.shape), 1) + self.origin

    def undo(self, y: Float[Array, "K *S"]) -> Float[Array, " n"]:
        return jnp.sum(self.inverse * (y - self.origin)[None], 1).ravel()


class Coordinates(NamedTuple):
    """The stand-ins `exp(pull · a - a · precision · a / 2)`, and the scales of the sampler's point."""

    precision: Float[np.ndarray, "K K S"]
    pull: Float[np.ndarray, "K S"]
    population: Affine
    subjects: Affine

    @staticmethod
    def plain(hierarchy: Hierarchy) -> "Coordinates":
        """The position itself."""
        subjects = Affine.identity(len(hierarchy.centres), hierarchy.between.shape[1])
        return Coordinates(0 * subjects.axes, subjects.origin, Affine.identity(hierarchy.size), subjects)

    def __call__(self, hierarchy: Hierarchy, point: Float[Array, " D"]) -> tuple[Array, Array, Position]:
        """The subjects' coefficients, the point's log prior density, and its position."""
        top, rest = jnp.split(point, [hierarchy.size])
        population, noise = self.population(top), self.subjects(rest)
        means, spreads, log_prior = hierarchy(population)
        deviations = jnp.zeros_like(means)
        for k, (column, shift) in enumerate(self._columns(means, spreads)):
            deviations += column * (shift + noise[k])[None]
            log_prior += jnp.sum(jnp.log(column[k]))
        return (
            means + spreads * deviations,
            log_prior - jnp.sum(deviations**2) / 2,
            Position(population, deviations),
        )

    def locate(self, hierarchy: Hierarchy, position: Position) -> Float[Array, " D"]:
        """The point that leads to this position."""
        left, noise = position.deviations, []
        for k, (column, shift) in reversed(
            list(enumerate(self._columns(*hierarchy(position.population)[:2])))
        ):
            weight = left[k] / column[k]
            left, noise = left - column * weight[None], [weight - shift, *noise]
        return jnp.concatenate(
            [self.population.undo(position.population), self.subjects.undo(jnp.stack(noise))]
        )

    def _columns(
        self, means: Array, spreads: Array
    ) -> Iterator[tuple[Float[Array, "K S"], Float[Array, " S"]]]:
        """The columns of `L⁻ᵀ` and entries of `L⁻¹ b`, if the deviations have precision `L Lᵀ` and pull `b`.

        A library's Cholesky factorization and solves, called for each small matrix, would cost as much as the
        likelihood. Eliminating the columns of `[L Lᵀ; I; b]` takes a few wide steps.
        """
        unit = jnp.broadcast_to(jnp.eye(len(means))[..., None], self.precision.shape)
        precision = unit + spreads[:, None] * self.precision * spreads[None]
        pull = spreads * (self.pull - jnp.sum(self.precision * means[None], 1))
        rows = jnp.concatenate([precision, unit, pull[None]])
        for left in reversed(range(len(means))):
            # A pivot is at least 1 but for rounding.
            column = rows[1:, 0] / jnp.sqrt(jnp.maximum(rows[0, 0], 0.5))[None]
            rows = rows[1:, 1:] - column[:, None] * column[None, :left]
            yield column[left:-1], column[-1]


def with_stand_ins(
    hierarchy: Hierarchy, position: Position, slopes: Float[np.ndarray, "N K S"]
) -> Coordinates:
    """Coordinates from a linear regression of each subject's likelihood's slopes on their coefficients."""
    points, slopes = position.coefficients(hierarchy).transpose(2, 0, 1), slopes.transpose(2, 0, 1)
    centre, slope = points.mean(1), slopes.mean(1)
    points, slopes = points - centre[:, None], slopes - slope[:, None]
    precision = -np.linalg.solve(_gram(points), points.mT @ slopes / points.shape[1])
    values, vectors = np.linalg.eigh((precision + precision.mT) / 2)
    precision = vectors * np.maximum(values, 0)[:, None] @ vectors.mT
    pull = slope + (precision @ centre[..., None])[..., 0]
    return Coordinates.plain(hierarchy)._replace(precision=precision.transpose(1, 2, 0), pull=pull.T)


def whitened(coordinates: Coordinates, points: Float[np.ndarray, "N D"], slopes: np.ndarray) -> Coordinates:
    """`with_stand_ins`' coordinates, scaled to the points and to the log density's slopes there."""
    size, shape = len(coordinates.population.origin), (-1, *coordinates.pull.shape)
    own = _whiten(*(x[:, size:].reshape(shape).transpose(2, 0, 1) for x in (points, slopes)))
    subjects = Affine(*(np.moveaxis(x, 0, -1) for x in own))
    return coordinates._replace(population=_whiten(points[:, :size], slopes[:, :size]), subjects=subjects)


def _whiten(points: Float[np.ndarray, "... N K"], slopes: np.ndarray) -> Affine:
    """By the geometric mean of the points' covariance and the inverse of the slopes'.

    For a Gaussian the two are equal. Elsewhere the slopes tell of steep walls, which the points do not.
    """
    spread, steepness = (_gram(x - x.mean(-2, keepdims=True)) for x in (points, slopes))
    root = np.linalg.cholesky(spread)
    values, vectors = np.linalg.eigh(root.mT @ steepness @ root)
    axes = root @ vectors * np.clip(values, 1e-4, 1e8)[..., None, :] ** -0.25
    return Affine(points.mean(-2), axes, np.linalg.inv(axes))


def _gram(rows: Float[np.ndarray, "... N K"]) -> Float[np.ndarray, "... K K"]:
    """The rows' mean outer product, kept invertible even if a chain did not move."""
    gram, (count, size) = rows.mT @ rows / rows.shape[-2], rows.shape[-2:]
    return gram + np.eye(size) * (1e-10 + gram * (0.01 * size / count))
