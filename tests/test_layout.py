"""These tests check what the folders promise, beyond the import linter's contracts."""

import ast
import importlib.util
import re

import pytest

from harness.server import REPOSITORY


@pytest.mark.parametrize(
    ("folder", "others"), [("tests", "benchmarks"), ("benchmarks", "tests"), ("harness", "tests|benchmarks")]
)
def test_tests_and_benchmarks_share_only_the_harness(folder, others):
    paths = list((REPOSITORY / folder).rglob("*.py"))
    assert paths
    assert [path for path in paths if re.search(rf"(?m)^ *(from|import) ({others})\b", path.read_text())] == []


def test_what_the_benchmarks_import_from_this_project_exists():
    """CI runs no benchmark, so nothing else notices when one is left behind by a move."""
    for path in (REPOSITORY / "benchmarks").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), "benchmarks")
                if module.startswith(("benchmarks", "harness", "opserve")):
                    assert importlib.util.find_spec(module), f"{path.name} imports {module}"
