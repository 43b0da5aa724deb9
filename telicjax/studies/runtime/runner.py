"""Running a study into a results folder, which is resumed if unfinished and never overwritten unasked."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import msgspec
import xarray as xr

from telicjax.io.results import load_results, save_results
from telicjax.io.swap import is_settled, locked
from telicjax.policies.storage import save_policy
from telicjax.studies.runtime import folder as files
from telicjax.studies.runtime.config import Setup, load_config, study_module
from telicjax.studies.runtime.report import draw_report, write_report
from telicjax.studies.runtime.study import Run
from telicjax.sweeps import hosts
from telicjax.sweeps.identity import library_hash


def run_study(
    study: str | Path,
    settings: Mapping[str, object] | Iterable[str] = (),
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> xr.Dataset | None:
    """Run a built-in study or a TOML file into the folder `out`, by default `results/<study>`.

    A folder that holds this very run is finished or left as it is. One that holds another is refused unless
    `overwrite`, and then the files which that run wrote are exchanged for the new ones all at once. A folder
    that another run is writing to is refused. Of several hosts, only the first returns the results.
    """
    setup = load_config(study, settings)
    folder = default_folder(study) if out is None else Path(out)
    identity = _identity(setup)
    hosts.require_same_everywhere("the study's settings or input files", identity)
    unfinished = folder / "unfinished" / identity[:16]
    run = Run(setup.config.seed, unfinished, quiet=quiet)
    if not overwrite and hosts.ask_leader(lambda: _holds(folder, identity)):
        return hosts.on_leader(lambda: _reuse(folder, run))

    # Results wait here until they are published, so that a failure to draw or store them loses no work.
    computed = unfinished / f"computed-{library_hash()}"
    with contextlib.ExitStack() as stack:
        hosts.on_leader(lambda: stack.enter_context(locked(folder)))
        hosts.on_leader(lambda: _require_room(folder, setup, identity, overwrite))
        if not hosts.ask_leader((computed / "results.nc").exists):
            results = study_module(setup.name).compute(setup.config, run)
            config = json.dumps(msgspec.to_builtins(setup.config))
            results.attrs.update(study=setup.name, config=config, seed=setup.config.seed, run_hash=identity)
            hosts.on_leader(lambda: _keep(results, run, computed))
        run.say("drawing the report")
        return hosts.on_leader(lambda: _publish(computed, folder, setup))


def default_folder(study: str | Path) -> Path:
    """`results/<study>`, named after the config's file if there is one."""
    return Path("results") / Path(study).stem


def _identity(setup: Setup) -> str:
    settings = msgspec.to_builtins(setup.config)
    settings |= {key: files.digest_of(path) for key, path in setup.files.items()}
    described = [setup.name, settings, bool(jax.config.read("jax_enable_x64"))]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _holds(folder: Path, identity: str) -> bool:
    """Whether the folder holds this run, finished."""
    return (folder / "results.nc").exists() and load_results(folder).attrs.get("run_hash") == identity


def _require_room(folder: Path, setup: Setup, identity: str, overwrite: bool) -> None:
    written = files.written_files(folder, setup.files.values())
    files.require_free(folder, ["results.nc", "report.html"], written)
    if overwrite:
        return
    runs = set(files.unfinished_files(folder).values())
    if "results.nc" in written:
        found = "already holds results for other settings or inputs"
    elif written:
        found = f"already holds {min(written)} of an earlier run"
    elif runs and identity[:16] not in runs:
        found = "holds an unfinished run with other settings or inputs"
    else:
        return
    raise FileExistsError(f"the folder {folder} {found}; choose another with --out, or pass --overwrite")


def _reuse(folder: Path, run: Run) -> xr.Dataset:
    whole = is_settled(folder) and (folder / "report.html").exists()
    results = load_results(folder) if whole else write_report(folder)
    versions = results.attrs["versions"]
    run.say(f"{folder} already holds this run ({versions}), so nothing is recomputed; --overwrite would")
    return results


def _keep(results: xr.Dataset, run: Run, computed: Path) -> None:
    for name, policy in run.policies.items():
        save_policy(policy, computed / "policies" / f"{name}.npz", overwrite=True)
    save_results(results, computed / "results.nc", overwrite=True)


def _publish(computed: Path, folder: Path, setup: Setup) -> xr.Dataset:
    results = load_results(computed)
    stored = [computed / "results.nc", *computed.glob("policies/*.npz")]
    try:
        kept = {path.relative_to(computed).as_posix(): path.read_bytes() for path in stored}
        files.publish(folder, kept | draw_report(results), files.written_files(folder, setup.files.values()))
    except Exception as error:
        error.add_note(f"(the new results are kept in {computed}, and the same command goes on from them)")
        raise
    files.clear_unfinished(folder)
    return results
