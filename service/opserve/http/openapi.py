"""This module adds the routes with tensors to FastAPI's OpenAPI document, from the table of operators."""

import json
from typing import Any, get_args

from pydantic.json_schema import models_json_schema

from opserve_core.operators import OPERATORS, STEPS, Operator
from opserve_core.wire import JSON, MSGPACK

from ..errors import Code
from ..requests import pipelines
from ..requests.schemas import PipelineRequest, Tensor, header_model, request_model, step_model
from .auth import OPEN_PATHS
from .file_bodies import takes_a_file
from .media import FILE_TYPES, NPY, PNG
from .refusals import STATUS

Schema = dict[str, Any]

_TypedPipelineRequest = type("PipelineRequest", (PipelineRequest[Tensor],), {})
_DEVICE = {"type": "string", "description": 'The device that ran it: "cpu" or "cuda:N".'}
_BINARY = {"type": "string", "format": "binary"}
_REFUSALS_OF_A_POST = (400, 408, 413, 415, 422, 429, 500, 503)
_QUERY = {
    "name": "fields",
    "in": "query",
    "description": "Only beside a .npy file or a picture: the other fields, spelled as on the command line.",
    "style": "form",
    "explode": True,
    "schema": {"type": "object", "additionalProperties": {"type": "string"}},
}
_TAGS = {
    "Operators": "Each takes tensors, and gives its results.",
    "Gradients": "Each gives the gradients of an operator's inputs.",
    "Shapes": "Each checks a request and gives its results' shapes, without running it.",
    "Server": "These say how the server is, and what it has.",
}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _map(properties: Schema, optional: tuple[str, ...] = ()) -> Schema:
    return {"type": "object", "properties": properties, "required": [key for key in properties if key not in optional]}


def _refusal(status: int) -> Schema:
    return {"$ref": f"#/components/responses/Refusal{status}"}


def _describe_defaults(schema: Schema) -> None:
    """Move each field's default into its description. Generators take a field that has a default for a required one."""
    for field in schema["properties"].values():
        if (default := field.pop("default", None)) is not None:
            field["description"] = f"{field.get('description', '')} The default is {json.dumps(default)}.".lstrip()


def _request_schemas() -> Schema:
    models = {model(operator) for operator in OPERATORS.values() for model in (request_model, header_model)}
    ordered = sorted({*models, *map(step_model, STEPS.values()), _TypedPipelineRequest}, key=lambda one: one.__name__)
    template = _ref("{model}")["$ref"]
    schemas: Schema = models_json_schema([(one, "validation") for one in ordered], ref_template=template)[1]["$defs"]
    for schema in schemas.values():
        _describe_defaults(schema)
    steps = {}
    for operator in STEPS.values():
        name = step_model(operator).__name__
        schemas[name]["properties"]["op"].setdefault("enum", []).append(operator.name)
        steps[name] = _ref(name)
    schemas["PipelineRequest"]["properties"]["steps"]["items"] = {"anyOf": list(steps.values())}
    return schemas


def _reply_schemas() -> Schema:
    outputs = {"type": "object", "additionalProperties": _ref("Tensor")}
    schemas = {"PipelineReply": _map({"outputs": outputs, "device": _DEVICE})}
    for operator in OPERATORS.values():
        name, tensors = operator.definition.__name__, dict.fromkeys(operator.results, _ref("Tensor"))
        schemas[f"{name}Reply"] = _map(tensors | {"device": _DEVICE}, optional=("indices",))
        schemas[f"{name}ShapeReply"] = _map(dict.fromkeys(tensors, _ref("TensorHeader")), optional=("indices",))
    error = {
        "error": {"type": "string", "description": "A message for people."},
        "code": {"type": "string", "enum": list(get_args(Code))},
        "field": {"type": ["string", "null"], "description": "The request's field that is at fault."},
        "limit": {"type": ["string", "null"], "description": "In a 413: the setting that was passed."},
    }
    return schemas | {"Error": _map(error, optional=("limit",))}


def _schemas() -> Schema:
    """Return every schema. One that holds tensor data also has a copy for msgpack, with bins in place of base64."""
    schemas, tensor = _request_schemas() | _reply_schemas(), json.dumps(_ref("Tensor")["$ref"])
    for name, schema in list(schemas.items()):
        if tensor in (text := json.dumps(schema)) or name == "Tensor":
            copy = json.loads(text.replace(tensor, json.dumps(_ref("MsgpackTensor")["$ref"])))
            schemas[f"Msgpack{name}"] = copy | {"title": f"Msgpack{name}"}
    schemas["MsgpackTensor"]["properties"]["data"]["anyOf"][0] = _BINARY
    schemas["Tensor"]["properties"]["data"]["anyOf"][0]["contentEncoding"] = "base64"
    return schemas


def _post(name: str, summary: str, tag: str, model: str, example: Schema, schemas: Schema) -> Schema:
    """Return an operation whose schemas are called `<model>Request` and `<model>Reply`."""

    def content(schema: str) -> Schema:
        for_msgpack = f"Msgpack{schema}" if f"Msgpack{schema}" in schemas else schema
        return {JSON: {"schema": _ref(schema)}, MSGPACK: {"schema": _ref(for_msgpack)}}

    request = content(f"{model}Request")
    request[JSON]["example"] = example
    reply = {
        "description": "The results, by default in the request's format.",
        "content": content(f"{model}Reply"),
    }
    return {
        "operationId": name,
        "summary": summary,
        "tags": [tag],
        "requestBody": {"required": True, "content": request},
        "responses": {"200": reply} | {str(status): _refusal(status) for status in _REFUSALS_OF_A_POST},
    }


def _operator_paths(operator: Operator, schemas: Schema) -> Schema:
    name, model, example = operator.name, operator.definition.__name__, operator.example
    headers = example | {
        field: {key: example[field][key] for key in ("dtype", "shape")}
        for field in operator.tensors
        if field in example
    }
    tag = "Gradients" if "grad_output" in operator.tensors else "Operators"
    run = _post(name, operator.summary, tag, model, example, schemas)
    if takes_a_file(operator):
        run["parameters"] = [_QUERY]
        run["requestBody"]["content"] |= {media_type: {"schema": _BINARY} for media_type in FILE_TYPES}
        run["responses"]["200"]["content"] |= {media_type: {"schema": _BINARY} for media_type in (NPY, PNG)}
    about_shapes = f"The result shapes of {name}, without running it"
    shapes = _post(f"{name}_shape", about_shapes, "Shapes", f"{model}Shape", headers, schemas)
    return {f"/{name}": {"post": run}, f"/{name}/shape": {"post": shapes}}


def complete(document: Schema) -> None:
    """Add the routes with tensors to a document, and say which of all its routes need a key."""
    schemas = _schemas()
    paths: Schema = {}
    for operator in OPERATORS.values():
        paths |= _operator_paths(operator, schemas)
    summary = "Several operators in one request, with the tensors between them kept on the device"
    paths["/pipeline"] = {"post": _post("pipeline", summary, "Operators", "Pipeline", pipelines.EXAMPLE, schemas)}
    paths |= document["paths"]
    for path, operations in paths.items():
        for operation in operations.values():
            status = 503 if path in OPEN_PATHS else 401
            operation["responses"].setdefault(str(status), _refusal(status))
            # The empty entry says that a key is needed only if the server has one.
            operation.setdefault("security", [] if path in OPEN_PATHS else [{"key": []}, {}])
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas)
    components.setdefault("securitySchemes", {})["key"] = {"type": "http", "scheme": "bearer"}
    components["responses"] = {
        f"Refusal{status}": {
            "description": " or ".join(code for code in STATUS if STATUS[code] == status),
            "content": {JSON: {"schema": _ref("Error")}},
        }
        for status in sorted({401, *_REFUSALS_OF_A_POST})
    }
    document["paths"] = paths
    document.setdefault("servers", [{"url": "/"}])
    document.setdefault("tags", []).extend({"name": name, "description": about} for name, about in _TAGS.items())
