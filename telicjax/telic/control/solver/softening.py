"""Searches from saturated policies, which follow a path from a softened one.

An action of probability `exp(-100)` has no gradient in float32, however good it is. Scaling the parameters
toward 0 makes it common. Whatever matters to the answer at one scale still has a fair probability in the
answer at a few times less, so a search that starts there sees it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from telicjax.core.logspace import log_normalize, logsumexp
from telicjax.core.status import Status
from telicjax.numerics.implicit import detach
from telicjax.numerics.loop import Outcome, choose
from telicjax.numerics.parameters import finite
from telicjax.numerics.sqp.model import Search
from telicjax.policies.tabular import TabularPolicy
from telicjax.telic.experiences.finite import FiniteExperiences

# In nats: the gap between log-probabilities above which a path is followed, and the most at its start.
_SATURATED, _SOFT = 8.0, 4.0
_GROWTH = 3.0


class Line(NamedTuple):
    """Log-probabilities that are `start + scale * slope`, up to a constant, in the rows where it `holds`."""

    start: Float[Array, "*rows N"]
    slope: Float[Array, "*rows N"]
    holds: Bool[Array, "*rows N"]

    def fill(self, table: Array, scale: Array) -> Array:
        """The table with the logarithms of the probabilities that were rounded to 0."""
        known = log_normalize(jnp.where(self.holds, self.start + scale * self.slope, -jnp.inf))
        lost = self.holds & (table == -jnp.inf) & (known < jnp.log(jnp.finfo(table.dtype).eps))
        return jnp.where(lost, known + logsumexp(table, -1, keepdims=True), table)


def _holds_table(node: Any) -> bool:
    return isinstance(node, TabularPolicy | FiniteExperiences)


def _table(node: Any) -> Array:
    return node.logits if isinstance(node, TabularPolicy) else node.log_probs


def tables_of(experiences: Any) -> list[Array]:
    """The log-probabilities, or logits, of every table of actions or outcomes that the experiences hold."""
    return [_table(node) for node in jax.tree.leaves(experiences, _holds_table) if _holds_table(node)]


def with_tables(experiences: Any, tables: list[Array]) -> Any:
    """The experiences with other values in those tables."""
    return eqx.tree_at(tables_of, experiences, tables)


def trace_lines(experiences_at: Callable, origin: Array) -> tuple[list[Line], Array]:
    """How each table depends on the scale of the parameters, and the most that scaling moves an entry.

    A softmax rounds rare actions to 0 before any logarithm is taken. Its log-odds are linear in the scale, so
    they can be read where nothing is rare.
    """
    size = jnp.max(jnp.abs(finite(jax.lax.stop_gradient(origin))))
    step, tables = 2 / jnp.maximum(size, 32), tables_of(experiences_at(origin))
    if not tables:
        return [], size
    # The family may be undefined at other scales, and must not then put NaN in the derivatives.
    needed = jnp.stack([jnp.any(table == -jnp.inf) for table in tables]).any()
    function, point = jax.tree.map(
        lambda leaf: jnp.where(needed, leaf, detach(leaf)) if eqx.is_inexact_array(leaf) else leaf,
        (experiences_at, origin),
    )
    scales = step * jnp.arange(1, 4, dtype=origin.dtype)
    lines, gaps = [], []
    softer = jax.lax.map(lambda scale: tables_of(function(scaled(point, scale))), scales)
    for table, samples in zip(tables, softer, strict=True):
        present = jnp.isfinite(samples).all(0)
        first, middle, last = log_normalize(jnp.where(present[None], samples, -jnp.inf))
        first, middle, last = (jnp.where(present, sample, 0) for sample in (first, middle, last))
        bend = jnp.where(present, first + last - 2 * middle, jnp.nan)
        bend = jnp.nanmax(bend, -1, keepdims=True) - jnp.nanmin(bend, -1, keepdims=True)
        slope = (last - first) / (2 * step)
        lines.append(Line(first - step * slope, slope, present & (bend < jnp.finfo(slope.dtype).eps ** 0.5)))
        moved = jnp.abs(log_normalize(lines[-1].fill(table, jnp.ones_like(step))) - first)
        gaps.append(jnp.max(jnp.where(present & jnp.isfinite(moved), moved, 0)))
    return lines, jax.lax.stop_gradient(jnp.stack(gaps).max().astype(origin.dtype))


def scaled(x: Array, scale: Array) -> Array:
    """`scale * x`, in which a logit of `-inf` has no derivative."""
    return jnp.where(jnp.isinf(x), x, scale * finite(x))


def follow[Extra](
    solve: Callable[[Array, Array, Array], tuple[Outcome[Search], Extra]],
    start: Array,
    origin: Array,
    gap: Array,
    valid: Any,
    is_best: Callable[[Outcome[Search]], Array],
) -> tuple[Outcome[Search], Extra, Extra]:
    """The better of a search from `start` and, if the origin is saturated, one along the path.

    `solve(scale, start, valid)` searches with the origin scaled, and `is_best` says that nothing can beat an
    outcome. Whatever else `solve` returns is given for the first search and for the one chosen.
    """
    last = jnp.where(gap > _SATURATED, jnp.ceil(jnp.log(gap / _SOFT) / jnp.log(_GROWTH)) + 1, 0)

    def stage(carry: tuple) -> tuple:
        index, going, x, plain, _, steps = carry
        scale = jnp.where(index == 0, 1, _GROWTH ** (index - last)).astype(start.dtype)
        x = jnp.where(index == 1, scaled(origin, scale), x)
        # What the path never moved, such as the policy in a state that is never visited, is as it was given.
        x = jnp.where((index == last) & (index > 0) & (x == softest), origin, x)
        found = solve(scale, x, going & valid)
        outcome = found[0]
        more = jnp.where(index == 0, ~is_best(outcome), outcome.status < Status.INFEASIBLE)
        plain = choose(index == 0, found, plain)
        return index + 1, more & (index < last), outcome.state.point.x, plain, found, steps + outcome.steps

    softest = scaled(origin, (_GROWTH ** (1 - last)).astype(start.dtype))
    # One loop for every search compiles the solver once.
    solve = eqx.filter_closure_convert(solve, gap, start, jnp.asarray(True))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve, gap, start, jnp.asarray(True)))
    first = (jnp.int32(0), jnp.asarray(True), start, blank, blank, jnp.int32(0))
    *_, plain, path, steps = jax.lax.while_loop(lambda carry: carry[1], stage, first)
    outcome, extra = choose(_prefer(path[0], plain[0]), path, plain)
    return outcome._replace(steps=steps), plain[1], extra


def _prefer(path: Outcome[Search], plain: Outcome[Search]) -> Array:
    """A lower value within the bounds wins even unconverged, since it refutes the other's convergence."""

    def beats(one: Outcome[Search], other: Outcome[Search]) -> Array:
        lower = one.state.point.values[0] < other.state.point.values[0] - margin
        return (one.status < Status.INFEASIBLE) & one.state.inside & lower

    # A search that stalled may have lost its estimate of the noise along with its multipliers.
    margin = jnp.where(path.status == Status.CONVERGED, 4 * path.state.noise, finite(plain.state.noise))
    nearer = (path.status == Status.INFEASIBLE) & ~(path.state.point.values[0] >= plain.state.point.values[0])
    return (
        beats(path, plain)
        | ((path.status < plain.status) & ~beats(plain, path))
        | (nearer & (plain.status == Status.INFEASIBLE))
    )
