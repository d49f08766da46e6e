"""Outside programs that some tests need."""

import os
import shutil

import pytest


def require(*programs):
    """Without one of them the test is skipped, or in CI fails."""
    for program in programs:
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} is not on PATH")
