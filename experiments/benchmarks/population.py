"""`fit_population` beside the same model in Stan, in effective draws a second with the warm-up included.

The variable CMDSTAN names CmdStan's folder, as conda-forge's package sets it; without it, Stan is left out.
Each side runs 4 chains of 1,000 draws on all cores with its own default warm-up, and ArviZ judges both.
"""

import concurrent.futures
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit, logit

import telicjax as tx
from experiments.benchmarks.harness import measure, measure_once

COLUMNS = ["sampler", "time", "compile", "R-hat", "divergences"]
COLUMNS += ["effective draws a second: least", "least of the population's", "median", "agreement"]
SOURCE = Path(__file__).with_suffix(".stan")
BOUNDS = tx.QLearner().bounds
_FAST = ["STANCFLAGS=--O1", "STAN_NO_RANGE_CHECKS=true", "CXXFLAGS_OPTIM=-march=native"]


class Line(NamedTuple):
    cells: list


def build_stan():
    """The compiled model, which is kept between runs."""
    folder = Path(tempfile.gettempdir(), f"telicjax-stan-{os.getuid()}")
    folder.mkdir(exist_ok=True)
    program = Path(shutil.copy2(SOURCE, folder)).with_suffix("")
    subprocess.run(
        ["make", *_FAST, program], cwd=os.environ["CMDSTAN"], check=True, stdout=subprocess.DEVNULL
    )
    return program


def run_stan(program, episodes, priors, centred, seed):
    """The draws under our names, the number of divergences, and the seconds that the chains took."""
    mask = np.asarray(episodes.mask)
    data = {"S": len(mask), "N": mask.sum(), "trials": mask.sum(1), "centred": int(centred)}
    data |= {"choice": np.asarray(episodes.actions)[mask], "reward": np.asarray(episodes.rewards)[mask]}
    data |= {"prior_mean": [logit(priors[name].median / high) for name, (_, high) in BOUNDS.items()]}
    data |= {
        f"prior_{part}": [getattr(priors[name], part) for name in BOUNDS] for part in ("scale", "spread")
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        Path(folder, "data.json").write_text(json.dumps({k: np.asarray(v).tolist() for k, v in data.items()}))

        def chain(i):
            command = f"sample id={i} random seed={seed} data file=data.json output file={i}.csv".split()
            subprocess.run([program, *command], cwd=folder, check=True, capture_output=True)
            return Path(folder, f"{i}.csv")

        timing = measure_once(lambda: list(pool.map(chain, range(1, 5))))
        tables = [pd.read_csv(path, comment="#") for path in timing.result]

    def column(prefix):
        return np.stack([table.filter(regex=f"^{prefix}").to_numpy() for table in tables])

    draws = xr.Dataset()
    for i, (name, (_, high)) in enumerate(BOUNDS.items()):
        draws[name] = (("chain", "draw", "subject"), column(name))
        draws[f"{name}_typical"] = (("chain", "draw"), high * expit(column("mu")[..., i]))
        draws[f"{name}_spread"] = (("chain", "draw"), column("sigma")[..., i])
    return draws, int(column("divergent__").sum()), timing.seconds


def flat(values):
    return np.concatenate([np.ravel(values[name]) for name in sorted(values.data_vars)])


def line(name, draws, divergences, seconds, compiling="", reference=None):
    import arviz as az

    ess, agreement = az.ess(draws), ""
    top = min(float(own) for own in ess.data_vars.values() if not own.ndim)
    if reference is not None:
        gaps = flat(draws.mean(("chain", "draw"))) - flat(reference.mean(("chain", "draw")))
        errors = np.hypot(flat(az.mcse(draws)), flat(az.mcse(reference)))
        ratios = flat(draws.std(("chain", "draw"))) / flat(reference.std(("chain", "draw")))
        agreement = (
            f"{len(gaps)} means differ by {np.sqrt(np.mean((gaps / errors) ** 2)):.2f} MCSE (rms), "
            f"at most {np.abs(gaps / errors).max():.1f}; median ratio of SDs {np.median(ratios):.3f}"
        )
    rates = [f"{count / seconds:.3g}" for count in (flat(ess).min(), top, np.median(flat(ess)))]
    r_hat = f"{flat(az.rhat(draws)).max():.3f}"
    return Line([name, f"{seconds:.1f} s", compiling, r_hat, str(divergences), *rates, agreement])


def against_stan(episodes, seed=1):
    """For two arms that pay 0 or 1, and one episode a subject."""
    key = jax.random.key(seed)
    ours = measure(lambda: tx.fit_population(tx.QLearner(), episodes, key=key), repeats=1)
    fit, draws = ours.result, ours.result.posterior["posterior"].to_dataset()
    yield line("telicjax", draws, fit.divergences, ours.seconds, f"{ours.compile_seconds:.1f} s")
    for name in ("non-centred", "centred") if "CMDSTAN" in os.environ else ():
        theirs = run_stan(build_stan(), episodes, fit.priors, name == "centred", seed)
        yield line(f"Stan, {name}", *theirs, reference=draws)


def simulated():
    random = np.random.default_rng(0)
    truth = tx.QLearner(expit(random.normal(-0.8, 1, 97)), 50 * expit(random.normal(-2.5, 0.5, 97)))
    yield from against_stan(tx.simulate_choices(truth, [0.33, 0.17], 100, key=jax.random.key(0)))


JOBS = {"scale_simulated": simulated}
