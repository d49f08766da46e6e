"""This module parses a request whose body is the input itself: a .npy file or a picture."""

from opserve_core.arrays.dtypes import BFLOAT16
from opserve_core.errors import ArgumentError
from opserve_core.operators import Operator
from opserve_core.wire.formats import CHUNK_BYTES
from opserve_files.bodies import plan_picture

from ..engine.cost import MOST_INLINE_WORK, WORK_PER_FOOTPRINT_CELL, Allowance
from ..engine.jobs import Arrays
from ..engine.limits import past_limit
from ..requests.calls import job_of, options_of
from ..requests.decoding import InputReader, Message
from ..requests.footprints import footprint_cells
from ..requests.npy import encode_npy, parse_npy
from ..requests.pictures import check_parts
from ..requests.planning import Planner
from ..requests.queries import fields_of_query
from ..requests.schemas import Placement, header_model
from ..requests.validation import validate
from ..settings import Settings
from .endpoint import ParsedRequest, Parser
from .exchange import Exchange, Reply
from .media import NPY, PNG

# These are for each byte of a picture's cells.
WORK_TO_DECODE, WORK_TO_ENCODE = 8, 32
COPIES_IN_A_CODEC = 4  # A decoder or an encoder holds about this many copies of the cells at once.
LEAST_CODEC_WORK = MOST_INLINE_WORK + 1  # A codec's time cannot be foreseen, so none runs on the event loop.


def takes_a_file(operator: Operator) -> bool:
    """Return whether a body may be the operator's input, which must then be its only tensor."""
    return operator.tensors == ("input",)


def file_parser(operator: Operator, media_type: str, exchange: Exchange, planner: Planner) -> Parser:
    def parse(body: memoryview, allowance: Allowance) -> ParsedRequest:
        fields = fields_of_query(operator, exchange.scope.get("query_string", b""), exchange.settings, allowance)
        if media_type == NPY:
            return _parse_array(operator, fields, body, planner, allowance)
        return _parse_picture(operator, fields, body, media_type, exchange.settings, allowance)

    return parse


def _parse_array(
    operator: Operator, fields: Message, body: memoryview, planner: Planner, allowance: Allowance
) -> ParsedRequest:
    file = parse_npy(body, allowance)
    job = planner.call(operator, fields | {"input": file.header}, allowance)
    if job.outputs["output"].dtype == BFLOAT16:
        raise ArgumentError("a .npy file cannot hold bfloat16; use another type, or send msgpack", "output_dtype")

    def write_reply(results: Arrays, device: str) -> Reply:
        encoded = encode_npy(results["output"])
        return Reply(encoded, encoded.nbytes, NPY)

    return ParsedRequest(job, file.reader(job), write_reply)


def _parse_picture(
    operator: Operator, fields: Message, body: memoryview, media_type: str, settings: Settings, allowance: Allowance
) -> ParsedRequest:
    """Plan from the picture's header. Its cells are decoded only after the engine has made room for them."""
    allowance.require(LEAST_CODEC_WORK + WORK_TO_DECODE * len(body))
    # This checks which fields there are, and what they cost to plan. The picture's own header comes later.
    request = validate(header_model(operator), fields | {"input": {"dtype": "uint8", "shape": []}})
    assert isinstance(request, Placement)
    allowance.require(WORK_PER_FOOTPRINT_CELL * footprint_cells(request, operator.rank))
    options = {name: fields[name] for name in options_of(operator, request) if name in fields}
    check_parts(picture := bytes(body))
    plan = plan_picture(picture, media_type, operator, options)
    job = job_of(plan.graph.steps, plan.inputs, plan.graph.outputs, request)
    input_bytes, output_bytes = sum(spec.nbytes for spec in job.inputs.values()), job.graph.output_bytes
    if input_bytes > settings.max_body_bytes:
        raise past_limit(settings, "max_body_bytes", f"the picture is {input_bytes} bytes once decoded")
    decoding, encoding = WORK_TO_DECODE * input_bytes, WORK_TO_ENCODE * output_bytes
    if decoding + encoding > settings.max_work:
        claim = f"the work of decoding and encoding the pictures, {decoding + encoding}, is too much"
        raise past_limit(settings, "max_work", claim)

    def write_reply(results: Arrays, device: str) -> Reply:
        png = memoryview(plan.encode(results))
        return Reply([png[at : at + CHUNK_BYTES] for at in range(0, len(png), CHUNK_BYTES)], len(png), PNG)

    reader = InputReader(plan.decode, LEAST_CODEC_WORK + decoding, len(body) + COPIES_IN_A_CODEC * input_bytes)
    encoding_bytes = COPIES_IN_A_CODEC * output_bytes
    return ParsedRequest(
        job, reader, write_reply, encoding_work=LEAST_CODEC_WORK + encoding, encoding_bytes=encoding_bytes
    )
