"""What a bottleneck compresses, and the two informations by which an encoder is judged."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from telicjax.core.information import conditional_information, normalize_table
from telicjax.core.logspace import normalize, safe_divide, safe_log
from telicjax.numerics.linear.dense import matmul


class Source(eqx.Module):
    """Items `X` whose clusters `T` should predict an outcome `Y` in a context `Z`.

    Relevance is `I(T;Y|Z)`, or `I(Z;Y|T)` with `synergy`. The plain bottleneck has one context. For goal
    clusters the items are goals, the contexts states and the outcomes actions.

    Attributes:
        joint: `p(x, z, y)`.
        mass: `p(x)`.
        profiles: `p(z, y | x)`, in the layout that multiplies fastest.
        overall: `p(z, y)`.
    """

    joint: Float[Array, "X Z Y"]
    mass: Float[Array, " X"]
    profiles: Float[Array, "ZY X"]
    overall: Float[Array, "1 Z Y"]
    synergy: bool = eqx.field(static=True)

    def __init__(self, joint: Float[Array, "X Z Y"], synergy: bool = False) -> None:
        self.joint, self.synergy = joint, synergy
        self.mass, self.overall = joint.sum((1, 2)), joint.sum(0, keepdims=True)
        self.profiles = safe_divide(joint.reshape(len(joint), -1), self.mass[:, None]).T

    def pool(self, encoder: Float[Array, "X T"]) -> Float[Array, "T Z Y"]:
        """`p(t, z, y)`."""
        pooled = matmul(encoder.T, self.joint.reshape(len(encoder), -1))
        return pooled.reshape(-1, *self.joint.shape[1:])

    def complexity(self, encoder: Float[Array, "X T"]) -> Float[Array, ""]:
        """`I(X;T)`."""
        return table_information(self.mass[:, None] * encoder)

    def relevance(self, encoder: Float[Array, "X T"]) -> Float[Array, ""]:
        """`I(T;Y|Z)` or `I(Z;Y|T)`."""
        pooled = self.pool(encoder)
        return table_information(pooled if self.synergy else pooled.swapaxes(0, 1))

    def encode(self, pooled: Float[Array, "T Z Y"], beta: Float[Array, ""]) -> Float[Array, "X T"]:
        """The best encoder for these clusters, proportional to `p(t) exp(-beta * distortion(x, t))`."""
        odds = self._odds(pooled, beta)
        return (odds / odds.sum(0, keepdims=True)).T

    def update(self, encoder: Float[Array, "X T"], beta: Float[Array, ""]) -> Float[Array, "X T"]:
        """The self-consistent update."""
        return self.encode(self.pool(normalize(encoder)), beta)

    def repool(self, pooled: Float[Array, "T Z Y"], beta: Float[Array, ""]) -> Float[Array, "T Z Y"]:
        """`pool(encode(pooled, beta))`, without forming the encoder."""
        odds = self._odds(pooled, beta)
        rows = self.joint.reshape(len(self.mass), -1) / odds.sum(0)[:, None]
        return matmul(odds, rows).reshape(pooled.shape)

    def gain(self, pooled: Float[Array, "T Z Y"]) -> Float[Array, "T Z Y"]:
        """The pointwise relevance of each cluster, up to what no clustering changes."""
        # Odds against the undivided table are small where there is little information, and keep its digits.
        gain = _log_odds(pooled, self.overall)
        if self.synergy:
            gain = gain - _log_odds(pooled.sum(1, keepdims=True), self.overall.sum(1, keepdims=True))
        return gain

    def _odds(self, pooled: Array, beta: Array) -> Float[Array, "T X"]:
        fit = matmul(beta * self.gain(pooled).reshape(len(pooled), -1), self.profiles)
        logits = safe_log(pooled.sum((1, 2)))[:, None] + fit
        return jnp.exp(logits - jax.lax.stop_gradient(logits.max(0, keepdims=True)))


def as_joint(table: Array, valid: Array) -> Array:
    """The table normalized. An invalid one is replaced, so that its NaN cannot reach a shared parameter."""
    return normalize_table(jnp.where(valid, table, 1))


def floored(probs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Probabilities plus the least amount (1e-18 in float32) whose logarithm has two finite derivatives.

    A matrix product cannot cancel the logarithm of 0 with a weight of 0.
    """
    return probs + 10 * jnp.finfo(probs.dtype).tiny ** 0.5


def _log_odds(table: Array, base: Array) -> Array:
    # Neither scale changes the encoder, and the derivatives of a quotient by a vanishing sum overflow.
    table, base = floored(table), jax.lax.stop_gradient(floored(base))
    table = table / jax.lax.stop_gradient(table.sum(-1, keepdims=True))
    return jnp.log(normalize(table) * (base.sum(-1, keepdims=True) / base))


def table_information(joint: Float[Array, "*Z X Y"]) -> Float[Array, ""]:
    """`I(X;Y|Z)`, where probabilities may be vanishingly small."""
    # Masses that vanish would overflow the derivatives of a quotient, and add nothing to the value.
    joint = jnp.where(joint < floored(jnp.zeros((), joint.dtype)), 0, joint)
    return conditional_information(joint)
