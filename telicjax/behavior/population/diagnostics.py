"""Whether chains agree and have enough draws (Vehtari et al. 2021), as ArviZ and Stan judge it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

MOST_R_HAT, LEAST_ESS = 1.01, 400
# Quantities are judged in blocks of about this many draws in all, which stay in the cache.
_BLOCK = 2**17


class Mixing(NamedTuple):
    """For each quantity: the greater of its bulk and folded R-hat, and its effective draws."""

    r_hat: Float[np.ndarray, "..."]
    ess_bulk: Float[np.ndarray, "..."]
    ess_tail: Float[np.ndarray, "..."]


def mixing(draws: Float[np.ndarray, "chains draws ..."]) -> Mixing:
    """From the normal scores of the ranks, in chains that are split in two."""
    chains, count, *shape = draws.shape
    halves = draws[:, count % 2 :].reshape(2 * chains * (count // 2), -1)
    step = max(1, _BLOCK // len(halves))
    blocks = [_mixing(halves[:, i : i + step].T.copy(), 2 * chains) for i in range(0, halves.shape[1], step)]
    return Mixing(*(np.concatenate(part).reshape(shape) for part in zip(*blocks, strict=True)))


def _mixing(rows: Float[np.ndarray, "quantities N"], chains: int) -> Mixing:
    from numpyro.diagnostics import effective_sample_size, gelman_rubin
    from scipy.special import ndtri

    total = rows.shape[1]
    normal = ndtri((np.arange(total) + 5 / 8) / (total + 1 / 4))

    def scores(values: np.ndarray) -> np.ndarray:
        ranked = np.empty_like(values)
        np.put_along_axis(ranked, np.argsort(values, 1), normal[None], 1)
        return np.moveaxis(ranked.reshape(len(values), chains, -1), 0, -1)

    def effective(values: np.ndarray) -> np.ndarray:
        # Draws that alternate can give a correlation time near or below 0.
        return total / np.maximum(total / effective_sample_size(values), 1 / np.log10(total))

    bulk, folded = scores(rows), scores(np.abs(rows - np.median(rows, 1, keepdims=True)))
    tails = [effective(1.0 * (bulk <= ndtri(share))) for share in (0.05, 0.95)]
    found = Mixing(np.maximum(gelman_rubin(bulk), gelman_rubin(folded)), effective(bulk), np.minimum(*tails))
    # Equal draws get ranks in no order, so chains that never moved could pass for chains that mix.
    moved = np.ptp(rows.reshape(len(rows), chains, -1), axis=2).all(1)
    return Mixing(*(np.where(moved, x, worst) for x, worst in zip(found, (np.inf, 0, 0), strict=True)))
