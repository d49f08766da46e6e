import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from opserve.cli import main
from opserve_core.pieces import sizing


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


@pytest.fixture(params=["here", "service"])
def where(request, monkeypatch, server_url):
    """The flags for a run that goes in small pieces."""
    monkeypatch.setattr(sizing, "PIECE_BYTES", 60_000)
    monkeypatch.setattr(sizing, "BYTES_PER_CALL", 1)
    return f"--url {server_url}" if request.param == "service" else ""


def snapshot():
    """Everything in the current folder."""
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
