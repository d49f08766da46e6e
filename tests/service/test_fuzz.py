"""Short, seeded runs of the fuzzers in harness/."""

import pytest

from harness import expensive_requests, fuzz
from harness.server import running_server
from tests.effort import is_quick


@pytest.fixture(scope="module")
def url():
    with running_server(*fuzz.SERVER_FLAGS, "--cpu-backend", "numpy") as server:
        yield server.url
        assert not [entry for entry in server.log_entries() if entry["level"] == "error"]


def test_mutated_bodies(url):
    counts = fuzz.fuzz(url, refusals=1500 if is_quick() else 3000, seed=1)
    assert all(counts[form, status] for form in ("msgpack", "base64", "lists", "v2") for status in (200, 400, 422))
    assert all(counts[form, status] for form in ("npy", "png", "jpeg") for status in (200, 422))


def test_requests_drawn_from_the_openapi_document(url):
    one_rank = ("--exclude-path-regex", "[13]d", "--phases", "examples,fuzzing")
    run = fuzz.schemathesis(url, 5, 1, *one_rank)
    assert run.returncode == 0, run.stdout


def test_valid_requests_that_are_expensive_to_run(default_server):
    outcomes = {trial.outcome for trial in expensive_requests.fuzz(default_server, requests=30, seed=1, most_bits=22)}
    assert "200" in outcomes and outcomes <= {"200", "413", "422", "hung up"}
