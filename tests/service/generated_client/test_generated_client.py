"""These tests give the OpenAPI document to a linter, and to a generator of TypeScript clients."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.calls import http_client
from tests.programs import require

pytestmark = pytest.mark.openapi

# These keep the tools from reporting their use, and from looking for updates.
QUIET = {"REDOCLY_TELEMETRY": "off", "REDOCLY_SUPPRESS_UPDATE_NOTICE": "true", "npm_config_update_notifier": "false"}


def run(folder, *command):
    path = os.pathsep.join([str(folder / "node_modules" / ".bin"), os.environ["PATH"]])
    done = subprocess.run(command, cwd=folder, env=os.environ | QUIET | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory, server_url):
    """Return a folder with the tools, the client's source and the document."""
    require("node", "npm")
    folder = tmp_path_factory.mktemp("generated-client")
    for name in ("package.json", "client.ts"):
        shutil.copy(Path(__file__).with_name(name), folder)
    (folder / "openapi.json").write_bytes(http_client.get(f"{server_url}/openapi.json").content)
    run(folder, "npm", "install", "--no-audit", "--no-fund", "--no-package-lock", "--ignore-scripts")
    return folder


def test_the_linter_passes_with_its_recommended_rules(project):
    report = json.loads(run(project, "redocly", "lint", "--extends=recommended", "--format=json", "openapi.json"))
    # It only warns of these: the document names no licence, and the health routes have no 4xx status.
    assert {problem["ruleId"] for problem in report["problems"]} <= {"info-license", "operation-4xx-response"}


def test_a_generated_client_compiles_and_calls_the_service(project, server_url):
    run(project, "openapi-typescript", "openapi.json", "--output", "opserve.ts")
    run(project, "tsc", "--strict", "--target", "es2022", "--module", "nodenext", "client.ts")
    assert json.loads(run(project, "node", "client.js", server_url)) == {
        "output": [5, 8],
        "indices": [1, 6],
        "refusal": ["invalid_argument", "padding"],
        "shape": [1, 4, 2],
        "piped": [6.5, 8],
        "device": "cpu",
        "rank": 3,
        "limit": 256 << 20,
    }
