"""This module reads an inference request as a call of the operator, and writes its reply."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from pydantic import Field, Strict

from opserve_core import wire
from opserve_core.errors import shown, suggestion
from opserve_core.operators import Operator
from opserve_kernels import ArgumentError

from ...engine.cost import Allowance
from ...engine.jobs import Arrays, Job
from ...engine.regions import Loan
from ...errors import Refusal
from ...requests.decoding import Message, decode, reader_of_tensors
from ...requests.schemas import Length, Name
from ...requests.validation import validate
from ..endpoint import Endpoint, ParsedRequest, Parser
from ..exchange import Exchange, Reply
from ..protocol_maps import ProtocolMap
from ..shared_memory import loan_for
from .models import DATATYPES, VERSION, operator_at

HEADER_LENGTH = b"inference-header-content-length"
_DTYPES = {datatype: name for name, datatype in DATATYPES.items()}
_RESERVED = ("priority", "timeout", "headers", "binary_data_output", "content_type")
_RESERVED_PREFIXES = ("sequence_", "triton_")
_PLACE_PARAMETERS = ("shared_memory_region", "shared_memory_offset")
_LONGEST_LIST = 256
_MOST_ENTRIES = 256  # This is far more than any operator has. Each entry costs time with the GIL held.
_BRACKETS = str.maketrans("()", "[]")

Parse: TypeAlias = Callable[[str], Message]  # It raises ValueError for text that is not JSON.


class _TensorParameters(ProtocolMap):
    binary_data_size: Length | None = None
    binary_data: bool | None = None
    classification: Any = None
    content_type: Any = None  # MLServer's clients add this, to say which Python type they encoded.
    headers: Any = None  # They add this too.
    shared_memory_region: Name | None = None
    shared_memory_offset: Length = 0
    shared_memory_byte_size: Length | None = None


class _Output(ProtocolMap):
    name: Name
    parameters: _TensorParameters | None = None

    def parameter(self, name: str) -> Any:
        return getattr(self.parameters, name, None)


class _Input(_Output):
    datatype: Name
    shape: Any
    data: Any = None


class _Request(ProtocolMap):
    id: Annotated[str, Strict(), Field(max_length=1024)] | None = None
    parameters: Annotated[dict[str, Any], Field(max_length=_MOST_ENTRIES)] | None = None
    inputs: list[_Input] = Field(fail_fast=True, max_length=_MOST_ENTRIES)
    outputs: Annotated[list[_Output], Field(fail_fast=True, max_length=_MOST_ENTRIES)] | None = None
    # KServe's client repeats these from the path.
    model_name: Name | None = None
    model_version: str | None = None

    @classmethod
    def advice_on(cls, key: str) -> str:
        return "a request has inputs, outputs, an id and parameters, and an operator's fields go in its parameters"


def _check_consistent(operator: Operator, request: _Request) -> None:
    """Refuse a request of which one part would override another, or would have no effect."""
    for field, in_path in (("model_name", operator.name), ("model_version", VERSION)):
        if (in_body := getattr(request, field)) and in_body != in_path:
            raise ArgumentError(f"{field} is {shown(in_body)}, but the path asks for {shown(in_path)}", field)
    for name in operator.tensors:
        if name in (request.parameters or {}):
            raise ArgumentError(f"{name} is a tensor, so give it in inputs and not in parameters", name)
    for tensors in (request.inputs, request.outputs or ()):
        names = [tensor.name for tensor in tensors]
        for tensor in tensors:
            name = tensor.name
            if names.count(name) > 1:
                raise ArgumentError(f"{shown(name)} is given twice", name)
            has_range = tensor.parameter("shared_memory_offset") or tensor.parameter("shared_memory_byte_size")
            if has_range and not tensor.parameter("shared_memory_region"):
                raise ArgumentError(f"{shown(name)} has a range of shared memory, but no shared_memory_region", name)


def _is_binary_by_default(request: _Request) -> bool:
    given = _field_value((request.parameters or {}).get("binary_data_output"))
    if given not in (None, True, False):
        raise ArgumentError("binary_data_output must be true or false", "binary_data_output")
    return bool(given)


def _field_value(value: object, parse: Parse = json.loads, longest: int = _LONGEST_LIST) -> object:
    """Return a parameter's value. The protocol has no lists, so they come as text: "3,3", or "[1,2],[0,1]"."""
    if not isinstance(value, str) or len(value) > longest:
        return value
    try:
        entries = parse(f'{{"entries": [{value.lower().translate(_BRACKETS)}]}}')["entries"]
    except ValueError:
        return value
    return entries[0] if len(entries) == 1 else entries


def _fields(request: _Request, parse_long_text: Parse) -> Message:
    given = (request.parameters or {}).items()
    fields = {k: _field_value(v) for k, v in given if k not in _RESERVED and not k.startswith(_RESERVED_PREFIXES)}
    if isinstance(footprint := fields.get("footprint"), str):
        fields["footprint"] = _field_value(footprint, parse_long_text, longest=sys.maxsize)
    if fields.get("output_layout") not in (None, "row_major"):
        raise ArgumentError("this protocol has no strides, so output_layout can only be row_major", "output_layout")
    for tensor in (*request.inputs, *(request.outputs or ())):
        if tensor.parameter("classification"):
            raise ArgumentError(f"{shown(tensor.name)} asks for classification, which is not supported", tensor.name)
    return fields


def _borrowed(tensor: _Output, loan: Loan | None, *, to_write: bool = False) -> memoryview | None:
    """Return a tensor's range of shared memory, if it names one."""
    if not (loan and (region := tensor.parameter("shared_memory_region"))):
        return None
    if (nbytes := tensor.parameter("shared_memory_byte_size")) is None:
        raise ArgumentError(f"{tensor.name} names a region, so it needs shared_memory_byte_size", tensor.name)
    return loan.borrow(region, tensor.parameter("shared_memory_offset"), nbytes, tensor.name, to_write=to_write)


def _targets(request: _Request, job: Job, loan: Loan | None) -> dict[str, memoryview]:
    targets = {}
    for output in request.outputs or ():
        if (room := _borrowed(output, loan, to_write=True)) is not None:
            if len(room) < (needed := job.outputs[output.name].nbytes):
                message = f"{output.name} needs {needed} bytes, but its shared_memory_byte_size is {len(room)}"
                raise ArgumentError(message, output.name)
            targets[output.name] = room
    return targets


def _tensors(operator: Operator, request: _Request, binary: memoryview, loan: Loan | None) -> Message:
    tensors: Message = {}
    at = 0
    for given in request.inputs:
        name, data = given.name, given.data
        if name not in operator.tensors:
            raise ArgumentError(f"there is no input {shown(name)}; {suggestion(name, operator.tensors)}", name)
        if given.datatype not in _DTYPES:
            raise ArgumentError(f"{name} has datatype {shown(given.datatype)}; use {', '.join(_DTYPES)}", name)
        if (size := given.parameter("binary_data_size")) is not None:
            if data:
                raise ArgumentError(f"{name} has both data and a binary_data_size", name)
            data, at = binary[at : at + size], at + size
        if (shared := _borrowed(given, loan)) is not None:
            if data is not None:
                raise ArgumentError(f"{name} has both data and a shared_memory_region", name)
            data = shared
        tensors[name] = {"dtype": _DTYPES[given.datatype], "shape": given.shape, "data": data}
    if at != len(binary):
        message = f"{len(binary)} bytes follow the JSON header, but the inputs' binary_data_size add up to {at}"
        raise Refusal("malformed_body", message)
    return tensors


def _reply(operator: Operator, request: _Request, binary: dict[str, bool], results: Arrays, device: str) -> Reply:
    outputs, flats = [], []
    shared = {output.name: output for output in request.outputs or () if output.parameter("shared_memory_region")}
    for name, as_binary in binary.items():
        array = results[name]
        output: Message = {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        if name in shared:
            output["parameters"] = {key: shared[name].parameter(key) for key in _PLACE_PARAMETERS}
            output["parameters"]["shared_memory_byte_size"] = array.nbytes
        elif as_binary:
            output["parameters"] = {"binary_data_size": array.nbytes}
            flats.append(array.ravel())
        else:
            output["data"] = wire.to_list(array.ravel())
        outputs.append(output)
    header: Message = {"model_name": operator.name, "model_version": VERSION, "parameters": {"device": device}}
    header |= {"outputs": outputs} if request.id is None else {"outputs": outputs, "id": request.id}
    body = wire.Encoded()
    body.add_text(bytes(wire.encode(header, wire.JSON)))
    if not flats:
        return Reply(body, body.nbytes, wire.JSON)
    headers = [(HEADER_LENGTH, b"%d" % body.nbytes)]
    for flat in flats:
        body.add_data(flat)
    return Reply(body, body.nbytes, "application/octet-stream", headers)


class Infer(Endpoint):
    advice_on_lists = "use the binary tensor extension: binary_data_size for an input, and binary_data for an output"

    def parser(self, exchange: Exchange) -> Parser:
        operator = operator_at(exchange.path_params)
        exchange.subject = operator.name
        exchange.refuse_query("move an operator's fields into the parameters of the body")
        return functools.partial(self._parse, operator, exchange)

    def _loan(self, exchange: Exchange, request: _Request) -> Loan | None:
        for tensor in (*request.inputs, *(request.outputs or ())):
            if tensor.parameter("shared_memory_region"):
                return loan_for(exchange, self.engine, tensor.name)
        return None

    def _parse_within_limits(self, allowance: Allowance, text: str) -> Message:
        body = memoryview(text.encode())
        try:
            return decode(body, wire.JSON, self.engine.settings, allowance, "use a smaller footprint")
        except Refusal as refusal:
            raise ValueError if refusal.code == "malformed_body" else refusal from None

    def _parse(self, operator: Operator, exchange: Exchange, body: memoryview, allowance: Allowance) -> ParsedRequest:
        declared = exchange.headers.get(HEADER_LENGTH)
        header_length = b"%d" % len(body) if declared is None else declared
        if not (header_length.isdigit() and len(header_length) < 20 and int(header_length) <= len(body)):
            claim = f"Inference-Header-Content-Length is {shown(header_length.decode('latin-1'))}"
            raise Refusal("malformed_body", f"{claim}; it must be a number of bytes within the body's {len(body)}")
        split = int(header_length)
        header = decode(body[:split], wire.JSON, self.engine.settings, allowance, self.advice_on_lists)
        request = validate(_Request, header)
        _check_consistent(operator, request)
        loan = self._loan(exchange, request)
        fields = _fields(request, functools.partial(self._parse_within_limits, allowance))
        message = fields | _tensors(operator, request, body[split:], loan)
        asked = {output.name: output.parameter("binary_data") for output in request.outputs or ()}
        if asked and "indices" in operator.results:
            message.setdefault("return_indices", "indices" in asked)
        job = self.planner.call(operator, message, allowance)
        for name in asked.keys() - job.outputs.keys():
            raise ArgumentError(f"there is no output {shown(name)}; {suggestion(name, job.outputs)}", "outputs")
        by_default = _is_binary_by_default(request)
        binary = {name: by_default if asked.get(name) is None else asked[name] for name in asked or job.outputs}
        targets = _targets(request, job, loan)
        listed = sum(job.outputs[name].size for name in binary if not binary[name] and name not in targets)
        write_reply = functools.partial(_reply, operator, request, binary)
        return ParsedRequest(job, reader_of_tensors(job, message), write_reply, listed, loan=loan, targets=targets)
