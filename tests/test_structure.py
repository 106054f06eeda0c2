"""What the source promises about itself, beyond the import layers that `make lint` checks."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = [
    p for top in ("actors", "journal", "mailbox", "plugins") for p in (ROOT / top).rglob("*.py")
]
NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}
OTHER_LIBRARIES = {"sys", "asyncio", "os"}


def borrowed_private_names(source):
    defined, used = set(NAMED_TUPLE), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", "")
            if owner == "self" and isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
            elif owner not in OTHER_LIBRARIES:
                used.add(node.attr)
    return {name for name in used - defined if name.startswith("_") and not name.endswith("__")}


def test_no_module_uses_the_private_names_of_another():
    found = {
        str(path.relative_to(ROOT)): borrowed_private_names(path.read_text()) for path in SOURCES
    }
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize("source", ["from a import _b", "ctx._b", "self._b()", "other._b = 1"])
def test_a_borrowed_name_is_found(source):
    assert borrowed_private_names(source) == {"_b"}
