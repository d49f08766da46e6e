"""Calls as requests, built apart from any I/O."""

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from opserve_core import wire
from opserve_core.devices import Device
from opserve_core.operators import Call, Operator

from ._arguments import dtype_name, plain_fields, plain_options
from ._http.service_address import Request
from .errors import invalid

if TYPE_CHECKING:
    from ._shared_memory.calls import SharedMemory

Encoding: TypeAlias = Literal["msgpack", "json"]
_MEDIA_TYPES = {"msgpack": wire.MSGPACK, "json": wire.JSON}


class TensorInfo(NamedTuple):
    """A tensor without its data: what a shape query takes in place of an array, and what it answers."""

    shape: tuple[int, ...]
    dtype: DTypeLike = "float32"


def one_or_tuple(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _described(value: Any, operator: str, field: str) -> dict[str, Any]:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise invalid(f"{operator}: {field} is a {type(value).__name__}; use an array or a TensorInfo", field)
    return {"dtype": dtype_name(value.dtype), "shape": plain_fields(operator, {field: value.shape}).get(field)}


def read_json(body: NDArray[np.uint8]) -> Any:
    return json.loads(body.tobytes())


def get(path: str, *, retry: bool = True) -> Request:
    return Request(path, read_json, retry=retry)


class Requests:
    """One client's choices of encoding and device, applied to each call."""

    shared_memory: "SharedMemory | None" = None

    def __init__(self, encoding: Encoding, device: Device) -> None:
        if encoding not in _MEDIA_TYPES:
            raise invalid(f'encoding {encoding!r} is unknown; use "msgpack" or "json"', "encoding")
        self._media_type = _MEDIA_TYPES[encoding]
        self.bytes_per_byte = 4 / 3 if encoding == "json" else 1
        self._defaults = plain_fields("Client", {"device": device})

    def close(self) -> None:
        if self.shared_memory:
            self.shared_memory.close()

    def post(self, path: str, message: dict[str, Any], read: Callable[[dict[str, Any]], Any]) -> Request:
        try:
            body = wire.encode(self._defaults | message, self._media_type)
        except wire.WireError as error:
            raise invalid(str(error), None) from None
        return Request(path, lambda reply: read(wire.decode(reply.data, self._media_type)), body, self._media_type)

    def shape(self, operator: Operator, call: Call) -> Request:
        message = plain_options(operator, call)
        for field, value in call.tensors().items():
            message[field] = _described(value, operator.name, field)

        def read(reply: dict[str, Any]) -> Any:
            return one_or_tuple(
                [TensorInfo(tuple(reply[name]["shape"]), reply[name]["dtype"]) for name in call.result_names()]
            )

        return self.post(f"/{operator.name}/shape", message, read)
