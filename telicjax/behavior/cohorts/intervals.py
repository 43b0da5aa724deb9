"""The interval of a mean over subjects, or of the difference between two groups' means."""

import functools

import numpy as np
from jaxtyping import ArrayLike, Float

from telicjax.behavior.measures.estimates import Interval
from telicjax.core.checks import require_count

# Resampled means are held for about this many pairs of a resample and a quantity at a time.
_CHUNK = 2**20


def mean_interval(
    values: Float[ArrayLike, "subjects ..."],
    minus: Float[ArrayLike, "others ..."] | None = None,
    *,
    level: float = 0.95,
    n_resamples: int = 2000,
    seed: int = 0,
) -> Interval:
    """The mean `m` over subjects, the first axis, with an interval that suits small groups and skewed values.

    The interval runs from `m - t₊ s` to `m - t₋ s`, where `s` is the standard error. `t₋` and `t₊` are
    quantiles of `(m* - m) / s*` over resamples of the subjects, or Student's where those lie farther out.
    NaN values are left out, and with fewer than two subjects the ends are NaN. It runs in NumPy, on the host.

    Args:
        minus: the values of other subjects, whose mean is subtracted. Each group is resampled apart and has
            its own variance and Student quantile. Subtract paired values yourself.

    Examples:
        >>> [round(float(end), 2) for end in tx.mean_interval([1.0, 2.0, 3.0])]  # 2 ± 4.30 / √3
        [2.0, -0.48, 4.48]
    """
    samples = [np.asarray(sample, float) for sample in (values, minus) if sample is not None]
    if not all(sample.ndim and len(sample) for sample in samples):
        raise ValueError("values and minus must have a first axis with at least one subject")
    if (shape := samples[0].shape[1:]) != samples[-1].shape[1:]:
        raise ValueError(f"minus must have shape {['subjects', *shape]}, not {list(samples[-1].shape)}")
    if any(np.isinf(sample).any() for sample in samples):
        raise ValueError("values or minus holds an infinite value")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level}")
    resamples = require_count("n_resamples", n_resamples)
    # Sorting puts NaN last, and makes the result the same for any order of the subjects.
    samples = [np.sort(sample.reshape(len(sample), -1), 0) for sample in samples]
    sizes = np.stack([np.sum(~np.isnan(sample), 0) for sample in samples], 1)
    result = np.full((3, len(sizes)), np.nan)
    for size in np.unique(sizes[sizes.min(1) > 0], axis=0):
        alike = np.flatnonzero(np.all(sizes == size, 1))
        for columns in np.array_split(alike, -(-len(alike) * resamples // _CHUNK)):
            known = [sample[:n, columns] for sample, n in zip(samples, size, strict=True)]
            result[:, columns] = known[0].mean(0) - sum(other.mean(0) for other in known[1:])
            result[1:, columns] += _margins(known, level, resamples, seed) if size.min() > 1 else np.nan
    return Interval(*result.reshape(3, *shape))


def _margins(samples: list[np.ndarray], level: float, resamples: int, seed: int) -> np.ndarray:
    from scipy.special import stdtrit

    shift, spread, variances = 0, 0, []
    for side, sample in enumerate(samples):
        size, centred = len(sample), (sample - sample.mean(0)).T
        shares, variance = _shares(size, resamples, seed, side), sample.var(0, ddof=1)
        means = centred @ shares
        shift += (1 - 2 * side) * means
        # One more subject's worth of the observed variance keeps `s*` above 0 when a resample is all alike.
        spread += (centred**2 @ shares - means**2 + variance[:, None] / size) / size
        variances.append(variance / size)
    total = np.stack(variances).sum(0)
    varies = total > 0
    # Banerjee's margin. Welch's degrees of freedom cover only 92% where a group has two or three subjects.
    quantiles = stdtrit(np.array([[len(sample) - 1] for sample in samples]), (1 + level) / 2)
    student = np.sqrt((quantiles**2 * np.stack(variances)).sum(0)[varies] / total[varies])
    ratios = np.asarray(shift)[varies] / np.sqrt(np.asarray(spread)[varies])
    low, high = np.quantile(ratios, [(1 - level) / 2, (1 + level) / 2], axis=1)
    margins = np.zeros((2, len(total)))
    margins[:, varies] = -np.maximum(high, student), np.maximum(-low, student)
    return margins * np.sqrt(total)


@functools.lru_cache(8)
def _shares(size: int, resamples: int, seed: int, side: int) -> Float[np.ndarray, "size resamples"]:
    """Each subject's share of each resample."""
    random = np.random.default_rng([seed, side])
    return random.multinomial(size, np.full(size, 1 / size), resamples).T / size
