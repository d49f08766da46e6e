"""This client is written from the docs alone. It shares no code with the product."""

import base64
import contextlib
import http.client
import io
import json
import re
import socket
from urllib.parse import urlsplit

import httpx
import ml_dtypes
import msgpack
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

JSON, MSGPACK = "application/json", "application/msgpack"
NPY, PNG, JPEG = "application/x-npy", "image/png", "image/jpeg"
FORMS = ("base64", "msgpack", "lists")
NAMED = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}

http_client = httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None))


def dtype_of(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def sample(shape, dtype="float32", seed=0):
    """Return an array of small whole numbers, in which ties are common and sums of products are exact."""
    return (
        np.random.default_rng(seed).integers(0 if dtype == "uint8" else -4, 5, shape, np.int8).astype(dtype_of(dtype))
    )


def header(shape, dtype="float32", **more):
    return {"dtype": dtype, "shape": list(shape), **more}


def pipeline(tensors, steps, result):
    """Return a request whose steps are named s0, s1 and so on, and which asks for this result of the first."""
    named = [step | {"name": f"s{at}"} for at, step in enumerate(steps)]
    return {"tensors": tensors, "steps": named, "outputs": [f"s0.{result}"]}


def as_pipeline(op, fields):
    """Return a call, whose fields hold its arrays, as a pipeline of one step."""
    tensors = {role: value for role, value in fields.items() if isinstance(value, np.ndarray)}
    return pipeline(tensors, [{"op": op} | fields | {role: role for role in tensors}], "output")


def to_wire(value, form):
    if isinstance(value, np.ndarray):
        wide = value if value.dtype.kind in "iub" or form != "lists" else value.astype(float)
        data = [NAMED.get(str(v), v) for v in wide.ravel().tolist()] if form == "lists" else value.tobytes()
        value = header(value.shape, value.dtype.name, data=data)
    if isinstance(value, dict):
        return {key: to_wire(item, form) for key, item in value.items()}
    return base64.b64encode(value).decode() if isinstance(value, bytes) and form != "msgpack" else value


def pack(request, form="msgpack"):
    message = to_wire(request, form)
    return msgpack.packb(message) if form == "msgpack" else json.dumps(message).encode()


def from_wire(value):
    if not isinstance(value, dict):
        return value
    if "dtype" not in value or "data" not in value:
        return {key: from_wire(item) for key, item in value.items()}
    data, dtype = value["data"], dtype_of(value["dtype"])
    if isinstance(data, list):
        flat = np.array([float(v) if isinstance(v, str) else v for v in data], dtype)
    else:
        flat = np.frombuffer(base64.b64decode(data, validate=True) if isinstance(data, str) else data, dtype)
    strides = value.get("strides") and [stride * dtype.itemsize for stride in value["strides"]]
    assert flat.size == np.prod(value["shape"])
    return np.ndarray(value["shape"], dtype, flat, strides=strides)


def media_type(form):
    return MSGPACK if form == "msgpack" else JSON


def send(url, body, content_type=JSON, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return http_client.post(url, content=body, headers=named | ({"content-type": content_type} if content_type else {}))


def post(url, request, form="msgpack", **headers):
    return send(url, pack(request, form), media_type(form), **headers)


def npy_file(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, **options)
    return file.getvalue()


def picture_file(array, media_type=PNG, **options):
    from PIL import Image  # Most users of this module need no pictures.

    file = io.BytesIO()
    Image.fromarray(array).save(file, media_type.removeprefix("image/"), **options)
    return file.getvalue()


def array_in(content, media_type):
    """Return the array in a .npy file or a picture."""
    from PIL import Image

    return np.load(io.BytesIO(content)) if media_type == NPY else np.asarray(Image.open(io.BytesIO(content)))


def message_of(response):
    assert response.status_code == 200, response.text
    return msgpack.unpackb(response.content) if response.headers["content-type"] == MSGPACK else response.json()


def results(response):
    return from_wire(message_of(response))


def call(url, request, form="msgpack", **headers):
    return results(post(url, request, form, **headers))


def envelope_keys(status):
    return {"error", "code", "field", "limit"} if status == 413 else {"error", "code", "field"}


def assert_refused(response, status, code, *words, field=...):
    assert (response.status_code, response.headers["content-type"]) == (status, JSON), response.text[:500]
    envelope = response.json()
    assert set(envelope) == envelope_keys(status) and envelope["code"] == code, envelope
    if status == 413:  # The limit is the setting whose flag the message names, if it names one.
        flags = [flag.replace("-", "_") for flag in re.findall(r"--(max-[a-z-]+) is", envelope["error"])]
        assert [envelope["limit"]] == (flags or [None]), envelope
    assert len(envelope["error"]) < 600
    assert all(word in envelope["error"] for word in words), envelope
    assert field is ... or envelope["field"] == field, envelope
    assert ("retry-after" in response.headers) == (status in (429, 503))


def assert_invalid(response, field, *words):
    assert_refused(response, 422, "invalid_argument", *words, field=field)


SMALL = {"input": np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4), "kernel_size": 2}


def assert_small_answer(response):
    assert results(response)["output"].tolist() == [[[[5, 7], [13, 15]]]]


def assert_serves(url, **fields):
    assert_small_answer(post(f"{url}/maxpool2d", SMALL | fields))


def metric(url, name, **labels):
    """Return the sum of a metric's samples that have these labels."""
    families = text_string_to_metric_families(http_client.get(f"{url}/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == name]
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def held(url):
    return metric(url, "opserve_inflight_bytes")


def head(path, length, content_type=MSGPACK, extra=""):
    headers = f"Host: a\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n{extra}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n".encode()


def raw_request(path, request, extra=""):
    body = pack(request)
    return head(path, len(body), extra=extra) + body


@contextlib.contextmanager
def connection(url, first=b""):
    """Yield a bare socket that has sent `first`."""
    address = urlsplit(url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as peer:
        peer.sendall(first)
        yield peer


def read_response(peer):
    with http.client.HTTPResponse(peer) as response:
        response.begin()
        return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


def discard_response(peer):
    """Read and discard a reply that may be too large to keep, and return its status."""
    with http.client.HTTPResponse(peer) as response:
        response.begin()
        while response.read(1 << 20):
            pass
        return response.status
