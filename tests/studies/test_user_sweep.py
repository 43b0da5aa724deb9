"""`telicjax sweep`, from a user's file to a report."""

import numpy as np
import pandas as pd
import pytest

import telicjax as tx
from telicjax import cli

MODEL = """
import jax

def noisy(a, b, key):
    return {"product": a * b, "=<i>": jax.random.uniform(key), "pair": jax.numpy.ones(2)}

def branching(a):
    return 1 if a > 0 else 2
"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "_cache_compilations", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()
    (tmp_path / "work/model.py").write_text(MODEL)


def test_a_sweep_grows_from_the_command_line_to_a_toml_file(tmp_path, capsys):
    cli.main(["sweep", "work/model.py:noisy", "--axis", "a=0.1:10:3:log", "b=1,2"])
    first = tx.load_results("results/noisy")
    np.testing.assert_allclose(first["product"][..., 0], np.outer([0.1, 1, 10], [1, 2]))
    config = 'function = "model.py:noisy"\nseeds = 2\n[axes]\na = "0.1:10:5:log"\nb = [1, 2, inf]'
    (tmp_path / "work/noisy.toml").write_text(config, encoding="utf-8-sig")
    cli.main(["sweep", "work/noisy.toml", "--seeds", "3"])
    assert tx.load_results("results/noisy").sel(first.coords).equals(first)
    assert "45 points: 5 of a × 3 of b × 3 of seed" in capsys.readouterr().out
    table = pd.read_csv("results/noisy/tables/points.csv")
    np.testing.assert_allclose(table["product"], table.a * table.b)
    assert table["'=<i>"].nunique() == 45
    page = (tmp_path / "results/noisy/report.html").read_text(encoding="utf-8")
    assert page.count("data:image/png") == 2 and "<i>" not in page and "Only in results.nc: pair" in page


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("noisy --axis a=1", "missing.*'b'"),
        ("noisy --axis a=1 b=1 c=1", "unexpected.*'c'"),
        ("noisy --axis a=1 a=2", "each axis once"),
        ("noisy --axis a=0:1:3:log b=1", "axis a must be"),
        ("noisy --axis a=1,nan b=1", "holds NaN"),
        ("branching --axis a=1 --seeds 2", "takes `key` or `seed`"),
        ("branching --axis a=1", "cannot decide an `if`"),
        ("nosy --axis a=1", "no function named 'nosy'"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        cli.main(["sweep", *f"work/model.py:{arguments}".split()])
