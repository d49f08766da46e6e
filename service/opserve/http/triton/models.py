"""This module describes operators as the protocol's models."""

from collections.abc import Mapping
from typing import Any

from opserve_core.arrays.dtypes import DTYPES
from opserve_core.errors import shown, suggestion
from opserve_core.operators import OPERATORS, Operator

from ...errors import Refusal

VERSION = "1"
PLATFORM = "opserve"
DATATYPES = {name: name.replace("bfloat", "bf").replace("float", "fp").upper() for name in DTYPES}


def operator_at(path_params: Mapping[str, str]) -> Operator:
    name, version = path_params["model"], path_params.get("version", VERSION)
    if name not in OPERATORS:
        raise Refusal("not_found", f"there is no model {shown(name)}; {suggestion(name, OPERATORS)}")
    if version != VERSION:
        raise Refusal("not_found", f"{name} has no version {shown(version)}; its only version is {VERSION}")
    return OPERATORS[name]


def _tensor(name: str, operator: Operator) -> dict[str, Any]:
    """Describe a tensor by its usual type and rank. The protocol allows only one of each, but the others work too."""
    axes = 1 if name.endswith("bias") else operator.rank + 2
    dtype = "int64" if name == "indices" else operator.example.get("input", {}).get("dtype", "float32")
    return {"name": name, "datatype": DATATYPES[dtype], "shape": [-1] * axes}


def metadata(operator: Operator) -> dict[str, Any]:
    return {
        "name": operator.name,
        "versions": [VERSION],
        "platform": PLATFORM,
        "inputs": [_tensor(name, operator) for name in operator.tensors],
        "outputs": [_tensor(name, operator) for name in operator.results],
    }


def config(operator: Operator) -> dict[str, Any]:
    def entry(name: str) -> dict[str, Any]:
        tensor = _tensor(name, operator)
        return {"name": name, "data_type": f"TYPE_{tensor['datatype']}", "dims": tensor["shape"]}

    fields = operator.definition.fields()
    return {
        "name": operator.name,
        "platform": PLATFORM,
        "backend": PLATFORM,
        "max_batch_size": 0,  # The batch axis is part of each tensor's shape.
        "input": [entry(name) | {"optional": not fields[name].is_required} for name in operator.tensors],
        "output": [entry(name) for name in operator.results],
    }
