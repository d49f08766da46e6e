"""These tests check bodies in every encoding, and those that cannot be read."""

import gzip
import json
import zlib

import pytest

from harness.calls import (
    JSON,
    MSGPACK,
    SMALL,
    assert_refused,
    assert_small_answer,
    header,
    http_client,
    message_of,
    pack,
    results,
    sample,
    send,
    to_wire,
)

PRETTY = json.dumps(to_wire(SMALL, "base64"), indent=4) + "\n"
SIGNAL = {"input": header((1, 4), data=[1, 2, 3, 4]), "kernel_size": 2}


@pytest.fixture
def url(server_url):
    return f"{server_url}/maxpool2d"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("padding", [0, 50_000])
def test_files_as_windows_saves_them(url, encoding, padding):
    assert_small_answer(send(url, (PRETTY.replace("\n", "\r\n") + " " * padding).encode(encoding)))


def test_a_large_file_with_a_bom_works_and_in_utf16_is_explained(url):
    text = pack(SMALL | {"input": sample((1, 2, 1024, 1024))}, "base64").decode()
    assert results(send(url, text.encode("utf-8-sig")))["output"].shape == (1, 2, 512, 512)
    assert_refused(send(url, text.encode("utf-16")), 413, "too_large", "utf-16", "save it as UTF-8")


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


@pytest.mark.parametrize("member_bytes", [1, 50, 1000])
def test_gzip_may_have_several_members(server_url, member_bytes):
    text = json.dumps(SIGNAL).encode()
    packed = b"".join(gzip.compress(text[at : at + member_bytes]) for at in range(0, len(text), member_bytes))
    statuses = [
        http_client.post(f"{server_url}/maxpool1d", content=body, headers={"Content-Encoding": "gzip"}).status_code
        for body in (packed, gzip.compress(b"") + packed, packed[:-1], packed + b"junk", packed + packed[:5])
    ]
    assert statuses == [200, 200, 400, 400, 400]
