import gc
import os
import tempfile
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings

# "quick" is for `make test`, and "full" for CI and `make parity`.
# Shrinking compiles a kernel for each attempt, so only the thorough profile does it.
common = settings(database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", common, derandomize=True, max_examples=20, phases=[Phase.explicit, Phase.generate])
settings.register_profile("brief", settings.get_profile("quick"), max_examples=6)
settings.register_profile("full", settings.get_profile("quick"), max_examples=60)
settings.register_profile("thorough", common, max_examples=1000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_configure(config):
    """One new folder of compiled kernels for the run. Workers, servers and commands inherit the variables."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of them would parse the whole source again
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or each would start threads that spin
    if not os.environ.get("OPSERVE_CACHE_DIR"):
        folder = tempfile.TemporaryDirectory(prefix="opserve-kernels-", ignore_cleanup_errors=True)
        os.environ["OPSERVE_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    from opserve_kernels import get_num_threads

    return get_num_threads() + 1  # tests of timeouts only wait


def pytest_collection_finish():
    gc.freeze()  # or every full collection, of which emitting a kernel causes many, would visit all that is imported


def pytest_terminal_summary(terminalreporter):
    """Say in one line why tests were skipped. `-rs` lists each of them."""
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", ())
    )
    if reasons:
        listed = "; ".join(f"{count} x {reason.splitlines()[0][:70]}" for reason, count in reasons.most_common())
        terminalreporter.write_line(f"Skipped: {listed}")


@pytest.fixture(scope="session")
def default_server():
    """One real service, with default settings, for all tests that only send it requests."""
    from harness.server import running_server

    with running_server() as server:
        yield server


@pytest.fixture(scope="session")
def server_url(default_server):
    return default_server.url
