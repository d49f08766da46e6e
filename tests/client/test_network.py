"""Retries, timeouts and strange replies, against a server that misbehaves to order."""

import asyncio
import email.utils
import pickle
import socket
import time
from types import SimpleNamespace

import httpx
import msgpack
import numpy as np
import pytest

import opserve_client
from opserve_client import Client, InvalidArgumentError, OpserveError, TransportError, UnavailableError
from opserve_client._http import sessions
from opserve_core import wire
from tests.client import scripted
from tests.client.scripted import OUTPUT, OUTPUT_BODY, refuse, reply

X = np.ones((1, 400, 600), "float32")


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The waits between attempts, recorded and not waited."""
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(sessions, "time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr(sessions, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    return pauses


def failure(call, kind=OpserveError):
    with pytest.raises(kind) as caught:
        call(X, 2)
    assert type(caught.value) is kind
    return caught.value


@pytest.mark.parametrize(
    "fault",
    [
        refuse(429, "overloaded"),
        refuse(503, "out_of_memory"),
        reply(502, b""),
        reply(504, b"<html>Gateway Time-out</html>"),
        reply(500, b"Internal Server Error"),
        scripted.hang_up,
        scripted.cut_short,
    ],
    ids=["429", "503", "502", "504", "a_proxys_500", "hang_up", "cut_short"],
)
def test_a_passing_fault_is_retried_with_the_same_body(connect, fake, fault):
    fake.script = [fault, fault, reply()]
    np.testing.assert_array_equal(connect(fake.url).max_pool2d(X, 2), OUTPUT)
    assert fake.seen == [fake.seen[0]] * 3
    assert len(fake.seen[0].body) > X.nbytes


def test_retries_are_bounded_and_back_off_with_jitter(connect, fake, pauses):
    fake.script = [refuse(429, "overloaded")]
    error = failure(connect(fake.url, retries=9).max_pool2d, UnavailableError)
    assert (str(error), error.code, error.status, len(fake.seen)) == ("it is overloaded", "overloaded", 429, 10)
    shares = [pause / min(0.1 * 2**attempt, 5) for attempt, pause in enumerate(pauses)]
    assert len(set(shares)) == 9
    assert all(0.5 <= share <= 1 for share in shares)


@pytest.mark.parametrize(("header", "least", "most"), [("7", 7, 7.1), ("date", 20, 30.1), ("soon", 0.05, 0.1)])
def test_retry_after_is_honoured_once(connect, fake, pauses, header, least, most):
    if header == "date":
        header = email.utils.formatdate(time.time() + 30, usegmt=True)
    fake.script = [refuse(503, "unavailable", Retry_After=header), scripted.hang_up, reply()]
    connect(fake.url).max_pool2d(X, 2)
    assert least <= pauses[0] <= most
    assert pauses[1] <= 0.2


def test_a_very_long_retry_after_is_left_to_the_caller(connect, fake, pauses):
    fake.script = [refuse(503, "unavailable", Retry_After=3600)]
    failure(connect(fake.url).max_pool2d, UnavailableError)
    assert pauses == []


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (400, "malformed_body", OpserveError),
        (401, "unauthorized", opserve_client.UnauthorizedError),
        (413, "too_large", opserve_client.TooLargeError),
        (422, "no_such_device", InvalidArgumentError),
        (500, "internal", OpserveError),
    ],
)
def test_a_lasting_refusal_is_not_retried(connect, fake, status, code, kind):
    fake.script = [refuse(status, code, X_Request_Id="abc")]
    error = pickle.loads(pickle.dumps(failure(connect(fake.url).max_pool2d, kind)))
    assert (str(error), error.code, error.status, error.request_id) == (f"it is {code}", code, status, "abc")
    assert len(fake.seen) == 1


def test_health_is_not_retried(connect, fake):
    fake.script = [refuse(503, "unavailable"), reply(body=b"{}")]
    with pytest.raises(UnavailableError):
        connect(fake.url).health()


@pytest.mark.parametrize(
    ("answer", "kind", "says"),
    [
        (reply(403, b"<h1>Not\r\nyou</h1>\x1b[2J" + b"x" * 9999), OpserveError, "'Not you"),
        (reply(413, b"<h1>Too large</h1>"), opserve_client.TooLargeError, "a proxy in front of"),
        (reply(504, b"\xff\xfe\xfd"), UnavailableError, "status 504"),
        (reply(404, b'{"detail": "Not Found"}'), OpserveError, "Not Found"),
        (reply(301, b"", Location="/elsewhere"), OpserveError, "status 301"),
        (reply(200, b"<html>Sign in</html>"), OpserveError, "Sign in"),
        (reply(200, msgpack.packb({"output": 5})), OpserveError, "not opserve's"),
        (reply(200, b""), OpserveError, "not opserve's"),
    ],
)
def test_a_reply_from_something_else_is_one_printable_line(connect, fake, answer, kind, says):
    fake.script = [answer]
    error = failure(connect(fake.url).max_pool2d, kind)
    assert error.code == "unexpected_reply"
    assert says in str(error)
    assert str(error).isprintable()
    assert "<" not in str(error)
    assert len(str(error)) < 400


def test_silence_times_out_and_is_not_retried(connect, fake, pauses):
    fake.script = [scripted.stay_silent]
    error = failure(connect(fake.url, timeout=0.3).max_pool2d, TransportError)
    assert (error.code, error.status, pauses) == ("timeout", None, [])


def test_no_server_names_the_address(connect, pauses):
    with socket.socket() as bound:  # and not listening
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        error = failure(connect(url).max_pool2d, TransportError)
    assert (error.code, len(pauses)) == ("connection_failed", 5)
    assert url in str(error)


def test_an_unaligned_reply_still_gives_a_usable_array(connect, fake):
    tensor = {"dtype": "float32", "shape": OUTPUT.shape, "data": OUTPUT.tobytes()}
    fake.script = [reply(body=msgpack.packb({"device": "x" * length, "output": tensor})) for length in range(4)]
    ops = connect(fake.url)
    for _ in fake.script:
        y = ops.max_pool2d(X, 2)
        np.testing.assert_array_equal(y, OUTPUT)
        assert y.flags.behaved
    assert len(fake.ports) == 1  # one connection served them all


@pytest.mark.parametrize(("answer", "total"), [(reply(), len(OUTPUT_BODY)), (scripted.in_chunks, None)])
def test_progress_counts_every_byte(connect, fake, answer, total):
    fake.script, events = [answer], []
    y = connect(fake.url, progress=lambda *event: events.append(event)).max_pool2d(X, 2)
    np.testing.assert_array_equal(y, OUTPUT)
    sent, received = ([event[1:] for event in events if event[0] == direction] for direction in ("sent", "received"))
    assert sent[-1] == (len(fake.seen[0].body),) * 2
    assert received[-1] == (len(OUTPUT_BODY), total)
    for counts in (sent, received):
        assert len(counts) > 2
        assert counts == sorted(set(counts))


def test_default_fields_are_not_sent(connect, fake):
    connect(fake.url).max_pool1d(np.ones(8, "uint8"), 2, padding=0)
    assert msgpack.unpackb(fake.seen[0].body).keys() == {"input", "kernel_size", "return_indices"}


def test_the_environment_gives_the_address_and_key(connect, fake, monkeypatch):
    monkeypatch.setenv("OPSERVE_URL", f" {fake.url.removeprefix('http://')}/behind/proxy/\n")
    monkeypatch.setenv("OPSERVE_API_KEY", "new, old\n")
    for options in ({}, {"api_key": "given\n"}, {"api_key": ""}):
        connect(**options).max_pool2d(X, 2)
    assert {seen.path for seen in fake.seen} == {"/behind/proxy/maxpool2d"}
    assert [seen.headers.get("Authorization") for seen in fake.seen] == ["Bearer new", "Bearer given", None]


def test_the_proxy_variables_are_followed(connect, fake, monkeypatch):
    monkeypatch.setenv("http_proxy", fake.url)
    for exempt in ("elsewhere.invalid", "127.0.0.1"):
        monkeypatch.setenv("no_proxy", exempt)
        connect(fake.url).max_pool2d(X, 2)
    assert [seen.path for seen in fake.seen] == [f"{fake.url}/maxpool2d", "/maxpool2d"]


def test_a_transport_can_be_injected(connect):
    def echo(request):
        assert str(request.url) == "http://127.0.0.1:8000/maxpool2d"
        message = wire.decode(request.content, request.headers["Content-Type"])
        assert (message["device"], message["kernel_size"]) == ("cuda:1", [2, 3])
        return httpx.Response(200, content=OUTPUT_BODY)

    ops = connect(device="cuda:1", transport=httpx.MockTransport(echo))
    np.testing.assert_array_equal(ops.max_pool2d(X, (2, 3)), OUTPUT)


@pytest.mark.parametrize(
    "options",
    [
        {"url": "ftp://127.0.0.1"},
        {"url": "http://127.0.0.1:port"},
        {"url": "http://me:secret@127.0.0.1"},
        {"api_key": "secret\r\nHost: other"},
        {"encoding": "pickle"},
        {"timeout": 0},
        {"retries": -1},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_at_once(options):
    with pytest.raises(InvalidArgumentError) as refusal:
        Client(**options)
    assert [refusal.value.field] == list(options)
    assert "secret" not in str(refusal.value)
