"""The command line, from a map file to a report."""

import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import rel_entr

import telicjax as tx
from telicjax import cli
from telicjax.studies.runtime.catalog import builtin_studies
from telicjax.studies.tour import tour

SETTINGS = ["--set", "betas=0.003,0.1,inf", "epsilons=0.05,0.25", "--set", "max_clusters=3"]


@pytest.fixture(autouse=True, scope="module")
def as_a_user_runs_it():
    with pytest.MonkeyPatch.context() as patch, jax.enable_x64(False):
        patch.setattr(cli, "_cache_compilations", lambda: None)
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tour")
    (folder / "<b>&.txt").write_text("...#...\n.......\n...#...\n#######\n..#####")
    cli.main(["run", "tour", "--map", str(folder / "<b>&.txt"), "--out", str(folder / "out"), *SETTINGS])
    return folder


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*.*")}


def test_the_tour_and_its_folder(finished, tmp_path, capsys, monkeypatch):
    results = tx.load_results(finished / "out")
    assert (results.attrs["format_version"], results.attrs["seed"], results.horizon) == (1, 0, 8)
    assert (
        json.loads(results.attrs["config"])["betas"] == [0.003, 0.1, np.inf]
        and "jax" in results.attrs["versions"]
    )
    assert np.all(np.diff(results.utility) > 0) and results.arrival[-1] == pytest.approx(1)
    chance, target = results.arrival.values[:, None], 1 - results.epsilon.values
    binary_kl = np.where(chance < target, rel_entr(target, chance) + rel_entr(1 - target, 1 - chance), 0)
    np.testing.assert_allclose(results.distance, binary_kl, atol=1e-5)
    np.testing.assert_array_equal(
        (results.best_state - results.telic_state).T, np.maximum(1 - chance, 0) // results.epsilon.values
    )
    assert results.learned_arrival > 0.945 and results.learning_distance[0] > 1
    assert tx.load_policy(finished / "out/policies/learned.npz").logits.shape == (21, 21, 4)
    assert pd.read_csv(finished / "out/tables/grid.csv").status.tolist() == ["converged"] * 6
    page = (finished / "out/report.html").read_text(encoding="utf-8")
    assert page.count("data:image/png") == 4 and "&lt;b&gt;&amp;.txt" in page and "<b>" not in page
    assert "76 pairs" in page
    assert pd.read_csv(finished / "out/tables/goals.csv")[["row", "column"]].values[-1].tolist() == [4, 1]

    # A finished run is left alone, and another is refused.
    before, arguments = contents(finished), ["run", "tour", "--map", str(finished / "<b>&.txt"), *SETTINGS]
    monkeypatch.setattr(tour, "compute", lambda *_: 1 / 0)
    cli.main([*arguments, "--out", str(finished / "out")])
    with pytest.raises(SystemExit, match="already holds results for other settings"):
        cli.main([*arguments, "seed=1", "--out", str(finished / "out")])
    with pytest.raises(ZeroDivisionError):
        cli.main([*arguments, "seed=1", "--out", str(finished / "out"), "--overwrite"])
    assert contents(finished) == before

    # A report needs only results.nc, and keeps text from being run as a formula.
    shutil.copy(finished / "out/results.nc", tmp_path)
    monkeypatch.setattr(
        tour, "tables", lambda _: {"names": pd.DataFrame({"@name": ["=1+1", "-1", "a"], "n": [-2, 0, 1]})}
    )
    cli.main(["report", str(tmp_path)])
    assert (tmp_path / "tables/names.csv").read_text().split() == ["'@name,n", "'=1+1,-2", "-1,0", "a,1"]
    assert "Every solve converged" in capsys.readouterr().out

    monkeypatch.setattr(tour, "compute", lambda *_: results)
    cli.main([*arguments, "seed=1", "--out", str(tmp_path), "--overwrite"])
    assert tx.load_results(tmp_path).attrs["seed"] == 1


@pytest.mark.long
def test_on_a_large_map_the_tour_keeps_to_the_middle_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tour, "_PART_CELLS", 13)
    (tmp_path / "open.txt").write_text("\n".join(["." * 101] * 101))
    arguments = ["--map", str(tmp_path / "open.txt"), "--out", str(tmp_path / "out")]
    cli.main(["run", "tour", *arguments, *SETTINGS, "betas=inf"])
    said = "13 of its 10,201 cells, in rows 48 to 52 and columns 48 to 52"
    assert said in capsys.readouterr().out and said in (tmp_path / "out/report.html").read_text("utf-8")
    goals = pd.read_csv(tmp_path / "out/tables/goals.csv")
    assert len(goals) == 13 and np.all(abs(goals.row - 50) + abs(goals.column - 50) <= 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("..\n.?", "line 2, column 2: unknown symbol"),
        (".", "two free cells"),
        (".#.", "no two"),
        (None, "No such file"),
    ],
)
def test_a_bad_map_ends_with_one_line_and_writes_nothing(tmp_path, text, cause):
    if text:
        (tmp_path / "map.txt").write_text(text)
    with pytest.raises(SystemExit, match=cause) as stopped:
        cli.main(["run", "tour", "--map", str(tmp_path / "map.txt"), "--out", str(tmp_path / "out")])
    assert "\n" not in stopped.value.code and not (tmp_path / "out").exists()


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(SystemExit, match=r"already holds report\.html"):
        cli.main(["run", "tour", "--out", str(tmp_path)])


def test_list_and_version(capsys):
    cli.main(["list"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(builtin_studies())
    cli.main(["list", "tour"])
    assert "learning_rate = " in capsys.readouterr().out
    cli.main(["--version"])
    assert f"jax {jax.__version__}" in capsys.readouterr().out
