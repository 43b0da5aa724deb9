import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import telicjax as tx

PACKAGE = Path(tx.__file__).parent
LAYERS = [
    "core",
    "numerics",
    "io",
    "worlds",
    "policies",
    "mdp",
    "telic",
    "relevance",
    "bottleneck",
    "transfer",
    "behavior",
    "sweeps",
    "plots",
    "studies",
    "cli",
]


def imported_modules(source):
    """Every import, whether at the top, inside a function, for types only or by name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield ast.unparse(node.args[0]).removeprefix("f").strip("'")


def forbidden_imports(layer, source):
    """Later layers, the flat API that holds them all, relative imports, and other packages' private parts."""
    allowed = tuple(f"telicjax.{name}." for name in LAYERS[: LAYERS.index(layer) + 1])
    return [
        module
        for module in imported_modules(source)
        if (
            module.startswith(("telicjax", ".", "tests", "experiments"))
            and not f"{module}.".startswith(allowed)
        )
        or "._src" in module
    ]


def require_no_circle(sources):
    """Among the files and subfolders of each folder, which rules one out among all files too."""
    graph = {}
    for module, source in sources.items():
        own = module.split(".")
        for other in (name.split(".") for name in imported_modules(source) if name.startswith("telicjax.")):
            depth = next((i for i, pair in enumerate(zip(own, other, strict=False)) if len(set(pair)) > 1), 0)
            if depth:
                graph.setdefault(".".join(own[: depth + 1]), set()).add(".".join(other[: depth + 1]))
    graphlib.TopologicalSorter(graph).prepare()


SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py", PACKAGE / "__main__.py"}
}


def test_a_layer_imports_only_itself_and_those_before_it():
    assert {module.split(".")[1] for module in SOURCES} == set(LAYERS)
    for module, source in SOURCES.items():
        assert not forbidden_imports(module.split(".")[1], source), module


def test_imports_form_no_circle():
    require_no_circle(SOURCES)


@pytest.mark.parametrize(
    "sources",
    [
        {
            "telicjax.a.x": "import telicjax.a.y",
            "telicjax.a.y": "if TYPE_CHECKING:\n from telicjax.a import x",
        },
        {"telicjax.a.b.x": "from telicjax.a.y import f", "telicjax.a.y": "from telicjax.a.b.z import g"},
    ],
)
def test_a_circle_is_caught_among_files_and_through_a_subfolder(sources):
    with pytest.raises(graphlib.CycleError):
        require_no_circle(sources)


@pytest.mark.parametrize(
    "source",
    [
        "from telicjax.telic.state import TelicState",
        "from telicjax import telic",
        "from telicjax import project",
        "import telicjax as tx",
        "def later():\n    import telicjax.plots.grids",
        "from ..telic import state",
        "from . import grid",
        "importlib.import_module(f'telicjax.studies.{name}')",
        "from jax import _src",
        "from jax._src.core import Tracer",
        "from tests.relevance import oracles",
    ],
)
def test_each_way_of_importing_backward_is_caught(source):
    assert forbidden_imports("worlds", source)


def test_importing_loads_no_heavy_library_and_leaves_jax_alone():
    script = """
import sys, jax
before = dict(jax.config.values)
import telicjax
assert not {"matplotlib", "pandas", "xarray", "tyro", "msgspec", "tqdm", "gymnasium"} & set(sys.modules)
assert "scipy.sparse" not in sys.modules
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 3)  # raises if importing has started a backend
"""
    subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, check=True)


def test_the_glossary_points_to_public_names():
    glossary = (PACKAGE.parent / "docs/glossary.md").read_text(encoding="utf-8")
    names = re.findall(r"`tx\.(\w+)\.?(\w*)`", glossary)
    assert names
    for name, member in names:
        assert name in tx.__all__
        owner = getattr(tx, name)
        assert not member or hasattr(owner, member) or member in owner.__dataclass_fields__, (name, member)
