"""This module turns graphs into requests, and replies into arrays. It does no I/O."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from opserve_core import wire
from opserve_core.devices import Device
from opserve_core.graph import Graph
from opserve_core.operators.functions import one_or_tuple
from opserve_core.pieces.pieces import Arrays

from ._arguments import dtype_name, plain_fields
from ._http.service_address import Request
from .errors import invalid

Encoding: TypeAlias = Literal["msgpack", "json"]
Message: TypeAlias = dict[str, Any]
_MEDIA_TYPES = {"msgpack": wire.MSGPACK, "json": wire.JSON}


class TensorInfo(NamedTuple):
    """This is a tensor without its data: what a shape query takes in place of an array, and what it answers."""

    shape: tuple[int, ...]
    dtype: DTypeLike = "float32"


def _as_sent(graph: Graph) -> Graph:
    """Return a graph that has a route. A call of arithmetic has none, so it becomes a pipeline of one step."""
    if not graph.is_call or graph.steps[0].operator.has_route:
        return graph
    step = graph.steps[0]._replace(name=graph.name)
    return graph._replace(steps=[step], outputs=list(map(step.result, graph.outputs)))


def path_of(graph: Graph) -> str:
    return f"/{_as_sent(graph).name}"


def message_of(graph: Graph, tensors: Mapping[str, Any]) -> Message:
    """Return the body of the request for a graph whose options are plain values."""
    graph = _as_sent(graph)
    placement = {"device": graph.device, "output_layout": graph.output_layout}
    message = {name: value for name, value in placement.items() if value is not None}
    if graph.is_call:
        return {**graph.steps[0].options, **message, **tensors}
    steps = [{"name": step.name, "op": step.operator.name, **step.inputs, **step.options} for step in graph.steps]
    return {**message, "steps": steps, "outputs": list(dict.fromkeys(graph.outputs)), "tensors": tensors}


def outputs_in(graph: Graph, reply: Message) -> Message:
    """Return a reply's tensors by the graph's names for them. Those of a pipeline are one level down."""
    tensors = reply.get("outputs", reply)
    return {name: tensors[sent] for name, sent in zip(graph.outputs, _as_sent(graph).outputs, strict=True)}


def read_json(body: NDArray[np.uint8]) -> Any:
    return json.loads(body.tobytes())


def get(path: str, *, retry: bool = True) -> Request:
    return Request(path, read_json, retry=retry)


def _array_of(tensor: Message) -> NDArray[Any]:
    """Return a reply's tensor, writable and aligned. Only a small one, or another server's, is copied to be so."""
    array = wire.to_array(tensor)
    return array if array.flags.behaved else array.copy(order="K")


def _header_of(value: Any, operator: str, field: str) -> Message:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise invalid(f"{operator}: {field} is a {type(value).__name__}; use an array or a TensorInfo", field)
    return {"dtype": dtype_name(value.dtype), "shape": plain_fields(operator, {field: value.shape}).get(field)}


class Requests:
    """This class makes the requests of one client, with its choices of encoding and device."""

    def __init__(self, encoding: Encoding, device: Device) -> None:
        if encoding not in _MEDIA_TYPES:
            raise invalid(f'encoding {encoding!r} is unknown; use "msgpack" or "json"', "encoding")
        self._media_type = _MEDIA_TYPES[encoding]
        self.bytes_per_byte = 4 / 3 if encoding == "json" else 1  # A body has this many for each byte of a tensor.
        self._defaults = plain_fields("Client", {"device": device})

    def post(self, path: str, message: Message, read: Callable[[Message], Any]) -> Request:
        try:
            body = wire.encode(self._defaults | message, self._media_type)
        except wire.WireError as error:
            raise invalid(str(error), None) from None
        return Request(path, lambda reply: read(wire.decode(reply.data, self._media_type)), body, self._media_type)

    def run(self, graph: Graph, arrays: Arrays) -> Request:
        """Return the request that runs a graph. Its result is the outputs by name."""

        def read(reply: Message) -> Arrays:
            return {name: _array_of(tensor) for name, tensor in outputs_in(graph, reply).items()}

        return self.post(path_of(graph), message_of(graph, arrays), read)

    def shapes(self, call: Graph, tensors: Mapping[str, Any]) -> Request:
        """Return the request that checks a single call and sends no data. Its result is a `TensorInfo` or several."""

        def read(reply: Message) -> Any:
            return one_or_tuple(
                [TensorInfo(tuple(reply[name]["shape"]), reply[name]["dtype"]) for name in call.outputs]
            )

        headers = {field: _header_of(value, call.name, field) for field, value in tensors.items()}
        return self.post(f"/{call.name}/shape", message_of(call, headers), read)
