"""The package's shape: imports point down, and the docs' table of folders says the same."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FILES = sorted((ROOT / "specdec_jax").rglob("*.py"))
TABLE = (ROOT / "docs/architecture.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
CELLS = " ".join(re.findall(r"^\| (`.*?) \|", TABLE, re.M))
LAYERS = ["__main__", "__init__", *re.findall(r"`(\w+)(?:/|\.py)`", CELLS)]


def imported(path):
    """Every module and name that a file imports, in functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def layer_of(path):
    return path.relative_to(ROOT).parts[1].removesuffix(".py")


@pytest.mark.parametrize("layer", sorted({*map(layer_of, FILES)}))
def test_imports_point_down(layer):
    allowed = [*LAYERS[LAYERS.index(layer) :], "__version__"]
    for path in (path for path in FILES if layer_of(path) == layer):
        ours = {name.split(".")[1] for name in imported(path) if name.startswith("specdec_jax.")}
        assert ours <= {*allowed}, path


def test_only_the_table_of_kinds_names_a_kind_of_drafter():
    kinds = [path.parent for path in (ROOT / "specdec_jax/drafters").glob("*/config.py")]
    assert len(kinds) >= 2
    for kind in kinds:
        users = [p for p in FILES if any(f".drafters.{kind.name}" in n for n in imported(p))]
        assert [path.name for path in users if path.parent != kind] == ["kinds.py"]
