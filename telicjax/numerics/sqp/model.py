"""The quadratic model behind each step of `minimize_within`, and what the search keeps between steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from telicjax.core.logspace import safe_divide
from telicjax.core.status import Status
from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.parameters import finite
from telicjax.numerics.quasi_newton import MEMORY, RecentSteps
from telicjax.numerics.sqp.quadratic import Covariance, facing, model_step

RADIUS = 2.0
_WATCHED = 4
_FEW_STEPS = 4


class Point(NamedTuple):
    """The objective and then the `K` bounded values at some parameters, with their gradients.

    `status` is that of any inner solver, and `carry` lets it start warm.
    """

    x: Float[Array, " N"]
    values: Float[Array, " 1+K"]
    jacobian: Float[Array, "1+K N"]
    metric: Float[Array, " N"]
    status: Int[Array, ""]
    carry: PyTree


class Bounds(NamedTuple):
    """`lower <= values <= upper`.

    Attributes:
        slack: the violation allowed at the end, or 0 for the value's rounding error.
        leeway: the violation allowed on the way. Finite ones are all widened to the loosest, in the metric.
    """

    lower: Float[Array, " K"]
    upper: Float[Array, " K"]
    slack: Float[Array, " K"]
    leeway: Float[Array, " K"]

    def violation(self, values: Array) -> Array:
        """How far each value is outside its bounds."""
        return jnp.abs(values - jnp.clip(values, self.lower, self.upper))


class Shape(NamedTuple):
    """What is known of the values beforehand.

    Attributes:
        reach: the first step's length in the metric, or 0 if the metric is the objective's own curvature.
        nonnegative: whether the objective is.
        backslide: the share of a bound's first violation that is also allowed as its leeway.
    """

    reach: Float[Array, ""]
    nonnegative: bool
    backslide: float = 0.0

    def price(self, multipliers: Array) -> Array:
        """The Lagrangian's weight on the divergence, which with a reach is the first bounded value."""
        return jnp.where(self.reach > 0, jnp.abs(multipliers[0]), 1)


class Minimum(NamedTuple):
    """Where a search ended, with the fields of `Search` that outlast it."""

    point: Point
    multipliers: Float[Array, " K"]
    initial: Float[Array, ""]
    noise: Float[Array, ""]
    inside: Bool[Array, ""]


class Search(NamedTuple):
    """The best point with its multipliers, which are positive on a lower bound, and the solver's memory."""

    point: Point
    multipliers: Array
    penalties: Array
    move: Array
    radius: Array
    drift: Array  # how far the parameters have moved since the metric was measured
    stiffness: Array  # the Lagrangian's curvature as a multiple of the metric
    moves: Array
    changes: Array  # of the Jacobian, so that past steps can be read with the latest multipliers
    leeway: Array
    recent: Array
    initial: Array
    gap: Array
    noise: Array  # the rounding error of the merit
    inside: Array  # whether the point meets the bounds,
    feasible: Array  # and also touches those that it has multipliers on
    record: Array
    checked: Array  # the objective when the model was last started afresh to confirm an answer
    idle: Array  # steps since the last that made headway, or -1 before the first
    escaping: Bool[Array, ""]  # whether the move is `escape_move`, and not the model's

    @property
    def weights(self) -> Float[Array, " 1+K"]:
        """Each value's weight in the Lagrangian."""
        return jnp.append(1, -self.multipliers)


def blank_search(start: Array, bounds: Bounds, carry: PyTree) -> Search:
    """A search whose first step evaluates the start."""
    zeros, one = jnp.zeros_like(start), jnp.ones((), start.dtype)
    values = jnp.zeros(1 + len(bounds.lower), start.dtype)
    jacobian = jnp.zeros((len(values), len(start)), start.dtype)
    memory = min(MEMORY, 2 * len(start))
    return Search(
        point=Point(start, values, jacobian, zeros + 1, jnp.int32(Status.CONVERGED), carry),
        multipliers=values[1:],
        penalties=values[1:],
        move=zeros,
        radius=RADIUS * one,
        drift=0 * one,
        stiffness=one,
        moves=jnp.zeros((memory, *start.shape), start.dtype),
        changes=jnp.zeros((memory, *jacobian.shape), start.dtype),
        leeway=bounds.leeway,
        recent=jnp.zeros((_WATCHED, len(values)), start.dtype),
        initial=0 * one,
        gap=jnp.inf * one,
        noise=0 * one,
        inside=jnp.asarray(False),
        feasible=jnp.asarray(False),
        record=jnp.inf * one,
        checked=jnp.inf * one,
        idle=jnp.int32(-1),
        escaping=jnp.asarray(False),
    )


def precision(dtype: DTypeLike) -> float:
    """The relative error allowed in a bounded value."""
    return max(32 * float(jnp.finfo(dtype).eps), 1e-11)


def _within(move: Array, plain: Array, radius: Array, metric: Array) -> Array:
    """Shorten a move to the radius, except that parameters which hardly matter take the plain move."""
    shares = jnp.minimum(1, radius / jnp.max(jnp.abs(move))) ** jnp.linspace(0, 1, 8, dtype=move.dtype)
    moves, weights = shares[:, None] * move[None], (metric / metric.max())[None]
    clipped = jnp.where(jnp.abs(moves) <= 1.001 * radius, moves, jnp.clip(plain, -radius, radius)[None])
    harmless = jnp.sum(weights * (moves - clipped) ** 2, 1) <= 1e-3 * jnp.sum(weights * moves**2, 1)
    return clipped[jnp.argmax(harmless)]


def _refine(rows: Array, solved: Array, missing: Array, rounding: Array) -> tuple[Array, Array]:
    """The multipliers and the move that change `rows @ move` by `missing`, where `solved` is each row's move.

    Products of nearly parallel rows round their difference away. Gram-Schmidt on the rows does not.
    """
    least = (64 * jnp.finfo(rows.dtype).eps) ** 2 * jnp.sum(rows * solved, 1)

    def eliminate(k: Array, carry: tuple) -> tuple:
        parts, missing, increase, move = carry
        rows, solved, mixes = parts
        overlaps = matmul(rows, solved[k])
        inverse = jnp.where(overlaps[k] > least[k], 1 / overlaps[k], 0)
        length = jnp.where(jnp.abs(missing[k]) > rounding[k], missing[k] * inverse, 0)
        parts = tuple(part - jnp.outer(overlaps * inverse, part[k]) for part in parts)
        return parts, missing - length * overlaps, increase + length * mixes[k], move + length * solved[k]

    parts = (rows, solved, jnp.eye(len(rows), dtype=rows.dtype))
    first = (parts, missing, jnp.zeros_like(missing), jnp.zeros_like(rows[0]))
    return jax.lax.fori_loop(0, len(rows), eliminate, first)[2:]


def _unbend(memory: RecentSteps, rows: Array) -> Array:
    """Each row times the L-BFGS estimate of the inverse Hessian."""
    if len(memory.moves) > _FEW_STEPS:
        padded = (jnp.pad(part, ((MEMORY - len(part), 0), (0, 0))) for part in memory)
        return jax.vmap(RecentSteps(*padded).apply)(rows)
    # For so few steps, the two-loop recursion is less code and less work than two triangular solves.
    latest, shares = jnp.sum(memory.changes[-1] ** 2), []
    for move, change in zip(memory.moves[::-1, None], memory.changes[::-1, None], strict=True):
        shares.append(jnp.sum(rows * move, 1, keepdims=True))
        rows -= shares[-1] * change
    rows /= jnp.where(latest > 0, latest, 1)
    for move, change in zip(memory.moves[:, None], memory.changes[:, None], strict=True):
        rows += (shares.pop() - jnp.sum(rows * change, 1, keepdims=True)) * move
    return rows


def _reprice(coupling: Array, multipliers: Array, mean: Array, lower: Array, upper: Array) -> Array:
    """The change in the multipliers that solves the model. One bound needs no loop."""
    if len(multipliers) > 1:
        return model_step(Covariance(coupling), multipliers, mean, lower, upper)
    return jnp.clip(-multipliers, (lower - mean) / coupling[0], (upper - mean) / coupling[0])


def plan(search: Search, bounds: Bounds, shape: Shape) -> Search:
    """Solve the quadratic model for the next move and the multipliers."""
    _, values, jacobian, metric, _, _ = search.point
    info = jnp.finfo(values.dtype)
    # Each row in its own units, since the square of a rare event's gradient would underflow.
    units = jnp.max(jnp.abs(jacobian), axis=1)
    units = units.at[0].max(info.eps * search.stiffness * metric.max())
    units = jnp.where(units > info.tiny / info.eps, units, 1)
    rows, multipliers = jacobian / units[:, None], search.multipliers * units[1:] / units[0]
    gradient = rows[0] - matmul(multipliers, rows[1:])

    moves, changes = search.moves, jnp.sum(search.changes * (search.weights / units[0])[None, :, None], 1)
    overlaps, lengths = jnp.sum(moves * changes, 1), jnp.sum(moves**2 * metric[None], 1)
    bends = jnp.sum(changes**2 / metric[None], 1)
    sound = (overlaps > 0.01 * jnp.sqrt(lengths * bends)) & (lengths > 16 * info.eps**2)
    # A curvature that is not positive restarts the memory, with a softer model.
    concave = (overlaps <= 0) & (lengths > info.eps)
    sound &= ~jnp.triu(jnp.broadcast_to(concave, 2 * concave.shape)).any(1)
    stiffness = search.stiffness / units[0]
    # The probability of an outlier that is being shed bends far more than anything that will be left.
    kept = jnp.where(jnp.abs(gradient) < 10 * stiffness * metric, changes[-1], 0)
    overlap = jnp.sum(moves[-1] * kept)
    measured = jnp.where(overlap > 0, safe_divide(jnp.sum(kept**2 / metric), overlap), stiffness)
    measured = jnp.where(stiffness > 0, measured, safe_divide(bends[-1], overlaps[-1]))
    measured = jnp.where(sound[-1], measured, stiffness / jnp.where(concave[-1], 2, 1))
    stiffness = jnp.where(stiffness > 0, jnp.clip(measured, stiffness / 30, stiffness * 30), measured)
    stiffness = jnp.maximum(stiffness, 0.1 * shape.price(search.multipliers) / units[0])
    # The second term keeps any one parameter from using up the whole trust radius.
    root = jnp.sqrt(stiffness * metric + jnp.abs(gradient) / search.radius + info.tiny / info.eps**2)
    scales = jnp.where(sound, jax.lax.rsqrt(jnp.where(sound, overlaps, 1)), 0)[:, None]
    memory = RecentSteps(moves * root[None] * scales, changes / root[None] * scales)
    solved = _unbend(memory, jnp.concatenate([gradient[None], rows[1:]]) / root[None]) / root[None]

    coupling = matmul(rows[1:], solved[1:].T)
    coupling += jnp.diag(16 * info.eps * jnp.diagonal(coupling) + info.tiny / info.eps**2)
    lower, upper = (bound - values[1:] for bound in bounds[:2])
    # Asked to mend a rounding error, or more than the radius allows, the multipliers would grow without end.
    violation = bounds.violation(values[1:])
    mendable = violation > 2 * info.eps * jnp.abs(values[1:])
    most = jnp.where(mendable, 0.8 * search.radius * jnp.abs(rows[1:]).sum(1), 0)
    lower, upper = jnp.minimum(lower / units[1:], most), jnp.maximum(upper / units[1:], -most)
    increase = _reprice(coupling, multipliers, -matmul(rows[1:], solved[0]), lower, upper)
    move = matmul(increase, solved[1:]) - solved[0]
    if len(multipliers) > 1:
        pressed = multipliers + increase
        active = (pressed != 0)[:, None]
        missing = jnp.where(active[:, 0], jnp.where(pressed > 0, lower, upper) - matmul(rows[1:], move), 0)
        rounding = 4 * info.eps * (jnp.abs(values[1:]) / units[1:] + 1)
        extra, further = _refine(active * rows[1:], active * solved[1:], missing, rounding)
        room = jnp.where((pressed * extra < 0) & (bounds.lower < bounds.upper), -pressed / extra, jnp.inf)
        share = jnp.minimum(room.min(), 1)
        increase = jnp.where(room <= share, -multipliers, increase + share * extra)
        move += share * further
    gap = jnp.abs(jnp.sum(move * (gradient - matmul(increase, rows[1:]))))
    # Giving up a vast multiplier leaves nothing of the objective's own gradient but rounding error.
    gap = (gap + jnp.sum((4 * info.eps * increase) ** 2 * jnp.diagonal(coupling))) * units[0] / 2
    released = jnp.abs(multipliers + increase) <= 4 * info.eps * jnp.abs(multipliers)
    multipliers = jnp.where(released, 0, (multipliers + increase) * units[0] / units[1:])

    spread = jnp.linalg.norm(rows[1:] / jnp.sqrt(metric)[None], axis=1) * units[1:]
    # A rare outlier inflates the standard deviation, but not the mean deviation, which the gradient sums to.
    sizes = jnp.abs(jacobian[1:])
    slack = precision(values.dtype) * (jnp.abs(values[1:]) + jnp.minimum(spread, sizes.sum(1)))
    slack += info.eps * matmul(sizes, jnp.abs(finite(search.point.x)))
    slack = jnp.where(bounds.slack > 0, bounds.slack, slack)
    # A multiplier on a bound that is not touched shows that there is more to gain.
    unused = jnp.abs(values[1:] - facing(multipliers, bounds.lower, bounds.upper))
    unused = jnp.where(jnp.abs(multipliers) * unused <= 16 * info.eps * jnp.abs(values[0]), 0, unused)
    short = _within(move, (matmul(increase, rows[1:]) - gradient) / root**2, search.radius, metric)
    # A model that asks for far more than the radius, where it matters, has learned from steps that mislead.
    misled = jnp.sum(metric * move**2) > 400 * jnp.sum(metric * short**2)
    return search._replace(
        multipliers=multipliers,
        penalties=jnp.maximum(1.5 * jnp.abs(multipliers), (search.penalties + jnp.abs(multipliers)) / 2),
        move=short,
        moves=jnp.where(misled, 0, search.moves),
        stiffness=stiffness * units[0],
        gap=gap,
        inside=jnp.all(violation <= slack),
        feasible=jnp.all(jnp.maximum(violation, unused) <= slack),
    )
