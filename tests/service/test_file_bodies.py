"""These tests check requests whose body is the input itself: a .npy file or a picture."""

import gzip
import pickle
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from fastapi.testclient import TestClient
from numpy.lib.stride_tricks import sliding_window_view

import opserve
from harness.calls import (
    JPEG,
    NPY,
    PNG,
    array_in,
    assert_invalid,
    assert_refused,
    call,
    held,
    npy_file,
    picture_file,
    sample,
    send,
)
from harness.server import wait_until
from opserve.http import file_bodies

X = sample((2, 6, 10), "int16")
PHOTO = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
MEDIAN = "medianpool2d?kernel_size=5&stride=1&padding=same&padding_mode=symmetric"


def reply_of(response, media_type):
    assert (response.status_code, response.headers["content-type"]) == (200, media_type), response.text[:500]
    return array_in(response.content, media_type)


def halved(x):
    return np.maximum.reduce([x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)])


def median_of_colours(photo):
    padded = np.pad(photo, [(2, 2), (2, 2), (0, 0)], "symmetric")
    return np.median(sliding_window_view(padded, (5, 5), (0, 1)), (-2, -1)).astype(photo.dtype)


def npy_with_header(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png_claiming(width, height, png):
    return png[:8] + png_chunk(b"IHDR", struct.pack(">II", width, height) + png[24:29]) + png[33:]


@pytest.fixture
def url(server_url):
    return f"{server_url}/maxpool2d?kernel_size=2"


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f2", ">i2", "<u8", "u1", "?"])
def test_npy_in_any_order(url, dtype, order):
    x = np.abs(X).astype(dtype, order)
    want = halved(x).astype(x.dtype.newbyteorder("="))
    np.testing.assert_array_equal(reply_of(send(url, npy_file(x), NPY), NPY), want, strict=True)


@pytest.mark.parametrize(
    "x",
    [
        sample((3, 700, 500)).astype(">f4", "F"),
        sample((3, 700, 500)),
        sample((0, 1, 4, 4)),
        sample((4, 6)),
    ],
    ids=["large and swapped", "large", "empty", "one plane"],
)
def test_npy_of_any_size(url, x):
    np.testing.assert_array_equal(reply_of(send(url, npy_file(x), NPY), NPY), halved(x))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_of_every_version_also_compressed(url, version):
    response = send(url, gzip.compress(npy_file(X, version=version)), NPY, content_encoding="gzip")
    np.testing.assert_array_equal(reply_of(response, NPY), halved(X))


def test_npy_whose_data_is_not_aligned(url):
    x = sample((2, 64, 64), "float64")
    body = npy_with_header("{'descr': '<f8', 'fortran_order': False, 'shape': (2, 64, 64)} \n ", x.tobytes())
    assert (len(body) - x.nbytes) % 2
    np.testing.assert_array_equal(reply_of(send(url, body, NPY), NPY), halved(x))


@pytest.mark.parametrize(
    ("operator", "query", "fields"),
    [
        ("maxpool2d", "kernel-size=3x2&ceil_mode&device=cpu", {"kernel_size": [3, 2], "ceil_mode": True}),
        ("minpool2d", "kernel_size=2,3&padding=0:1,1:1", {"kernel_size": [2, 3], "padding": [[0, 1], [1, 1]]}),
        ("avgpool1d", "kernel_size=2&axes=1&nodata=-4&device=-1", {"kernel_size": 2, "axes": 1, "nodata": -4}),
        ("modepool2d", "kernel_size=2&footprint=0,1;1,1", {"kernel_size": 2, "footprint": [[0, 1], [1, 1]]}),
        ("adaptive_maxpool2d", "output_size=3&data_format=HWC", {"output_size": 3, "data_format": "HWC"}),
    ],
)
def test_a_query_means_what_the_fields_mean_in_a_body(server_url, operator, query, fields):
    want = call(f"{server_url}/{operator}", {"input": X, **fields})["output"]
    got = reply_of(send(f"{server_url}/{operator}?{query}", npy_file(X), NPY), NPY)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("media_type", [NPY, PNG])
@pytest.mark.parametrize(
    ("query", "field", "words"),
    [
        ("", "kernel_size", "is required"),
        ("kernel_sise=2", "kernel_sise", "did you mean 'kernel_size'"),
        ("kernel_size=2&kernel_size=3", "kernel_size", "twice"),
        ("kernel_size=two", "kernel_size", "two"),
        ("kernel_size=2&return_indices=true", "return_indices", "JSON or msgpack"),
        ("kernel_size=2&device=tpu", "device", "tpu"),
    ],
)
def test_a_bad_query_is_refused(server_url, media_type, query, field, words):
    body = npy_file(X) if media_type == NPY else picture_file(PHOTO)
    assert_invalid(send(f"{server_url}/maxpool2d?{query}", body, media_type), field, words)


def test_a_query_is_within_the_limit_on_nesting(url):
    assert_refused(send(f"{url}&padding={'[' * 500}{']' * 500}", npy_file(X), NPY), 413, "too_large", "--max-nesting")


def test_a_result_that_the_format_cannot_hold_is_refused(server_url):
    url = f"{server_url}/avgpool2d?kernel_size=2&output_dtype="
    assert_invalid(send(f"{url}bfloat16", npy_file(X), NPY), "output_dtype", "cannot hold")
    assert_invalid(send(f"{url}float32", picture_file(PHOTO), PNG), ..., "PNG holds")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not a .npy file"),
        (pickle.dumps(X), "not a .npy file"),
        (npy_file(np.array([[{}, 1], [2, 3]], object), allow_pickle=True), "pickled objects"),
        (npy_file(X)[:40], "header is damaged"),
        (npy_file(X)[:-1], "has 239 bytes of data"),
        (npy_file(X) + b"\0", "has 241 bytes of data"),
        (npy_with_header("{'descr': '>f4', 'fortran_order': False, 'shape': (90000, 90000)}"), "needs 32400000000"),
        (npy_with_header("{'descr': '<f4', 'fortran_order': True, 'shape': (-2, -2)}", bytes(16)), "shape"),
        (npy_with_header("(" * 3000), "header is damaged"),
        (npy_file(np.zeros((2, 2), "i4,f4")), "dtype"),
        (npy_file(np.zeros((2, 2), "M8[s]")), "dtype"),
        (npy_file(np.zeros((2, 2), "complex64")), "real and imaginary"),
        (npy_file(np.zeros(())), "input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_npy_file_is_refused(url, body, words):
    assert_invalid(send(url, body, NPY), "input", words)


@pytest.mark.parametrize(
    "path", ["depthwise_conv2d", "maxunpool2d", "avgpool2d_backward", "maxpool2d/shape", "pipeline"]
)
def test_other_routes_take_no_file(server_url, path):
    assert_refused(send(f"{server_url}/{path}", npy_file(X), NPY), 415, "unsupported_media_type", "application/json")


def test_a_file_without_its_type_is_told_to_give_it(url):
    assert_invalid(send(url, picture_file(PHOTO), "application/x-www-form-urlencoded"), ..., "Content-Type", PNG)


@pytest.mark.parametrize("media_type", [PNG, JPEG])
def test_each_colour_of_a_picture_is_filtered(server_url, media_type):
    body = picture_file(PHOTO, media_type)
    got = reply_of(send(f"{server_url}/{MEDIAN}", body, media_type), PNG)
    np.testing.assert_array_equal(got, median_of_colours(array_in(body, media_type)), strict=True)


def test_a_large_picture_of_16_bits_keeps_them(server_url):
    photo = np.random.default_rng(0).integers(0, 1 << 16, (600, 700, 3), np.uint16)
    response = send(f"{server_url}/maxpool2d?kernel_size=1", imagecodecs.png_encode(photo), PNG)
    np.testing.assert_array_equal(imagecodecs.png_decode(response.content), photo, strict=True)


def test_a_mean_weighs_colours_by_alpha(server_url):
    white_beside_clear = np.array([[[255, 255, 255, 255], [0, 0, 0, 0]]], np.uint8)
    response = send(f"{server_url}/avgpool2d?kernel_size=1,2", picture_file(white_beside_clear), PNG)
    assert reply_of(response, PNG).tolist() == [[[255, 255, 255, 128]]]


@pytest.mark.parametrize(
    ("body", "media_type", "words"),
    [
        (b"", PNG, "no PNG"),
        (npy_file(X), JPEG, "no JPEG"),
        (picture_file(PHOTO)[:-40], PNG, "cut short"),
        (picture_file(PHOTO, JPEG)[:-40], JPEG, "cut short"),
        (png_claiming(60000, 60000, picture_file(PHOTO)), PNG, "claims 60000 x 60000"),
        (png_claiming(32, 48, picture_file(PHOTO)), PNG, "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_refused(url, body, media_type, words):
    assert_invalid(send(url, body, media_type), "input", words)


@pytest.mark.parametrize(
    ("media_type", "part", "count", "words"),
    [
        (PNG, png_chunk(b"tEXt", b"a\0"), 140_000, "chunks"),
        (PNG, png_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(1000))), 200, "profiles and texts"),
        (PNG, png_chunk(b"eXIf", bytes(600_000)), 2, "Exif"),
        (JPEG, b"\xff\xfe\0\2", 5000, "segments"),
        (JPEG, b"\1", 5000, "segments"),
        (JPEG, b"\xff\xe1\xff\xffExif" + bytes(65529), 20, "Exif"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_of_very_many_parts_is_refused(url, media_type, part, count, words):
    plain, at = picture_file(PHOTO, media_type), 33 if media_type == PNG else 20
    assert reply_of(send(url, plain[:at] + part + plain[at:], media_type), PNG).shape == (12, 16, 3)
    assert_refused(send(url, plain[:at] + part * count + plain[at:], media_type), 413, "too_large", words)


def test_a_jpeg_of_very_many_scans_is_refused(url):
    jpeg = picture_file(PHOTO, JPEG, progressive=True)
    assert reply_of(send(url, jpeg, JPEG), PNG).shape == (12, 16, 3)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    assert_refused(send(url, jpeg[:-2] + last_scan * 600 + jpeg[-2:], JPEG), 413, "too_large", "scans")


def test_a_pictures_size_is_admitted_before_it_is_decoded(faults):
    with faults.server("--max-body-bytes", "1MiB", "--max-work", "30000000", "--default-device", "cpu") as server:
        url = f"{server.url}/maxpool2d?kernel_size="
        # Decoding this picture would fail, since its rows are missing, so a 413 shows that nothing was decoded.
        lying = png_claiming(1000, 1000, picture_file(np.tile(PHOTO, (2, 2, 1)), compress_level=0))
        assert_refused(send(f"{url}2", lying, PNG), 413, "too_large", "3000000 bytes once decoded", "--max-body-bytes")
        flat = picture_file(np.zeros((1000, 1000), np.uint8))
        assert_refused(send(f"{url}1", flat, PNG), 413, "too_large", "encoding", "--max-work")
        faults.clear_events()
        with ThreadPoolExecutor(1) as thread, faults.on("hold"):
            reply = thread.submit(send, f"{url}2", flat, PNG)
            wait_until(lambda: faults.events)
            assert held(server.url) > 4e6 > 100 * len(flat)
        assert reply_of(reply.result(), PNG).shape == (500, 500)


def test_no_codec_runs_on_the_event_loop(monkeypatch):
    on_the_loop = {}

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments):
            on_the_loop[name] = not threading.current_thread().name.startswith("opserve-cpu")
            return original(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(file_bodies, "plan_picture")
    watch(imagecodecs, "png_decode")
    watch(imagecodecs, "png_encode")
    monkeypatch.setenv("OPSERVE_CPU_BACKEND", "numpy")
    with TestClient(opserve.create_app(), headers={"content-type": PNG}) as client:
        assert client.post("/maxpool2d?kernel_size=2", content=picture_file(PHOTO[:2, :2])).is_success
    assert on_the_loop == {"plan_picture": False, "png_decode": False, "png_encode": False}
