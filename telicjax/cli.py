"""The `telicjax` command."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import jax
import tyro

from telicjax.io.results import provenance
from telicjax.studies.runtime.catalog import CONFIGS, builtin_studies
from telicjax.sweeps.hosts import join_hosts

if TYPE_CHECKING:
    import xarray as xr


def list_studies(study: Annotated[str | None, tyro.conf.Positional] = None) -> None:
    """List the built-in studies, or print one's config with its default settings.

    Args:
        study: the study whose config to print.
    """
    if study is None:
        for name, config in builtin_studies().items():
            print(f"{name:14} {config['description']}")
        return
    from telicjax.studies.runtime.config import study_module

    study_module(study)
    print((CONFIGS / f"{study}.toml").read_text(encoding="utf-8"), end="")


def run(
    study: Annotated[str, tyro.conf.Positional],
    map: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None,
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None,
    set: Annotated[
        tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="KEY=VALUE")
    ] = (),
    overwrite: bool = False,
    coordinator: Annotated[str | None, tyro.conf.arg(metavar="HOST:PORT")] = None,
    processes: int | None = None,
    process: int | None = None,
) -> None:
    """Run a study and write its results, tables, figures and report.html. An interrupted run resumes.

    Args:
        study: a built-in study's name, or a TOML file.
        map: an ASCII or MovingAI map, for studies on a grid world; for infer-goal, also a graph as CSV.
        out: the results folder; by default results/STUDY.
        set: settings to change, which `telicjax list STUDY` shows.
        overwrite: replace the files that an earlier run wrote in the folder. No other file is touched.
        coordinator: with several hosts, the address of process 0. Under Slurm it is found by itself.
        processes: with several hosts, how many processes there are.
        process: with several hosts, which one this is, from 0.
    """
    join_hosts(coordinator, processes, process)
    _cache_compilations()
    from telicjax.studies.runtime.runner import default_folder, run_study

    settings = [setting for group in set for setting in group] + ([] if map is None else [f"map={map}"])
    results = run_study(study, settings, out=out, overwrite=overwrite)
    if results is not None:
        _show(results, out or default_folder(study))


def sweep(
    function: Annotated[str, tyro.conf.Positional],
    axis: Annotated[
        tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=VALUES")
    ] = (),
    seeds: int | None = None,
    seed: int | None = None,
    whole: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None,
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None,
    trust_folder: bool = False,
    coordinator: Annotated[str | None, tyro.conf.arg(metavar="HOST:PORT")] = None,
    processes: int | None = None,
    process: int | None = None,
) -> None:
    """Run your function over a grid and write a report. Only points that the folder lacks are computed.

    Args:
        function: FILE.py:FUNCTION, or a TOML file that names one.
        axis: an argument's values, such as beta=0.1,1,inf or epsilon=0.01:0.5:20 or beta=0.01:10:16:log.
        seeds: how often to repeat each point, for a function that takes `key` or `seed`.
        seed: what every point's key derives from; by default 0.
        whole: an axis that the function gets all at once.
        out: the results folder; by default results/FUNCTION, or named after the TOML file.
        trust_folder: take your word that the folder holds this function, where no hash can show it.
        coordinator: with several hosts, the address of process 0. Under Slurm it is found by itself.
        processes: with several hosts, how many processes there are.
        process: with several hosts, which one this is, from 0.
    """
    join_hosts(coordinator, processes, process)
    _cache_compilations()
    from telicjax.studies.runtime.runner import default_folder
    from telicjax.studies.runtime.user_sweep import load_sweep, run_sweep

    axes = [text for group in axis for text in group]
    config = load_sweep(function, axes, seeds=seeds, seed=seed, whole=whole)
    folder = out or default_folder(function.rpartition(":")[2])
    if (results := run_sweep(config, folder, trust_folder=trust_folder)) is not None:
        _show(results, folder)


def report(folder: Annotated[Path, tyro.conf.Positional]) -> None:
    """Redraw a results folder's tables, figures and report.html without computing anything.

    Args:
        folder: the results folder.
    """
    from telicjax.studies.runtime.report import write_report

    _show(write_report(folder), folder if folder.is_dir() else folder.parent)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends with one line that gives the cause, and exit status 1."""
    if (sys.argv[1:] if arguments is None else arguments) == ["--version"]:
        print(provenance()["versions"])
        return
    commands = {"list": list_studies, "run": run, "sweep": sweep, "report": report}
    try:
        tyro.extras.subcommand_cli_from_dict(
            commands,
            args=arguments,
            prog="telicjax",
            description="What a goal costs in information.",
            config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
        )
    except (ValueError, OSError, MemoryError) as error:
        filename = getattr(error, "filename", None)
        cause = f"{filename}: {error.strerror}" if isinstance(error, OSError) and filename else str(error)
        words = " ".join([cause, *getattr(error, "__notes__", ())]).split()
        sys.exit(f"telicjax: {' '.join(words)}")
    except KeyboardInterrupt:
        print("telicjax: interrupted; run the same command to resume", file=sys.stderr)
        sys.exit(130)


def _show(results: "xr.Dataset", folder: Path) -> None:
    from telicjax.studies.runtime.report import reporter

    lines = reporter(results).summary(results)
    print(*lines, f"Report: {folder / 'report.html'}", sep="\n")


def _cache_compilations() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "telicjax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
