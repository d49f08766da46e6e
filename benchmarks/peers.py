"""The service is measured against these: the server that one would write without it, and a bare socket."""

import base64
import contextlib
import multiprocessing
import socket
import struct
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import msgpack
import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1}
SIZES = struct.Struct("<QQ")


class Tensor(BaseModel):
    dtype: str
    shape: list[int]
    data: str


class PoolRequest(BaseModel):
    input: Tensor
    kernel_size: int
    stride: int
    padding: int


def _packed(array: Any, as_text: bool) -> dict[str, Any]:
    data = array.tobytes()
    return {
        "dtype": array.dtype.name,
        "shape": array.shape,
        "data": base64.b64encode(data).decode() if as_text else data,
    }


def _unpacked(tensor: dict[str, Any]) -> Any:
    data = base64.b64decode(tensor["data"]) if isinstance(tensor["data"], str) else tensor["data"]
    return np.frombuffer(data, tensor["dtype"]).reshape(tensor["shape"])


def serve_plain(listener: socket.socket) -> None:
    import torch

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    app = FastAPI()

    def pool(fields: dict[str, Any], as_text: bool) -> dict[str, Any]:
        x = torch.from_numpy(_unpacked(fields.pop("input")))
        output, indices = torch.nn.functional.max_pool2d(x, **fields, return_indices=True)
        return {"output": _packed(output.numpy(), as_text), "indices": _packed(indices.numpy(), as_text)}

    @app.post("/msgpack")
    async def binary(request: Request) -> Response:
        return Response(msgpack.packb(pool(msgpack.unpackb(await request.body()), as_text=False)))

    @app.post("/json")
    async def text(request: PoolRequest) -> dict[str, Any]:
        return pool(request.model_dump(), as_text=True)

    @app.post("/bare")
    async def bare(request: PoolRequest) -> dict[str, int]:
        return {"kernel_size": request.kernel_size}

    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)).run([listener])


def plain_request(x: Any, as_text: bool) -> dict[str, Any]:
    return {"input": _packed(x, as_text), **WINDOW}


def call_plain(client: httpx.Client, x: Any, as_text: bool) -> tuple[Any, Any]:
    if as_text:
        reply = client.post("/json", json=plain_request(x, as_text)).json()
    else:
        reply = msgpack.unpackb(client.post("/msgpack", content=msgpack.packb(plain_request(x, as_text))).content)
    return _unpacked(reply["output"]), _unpacked(reply["indices"])


def serve_socket(listener: socket.socket) -> None:
    """Take as many bytes as the client announces, and send as many as it asks for, from one reused buffer."""
    connection, _ = listener.accept()
    buffer = np.ones(1 << 27, np.uint8).data
    while header := connection.recv(SIZES.size, socket.MSG_WAITALL):
        incoming, outgoing = SIZES.unpack(header)
        connection.recv_into(buffer[:incoming], incoming, socket.MSG_WAITALL)
        connection.sendall(buffer[:outgoing])


def call_socket(connection: socket.socket, x: Any, reply: Any) -> None:
    connection.sendall(SIZES.pack(x.nbytes, reply.nbytes))
    connection.sendall(x.data)
    connection.recv_into(reply.data, reply.nbytes, socket.MSG_WAITALL)


@contextlib.contextmanager
def running(serve: Callable[[socket.socket], None]) -> Iterator[int]:
    """Run a peer in its own process, and give its loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = multiprocessing.get_context("spawn").Process(target=serve, args=[listener])
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
