"""Settings, keys, TLS, logs and shutdown."""

import os
import re
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
from pydantic import SecretStr, ValidationError
from starlette.testclient import TestClient

from harness.calls import (
    MSGPACK,
    SMALL,
    assert_refused,
    assert_serves,
    assert_small_answer,
    connection,
    head,
    http_client,
    pack,
    post,
    read_response,
    sample,
    to_wire,
)
from harness.server import OPSERVE, REPOSITORY, environment, running_server, wait_until
from opserve.hosts.uvicorn.server import warn_if_open
from opserve.http.app import create_app
from opserve.settings import Settings, flag, log_unknown_variables

NUMPY = {"OPSERVE_CPU_BACKEND": "numpy"}
HELD = {"input": sample((1, 200, 200)), "kernel_size": 2, "device": "cpu"}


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


@pytest.mark.parametrize("name", ["OPSERVE_API_KEY", "opserve_api_key"])
@pytest.mark.parametrize("key", ["", " \n", ",", " , ,"])
def test_an_empty_key_is_refused_unless_a_flag_replaces_it(monkeypatch, name, key):
    monkeypatch.setenv(name, key)
    with pytest.raises(ValidationError, match="the key is empty"):
        create_app()
    assert Settings(api_key="k").api_key == (SecretStr("k"),)
    with pytest.raises(ValidationError, match="the key is empty"):
        Settings(api_key=[SecretStr(key)])


def test_an_error_in_the_settings_does_not_show_the_key():
    with pytest.raises(ValidationError, match="needs --tls-cert") as refusal:
        Settings(api_key="sesame", tls_key=__file__)
    assert "sesame" not in str(refusal.value)


def test_an_unknown_variable_is_logged_without_its_value(keyed):
    (warning,) = [entry["message"] for entry in keyed.log_entries() if "variable" in entry["message"]]
    assert "OPSERVE_API_KEY_FILE" in warning and "secret" not in keyed.log


def test_every_variable_that_the_packages_read_is_known(monkeypatch, caplog):
    sources = [path for package in ("client", "core", "kernels") for path in (REPOSITORY / package).rglob("*.py")]
    names = {name for path in sources for name in re.findall(r"OPSERVE_[A-Z_]+", path.read_text())}
    assert "OPSERVE_URL" in names
    monkeypatch.setattr(os, "environ", dict.fromkeys(names, "1"))
    log_unknown_variables()
    assert caplog.text == ""


def test_another_host_can_run_the_app_under_a_prefix():
    with TestClient(create_app(Settings(cpu_backend="numpy", api_key="k")), root_path="/ops") as client:
        assert client.get("/ops/health").status_code == 200
        headers = {"content-type": MSGPACK, "authorization": "Bearer k"}
        assert_small_answer(client.post("/ops/maxpool2d", content=pack(SMALL), headers=headers))
        assert client.post("/ops/maxpool2d", content=pack(HELD), headers=headers).status_code == 200


@pytest.mark.parametrize(("host", "key", "warns"), [("0.0.0.0", (), True), ("::", "k", False), ("::1", (), False)])
def test_an_open_public_address_is_warned_of(host, key, warns, caplog):
    warn_if_open(Settings(api_key=key), [host])
    assert ("--api-key" in caplog.text) == warns


@pytest.fixture(scope="module")
def keyed():
    flags = "--api-key first-secret --api-key second-secret --log-level DEBUG"
    with running_server(
        *flags.split(), env=NUMPY | {"OPSERVE_API_KEY": "overridden", "OPSERVE_API_KEY_FILE": "/run/secret"}
    ) as server:
        yield server


@pytest.mark.parametrize("authorization", ["Bearer first-secret", "bearer  second-secret"])
def test_each_key_opens(keyed, authorization):
    assert_small_answer(post(f"{keyed.url}/maxpool2d", SMALL, authorization=authorization))


@pytest.mark.parametrize(
    "authorization", ["Bearer", "Bearer first", "Bearer overridden", "first-secret", "Basic first-secret"]
)
def test_nothing_else_does(keyed, authorization):
    response = post(f"{keyed.url}/maxpool2d", SMALL, authorization=authorization)
    assert_refused(response, 401, "unauthorized")
    assert response.headers["www-authenticate"] == "Bearer"


def test_which_routes_are_open(keyed):
    for path in ("/", "/docs", "/openapi.json", "/health", "/health/live", "/health/ready", "/v2/health/ready"):
        assert http_client.get(keyed.url + path).status_code == 200
    for path in ("/metrics", "/devices", "/operators", "/v2", "/v2/models/maxpool2d", "/nothing"):
        assert http_client.get(keyed.url + path).status_code == 401
    for path in ("/pipeline", "/maxpool2d/shape", "/v2/models/maxpool2d/infer"):
        with connection(keyed.url, head(path, 10**8)) as peer:  # and no body ever comes
            assert_refused(read_response(peer), 401, "unauthorized")


def test_logs_are_json_with_no_key_and_no_data(keyed):
    url, key = f"{keyed.url}/maxpool2d", {"authorization": "Bearer first-secret"}
    assert "secret" not in post(f"{url}?key=first-secret", SMALL, "base64", **key).text
    post(url, SMALL, "base64", authorization="Bearer wrong-secret")
    post(url, SMALL | {"padding": 9}, "base64", **key)
    request_id = post(url, SMALL, "base64", **key).headers["x-request-id"]
    entry = wait_until(lambda: next((e for e in keyed.log_entries() if e.get("request_id") == request_id), None))
    assert (entry["route"], entry["status"], entry["level"]) == ("/maxpool2d", 200, "debug")
    assert len(keyed.log_entries()) == len(keyed.log.splitlines())
    assert "secret" not in keyed.log and to_wire(SMALL["input"], "base64")["data"][:20] not in keyed.log


def test_tls(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with (
        running_server("--tls-cert", certificate, "--tls-key", key, env=NUMPY) as server,
        httpx.Client(verify=ssl.create_default_context(cafile=certificate), trust_env=False, timeout=60) as client,
    ):
        body = pack({"input": sample((4, 512, 512)), "kernel_size": 1})
        response = client.post(f"{server.url}/maxpool2d", content=body, headers={"content-type": MSGPACK})
        assert server.url.startswith("https://") and sample((4, 512, 512)).tobytes() in response.content


def refuses_connections(url):
    try:
        with connection(url):
            return False
    except ConnectionError:
        return True


def test_sigterm_fails_readiness_serves_on_finishes_and_exits(faults, background):
    with faults.server("--shutdown-delay", "4") as server:
        faults.clear_events()
        with faults.on("hold"):
            in_flight = background(post, f"{server.url}/maxpool2d", HELD)
            wait_until(lambda: faults.events)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: httpx.get(f"{server.url}/health/ready", trust_env=False).status_code == 503)
            assert http_client.get(f"{server.url}/health/live").status_code == 200
            assert_serves(server.url)
            wait_until(lambda: refuses_connections(server.url))
        assert in_flight.result().status_code == 200
        assert server.process.wait(60) == 0


def test_shutdown_does_not_wait_for_ever(faults, background):
    with faults.server("--shutdown-timeout", "0.5") as server, faults.on("hold"):
        faults.clear_events()
        stuck = background(post, f"{server.url}/maxpool2d", HELD)
        wait_until(lambda: faults.events)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert_refused(stuck.result(), 503, "unavailable", "shut down")


def test_the_manual_has_every_setting():
    manual = (REPOSITORY / "docs/operations.md").read_text()
    assert [setting for setting in Settings.model_fields if f"`{flag(setting)}`" not in manual] == []
