"""These tests check how Content-Type and Accept choose the formats."""

import pytest

from harness.calls import (
    JSON,
    MSGPACK,
    SMALL,
    assert_small_answer,
    header,
    http_client,
    pack,
    post,
    send,
)

SIGNAL = {"input": header((1, 4), data=[1, 2, 3, 4]), "kernel_size": 2}


@pytest.fixture
def url(server_url):
    return f"{server_url}/maxpool2d"


@pytest.mark.parametrize(
    ("content_type", "form"),
    [
        ("Application/JSON; charset=UTF-8", "base64"),
        ("application/x-www-form-urlencoded", "base64"),
        (None, "lists"),
        ("application/x-msgpack", "msgpack"),
        ("APPLICATION/MSGPACK ; charset=binary", "msgpack"),
    ],
)
def test_content_types(url, content_type, form):
    assert_small_answer(send(url, pack(SMALL, form), content_type))


@pytest.mark.parametrize(
    ("form", "accept", "reply"),
    [
        ("base64", "*/*", JSON),
        ("msgpack", "*/*", MSGPACK),
        ("msgpack", "text/html", MSGPACK),
        ("msgpack", JSON, JSON),
        ("base64", "application/X-Msgpack", MSGPACK),
        ("msgpack", f"{JSON}, {MSGPACK}", MSGPACK),
        ("msgpack", f"{JSON}, {MSGPACK};q=0.5", JSON),
        ("base64", f"{MSGPACK};q=0", JSON),
    ],
)
def test_accept(url, form, accept, reply):
    response = post(url, SMALL, form, accept=accept)
    assert response.headers["content-type"] == reply
    assert_small_answer(response)


@pytest.mark.parametrize(
    ("accept", "media_type"),
    [
        ("application/json;q=0, */*", MSGPACK),
        ("application/json;q=0.5, application/*", MSGPACK),
        ("application/msgpack, */*", MSGPACK),
        ("application/msgpack;q=0.5, */*", JSON),
        ("text/html, */*;q=0.8", JSON),
    ],
)
def test_accept_counts_wildcards(server_url, accept, media_type):
    reply = http_client.post(f"{server_url}/maxpool1d", json=SIGNAL, headers={"Accept": accept})
    assert reply.headers["content-type"] == media_type
