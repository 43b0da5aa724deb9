"""Running a study into a results folder, which is resumed if unfinished and never overwritten unasked."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import msgspec
import xarray as xr

from telicjax.io.results import load_results, save_results
from telicjax.policies.storage import save_policy
from telicjax.studies.config import Setup, load_config, study_module
from telicjax.studies.report import write_report
from telicjax.studies.study import Run
from telicjax.sweeps import hosts

_DRAWN = ("report.html", "figures/*.png", "tables/*.csv", "policies/*.npz")


def run_study(
    study: str | Path,
    settings: Mapping[str, Any] | Iterable[str] = (),
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> xr.Dataset | None:
    """Run a built-in study or a TOML file into the folder `out`, by default `results/<study>`.

    A folder that holds this very run is finished or left as it is. One that holds anything else is refused
    unless `overwrite`, and then loses its results only once the new ones are computed. Of several hosts, only
    the first returns the results.
    """
    setup = load_config(study, settings)
    folder = default_folder(study) if out is None else Path(out)
    identity = _identity(setup)
    hosts.require_same_everywhere("the study's settings or input files", identity)
    if not overwrite and hosts.share_json(hosts.on_leader(lambda: _holds(folder, identity))):
        return hosts.on_leader(lambda: _reuse(folder, Run(0, quiet=quiet)))

    run = Run(setup.config.seed, folder / "unfinished" / identity[:16], quiet=quiet)
    hosts.on_leader(lambda: _require_writable(folder))
    results = study_module(setup.name).compute(setup.config, run)
    config = json.dumps(msgspec.to_builtins(setup.config))
    results.attrs |= {"study": setup.name, "config": config, "seed": setup.config.seed, "run_hash": identity}
    return hosts.on_leader(lambda: _store(results, run, folder, overwrite))


def default_folder(study: str | Path) -> Path:
    """`results/<study>`, named after the config's file if there is one."""
    return Path("results") / Path(study).stem


def _identity(setup: Setup) -> str:
    settings = msgspec.to_builtins(setup.config)
    for key, path in setup.files.items():
        with path.open("rb") as file:
            settings[key] = hashlib.file_digest(file, "sha256").hexdigest()
    described = [setup.name, settings, bool(jax.config.read("jax_enable_x64"))]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _holds(folder: Path, identity: str) -> bool:
    """Whether the folder holds this run, finished. Raises if it holds another."""
    advice = "choose another with --out, or pass --overwrite"
    if (folder / "results.nc").exists():
        if load_results(folder).attrs.get("run_hash") != identity:
            raise FileExistsError(
                f"the folder {folder} already holds results for other settings or inputs; {advice}"
            )
        return True
    runs = {path.name for path in folder.glob("unfinished/*")}
    if runs - {identity[:16]}:
        raise FileExistsError(
            f"the folder {folder} holds an unfinished run with other settings or inputs; {advice}"
        )
    if not runs and (taken := [path for pattern in _DRAWN for path in folder.glob(pattern)]):
        raise FileExistsError(f"the folder {folder} already holds {taken[0].relative_to(folder)}; {advice}")
    return False


def _require_writable(folder: Path) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise NotADirectoryError(f"cannot write results to {folder}: {existing} is not a writable folder")


def _reuse(folder: Path, run: Run) -> xr.Dataset:
    run.say(f"{folder} already holds this run, so nothing is recomputed; --overwrite would")
    return load_results(folder) if (folder / "report.html").exists() else write_report(folder)


def _store(results: xr.Dataset, run: Run, folder: Path, overwrite: bool) -> xr.Dataset:
    identity = results.attrs["run_hash"]
    if not overwrite and _holds(folder, identity):
        return _reuse(folder, run)
    # The mark says whose policies these are, should the run be killed before its results are written.
    (folder / "unfinished" / identity[:16]).mkdir(parents=True, exist_ok=True)
    replaced = {path for pattern in _DRAWN for path in folder.glob(pattern)} if overwrite else set()
    for name, policy in run.policies.items():
        path = folder / "policies" / f"{name}.npz"
        save_policy(policy, path, overwrite=True)
        replaced.discard(path)
    save_results(results, folder / "results.nc", overwrite=True)
    for path in replaced:
        path.unlink(missing_ok=True)
    shutil.rmtree(folder / "unfinished", ignore_errors=True)
    run.say("drawing the report")
    return write_report(folder)
