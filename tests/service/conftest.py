import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.server import running_server

FAULTY = (sys.executable, "-m", "tests.service.faulty")


class Faults:
    """This holds the switches of tests/service/faulty.py."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"FAULTS": str(folder), "OPSERVE_CPU_BACKEND": "numpy"}
        self.command = FAULTY

    def server(self, *flags, env=None):
        return running_server(*flags, env=self.env | (env or {}), command=FAULTY)

    @contextlib.contextmanager
    def on(self, fault):
        (self.folder / fault).touch()
        try:
            yield
        finally:
            (self.folder / fault).unlink()

    def clear_events(self):
        (self.folder / "events").write_text("")

    @property
    def events(self):
        return (self.folder / "events").read_text().splitlines()


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    switches = Faults(tmp_path_factory.mktemp("faults"))
    switches.clear_events()
    return switches


@pytest.fixture
def background():
    """Yield a function that starts another on a thread, and returns its future."""
    with ThreadPoolExecutor(32) as pool:
        yield pool.submit


@pytest.fixture(scope="session")
def keyed():
    """Yield a server that has two API keys and logs every request."""
    flags = "--api-key first-secret --api-key second-secret --log-level DEBUG"
    with running_server(
        *flags.split(),
        env={"OPSERVE_CPU_BACKEND": "numpy", "OPSERVE_API_KEY": "overridden", "OPSERVE_API_KEY_FILE": "/run/secret"},
    ) as server:
        yield server
