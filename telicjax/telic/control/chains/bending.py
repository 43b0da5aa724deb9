"""Moving waypoints of several features in every direction, by quasi-Newton steps on the largest step.

Each move solves `min δ + moveᵀ B move / 2` with every step's linear model equal to `δ` (Han's method).
Moves are in the chain's `directions`, and costs in units of its largest step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from telicjax.numerics.linear.dense import einsum, matmul
from telicjax.numerics.loop import choose
from telicjax.numerics.parameters import finite
from telicjax.numerics.quasi_newton import WholeInverse
from telicjax.numerics.sqp.model import RADIUS
from telicjax.numerics.training import Optimizer
from telicjax.telic.control.chains.derivatives import Chain, Problem, retrace
from telicjax.telic.control.chains.spacing import unevenness


class Bending(NamedTuple):
    """The last chain that was kept, and the move from it that is being tried.

    Attributes:
        slopes: of each step's cost.
        gain: the share of the largest step that the model expects to save, or infinity before the first move.
        travelled, memory: the parameters and the state of a user's optimizer.
    """

    points: Float[Array, "links N"]
    costs: Float[Array, " links"]
    weights: Float[Array, " links"]
    slopes: Float[Array, "links links*K"]
    directions: Float[Array, "links K N"]
    curvature: WholeInverse
    move: Float[Array, " links*K"]
    gain: Float[Array, ""]
    travelled: Float[Array, " links*K"]
    memory: PyTree

    @property
    def guides(self) -> Float[Array, "links N"]:
        """Policies whose moments are the waypoints to try."""
        return self.points + einsum("wk,wkn->wn", self.move.reshape(len(self.costs), -1), self.directions)


def blank_bending(chain: Chain, optimizer: Optimizer | None) -> Bending:
    """Before the first move. The curvature is that of a string held at the origin alone."""
    point, costs = chain.links.state.point, chain.costs
    directions, index = (
        jnp.zeros_like(point.jacobian[:, 1:]),
        jnp.arange(1, len(costs) + 1, dtype=costs.dtype),
    )
    string = jnp.minimum(index[:, None], index[None]) * jnp.outer(chain.movable, chain.movable)
    inverse = jnp.kron(string * (chain.waypoints + 1) / 2, jnp.eye(directions.shape[1], dtype=costs.dtype))
    move, slopes = jnp.zeros_like(inverse[0]), jnp.zeros((len(costs), len(inverse)), costs.dtype)
    curvature, gain = WholeInverse(inverse, jnp.asarray(False)), jnp.full_like(costs[0], jnp.inf)
    memory = None if optimizer is None else optimizer.init(move)
    return Bending(point.x, costs, chain.weights, slopes, directions, curvature, move, gain, move, memory)


def bend(old: Bending, problem: Problem, optimizer: Optimizer | None) -> tuple[Bending, Bool[Array, ""]]:
    """Keep the chain that the move gave and plan the next, or else shorten the move. Says if it was kept."""
    chain, first = problem.chain, old.gain == jnp.inf
    costs, shifts = chain.costs / chain.unit, jnp.zeros_like(old.directions[..., 0])
    slopes = (
        jax.jacfwd(lambda shifts: retrace(shifts, problem)[2])(shifts).reshape(len(costs), -1) / chain.unit
    )
    rise = matmul(old.weights, chain.costs - old.costs) / chain.unit
    noise = 1e-5 + 8 * jnp.finfo(costs.dtype).eps / chain.unit
    lower = (rise <= noise) | (optimizer is not None)
    kept = jnp.isfinite(slopes).all() & (first | (lower & (unevenness(chain.costs, chain.waypoints) < 0.6)))

    change = matmul(old.weights, slopes - old.slopes)
    convex = matmul(old.move, change) > 0.01 * jnp.linalg.norm(old.move) * jnp.linalg.norm(change)
    curvature = choose(convex & ~first, old.curvature.update(old.move, change), old.curvature)
    pulls = matmul(slopes, curvature.inverse)
    used, spare = chain.used.astype(costs.dtype), jnp.diag(~chain.used).astype(costs.dtype)
    system = jnp.block(
        [[matmul(pulls, slopes.T) + spare, used[:, None]], [used[None], jnp.zeros_like(used[:1, None])]]
    )
    inverse = jnp.linalg.inv(system)
    solution = matmul(inverse, jnp.append(costs, 1))
    weights, move = solution[:-1], -matmul(solution[:-1], pulls)
    gain, travelled, memory = jnp.abs(1 - solution[-1]), old.travelled, old.memory
    if optimizer is not None:
        gradient, value = matmul(weights, slopes), matmul(weights, costs)

        def model(parameters: Array) -> Array:
            away = parameters - old.travelled
            return value + matmul(away, gradient) + matmul(away, away) / (chain.waypoints + 1)

        travelled, memory = optimizer.step(travelled, memory, value, gradient, model)
        move = travelled - old.travelled
        move -= matmul(matmul(inverse, jnp.append(costs + matmul(slopes, move), 0))[:-1], pulls)

    new = Bending(
        chain.links.state.point.x,
        chain.costs,
        weights,
        slopes,
        chain.directions(),
        curvature,
        move,
        gain,
        travelled,
        memory,
    )
    stretch = jnp.linalg.norm(jnp.diff(move.reshape(shifts.shape), axis=0, prepend=0), axis=1)
    reach = jnp.maximum(
        2 * jnp.max(stretch * chain.movable), jnp.abs(finite(new.guides - new.points)).max() / RADIUS
    )
    new = new._replace(move=move / jnp.maximum(reach, 1))
    kept &= jnp.isfinite(move).all()
    return choose(kept, new, old._replace(move=old.move / 3)), kept
