"""What the folders promise, beyond the import linter's contracts."""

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
