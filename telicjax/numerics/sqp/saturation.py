"""The way off a plateau, where a search's quadratic model sees nothing left to gain.

An action of probability 1e-12 has a gradient of that size, however much better it is than the rest. Its
gradient over its Fisher information, which is its advantage, does not vanish. Before a search stops, it
therefore moves every parameter with such an advantage, and stops only if they all saturate further.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from telicjax.numerics.linear.dense import matmul
from telicjax.numerics.sqp.model import RADIUS, Point, Search, Shape


def escape_move(search: Search, shape: Shape, least_gain: Array, failed: Array) -> Float[Array, " N"]:
    """A step downhill for each parameter that may gain more than `least_gain`, and 0 for the others.

    The steps are equal, so that a good action cannot fall behind the dominant one while bad ones are shed.
    After a move that `failed`, only parameters far more saturated than its least saturated are tried again.
    """
    _, values, jacobian, metric, _, _ = search.point
    gradient, price = matmul(search.weights, jacobian), shape.price(search.multipliers)
    advantage = jnp.abs(gradient) / metric
    gain = jnp.minimum(advantage, values[0]) if shape.nonnegative else advantage
    ceiling = jnp.max(jnp.where(failed != 0, metric, 0)) / 16
    # At a price on divergence, a log-probability is about `advantage / price` from where it belongs.
    # Any nearer than this, two steps could carry it over and back for ever.
    chosen = (advantage > 1.25 * RADIUS * price) & (gain > least_gain) & ((metric < ceiling) | (ceiling == 0))
    length = jnp.minimum(RADIUS, 0.05 * jax.lax.rsqrt(jnp.max(jnp.where(chosen, metric, 0))))
    return jnp.where(chosen, -length * jnp.sign(gradient), 0)


def judge_escape(search: Search, new: Point, noise: Array) -> tuple[Bool[Array, ""], ...]:
    """Whether that step did no harm, whether it only saturated, and whether it undid some saturation."""
    old, still = search.point, search.move == 0
    # A merit function would charge for the step, and give no credit for the room it makes under a bound.
    harmless = matmul(search.weights, new.values - old.values) <= noise
    factor = jnp.exp(jnp.max(jnp.abs(search.move)) / 2)
    # A rare action may turn out to be good once the choices that follow it have improved.
    before, after = (-search.move * matmul(search.weights, p.jacobian) / p.metric for p in (old, new))
    futile = jnp.all(still | ((new.metric < old.metric / factor) & (after > 0.95 * before)))
    return harmless, futile, jnp.any(~still & (new.metric > old.metric * factor))
