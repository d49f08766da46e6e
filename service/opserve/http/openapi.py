"""This module builds the OpenAPI document and the /operators listing from the table of operators."""

import functools
import json
from typing import Any, get_args

from pydantic.json_schema import models_json_schema

from opserve_core.operators import OPERATORS, STEPS, Operator
from opserve_core.wire import JSON, MSGPACK

from ..errors import Code
from ..requests import pipelines
from ..requests.schemas import PipelineRequest, Tensor, header_model, request_model, step_model
from .auth import OPEN_PATHS
from .refusals import STATUS

Schema = dict[str, Any]

_TypedPipelineRequest = type("PipelineRequest", (PipelineRequest[Tensor],), {})
_DEVICE = {"type": "string", "description": 'The device that ran it: "cpu" or "cuda:N".'}
_BINARY = {"type": "string", "format": "binary", "description": "A bin."}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _map(properties: Schema, optional: tuple[str, ...] = ()) -> Schema:
    return {"type": "object", "properties": properties, "required": [key for key in properties if key not in optional]}


def _for_msgpack(schema: Any) -> Any:
    """Return the same schema with bins in place of base64."""
    return json.loads(json.dumps(schema).replace(_ref("Tensor")["$ref"] + '"', _ref("MsgpackTensor")["$ref"] + '"'))


def _refusals(*statuses: int) -> Schema:
    return {str(status): {"$ref": f"#/components/responses/Refusal{status}"} for status in statuses}


def _components() -> Schema:
    models = {model(operator) for operator in OPERATORS.values() for model in (request_model, header_model)}
    models |= set(map(step_model, STEPS.values()))
    ordered = sorted({*models, _TypedPipelineRequest}, key=lambda model: model.__name__)
    template = _ref("{model}")["$ref"]
    schemas = models_json_schema([(model, "validation") for model in ordered], ref_template=template)[1]["$defs"]
    steps = {}
    for operator in STEPS.values():
        step = schemas[step_model(operator).__name__]
        step["properties"]["op"].setdefault("enum", []).append(operator.name)
        steps[step_model(operator).__name__] = _ref(step_model(operator).__name__)
    schemas["PipelineRequest"]["properties"]["steps"]["items"] = {"anyOf": list(steps.values())}
    schemas["MsgpackTensor"] = _for_msgpack(schemas["Tensor"]) | {"title": "MsgpackTensor"}
    schemas["MsgpackTensor"]["properties"]["data"]["anyOf"][0] = _BINARY
    schemas["Tensor"]["properties"]["data"]["anyOf"][0]["contentEncoding"] = "base64"
    schemas["Error"] = _map(
        {"error": {"type": "string"}, "code": {"enum": list(get_args(Code))}, "field": {"type": ["string", "null"]}}
    )
    responses = {
        f"Refusal{status}": {
            "description": " or ".join(code for code in STATUS if STATUS[code] == status),
            "content": {JSON: {"schema": _ref("Error")}},
        }
        for status in STATUS.values()
    }
    return {
        "schemas": schemas,
        "responses": responses,
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }


def _post(name: str, summary: str, tag: str, model: str, example: Schema, reply: Schema, schemas: Schema) -> Schema:
    as_msgpack = _for_msgpack(schemas[model])
    request = {
        JSON: {"schema": _ref(model), "example": example},
        MSGPACK: {"schema": _ref(model) if as_msgpack == schemas[model] else as_msgpack},
    }
    answer = {
        "description": "In the request's format, unless Accept names the other.",
        "content": {JSON: {"schema": reply}, MSGPACK: {"schema": _for_msgpack(reply)}},
    }
    operation = {
        "operationId": name,
        "summary": summary,
        "tags": [tag],
        "requestBody": {"required": True, "content": request},
        "responses": {"200": answer} | _refusals(400, 408, 413, 415, 422, 429, 500, 503),
    }
    return {"post": operation}


def _operator_paths(operator: Operator, schemas: Schema) -> Schema:
    name, example, results = operator.name, operator.example, operator.results
    headers = example | {
        field: {key: example[field][key] for key in ("dtype", "shape")}
        for field in operator.tensors
        if field in example
    }
    reply = _map({result: _ref("Tensor") for result in results} | {"device": _DEVICE}, ("indices",))
    shapes = _map({result: _ref("TensorHeader") for result in results}, ("indices",))
    tag = "Gradients" if "grad_output" in operator.tensors else "Operators"
    about_shapes = f"The result shapes of {name}, without running it"
    return {
        f"/{name}": _post(name, operator.summary, tag, request_model(operator).__name__, example, reply, schemas),
        f"/{name}/shape": _post(
            f"{name}_shape", about_shapes, "Shapes", header_model(operator).__name__, headers, shapes, schemas
        ),
    }


def complete(found: Schema, own_routes: object) -> None:
    components = _components()
    paths: Schema = {}
    for operator in OPERATORS.values():
        paths |= _operator_paths(operator, components["schemas"])
    reply = _map({"outputs": {"type": "object", "additionalProperties": _ref("Tensor")}, "device": _DEVICE})
    summary = "Several operators in one request, with the tensors between them kept on the device"
    paths["/pipeline"] = _post(
        "pipeline", summary, "Operators", "PipelineRequest", pipelines.EXAMPLE, reply, components["schemas"]
    )
    paths |= found["paths"]
    for path, operations in paths.items():
        for operation in operations.values():
            operation["responses"] |= _refusals(503) if path in OPEN_PATHS else _refusals(401)
            if path not in OPEN_PATHS:
                operation["security"] = [{"key": []}, {}]  # A key is needed only if the server has one.
    found |= {"paths": paths, "components": components}


@functools.cache
def describe_operators() -> bytes:
    schema_of = functools.cache(lambda model: model.model_json_schema())
    listing = [
        {
            "name": name,
            "summary": operator.summary,
            "rank": operator.rank,
            "tensors": list(operator.tensors),
            "results": operator.results,
            "schema": schema_of(request_model(operator)),
            "example": operator.example,
        }
        for name, operator in OPERATORS.items()
    ]
    return json.dumps({"operators": listing}).encode()
