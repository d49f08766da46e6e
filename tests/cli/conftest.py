import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from opserve.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def opserve(monkeypatch, capsys, tmp_path):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for variable in ("OPSERVE_URL", "OPSERVE_API_KEY"):
        monkeypatch.delenv(variable, raising=False)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["opserve", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Outcome(exit.value.code or 0, *capsys.readouterr())

    return run


def snapshot():
    """Everything in the current folder."""
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
