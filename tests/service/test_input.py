"""Requests as people and their tools really send them, and bodies that cannot be read."""

import gzip
import json
import zlib

import pytest

from harness.calls import (
    JSON,
    MSGPACK,
    SMALL,
    assert_invalid,
    assert_refused,
    assert_small_answer,
    connection,
    head,
    header,
    http_client,
    message_of,
    pack,
    post,
    read_response,
    results,
    sample,
    send,
    to_wire,
)

PRETTY = json.dumps(to_wire(SMALL, "base64"), indent=4) + "\n"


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("padding", [0, 50_000])
def test_files_as_windows_saves_them(url, encoding, padding):
    assert_small_answer(send(url, (PRETTY.replace("\n", "\r\n") + " " * padding).encode(encoding)))


def test_a_large_file_with_a_bom_works_and_in_utf16_is_explained(url):
    text = pack(SMALL | {"input": sample((1, 2, 1024, 1024))}, "base64").decode()
    assert results(send(url, text.encode("utf-8-sig")))["output"].shape == (1, 2, 512, 512)
    assert_refused(send(url, text.encode("utf-16")), 413, "too_large", "utf-16", "save it as UTF-8")


def test_whole_floats_are_integers(url):
    tensor = header([1.0, 1, 4.0, 4], "int32", strides=[16, 16.0, 4.0, 1], data=[float(v) for v in range(16)])
    assert_small_answer(post(url, {"input": tensor, "kernel_size": 2.0, "stride": [2.0, 2], "device": -1.0}, "lists"))


@pytest.mark.parametrize("nesting", [(16,), (4, 4), (1, 1, 4, 4)])
def test_nested_lists_give_flat_lists(url, nesting):
    tensor = header((1, 1, 4, 4), data=SMALL["input"].reshape(nesting).tolist())
    assert message_of(post(url, SMALL | {"input": tensor}, "lists"))["output"]["data"] == [5, 7, 13, 15]


def test_bare_nan_comes_back_as_valid_json(server_url):
    body = b'{"input": {"dtype": "float32", "shape": [1, 3], "data": [NaN, -Infinity, "Infinity"]}, "kernel_size": 1}'
    assert message_of(send(f"{server_url}/maxpool1d", body))["output"]["data"] == ["NaN", "-Infinity", "Infinity"]


def test_one_binary_tensor_makes_the_reply_binary(server_url):
    request = {"input": SMALL["input"], "weight": header((1, 1, 1, 1), data=[2])}
    assert isinstance(message_of(post(f"{server_url}/depthwise_conv2d", request))["output"]["data"], bytes)


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_bodies(url, coding, compress):
    packed = compress(pack(SMALL))
    assert_small_answer(send(url, packed, MSGPACK, content_encoding=coding))
    for broken in (packed[:-3], packed + b"more", pack(SMALL)):
        assert_refused(send(url, broken, MSGPACK, content_encoding=coding), 400, "malformed_body", "inflate")


def test_chunked_bodies(url):
    body = pack(SMALL | {"input": sample((1, 3, 512, 512))})
    chunked = send(url, (body[at : at + 100_000] for at in range(0, len(body), 100_000)), MSGPACK)
    assert message_of(chunked) == message_of(send(url, body, MSGPACK))


@pytest.mark.parametrize("ending", ["/", "?", "/?&"])
def test_a_trailing_slash_or_an_empty_query(url, ending):
    assert_small_answer(post(url + ending, SMALL))


@pytest.mark.parametrize("form", ["base64", "msgpack"])
@pytest.mark.parametrize("path", ["/maxpool2d", "/maxpool2d/shape", "/pipeline", "/v2/models/maxpool2d/infer"])
def test_a_query_beside_a_body_is_refused(server_url, path, form):
    response = post(f"{server_url}{path}?stride=1&device=cuda:0", SMALL, form)
    assert_invalid(response, "stride", "query string", "move", "the body")


def test_expect_100_continue(server_url):
    body = pack(SMALL)
    with connection(server_url, head("/maxpool2d", len(body), extra="Expect: 100-continue\r\n")) as peer:
        assert peer.recv(100).startswith(b"HTTP/1.1 100 ")
        peer.sendall(body)
        assert_small_answer(read_response(peer))


def test_an_offer_of_http2_is_declined_and_the_body_kept(server_url):
    body, offer = pack(SMALL), "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    with connection(server_url) as peer:
        for _ in range(2):
            peer.sendall(head("/maxpool2d", len(body), extra=offer) + body)
            assert_small_answer(read_response(peer))


def test_a_request_sent_close_behind_a_large_one(server_url):
    large, small = pack({"input": sample((1, 4, 512, 512)), "kernel_size": 512}), pack(SMALL)
    both = (
        head("/maxpool2d", len(large)) + large + head("/maxpool2d", len(small), extra="Connection: close\r\n") + small
    )
    with connection(server_url, both) as peer, peer.makefile("rb") as replies:
        assert replies.read().count(b"HTTP/1.1 200 OK") == 2


@pytest.mark.parametrize(
    ("body", "content_type", "words"),
    [
        (b"", JSON, "empty"),
        (b"", MSGPACK, "empty"),
        (b'{"kernel_size": 2,\n"stride" 2}', JSON, "line 2, column 10"),
        (b"{'kernel_size': 2}", JSON, "double quotes"),
        (b'{"stride": [2, 2,]}', JSON, "trailing comma"),
        (b"// a request\n{}", JSON, "no comments"),
        (b"[1, 2]", JSON, "one map"),
        (b'{"kernel_size": ' + b"9" * 5000 + b"}", JSON, "digits"),
        (b'{"input": {"data": "' + b"A" * 100_000, JSON, "ends inside"),
        (pack(SMALL), JSON, "msgpack needs its own Content-Type"),
        (pack(SMALL, "base64"), MSGPACK, "looks like JSON"),
        (pack(SMALL)[:-20], MSGPACK, "cut short"),
        (pack(SMALL) + b"\0", MSGPACK, "ends at byte"),
        (b"\x81\xa1a\xdd\xff\xff\xff\xff", MSGPACK, "cut short"),
        (b"\x81\xa1a\xd6\0\0\0\0\0", MSGPACK, "extension"),
        (b"\x81\x01\x02", MSGPACK, "strings"),
        (b"\x81\x80\x02", MSGPACK, "strings"),
        (b"\x81\xc4\x01a\x02", MSGPACK, "strings"),
        (b"\x81\xa1\xff\x02", MSGPACK, "UTF-8"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_unreadable_bodies(url, body, content_type, words):
    field = "a" if words == "extension" else None
    assert_refused(send(url, body, content_type), 400, "malformed_body", "maxpool2d: ", words, field=field)


@pytest.mark.parametrize("text", ["\ud800", "x" * 100_000, "\0\r\n<b>"], ids=["surrogate", "long", "control"])
def test_odd_text_anywhere_is_a_short_refusal(url, text):
    tensor = to_wire(SMALL["input"], "base64")
    for changes in ({text: 1}, {"device": text}, {"padding": text}, {"input": tensor | {"dtype": text}}):
        response = post(url, SMALL | changes, "base64")
        assert_refused(response, 422, "invalid_argument")
        assert len(response.content) < 1000 and json.dumps(response.json(), ensure_ascii=False).encode()


def test_a_huge_integer_is_named_briefly(url):
    assert_invalid(post(url, SMALL | {"stride": 10**4000}, "base64"), "stride", "out of range")


def test_other_refusals_use_the_envelope(server_url, url):
    assert_refused(send(url, b"1,2", "text/csv"), 415, "unsupported_media_type", "text/csv")
    assert_refused(send(url, b"{}", content_encoding="br"), 415, "unsupported_media_type", "'br'")
    assert_refused(post(f"{server_url}/max_pool2d", SMALL), 404, "not_found", "did you mean '/maxpool2d'")
    assert_refused(send(f"{server_url}/devices", b"{}"), 405, "method_not_allowed", "GET")
    wrong_method = http_client.get(url)
    assert_refused(wrong_method, 405, "method_not_allowed", "POST")
    assert wrong_method.headers["allow"] == "POST"
    with connection(server_url, b"hello\r\n\r\n") as peer:
        assert_refused(read_response(peer), 400, "malformed_body", "HTTP")
