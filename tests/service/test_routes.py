"""These tests check paths, methods and query strings."""

import pytest

from harness.calls import (
    SMALL,
    assert_invalid,
    assert_small_answer,
    http_client,
    post,
)


@pytest.fixture
def url(server_url):
    return f"{server_url}/maxpool2d"


@pytest.mark.parametrize("ending", ["/", "?", "/?&"])
def test_a_trailing_slash_or_an_empty_query(url, ending):
    assert_small_answer(post(url + ending, SMALL))


@pytest.mark.parametrize("form", ["base64", "msgpack"])
@pytest.mark.parametrize("path", ["/maxpool2d", "/maxpool2d/shape", "/pipeline", "/v2/models/maxpool2d/infer"])
def test_a_query_beside_a_body_is_refused(server_url, path, form):
    response = post(f"{server_url}{path}?stride=1&device=cuda:0", SMALL, form)
    assert_invalid(response, "stride", "query string", "move", "the body")


@pytest.mark.parametrize("path", ["/health", "/health/live", "/health/ready"])
def test_health(server_url, path):
    assert http_client.get(server_url + path).json() == {"status": "ok"}
    assert http_client.head(server_url + path).status_code == 200


@pytest.mark.parametrize("path", ["/", "/devices", "/limits", "/metrics", "/v2/health/ready", "/v2/models/maxpool2d"])
def test_head_is_get_without_a_body(server_url, path):
    head, get = (http_client.request(method, server_url + path) for method in ("HEAD", "GET"))
    assert (head.status_code, head.content, head.headers["content-type"]) == (200, b"", get.headers["content-type"])
    assert http_client.post(server_url + path).headers["allow"] == "GET, HEAD"


@pytest.mark.parametrize("path", ["stats", "maxpool2d/stats", "maxpool2d/versions/1/stats"])
def test_tritons_statistics_point_to_the_metrics(server_url, path):
    reply = http_client.get(f"{server_url}/v2/models/{path}")
    assert (reply.status_code, "/metrics" in reply.json()["error"]) == (404, True)
