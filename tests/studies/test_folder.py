"""A run owns only what it wrote, and replaces that all at once."""

import errno
import gc
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import telicjax as tx
from telicjax.io.swap import locked, replace_together
from telicjax.studies.runtime.report import write_report
from telicjax.studies.runtime.runner import run_study
from telicjax.studies.your_data import bottleneck

MINE = {
    "figures/mine.png": b"a",
    "tables/mine.csv": b"b",
    "unfinished/notes.txt": b"c",
    "policies/p.npz": b"d",
}


@pytest.fixture
def study(monkeypatch):
    """A quick study whose files, and some of their names, depend on the seed. It lists the seeds computed."""
    computed = []

    def compute(config, run):
        computed.append(config.seed)
        run.policies["learned"] = {"weights": np.array([config.seed])}
        return xr.Dataset({"value": config.seed})

    def tables(results):
        return {name: pd.DataFrame({"seed": [results.seed]}) for name in ("same", f"only-{results.seed}")}

    def figures(results):
        return {"plot": SimpleNamespace(savefig=lambda file, **_: file.write(b"%d" % results.seed))}

    for function in (compute, tables, figures):
        monkeypatch.setattr(bottleneck, function.__name__, function)
    monkeypatch.setattr(bottleneck, "summary", lambda _: [])
    return computed


def run(folder, seed, overwrite=True, **settings):
    return run_study("bottleneck", {"seed": seed} | settings, out=folder, overwrite=overwrite, quiet=True)


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def visible(folder):
    """What any program reads in the folder, apart from hidden files and unfinished work."""
    paths = (path for pattern in ("[!.]*", "[!.]*/[!.]*") for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def litter(folder):
    left = [path for path in folder.rglob("*") if path.is_symlink() or path.name.startswith(".")]
    return [path for path in left if path.name != ".telicjax-files.json"]


class Killed(BaseException):
    pass


def fail_at(patch, step, *, kill):
    """Fail one change to the disk or, as a kill does, every later one too. Returns the failures."""
    count, failures = itertools.count(), []

    def guarded(call):
        def attempt(*args, **options):
            if next(count) == step or (kill and failures):
                failures.append(call)
                raise Killed if kill else OSError(errno.ENOSPC, "No space left on device")
            return call(*args, **options)

        return attempt

    for name in ("replace", "rename", "symlink", "link", "unlink", "rmdir", "fsync"):
        patch.setattr(os, name, guarded(getattr(os, name)))
    return failures


def without_links(patch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    patch.setattr(os, "symlink", refuse)
    patch.setattr(os, "link", refuse)


# Python complains as it collects a buffer that a traceback holds a view of.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kill", [False, True])
@pytest.mark.long
def test_a_failure_at_any_step_leaves_one_whole_run_and_loses_no_work(tmp_path, study, monkeypatch, kill):
    put(tmp_path / "old", MINE)
    run(tmp_path / "old", 1)
    old, seen = visible(tmp_path / "old"), set()
    run(shutil.copytree(tmp_path / "old", tmp_path / "new"), 2)
    new = visible(tmp_path / "new")
    assert MINE.items() < new.items() and "tables/only-1.csv" in old.keys() - new.keys()
    for step in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        with monkeypatch.context() as patch:
            failures = fail_at(patch, step, kill=kill)
            try:
                run(folder, 2)
            except (Killed, OSError):
                assert failures
        if not failures:
            break
        assert visible(folder) in (old, new), step
        seen.add(visible(folder) == new)
        if visible(folder) == old:
            study.clear()
            run(folder, 2)
            assert step < 5 or not study  # the first steps store the policy and the results
        else:
            run(folder, 2, overwrite=False)
        assert visible(folder) == new and not any(path.is_symlink() for path in folder.rglob("*")), step
    gc.collect()
    assert seen == {False, True} and not litter(folder)


@pytest.mark.awkward
def test_any_series_of_kills_leaves_one_whole_set(tmp_path, cases, monkeypatch):
    rng = np.random.default_rng(0)
    names = ["a", "b", "x/a", "x/b", "y/a"]
    for case in range(cases):
        folder, links, now = tmp_path / str(case), case % 4 > 0, {}
        put(folder, mine := {"x/mine": b"mine"})
        for turn in range(4):
            new = {name: b"%d" % turn for name in names if rng.random() < 0.6}
            with monkeypatch.context() as patch:
                if not links:
                    without_links(patch)
                failures = fail_at(patch, rng.integers(70), kill=rng.random() < 0.7)
                try:
                    with locked(folder):
                        replace_together(folder, now, new)
                except (Killed, OSError):
                    assert failures
            if not links:
                with locked(folder):
                    pass
            assert visible(folder) in ([mine | now, mine | new] if failures else [mine | new]), (case, turn)
            now = {name: content for name, content in visible(folder).items() if name not in mine}
        with locked(folder):
            assert visible(folder) == mine | now
        assert not litter(folder)


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "as 0.2.0 left it"])
def test_only_what_a_run_wrote_is_replaced(tmp_path, study, monkeypatch, recorded):
    monkeypatch.chdir(tmp_path)
    put(tmp_path, MINE)
    run(".", 1, overwrite=False)
    if not recorded:
        for name in (".telicjax-files.json", "policies/learned.npz"):
            (tmp_path / name).unlink()
    run(".", 2, table="tables/mine.csv")
    written = {"results.nc", "report.html", "figures/plot.png", "policies/learned.npz", "tables/same.csv"}
    assert visible(tmp_path).keys() == {*MINE, *written, "tables/only-2.csv"}
    assert MINE.items() < visible(tmp_path).items() and visible(tmp_path)["figures/plot.png"] == b"2"


def test_an_output_that_became_an_input_or_was_edited_is_the_users(tmp_path, study):
    run(tmp_path, 1)
    with pytest.raises(FileExistsError, match=r"tables/same\.csv"):
        run(tmp_path, 2, table=tmp_path / "tables/same.csv")
    run(tmp_path, 2, table=tmp_path / "tables/only-1.csv")
    put(tmp_path, {"tables/only-2.csv": b"edited"})
    run(tmp_path, 3)
    assert {"tables/only-1.csv", "tables/only-2.csv"} < visible(tmp_path).keys()
    put(tmp_path, {"figures/plot.png": b"edited"})
    with pytest.raises(FileExistsError, match=r"figures/plot\.png"):
        write_report(tmp_path)


@pytest.mark.parametrize("name", ["results.nc", "report.html", "tables/same.csv", "figures"])
@pytest.mark.parametrize("link", [False, True])
def test_a_users_file_in_the_way_stops_the_run_without_losing_it(tmp_path, study, name, link):
    folder = tmp_path / "out"
    put(tmp_path, {"target": b"mine", f"out/{name}": b"mine"})
    if link:
        (folder / name).unlink()
        (folder / name).symlink_to(tmp_path / "target")
    with pytest.raises(FileExistsError, match=f"already holds {name}"):
        run(folder, 1)
    assert visible(folder) == {name: b"mine"} and (folder / name).is_symlink() == link
    (folder / name).unlink()
    run(folder, 1, overwrite=False)
    assert study == [1] and not (folder / "unfinished").exists()


def test_folders_may_be_links(tmp_path, study):
    put(tmp_path, {"paper/figures/mine.png": b"mine", "real/deep/notes": b""})
    (tmp_path / "out").symlink_to(tmp_path / "real/deep")
    (tmp_path / "out/figures").symlink_to(tmp_path / "paper/figures")
    for seed in (1, 2):
        run(tmp_path / "out", seed)
    assert visible(tmp_path / "paper") == {"figures/mine.png": b"mine", "figures/plot.png": b"2"}
    assert not litter(tmp_path / "paper")


def test_a_failure_to_draw_keeps_the_old_run_and_the_new_results(tmp_path, study, monkeypatch):
    run(tmp_path, 1)
    before = visible(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError, match="results are kept"):
        patch.setattr(bottleneck, "tables", lambda _: 1 / 0)
        run(tmp_path, 2)
    assert visible(tmp_path) == before
    assert run(tmp_path, 2).value == 2 and study == [1, 2]


def test_another_runs_report_is_not_drawn_over_this_ones(tmp_path, study):
    tx.save_results(run(tmp_path, 1), tmp_path / "earlier.nc")
    run(tmp_path, 2)
    with pytest.raises(FileExistsError, match="another run's report"):
        write_report(tmp_path / "earlier.nc")


def test_a_second_run_is_refused_until_the_first_ends_however_it_does(tmp_path, study):
    script = (
        "import pathlib, sys; from telicjax.io.swap import locked\n"
        "with locked(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    command, pipe = [sys.executable, "-c", script, str(tmp_path)], subprocess.PIPE
    with subprocess.Popen(command, cwd=Path(tx.__file__).parents[1], stdin=pipe, stdout=pipe) as first:
        assert first.stdout.readline()
        with pytest.raises(BlockingIOError, match="another run is writing"):
            run(tmp_path, 1)
        first.kill()
    run(tmp_path, 2)
    assert study == [2] and not litter(tmp_path)
