import base64
import json

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import calls
from harness.oracle import as_result
from opserve_core import wire
from opserve_core.arrays.dtypes import DTYPES
from tests.compare import assert_identical

MEDIA_TYPES = [wire.JSON, wire.MSGPACK]
VIEWS = {
    "dense": lambda x: x,
    "permuted": lambda x: x.transpose(0, 2, 1),
    "gaps": lambda x: x[:, ::2],
    "reversed": lambda x: x[::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
}


def random_bits(shape, dtype):
    return np.frombuffer(np.random.default_rng(0).bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)


@given(
    st.sampled_from(MEDIA_TYPES),
    st.sampled_from(list(DTYPES.values())),
    st.sampled_from([(0, 2, 3), (1, 1, 1), (2, 3, 5), (3, 211, 307)]),
    st.sampled_from(list(VIEWS)),
    st.text(max_size=9),
    st.booleans(),
)
def test_any_array_survives_and_arrives_aligned(media_type, dtype, shape, view, note, strides):
    x = VIEWS[view](random_bits(shape, dtype))
    encoded = wire.encode({"note": note, "a": x, "more": {"b": x}}, media_type, strides=strides)
    body = bytearray(bytes(encoded))
    assert len(body) == encoded.nbytes and bytes(encoded) == body
    theirs = calls.from_wire((json.loads if media_type == wire.JSON else msgpack.unpackb)(body))
    ours = wire.decode(body, media_type)
    assert theirs["note"] == ours["note"] == note
    for got in (theirs["a"], theirs["more"]["b"], wire.to_array(ours["a"]), wire.to_array(ours["more"]["b"])):
        assert_identical(got, x)
        assert got.flags.aligned


@pytest.mark.parametrize("media_type", MEDIA_TYPES)
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_lists_keep_every_value(media_type, dtype):
    x = random_bits((4, 500), dtype)
    message = wire.decode(bytes(wire.encode({"x": x}, media_type, lists=True)), media_type)
    assert isinstance(message["x"]["data"], list)
    assert_identical(wire.to_array(message["x"]), as_result(x))


@pytest.mark.parametrize("media_type", MEDIA_TYPES)
def test_a_large_tensor_is_read_in_its_body(media_type):
    body = np.frombuffer(bytearray(bytes(wire.encode({"x": np.ones(10**5)}, media_type))), np.uint8)
    array = wire.to_array(wire.decode(body.data, media_type)["x"])
    assert np.shares_memory(array, body) and array.flags.writeable


def test_msgpack_pieces_view_the_array():
    x = np.ones((4, 300, 300)).transpose(2, 0, 1)
    shared = [piece for piece in wire.encode({"x": x}, wire.MSGPACK) if np.shares_memory(np.frombuffer(piece, "u1"), x)]
    assert sum(map(len, shared)) == x.nbytes


def test_big_endian_arrays_go_little_endian():
    message = msgpack.unpackb(bytes(wire.encode({"x": np.array([1, 2], ">i2")}, wire.MSGPACK)))
    assert message == {"x": {"dtype": "int16", "shape": [2], "data": b"\1\0\2\0"}}


@pytest.mark.parametrize("value", [np.zeros(1, complex), object(), 2**70, "\ud800"])
def test_what_cannot_be_sent_is_a_wire_error(value):
    with pytest.raises(wire.WireError):
        wire.encode({"x": value}, wire.MSGPACK)


SPELLINGS = {
    "plain": lambda text: text,
    "escaped slashes": lambda text: text.replace("/", r"\/"),
    "unicode escapes": lambda text: text.replace("+", r"\u002B").replace("=", r"\u003d"),
    "escaped line breaks": lambda text: r"\r\n".join(text[at : at + 76] for at in range(0, len(text), 76)) + r"\n",
    "raw line breaks": lambda text: "\n".join(text[at : at + 64] for at in range(0, len(text), 64)) + "\n",
    "one late break": lambda text: text[:-9] + r"\n" + text[-9:],
    "no padding": lambda text: text.rstrip("="),
    "url-safe": lambda text: text.replace("+", "-").replace("/", "_"),
}


def from_base64(text, length):
    body = bytearray(f'{{"x": {{"data" : "{text}", "dtype": "uint8", "shape": [{length}]}}}}'.encode())
    return wire.to_array(wire.decode(body, wire.JSON)["x"]).tobytes()


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("length", [1, 200, 196_607, 196_608, 196_609, 1_500_001])
def test_base64_as_writers_spell_it(spelling, length):
    data = np.random.default_rng(length).bytes(length)
    assert from_base64(SPELLINGS[spelling](base64.b64encode(data).decode()), length) == data


@pytest.mark.parametrize("before", [0, 2**18 - 4, 2**18, 2**19 + 8])
@pytest.mark.parametrize("flaw", ["AA==", "AA*A", "AAéA", r"AA\u00e9A"])
def test_a_flaw_anywhere_in_base64_is_refused(before, flaw):
    with pytest.raises(wire.WireError, match="not valid base64"):
        from_base64("A" * before + flaw + "AAAAAAAA", 1)


values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(st.text(), inner, max_size=20),
    max_leaves=40,
)


@given(st.dictionaries(st.text(), values), st.data())
def test_msgpack_is_read_as_the_reference_reads_it(message, data):
    body = msgpack.packb(message)
    assert wire.decode(body, wire.MSGPACK) == message
    with pytest.raises(wire.WireError):
        wire.decode(body[: data.draw(st.integers(0, len(body) - 1))], wire.MSGPACK)


@pytest.mark.parametrize("length", [15, 16, 31, 32, 255, 256, 65_535, 65_536])
def test_every_width_of_msgpack_length(length):
    message = {"a": ["x" * length, b"x" * length, [0.5] * length, dict.fromkeys(map(str, range(length)))]}
    assert wire.decode(msgpack.packb(message, use_single_float=True), wire.MSGPACK) == message


def test_bodies_of_one_length_are_each_read_and_checked():
    for name, data in (("a", b"1" * 40), ("a", b"2" * 40), ("bc", b"3" * 39)):
        assert wire.decode(msgpack.packb({name: data}), wire.MSGPACK) == {name: data}
    with pytest.raises(wire.WireError, match="extension"):
        wire.decode(msgpack.packb({"bc": msgpack.ExtType(1, b"3" * 38)}), wire.MSGPACK)
