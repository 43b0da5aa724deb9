"""Write api.md from the package's signatures and docstrings: `python docs/make_api.py`."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import telicjax
import telicjax.plots

AREAS = {
    "core": "Information and status",
    "worlds": "Worlds, tasks and episodes",
    "policies": "Policies",
    "telic": "Telic states",
    "relevance": "Relevant information",
    "bottleneck": "Bottlenecks and clusters",
    "behavior": "Behavior",
    "sweeps": "Sweeps",
    "io": "Files",
    "plots": "Plots",
}
HEAD = """# API reference

Names are under `telicjax`, except the plots, which are imported from their modules. `help(tx.name)` explains
the arguments and result fields. `python docs/make_api.py` writes this page.
"""


def call(function):
    """The parameters without their annotations, and with only the simple defaults."""
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        simple = isinstance(parameter.default, int | float | str | None)
        default = (
            "" if parameter.default is parameter.empty else f"={parameter.default!r}" if simple else "=..."
        )
        parts += [stars + parameter.name + default] * (parameter.name != "self")
    return f"({', '.join(parts)})"


def line(label, documented, indent=""):
    return (
        f"{indent}- `{label}`: {' '.join((inspect.getdoc(documented) or '').split(2 * chr(10))[0].split())}"
    )


def entry(name, value):
    if not inspect.isclass(value):
        return [line(name + call(value), value)]
    if issubclass(value, telicjax.AbstractResult | telicjax.Status) or inspect.isabstract(value):
        lines = [line(name, value)]
    else:
        lines = [line(name + call(value.__new__ if issubclass(value, tuple) else value.__init__), value)]
    for member, raw in vars(value).items():
        if member.startswith("_") or member == "valid":
            continue
        if isinstance(raw, property) and raw.__doc__:
            lines.append(line(f".{member}", raw, "  "))
        elif (isinstance(raw, classmethod) or inspect.isfunction(raw)) and raw.__doc__:
            lines.append(line(f".{member}{call(getattr(value, member))}", raw, "  "))
    return lines


def page():
    public = {name: getattr(telicjax, name) for name in telicjax.__all__}
    for found in pkgutil.iter_modules(telicjax.plots.__path__):
        module = importlib.import_module(f"telicjax.plots.{found.name}")
        own = inspect.getmembers(module, lambda value, module=module: inspect.getmodule(value) is module)
        public |= {f"plots.{found.name}.{name}": value for name, value in own if name.startswith("plot_")}
    lines = [HEAD]
    for area, title in AREAS.items():
        chosen = [(name, value) for name, value in public.items() if value.__module__.split(".")[1] == area]
        chosen.sort(key=lambda item: (item[1].__module__, item[0]))
        lines += [f"## {title}\n", *(text for item in chosen for text in entry(*item)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
