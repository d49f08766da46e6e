"""These tests check how settings are read from flags and variables."""

import os
import re
import socket
import subprocess
import sys

import pytest
from pydantic import ValidationError

from harness.server import OPSERVE, REPOSITORY, environment
from opserve.settings import Settings, flag, log_unknown_variables

NUMPY = {"OPSERVE_CPU_BACKEND": "numpy"}


def run(*arguments, env=None):
    env = environment(NUMPY | {"COLUMNS": "200"} | (env or {}))
    return subprocess.run([*OPSERVE, "serve", *arguments], env=env, capture_output=True, text=True, timeout=120)


def test_help_has_every_setting_and_loads_nothing_heavy():
    text = run("--help").stdout
    assert all(flag(setting) in text for setting in Settings.model_fields)
    probe = "import sys, opserve.cli.serve; print(*{'llvmlite', 'fastapi', 'cupy', 'uvicorn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == ""


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["--port", "http"], {}, "--port is 'http'"),
        ([], {"OPSERVE_MAX_BODY_BYTES": "lots"}, "OPSERVE_MAX_BODY_BYTES is 'lots'"),
        (["--api-key", ""], {}, "--api-key: the key is empty"),
        ([], {"OPSERVE_API_KEY": ""}, "OPSERVE_API_KEY: the key is empty"),
        (["--cpu-backend", "numba"], {}, "--cpu-backend is 'numba'"),
        (["--tls-key", __file__], {}, "--tls-key needs --tls-cert"),
        (["--tls-cert", __file__], {}, "PEM certificate"),
        (["--default-device", "tpu"], {}, "--default-device: device 'tpu'"),
    ],
)
def test_a_bad_setting_is_one_line(arguments, env, words):
    ended = run(*arguments, env=env)
    assert ended.returncode != 0 and len(ended.stderr.splitlines()) == 1 and words in ended.stderr, ended.stderr


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ended = run("--port", str(taken.getsockname()[1]))
    assert ended.returncode != 0 and "in use" in ended.stderr and "Traceback" not in ended.stderr


def test_variables(monkeypatch):
    monkeypatch.setenv("OPSERVE_API_KEY", "old, new\n")
    monkeypatch.setenv("OPSERVE_MAX_BODY_BYTES", "2 MiB")
    monkeypatch.setenv("OPSERVE_PORT", "")
    settings = Settings()
    assert [key.get_secret_value() for key in settings.api_key] == ["old", "new"] and "old" not in repr(settings)
    assert (settings.max_body_bytes, settings.host, settings.port) == (2 << 20, "127.0.0.1", 8000)


def test_an_error_in_the_settings_does_not_show_the_key():
    with pytest.raises(ValidationError, match="needs --tls-cert") as refusal:
        Settings(api_key="sesame", tls_key=__file__)
    assert "sesame" not in str(refusal.value)


def test_every_variable_that_the_packages_read_is_known(monkeypatch, caplog):
    sources = [path for package in ("client", "core", "kernels") for path in (REPOSITORY / package).rglob("*.py")]
    names = {name for path in sources for name in re.findall(r"OPSERVE_[A-Z_]+", path.read_text())}
    assert "OPSERVE_URL" in names
    monkeypatch.setattr(os, "environ", dict.fromkeys(names, "1"))
    log_unknown_variables()
    assert caplog.text == ""


def test_the_manual_has_every_setting():
    manual = (REPOSITORY / "docs/operations.md").read_text()
    assert [setting for setting in Settings.model_fields if f"`{flag(setting)}`" not in manual] == []
