"""Check the bottleneck against published results; exits with 1 if any is missed.

    python -m experiments.published_bottlenecks DATA [--betas 1500] [--float64]

DATA holds two folders:

- `dit_ib_cases`: `joint_pxy.csv` (x, y, p) and `expected.csv`, the numbers of `test_simple_ib_1` in
  `tests/rate_distortion/test_curves.py` of https://github.com/dit/dit.
- `zaslavsky2018_color_ib`: the World Color Survey's chips `cnum-vhcm-lab-new.txt` and the prior
  `zkrt18_prior.npy` of Zaslavsky, Kemp, Regier and Tishby (2018), both in `src/examples/colors/data` of
  https://github.com/CLMBRs/ultk at commit b852ce8.
"""

import argparse
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import telicjax as tx

PERCEPTUAL_VARIANCE = 64
PUBLISHED_END_BITS = {"complexity": 7.412368, "relevance": 4.3712001328}


def dit_cases(folder):
    joint = pd.read_csv(folder / "joint_pxy.csv").pivot(index="x", columns="y", values="p").fillna(0)
    for case in pd.read_csv(folder / "expected.csv").itertuples():
        result = tx.information_bottleneck(joint.to_numpy(), beta=case.beta, key=jax.random.key(0))
        found = tx.bits(np.array([result.complexity, result.relevance]))
        error = np.abs(found - [case.complexity_bits, case.relevance_bits]).max()
        claim = f"dit, beta {case.beta:g}: {found[0]:.6f} and {found[1]:.6f} bits, off by {error:.1e}"
        yield claim, bool(result.converged) and error <= case.abs_tol


def colour_joint(folder):
    chips = pd.read_csv(folder / "cnum-vhcm-lab-new.txt", sep="\t").sort_values("#cnum")
    colours = chips[["L*", "a*", "b*"]].to_numpy()
    meanings = np.exp(-cdist(colours, colours, "sqeuclidean") / (2 * PERCEPTUAL_VARIANCE))
    return np.load(folder / "zkrt18_prior.npy") * meanings / meanings.sum(1, keepdims=True)


def colour_naming(folder, count):
    # The curve does most of its rising just above beta = 1.
    betas = 1 + np.geomspace(1e-3, 2**13, count)
    start = time.perf_counter()
    curve = jax.block_until_ready(tx.bottleneck_curve(colour_joint(folder), betas, key=jax.random.key(0)))
    seconds, solved = time.perf_counter() - start, int(curve.converged.sum())
    yield f"colour naming: {solved} of {count} betas converged in {seconds:.0f} s", solved == count

    points = {name: tx.bits(np.asarray(getattr(curve, name), float)) for name in PUBLISHED_END_BITS}
    rounding = 100 * np.finfo(curve.relevance.dtype).eps
    # Row i holds every point's height above the tangent at point i, whose slope is 1 / beta.
    heights = points["relevance"][None] - points["complexity"][None] / betas[:, None]
    bulge = np.max(heights - np.diag(heights)[:, None])
    yield f"concave: no point is more than {bulge:.1e} bit above another's tangent", bulge <= rounding
    fall = max(0, *(-np.diff(values).min() for values in points.values()))
    yield f"monotone: the largest fall between neighbouring points is {fall:.1e} bit", fall <= 1e-3
    for name, published in PUBLISHED_END_BITS.items():
        end = points[name][-1]
        yield f"{name} ends at {end:.6f} bits; published: {published:.6f}", abs(end - published) <= 1e-4


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--betas", type=int, default=1500)
    parser.add_argument("--float64", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.float64)
    checks = [
        *dit_cases(options.data / "dit_ib_cases"),
        *colour_naming(options.data / "zaslavsky2018_color_ib", options.betas),
    ]
    for claim, holds in checks:
        print("ok    " if holds else "MISSED", claim)
    sys.exit(not all(holds for _, holds in checks))


if __name__ == "__main__":
    main()
