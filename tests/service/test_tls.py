"""These tests check that the server speaks HTTPS."""

import ssl
import subprocess

import httpx

from harness.calls import (
    MSGPACK,
    pack,
    sample,
)
from harness.server import running_server

NUMPY = {"OPSERVE_CPU_BACKEND": "numpy"}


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
