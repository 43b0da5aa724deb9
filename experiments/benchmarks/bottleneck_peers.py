"""sib-clustering, embo and dit on the bottleneck's jobs, and NumPy where there is no library."""

import math
import os

import numpy as np
import scipy.sparse
from scipy.special import entr, softmax


def sib_rows(policy):
    """With states and goals independent, goal clusters are the plain bottleneck with `Y = (S, A)`."""
    probs = np.asarray(policy.probs, float)
    return scipy.sparse.csr_matrix(np.where(probs < 1e-6, 0, probs).reshape(len(probs), -1))


def sib_bits(rows, n_clusters, restarts, settings, seed=0):
    from sib import SIB

    jobs = -1 if restarts > 1 else 1
    return SIB(n_clusters, seed, jobs, n_init=restarts, **settings).fit(rows).score_


def embo_lagrangians(joint, betas, **options):
    """On all cores. embo measures divergences in bits, and spaces its betas evenly."""
    from embo import InformationBottleneck

    low, high = betas[[0, -1]] * math.log(2)
    complexity, relevance, *_ = InformationBottleneck(
        pxy=joint.copy(),
        minbeta=low,
        maxbeta=high,
        numbeta=len(betas),
        processes=os.cpu_count(),
        ensure_monotonic_bound=False,
        **options,
    ).get_bottleneck()
    return (np.array(complexity) - betas * np.array(relevance)) * math.log(2)


def dit_first_step(joint, beta):
    """One iteration of one restart at one beta, of the hundreds that dit's curve takes."""
    from dit.rate_distortion.blahut_arimoto import blahut_arimoto_ib

    return blahut_arimoto_ib(joint, beta, max_iters=1, restarts=1)[0].rate


def parallel_lagrangian(joint, size, beta, seed=0, restarts=16):
    """The parallel bottleneck's self-consistent updates, vectorized over random starts."""
    mass = joint.sum(1)
    encoders = list(np.random.default_rng(seed).dirichlet(np.full(size, 0.3), (2, restarts, len(joint))))
    for _ in range(10_000):
        before = encoders[0]
        for _ in range(2):
            own, other = encoders
            pairs = (own[..., None] * other[..., None, :]).reshape(restarts, len(joint), -1)
            pooled = pairs.swapaxes(1, 2) @ joint + 1e-100
            fit = (joint / mass[:, None]) @ np.log(pooled / pooled.sum(2, keepdims=True)).swapaxes(1, 2)
            fit = np.einsum("rxtu,rxu->rxt", fit.reshape(*own.shape, size), other)
            encoders = [other, softmax(np.log(mass @ own + 1e-100)[:, None] + beta * fit, axis=2)]
        if np.max(np.abs(encoders[0] - before).sum(2) @ mass) < 1e-4:
            break
    complexity = sum(entr(mass @ q).sum(1) - entr(q).sum(2) @ mass for q in encoders)
    relevance = entr(pooled.sum(2)).sum(1) + entr(joint.sum(0)).sum() - entr(pooled).sum((1, 2))
    return np.min(complexity - beta * relevance)
