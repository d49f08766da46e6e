"""This fuzzer sends bad bodies: valid requests in each format, with their values or their bytes mutated.

The formats are JSON, msgpack, Triton's, and the files that may be a body: .npy, PNG and JPEG.

python -m harness.fuzz [--refusals 100000] [--seed 0]
python -m harness.fuzz --schemathesis [--examples 100]      requests drawn from the OpenAPI document

It starts its own server. It fails on any reply that is neither a readable 200 nor a 4xx with the error envelope, on
one that takes over a minute, and on an error in the log.
"""

import argparse
import collections
import copy
import http.client
import io
import json
import random
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import imagecodecs
import msgpack
import numpy as np
from PIL import Image

from harness import calls
from harness.server import running_server
from opserve.http.triton.models import DATATYPES
from opserve.requests import pipelines
from opserve.requests.schemas import request_model
from opserve_core.geometry.padding_modes import MODE_NAMES
from opserve_core.operators import ARITHMETIC_STEPS, OPERATORS

# The limits are small, so that the mutations which happen to be valid stay quick.
SERVER_FLAGS = (
    "--max-output-bytes",
    "8MiB",
    "--max-body-bytes",
    "8MiB",
    "--max-work",
    "4000000",
    "--max-kernels",
    "24",
)
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 255, 1000, 2**15, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, 2**64 - 1),
    *(-(2**63), 10**30, 0.5, 2.0, -0.0, 1e308, float("nan"), float("inf")),
    *("", "NaN", "same", "cuda", "cuda:7", "3,3", "[[", "\ud800", "é\0", "x" * 300, "AAAA", "channels_last"),
    *("disc", "symmetric", "zeros", "-Infinity", "[[0,1],[1,1]]", [[True, False], [False, True]], [[1], [0, 1]]),
    *("uint8", "float16", "bfloat16", "float64", "int32", "int64", "FP16", "x", "pool.output", "maxpool1d"),
    *(
        b"",
        b"\xff" * 16,
        [],
        [[]],
        [0],
        [2, 2],
        [[1, 0], [0, 1]],
        [0, 1, 4, 4],
        [0] * 4,
        [2**40] * 4,
        [1] * 70,
        {},
        {"data": ""},
    ),
]
FIELDS = sorted(
    {name for operator in OPERATORS.values() for name in request_model(operator).model_fields} | {"strides"}
)
ODD_BYTES = [
    b'"',
    b"\\",
    b"[",
    b"{",
    b",",
    b"\\u",
    b"\0",
    b"\xc1",
    b"\xc6\xff\xff\xff\xff",
    b"\xdd\0\1\0\0",
    b"\xdf",
    b"\x91" * 40,
]
ODD_TEXTS = [
    "",
    "3x3",
    "0:1",
    "1;1,1",
    "none",
    "-1e400",
    "{}",
    '{"a":[1]}',
    "[" * 99 + "]" * 99,
    "9" * 5000,
    "\n",
    "HWC",
]
ODD_DESCRIPTIONS = ["|O", ">f8", "<c8", "|V2", "<U1", "<M8[s]", "<f16", "|b1", "", [("a", "<f4")], ("<f4", (2,)), 7]
SCHEMATHESIS_CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,unsupported_method"
)


def _seeds() -> list[tuple[str, dict[str, Any]]]:
    """Return routes with valid requests, which hold arrays."""
    seeds = [("/pipeline", calls.from_wire(pipelines.EXAMPLE))] * 6
    for name, operator in ARITHMETIC_STEPS.items():
        seeds.append(("/pipeline", calls.as_pipeline(name, calls.from_wire(operator.example))))
    for name, operator in OPERATORS.items():
        request = calls.from_wire(operator.example)
        seeds += [(f"/{name}", request)] * 2 + [(f"/{name}/shape", request), (f"/v2/models/{name}/infer", request)]
    # This is past the size up to which a JSON body is parsed whole.
    return seeds + [("/maxpool2d", {"input": calls.sample((2, 64, 64)), "kernel_size": 2})] * 6


def _pictures() -> list[tuple[str, bytes]]:
    """Return small pictures of each kind, with their media types."""
    pixels, exif = np.random.default_rng(0).integers(0, 256, (12, 16, 4), np.uint8), Image.Exif()
    exif[274] = 6  # This tag is the orientation.
    pictures = [(calls.PNG, bytes(imagecodecs.png_encode(pixels.astype(np.uint16))))]
    for media_type, modes in ((calls.PNG, ["1", "L", "LA", "P", "RGB", "RGBA"]), (calls.JPEG, ["L", "RGB", "CMYK"])):
        for mode in modes:
            options = {"exif": exif, "dpi": (72, 72), "progressive": True} if mode == "RGB" else {}
            Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), media_type.partition("/")[2], **options)
            pictures.append((media_type, file.getvalue()))
    return pictures


def _with_right_checksums(png: bytes) -> bytes:
    """Correct the checksum of each chunk, so that a mutation reaches the code that reads the chunk."""
    mended, at = bytearray(png), 8
    while at + 12 <= len(png) and (end := at + 8 + int.from_bytes(png[at : at + 4])) + 4 <= len(png):
        mended[end : end + 4], at = zlib.crc32(png[at + 4 : end]).to_bytes(4), end + 4
    return bytes(mended)


def _as_inference(request: dict[str, Any], binary: bool) -> tuple[dict[str, Any], bytes]:
    inputs, parameters, tail = [], {"binary_data_output": binary}, b""
    for name, value in request.items():
        if not hasattr(value, "dtype"):
            parameters[name] = value
            continue
        data = {"parameters": {"binary_data_size": value.nbytes}} if binary else {"data": value.ravel().tolist()}
        inputs.append({"name": name, "datatype": DATATYPES[value.dtype.name], "shape": list(value.shape), **data})
        tail += value.tobytes() if binary else b""
    return {"id": "1", "inputs": inputs, "parameters": parameters}, tail


class Mutator(random.Random):
    def values(self, message: dict[str, Any]) -> None:
        """Replace, remove or add one entry, somewhere."""
        parent: Any = message
        while parent:
            key = self.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if isinstance(parent[key], dict | list) and parent[key] and self.random() < 0.7:
                parent = parent[key]
                continue
            move, odd = self.random(), copy.deepcopy(self.choice(ODD_VALUES))
            if move < 0.1:
                del parent[key]
            elif move < 0.55:
                parent[key] = odd
            elif isinstance(parent, dict):
                parent[self.choice(FIELDS)] = odd
            else:
                parent.insert(key, odd)
            return

    def window(self) -> dict[str, Any]:
        """Draw extreme windows whose fields agree, since only those reach the limits and the kernels."""
        size, other = self.choices([1, 2, 3, 5, 100, 1000, 2**16, 2**30, 2**31 - 1], k=2)
        return self.choice(
            [
                {"kernel_size": size, "padding": size // 2, "stride": other},
                {"dilation": size, "padding": self.choice(["same", size]), "stride": other},
                {"padding": size, "stride": other},
                {"kernel_size": size | 1, "padding": "same", "stride": other, "footprint": "disc"},
                {"kernel_size": other, "padding": size, "padding_mode": self.choice(MODE_NAMES)},
                {"nodata": self.choice([0, size, "NaN"]), "min_count": other},
                {"axes": self.choice([-1, size, [0, 2], [0, 1, 3]])},
                {"stride": size, "output_layout": "channels_last"},
            ]
        )

    def bytes_of(self, body: bytes) -> bytes:
        at = self.randrange(min(len(body), self.choice([80, len(body)])) + 1)
        middle = self.choice([b"", self.randbytes(1), self.choice(ODD_BYTES), body[at : at + 12] * 2])
        return body[:at] + middle + body[at + self.choice([0, 1, 1, 4, len(body)]) :]

    def request(self, route: str, request: dict[str, Any]) -> tuple[str, bytes, dict[str, str]]:
        """Return the format's name, a mutated body and its headers."""
        form, tail = self.choice(["msgpack", "msgpack", "base64", "lists"]), b""
        extreme = self.random() < 0.15
        request = request | self.window() if extreme else request
        if route.startswith("/v2"):
            form, (message, tail) = "v2", _as_inference(request, binary=form == "msgpack")
        else:
            message = calls.to_wire(request, form)
            if form == "msgpack" and self.random() < 0.3:
                message = calls.to_wire(request, "lists")
        message, by_value = copy.deepcopy(message), extreme or self.random() < 0.6
        for _ in range(self.randint(1, 3) if by_value and not extreme else 0):
            self.values(message)
        if form == "msgpack":
            body = msgpack.packb(message, default=float, unicode_errors="surrogatepass")
        else:
            body = json.dumps(message, default=bytes.hex).encode()
        headers = {"Content-Type": calls.media_type(form), "Inference-Header-Content-Length": str(len(body))}
        body += tail
        for _ in range(0 if by_value else self.randint(1, 3)):
            body = self.bytes_of(body)
        return form, body, headers

    def npy(self, array: Any) -> bytes:
        header = {"descr": array.dtype.str, "fortran_order": self.random() < 0.3, "shape": array.shape}
        if self.random() < 0.3:
            odd = self.choice(ODD_VALUES)
            header |= self.choice(
                [{"descr": self.choice(ODD_DESCRIPTIONS)}, {"shape": (*array.shape[1:], odd)}, {"fortran_order": odd}]
            )
        text = ascii(header).encode()
        return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text + array.tobytes()

    def file(self, route: str, request: dict[str, Any], pictures: list[tuple[str, bytes]]) -> tuple[str, str, bytes]:
        """Return a route with a query string, a media type and a file. The query or the file is usually mutated."""
        is_picture = "2d" in route and self.random() < 0.8
        media_type, body = self.choice(pictures) if is_picture else (calls.NPY, self.npy(request["input"]))
        fields, move = {name: value for name, value in request.items() if name != "input"}, self.random()
        if move < 0.15:
            fields |= self.window()
        elif move < 0.4:
            name = self.choice(list(request_model(OPERATORS[route[1:]]).model_fields))
            fields[name] = self.choice(self.choice([ODD_VALUES, ODD_TEXTS]))
        elif move < 0.65:
            at = self.randrange(min(len(body), self.choice([32, 200, len(body)])))
            body = body[:at] + self.randbytes(1) + body[at + 1 :]
        elif move < 0.9:
            body = self.bytes_of(body)
        body = _with_right_checksums(body) if media_type == calls.PNG else body
        return f"{route}?{urlencode(fields, errors='surrogatepass')}", media_type, body


def _check(response: http.client.HTTPResponse, content: bytes) -> None:
    if response.status != 200:
        assert response.status in (400, 413, 422) and set(json.loads(content)) == calls.envelope_keys(response.status)
        assert len(content) < 2000
    elif (media_type := response.getheader("content-type")) in (calls.NPY, calls.PNG):
        calls.array_in(content, media_type)
    elif media_type == calls.MSGPACK:
        calls.from_wire(msgpack.unpackb(content))
    else:
        calls.from_wire(json.loads(content[: int(response.getheader("inference-header-content-length", len(content)))]))


def fuzz(url: str, refusals: int, seed: int) -> collections.Counter[tuple[str, int]]:
    """Send mutated bodies until `refusals` have been refused. Return the count for each format and status."""
    mutator, seeds, counts = Mutator(seed), _seeds(), collections.Counter[tuple[str, int]]()
    pictures = _pictures()
    takes_a_file = {f"/{name}" for name, operator in OPERATORS.items() if operator.tensors == ("input",)}
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    while refusals:
        route, request = mutator.choice(seeds)
        if route in takes_a_file and mutator.random() < 0.6:
            route, media_type, body = mutator.file(route, request, pictures)
            form, headers = media_type.rpartition("/")[2].removeprefix("x-"), {"Content-Type": media_type}
        else:
            form, body, headers = mutator.request(route, request)
        content = b""
        try:
            connection.request("POST", route, body, headers)
            response = connection.getresponse()
            _check(response, content := response.read())
        except Exception as error:
            error.add_note(f"{route} {body[:2000]!r}\ngave {content[:500]!r}")
            raise
        counts[form, response.status] += 1
        refusals -= response.status != 200
    connection.close()
    return counts


def schemathesis(url: str, examples: int, seed: int, *options: str) -> subprocess.CompletedProcess[str]:
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json", "--seed", str(seed)]
    command += ["--max-examples", str(examples), "--checks", SCHEMATHESIS_CHECKS, "--request-timeout", "60"]
    command += ["--suppress-health-check", "all", "--warnings", "off", *options]
    with tempfile.TemporaryDirectory() as folder:  # The program leaves caches where it runs.
        return subprocess.run(command, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--refusals", type=int, default=100_000, help="how many bad bodies to send")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--schemathesis", action="store_true")
    parser.add_argument("--examples", type=int, default=100, help="for each route, with --schemathesis")
    arguments = parser.parse_args()
    with running_server(*SERVER_FLAGS) as server:
        try:
            if arguments.schemathesis:
                run = schemathesis(server.url, arguments.examples, arguments.seed)
                print(run.stdout)
                run.check_returncode()
            else:
                for (form, status), count in sorted(fuzz(server.url, arguments.refusals, arguments.seed).items()):
                    print(f"{form:8} {status} {count:7}")
        finally:
            errors = [entry for entry in server.log_entries() if entry["level"] in ("error", "critical")]
            print(f"errors in the log: {len(errors)}", *(entry.get("trace", entry) for entry in errors[:3]), sep="\n")
        calls.assert_serves(server.url)
    sys.exit(bool(errors))
