import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import telicjax as tx

PACKAGE = Path(tx.__file__).parent
LAYERS = [
    "core",
    "io",
    "worlds",
    "policies",
    "telic",
    "relevance",
    "bottleneck",
    "behavior",
    "sweeps",
    "plots",
    "studies",
    "cli",
]


def imported_modules(source):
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


def test_a_layer_imports_only_itself_and_those_before_it():
    seen = set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py", PACKAGE / "__main__.py"}:
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        seen.add(layer)
        assert not forbidden_imports(layer, path.read_text(encoding="utf-8")), path
    assert seen == set(LAYERS)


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
