"""This module starts a real `opserve serve` on a free loopback port."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

OPSERVE = (sys.executable, "-c", "from opserve.cli import main; main()")
REPOSITORY = Path(__file__).parent.parent
START_SECONDS = 180


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    url: str = ""

    @property
    def log(self):
        return self.log_path.read_text()

    def log_entries(self):
        """Return the JSON lines that have been written whole."""
        return [json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{")]


def wait_until(condition, seconds=60):
    """Poll a condition, and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def environment(env=None):
    """Return this process's variables, without any that would change a setting. The kernel cache's folder stays."""
    settings = {name for name in os.environ if name.startswith(("OPSERVE_", "OTEL_"))} - {"OPSERVE_CACHE_DIR"}
    return {name: value for name, value in os.environ.items() if name not in settings} | (env or {})


@contextlib.contextmanager
def running_server(*flags, env=None, command=OPSERVE):
    """Yield a `Server` that is ready. Its address comes from its log, so leave the level at info or debug."""
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder, "log")
        with log_path.open("wb") as log:
            arguments = [*command, "serve", "--port", "0", *map(str, flags)]
            process = subprocess.Popen(arguments, env=environment(env), stdout=log, stderr=log, cwd=REPOSITORY)
        server = Server(process, log_path)

        def address():
            assert process.poll() is None, f"the server exited with {process.returncode}:\n{server.log}"
            return next((entry["url"] for entry in server.log_entries() if "url" in entry), None)

        try:
            server.url = wait_until(address, START_SECONDS)
            yield server
        finally:
            process.kill()
            process.wait()
