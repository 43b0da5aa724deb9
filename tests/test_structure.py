import ast
import subprocess
import sys
from pathlib import Path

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


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_layer_imports_only_itself_and_those_before_it():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if layer.startswith("_"):
            continue
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        for module in imported_modules(path):
            package, _, inner = module.partition(".")
            assert package != "telicjax" or inner.split(".")[0] in allowed, f"{path} imports {module}"
            assert "._src" not in module, f"{path} imports the private {module}"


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
