"""The benchmarks use internal names, and are too slow to run as tests."""

import ast
import importlib

from support import REPOSITORY


def test_benchmarks_import_only_names_that_exist():
    imports = {
        (node.module, alias.name)
        for path in (REPOSITORY / "benchmarks").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("nightscore.")
        for alias in node.names
    }
    missing = [
        f"{module}.{name}"
        for module, name in imports
        if not hasattr(importlib.import_module(module), name)
    ]
    assert imports
    assert missing == []
