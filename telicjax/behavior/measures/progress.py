"""How far a subject's recent experience is from a telic state, trial by trial."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from telicjax.behavior.measures.segments import segment_sums
from telicjax.core.checks import as_float, require, require_count, require_finite, require_shape
from telicjax.core.logspace import safe_log
from telicjax.core.sharding import jit
from telicjax.core.status import AbstractResult, Status
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.projection.project import project
from telicjax.telic.representation import DEFAULT_STATE, Representation
from telicjax.telic.state import TelicState
from telicjax.worlds.episodes import Episodes

# Windows are built for about this many trials at a time, which bounds the memory.
_CHUNK = 2**15


class TelicProgress(AbstractResult):
    """Every field is by episode and trial. Outside `episodes.mask` numbers are NaN and the state is -1.

    Attributes:
        distance: the telic distance from recent experience to the target, in nats a trial.
        moments: the mean features of the recent trials.
        state: the index of the telic state that those means are in.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 1, 0]], rewards=[[0, 0, 0, 1]])
        >>> tx.telic_progress(episodes, tx.TelicState(0.5), window=4).moments.ravel().tolist()
        [0.0, 0.0, 0.0, 0.25]
    """

    distance: Float[Array, "E T"]
    moments: Float[Array, "E T K"]
    state: Int[Array, "E T"]
    _advice: ClassVar = {
        Status.STEP_LIMIT: "Rescale the features, or use float64 (JAX_ENABLE_X64=1).",
        Status.NO_PROGRESS: "Rounding hides further gains. Use float64 (JAX_ENABLE_X64=1).",
        Status.INFEASIBLE: "The target is beyond the features seen. Give the task's feature_range.",
    }

    def _shown(self) -> dict[str, PyTree]:
        # Every trial is a lane. Those outside the mask repeat a solved one, which leaves the ranges alone.
        known = ~jnp.isnan(self.distance)
        solved, shown = jnp.argmax(known & self.converged), {"distance": self.distance, "state": self.state}
        return {name: jnp.where(known, values, values.ravel()[solved]) for name, values in shown.items()}


def telic_progress(
    episodes: Episodes,
    states: Representation | TelicState,
    *,
    features: Float[ArrayLike, "E T *K"] | None = None,
    window: int = 20,
    feature_range: Float[ArrayLike, "*K 2"] | None = None,
) -> TelicProgress:
    """The telic state of the last `window` trials, and their telic distance to the most preferred state.

    The distance is `min KL(P ‖ recent trials)` over `P` in the target (Amir et al., Eq. 7). For it, the
    window also holds one imagined trial, split evenly among the least and the greatest of each feature in the
    subject's trials, or 0 and 1 where those fall short of the target. A run of losses is then far from
    winning, but not infinitely far.

    Args:
        states: a representation, or the one state that is the target.
        features: of each trial; by default its reward.
        feature_range: the task's least and greatest value of each feature, to imagine for every subject.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 1, 0]], rewards=[[0, 0, 0, 1]])
        >>> progress = tx.telic_progress(episodes, tx.TelicState(0.5), window=4)
        >>> round(float(progress.distance[0, 0]), 3)  # kl(1/2 ‖ 1/4)
        0.144
    """
    features = episodes.rewards if features is None else as_float(features)
    if features is None:
        raise ValueError("episodes has no rewards, so give features")
    shape = episodes.states.shape
    states = Representation([states]) if isinstance(states, TelicState) else states
    size = states.lower.shape[-1]
    require_shape("features", features, (*shape, size), *([shape] * (size == 1)))
    features, mask = features.reshape(*shape, size), episodes.mask
    message = "features holds NaN or an infinite value on an answered trial"
    require(lambda xp, f, m: xp.isfinite(f) | ~m[..., None], features, mask, message=message)
    if feature_range is not None:
        require_shape("feature_range", feature_range, (2,), (size, 2))
        feature_range = as_float(feature_range)
        require_finite("feature_range", feature_range)
    window = min(require_count("window", window), shape[1])
    return _progress(features, mask, episodes.subject, states, feature_range, window, episodes.n_subjects)


def subject_means(values: Float[ArrayLike, "E ..."], episodes: Episodes) -> Float[Array, "subjects ..."]:
    """Each subject's mean over their episodes, leaving out NaN; NaN where there is nothing else.

    Examples:
        >>> episodes = tx.Episodes([[0], [0], [0]], subject=["ann", "ann", "bob"])
        >>> tx.subject_means([1.0, 2.0, 5.0], episodes).tolist()
        [1.5, 5.0]
    """
    values = as_float(values)
    require_shape("values", values, (len(episodes), *(["..."] * (values.ndim - 1))))
    return _means(values, episodes.subject, episodes.n_subjects)


@jit
def _means(values: Array, subject: Array, subjects: int) -> Array:
    known = ~jnp.isnan(values)
    sums = segment_sums(jnp.stack([jnp.where(known, values, 0), known], 1), subject, subjects)
    return sums[:, 0] / sums[:, 1]


def _extremes(
    features: Array, mask: Array, subject: Array, target: TelicState, given: Array | None, subjects: int
) -> Float[Array, "subjects 2K K"]:
    """Each subject's trials with the least of each feature, then those with the greatest."""
    episodes, size = jnp.arange(len(features))[:, None], features.shape[-1]
    signed = jnp.where(mask[..., None], jnp.concatenate([features, -features], -1), jnp.inf)
    rows, least = features[episodes, signed.argmin(1)], jax.lax.stop_gradient(signed).min(1)
    holds = least == jax.ops.segment_min(least, subject, subjects)[subject]
    first = jax.ops.segment_min(jnp.where(holds, episodes, len(features)), subject, subjects)
    found = jnp.nan_to_num(rows[first, jnp.arange(2 * size)[None]]).reshape(subjects, 2, size, size)
    if given is None:
        low, high = found[:, 0], found[:, 1]
        low = jnp.where(low > target.upper[None, None], jnp.minimum(low, 0), low)
        high = jnp.where(high < target.lower[None, None], jnp.maximum(high, 1), high)
        ends = jnp.stack([low, high], 1)
    else:
        ends = given.reshape(-1, 2).T[None, :, None].astype(rows.dtype)
    return jnp.where(jnp.eye(size, dtype=bool)[None, None], ends, found).reshape(subjects, -1, size)


@jit
def _progress(
    features: Array,
    mask: Array,
    subject: Array,
    states: Representation,
    feature_range: Array | None,
    window: int,
    subjects: int,
) -> TelicProgress:
    rows, taken = features.reshape(mask.size, -1), mask.reshape(-1, 1)
    extremes = _extremes(features, mask, subject, states.best, feature_range, subjects)[subject]

    def trial(index: Array) -> TelicProgress:
        imagined = extremes[index // mask.shape[1]]
        back = jnp.arange(window)
        held = (back <= index % mask.shape[1]) & taken[index - back, 0]
        recent = jnp.where(held[:, None], rows[index - back], imagined[:1])
        weights = jnp.concatenate([held, jnp.full(len(imagined), 1 / len(imagined))]).astype(rows.dtype)
        outcomes = jnp.concatenate([recent, imagined])
        result = project(FiniteExperiences(safe_log(weights / weights.sum()), outcomes), states.best)
        moments = jnp.sum(held[:, None] * recent, 0) / jnp.maximum(held.sum(), 1)
        answered = taken[index, 0]
        return TelicProgress(
            jnp.where(answered, result.status, Status.CONVERGED).astype(jnp.int32),
            jnp.where(answered, result.residual, 0),
            result.steps,
            jnp.where(answered, result.distance, jnp.nan),
            jnp.where(answered, moments, jnp.nan),
            jnp.where(answered, states.index(moments), DEFAULT_STATE),
        )

    chunks = -(-mask.size // _CHUNK)
    width = -(-mask.size // chunks)
    indices = jnp.minimum(jnp.arange(chunks * width), mask.size - 1).reshape(chunks, width)
    return jax.tree.map(
        lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: mask.size].reshape(*mask.shape, *leaf.shape[2:]),
        jax.lax.map(jax.vmap(trial), indices),
    )
