"""Short, seeded runs of benchmarks/fuzz.py."""

import pytest

from benchmarks import fuzz
from tests.server import running_server


@pytest.fixture(scope="module")
def url():
    with running_server(*fuzz.SERVER_FLAGS, "--cpu-backend", "numpy") as server:
        yield server.url
        assert not [entry for entry in server.log_entries() if entry["level"] == "error"]


def test_mutated_bodies(url):
    counts = fuzz.fuzz(url, refusals=3000, seed=1)
    assert all(counts[form, status] for form in ("msgpack", "base64", "lists", "v2") for status in (200, 400, 422))


def test_requests_drawn_from_the_openapi_document(url):
    one_rank = ("--exclude-path-regex", "[13]d", "--phases", "examples,fuzzing")
    run = fuzz.schemathesis(url, 5, 1, *one_rank)
    assert run.returncode == 0, run.stdout
