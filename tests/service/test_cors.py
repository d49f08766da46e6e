"""These tests check calls from pages on other origins."""

from harness.calls import header, http_client
from harness.server import running_server

SIGNAL = {"input": header((1, 4), data=[1, 2, 3, 4]), "kernel_size": 2}
ORIGIN = "https://app.example.com"


def test_pages_on_another_origin(server_url):
    asking = {
        "Origin": ORIGIN,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    assert "--cors-origin" in http_client.options(f"{server_url}/maxpool1d", headers=asking).json()["error"]
    flags = ["--cors-origin", "HTTPS://App.Example.com:443/page", "--cors-origin", "http://localhost:3000"]
    with running_server(*flags, "--api-key", "k", "--cpu-backend", "numpy", "--max-body-bytes", "1000") as server:
        url, keyed = f"{server.url}/maxpool1d", {"Origin": ORIGIN, "Authorization": "Bearer k"}
        replies = [
            http_client.options(url, headers=asking),
            http_client.post(url, json=SIGNAL, headers=keyed),
            http_client.post(url, json=SIGNAL, headers={"Origin": ORIGIN}),
            http_client.post(f"{url}/none", json=SIGNAL, headers=keyed),
            http_client.post(url, content=bytes(2000), headers=keyed),
            http_client.post(url, json={}, headers=keyed),
        ]
        assert [reply.status_code for reply in replies] == [200, 200, 401, 404, 413, 422]
        assert {reply.headers["access-control-allow-origin"] for reply in replies} == {ORIGIN}
        assert "Retry-After" in replies[-1].headers["access-control-expose-headers"]
        stranger = http_client.post(url, json=SIGNAL, headers=keyed | {"Origin": "https://other.example.com"})
        assert "access-control-allow-origin" not in stranger.headers
