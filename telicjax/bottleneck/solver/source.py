"""What a bottleneck compresses, and the two informations by which an encoder is judged."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.information import normalize_table
from telicjax.core.logspace import normalize, safe_log
from telicjax.numerics.linear.dense import einsum, matmul


class Source(eqx.Module):
    """Items `X` whose clusters `T` should predict an outcome `Y` in a context `Z`.

    Relevance is `I(T;Y|Z)`, or `I(Z;Y|T)` with `synergy`. The plain bottleneck has one context. For goal
    clusters the items are goals, the contexts states and the outcomes actions.

    Attributes:
        joint: `p(x, z, y)`.
        mass: `p(x)`.
        profiles: `p(z, y | x)`.
        overall: `p(z, y)`.
    """

    joint: Float[Array, "X Z Y"]
    mass: Float[Array, " X"]
    profiles: Float[Array, "X ZY"]
    overall: Float[Array, "1 Z Y"]
    synergy: bool = eqx.field(static=True)

    def __init__(self, joint: Float[Array, "X Z Y"], synergy: bool = False) -> None:
        self.joint, self.synergy = joint, synergy
        self.mass, self.overall = joint.sum((1, 2)), joint.sum(0, keepdims=True)
        self.profiles = joint.reshape(len(joint), -1) / jnp.where(self.mass == 0, 1, self.mass)[:, None]

    def pool(self, encoder: Float[Array, "X T"]) -> Float[Array, "T Z Y"]:
        """`p(t, z, y)`."""
        pooled = matmul(encoder.T, self.joint.reshape(len(encoder), -1))
        return pooled.reshape(-1, *self.joint.shape[1:])

    def complexity(self, encoder: Float[Array, "X T"]) -> Float[Array, ""]:
        """`I(X;T)`."""
        return table_information(encoder.T * self.mass[None])

    def relevance(self, encoder: Float[Array, "X T"]) -> Float[Array, ""]:
        """`I(T;Y|Z)` or `I(Z;Y|T)`."""
        return information(self.pool(encoder), (1,) if self.synergy else (0,), (2,))

    def lagrangian(self, encoder: Float[Array, "X T"], beta: Float[Array, ""]) -> Float[Array, ""]:
        """`complexity - beta * relevance`."""
        return self.complexity(encoder) - beta * self.relevance(encoder)

    def encode(self, pooled: Float[Array, "T Z Y"], beta: Float[Array, ""]) -> Float[Array, "X T"]:
        """The best encoder for these clusters, proportional to `p(t) exp(-beta * distortion(x, t))`."""
        odds = self.odds(beta * self.gain(pooled), safe_log(pooled.sum((1, 2))))
        return (odds / odds.sum(0, keepdims=True)).T

    def update(self, encoder: Float[Array, "X T"], beta: Float[Array, ""]) -> Float[Array, "X T"]:
        """The self-consistent update."""
        return self.encode(self.pool(normalize(encoder)), beta)

    def gain(self, pooled: Float[Array, "T Z Y"]) -> Float[Array, "T Z Y"]:
        """The pointwise relevance of each cluster, up to what no clustering changes."""
        # Odds against the undivided table are small where there is little information, and keep its digits.
        gain = _log_odds(pooled, self.overall)
        if self.synergy:
            gain = gain - _log_odds(pooled.sum(1, keepdims=True), self.overall.sum(1, keepdims=True))
        return gain

    def odds(self, slopes: Float[Array, "T Z Y"], offsets: Array | None = None) -> Float[Array, "T X"]:
        """An encoder whose logits are linear in an item's profile, up to a factor for each item."""
        logits = einsum("tf,xf->tx", slopes.reshape(len(slopes), -1), self.profiles)
        logits = logits if offsets is None else logits + offsets[:, None]
        return jnp.exp(logits - jax.lax.stop_gradient(logits.max(0, keepdims=True)))


def as_joint(table: Array, valid: Array) -> Array:
    """The table normalized. An invalid one is replaced, so that its NaN cannot reach a shared parameter."""
    # Without the barrier, XLA compiles the division again inside each of its users.
    return jax.lax.optimization_barrier(normalize_table(jnp.where(valid, table, 1).ravel())).reshape(
        table.shape
    )


def floored(probs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Probabilities plus the least amount (1e-18 in float32) whose logarithm has two finite derivatives.

    A matrix product cannot cancel the logarithm of 0 with a weight of 0.
    """
    return probs + 10 * float(jnp.finfo(probs.dtype).tiny) ** 0.5


# The logarithms below are of quotients, which keeps their digits. Their derivatives are written out because
# those of a quotient by a vanishing sum overflow. On a CPU, plain arithmetic beside a large sum compiles at
# no cost, where a `where` makes a kernel of its own.


@jax.custom_jvp
def _log_odds(table: Array, base: Array) -> Array:
    table, base = floored(table), floored(base)
    return jnp.log(table / table.sum(-1, keepdims=True) * (base.sum(-1, keepdims=True) / base))


@_log_odds.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The base does not change the encoder.
    table, change = floored(primals[0]), tangents[0]
    return _log_odds(primals[0], jax.lax.stop_gradient(primals[1])), change / table - _growth(
        change, table, (-1,)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def pointwise(table: Array, first: tuple[int, ...], second: tuple[int, ...]) -> Array:
    """The pointwise information between two sets of a table's axes, given the rest."""
    table = floored(table)
    rows, columns = table.sum(second, keepdims=True), table.sum(first, keepdims=True)
    return jnp.log(table * rows.sum(first, keepdims=True) / (rows * columns))


@pointwise.defjvp
def _(
    first: tuple[int, ...], second: tuple[int, ...], primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    growth = functools.partial(_growth, tangents[0], floored(primals[0]))
    change = growth(()) + growth(first + second) - growth(first) - growth(second)
    return pointwise(primals[0], first, second), change


def _growth(change: Array, table: Array, axes: tuple[int, ...]) -> Array:
    return change.sum(axes, keepdims=True) / table.sum(axes, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def information(table: Array, first: tuple[int, ...], second: tuple[int, ...]) -> Float[Array, ""]:
    """The information between two sets of a joint's axes given the rest, with no derivative at a zero."""
    return jnp.maximum(jnp.sum(table * pointwise(table, first, second)), 0)


@information.defjvp
def _(
    first: tuple[int, ...], second: tuple[int, ...], primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    (table,), (change,) = primals, tangents
    slopes = jnp.where(table < floored(jnp.zeros((), table.dtype)), 0, pointwise(table, first, second))
    return information(table, first, second), jnp.sum(slopes * change)


def table_information(joint: Float[Array, "*Z X Y"]) -> Float[Array, ""]:
    """`I(X;Y|Z)`, where probabilities may be vanishingly small."""
    return information(joint, (-2,), (-1,))
