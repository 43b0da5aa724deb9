"""The manual's examples run with the settings that a new user has, and it leaves out no public name."""

import doctest
import os
import pkgutil
import re
import shutil
import tomllib
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import telicjax as tx
import telicjax.plots

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
SLOW = {
    "goal-design",
    "goal-inference",
    "learned-relevance",
    "learning",
    "populations",
    "relevant-information",
    "sampled",
    "temporal-goals",
}


def find(pattern, page):
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def examples(page):
    return find(r"^```python\n(.*?)^```", page)


def case(page):
    slow = page.stem.startswith("tutorial") or page.stem in SLOW
    return pytest.param(page, id=page.stem, marks=[pytest.mark.long] * slow)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_examples_run_and_draw_the_figures_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        exec(compile("\n".join(examples(page)), page.name, "exec"), {"__name__": __name__})
    plt.close("all")
    for name in find(r"\]\(figures/(.*?)\)", page):
        assert (tmp_path / name).exists(), f"{page.name} shows {name}, which its code does not draw"
        if os.environ.get("REDRAW_FIGURES"):
            shutil.copy(tmp_path / name, DOCS / "figures")


def test_links_lead_somewhere():
    for page in PAGES:
        for target in find(r"\]\((?!http|#)([\w./-]+)(?:#[\w-]*)?\)", page):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_pages_mention_only_public_names():
    for page in PAGES:
        assert not set(find(r"\btx\.([A-Za-z]\w*)", page)) - set(tx.__all__), page.name


def test_the_site_lists_every_page():
    nav = tomllib.loads((ROOT / "zensical.toml").read_text(encoding="utf-8"))["project"]["nav"]
    listed = [DOCS / name for section in nav for names in section.values() for name in names]
    assert sorted(listed) == PAGES[1:]


def test_the_reference_has_every_public_name_once():
    plots = [f"plots.{module.name}" for module in pkgutil.iter_modules(telicjax.plots.__path__)]
    listed = [name for page in PAGES for name in find(r"^::: telicjax\.(\S+)", page)]
    assert sorted(listed) == sorted([*tx.__all__, *plots])


def test_every_public_name_has_an_example_with_its_output():
    def has_example(name):
        section = (getattr(tx, name).__doc__ or "").partition("Examples:\n")[2]
        return any(example.want for example in doctest.DocTestParser().get_examples(section))

    assert [name for name in tx.__all__ if not has_example(name)] == []


def test_no_example_would_render_as_a_quotation():
    """That is how the site shows `>>>` outside an `Examples:` section."""
    for name in tx.__all__:
        for test in doctest.DocTestFinder().find(getattr(tx, name), name):
            assert ">>>" not in test.docstring.partition("Examples:\n")[0], test.name
