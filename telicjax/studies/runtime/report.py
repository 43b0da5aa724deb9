"""A results folder's tables, figures and self-contained report.html, drawn from its results.nc."""

import base64
import html
import io
import json
import re
from pathlib import Path

import matplotlib as mpl
import pandas as pd
import xarray as xr

from telicjax.io.results import load_results
from telicjax.io.swap import locked
from telicjax.studies.runtime import sweep_report
from telicjax.studies.runtime.catalog import builtin_studies
from telicjax.studies.runtime.config import study_module
from telicjax.studies.runtime.folder import publish, written_files
from telicjax.studies.runtime.study import Reporter

_SHOWN_ROWS = 40
_NUMBER = r"[-+][\d.,]+([eE][-+]?\d+)?"
_PLOT_STYLE = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False, "font.size": 10}
_PAGE_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% }
div { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 0.15rem 0.7rem; border-bottom: 1px solid #ddd; text-align: right }
"""


def write_report(source: str | Path) -> xr.Dataset:
    """Draw a study's or a sweep's stored results again, computing nothing, and return them."""
    if not {"study", "failures"} & load_results(source).attrs.keys():
        raise ValueError(f"{source} holds neither a study nor a sweep; open it with telicjax.load_results")
    folder = Path(source) if Path(source).is_dir() else Path(source).parent
    with locked(folder):
        results, written = load_results(source), written_files(folder)
        if "results.nc" in written and not results.identical(load_results(folder)):
            raise FileExistsError(
                f"{folder} holds another run's report; move {source} to a folder of its own"
            )
        kept = [name for name in written if name.endswith((".nc", ".npz"))]
        publish(folder, draw_report(results), written, kept)
    return results


def reporter(results: xr.Dataset) -> Reporter:
    """The code that presents these results."""
    return study_module(results.attrs["study"]) if "study" in results.attrs else sweep_report


def draw_report(results: xr.Dataset) -> dict[str, bytes]:
    """The content of each table and figure and of report.html, by path within the folder."""
    files = {}
    name, study = results.attrs.get("study", "sweep"), reporter(results)
    description = builtin_studies().get(name, {}).get("description", "A function's outputs over a grid")
    parts = [_tag("h1", f"telicjax: {name}"), _tag("p", description)]
    parts += ["<ul>", *(_tag("li", line) for line in study.summary(results)), "</ul>"]
    with mpl.rc_context(_PLOT_STYLE):  # pyright: ignore[reportArgumentType]
        for title, figure in study.figures(results).items():
            image = io.BytesIO()
            figure.savefig(image, format="png", dpi=130)
            files[f"figures/{title}.png"] = image.getvalue()
            encoded = base64.b64encode(image.getbuffer()).decode()
            parts.append(_tag("h2", re.sub("[-_]", " ", title).capitalize()))
            parts.append(f'<img alt="{html.escape(title)}" src="data:image/png;base64,{encoded}">')
    for title, table in study.tables(results).items():
        table = table.reset_index() if any(table.index.names) else table
        inert = table.rename(columns=_as_text).apply(_column_as_text)
        files[f"tables/{title}.csv"] = inert.to_csv(index=False).encode("utf-8")
        parts += [_tag("h2", f"tables/{title}.csv"), _table(table)]
    settings = json.loads(results.attrs.get("config", "{}"))
    settings |= {key: results.attrs[key] for key in ("versions", "device")}
    shown = pd.DataFrame({"setting": list(settings), "value": list(map(str, settings.values()))})
    parts += [_tag("h2", "Settings"), _table(shown), "</html>"]
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width">{_tag("title", name)}'
    page = "\n".join(['<!doctype html><html lang="en">', head, f"<style>{_PAGE_STYLE}</style>", *parts])
    return files | {"report.html": page.encode("utf-8")}


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(text)}</{name}>"


def _table(table: pd.DataFrame) -> str:
    shown = table.head(_SHOWN_ROWS).to_html(index=False, border=0, float_format="{:.4g}".format, escape=True)
    rest = _tag("p", f"The first {_SHOWN_ROWS} of {len(table):,} rows.") if len(table) > _SHOWN_ROWS else ""
    return f"<div>{shown}</div>{rest}"


def _column_as_text(column: pd.Series) -> pd.Series:
    return column if pd.api.types.is_numeric_dtype(column) else column.map(_as_text)


def _as_text(cell: object) -> object:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    formula = isinstance(cell, str) and re.match(r"\s*[-=+@]", cell) and not re.fullmatch(_NUMBER, cell)
    return f"'{cell}" if formula else cell
