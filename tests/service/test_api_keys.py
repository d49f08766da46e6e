"""These tests check who needs an API key, and that an empty one stops the start."""

import pytest
from pydantic import SecretStr, ValidationError

from harness.calls import (
    SMALL,
    assert_refused,
    assert_small_answer,
    connection,
    head,
    http_client,
    post,
    read_response,
)
from opserve.hosts.uvicorn.server import warn_if_open
from opserve.http.app import create_app
from opserve.settings import Settings


@pytest.mark.parametrize("name", ["OPSERVE_API_KEY", "opserve_api_key"])
@pytest.mark.parametrize("key", ["", " \n", ",", " , ,"])
def test_an_empty_key_is_refused_unless_a_flag_replaces_it(monkeypatch, name, key):
    monkeypatch.setenv(name, key)
    with pytest.raises(ValidationError, match="the key is empty"):
        create_app()
    assert Settings(api_key="k").api_key == (SecretStr("k"),)
    with pytest.raises(ValidationError, match="the key is empty"):
        Settings(api_key=[SecretStr(key)])


@pytest.mark.parametrize(("host", "key", "warns"), [("0.0.0.0", (), True), ("::", "k", False), ("::1", (), False)])
def test_an_open_public_address_is_warned_of(host, key, warns, caplog):
    warn_if_open(Settings(api_key=key), [host])
    assert ("--api-key" in caplog.text) == warns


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
