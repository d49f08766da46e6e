"""This module reads a pipeline's steps from a file, in which they are spelled as in a `/pipeline` request."""

import json
from typing import Any

from opserve_core.errors import ArgumentError, error_context, shown, suggestion
from opserve_core.graph import Graph, Step, step_label
from opserve_core.operators import STEPS

from .addresses import Address

INPUT = "input"  # This is the name of the tensor that the input file is.


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := next((key for at, key in enumerate(keys) if key in keys[:at]), None):
        raise ValueError(f"it has the key {shown(repeated)} twice in one map")
    return dict(pairs)


def read_steps(address: Address) -> Graph:
    """Return the graph in a file that holds a list of steps, or a map with one under `steps`."""
    with address.errors():
        try:
            listed = json.loads(address.given_path.read_bytes(), object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"it is not JSON: {error}") from None
        if isinstance(listed, dict) and "steps" in listed:
            if others := [key for key in listed if key != "steps"]:
                raise ValueError(
                    f"it has {shown(others[0])} beside steps; leave that out, as the files are the tensors"
                )
            listed = listed["steps"]
        if not isinstance(listed, list) or not listed or not all(isinstance(fields, dict) for fields in listed):
            raise ValueError(
                'it must hold a list of steps, such as [{"name": "a", "op": "maxpool2d", "input": "input", ...}]'
            )
        steps: list[Step] = []
        for position, fields in enumerate(listed):
            with error_context(step_label(position, fields.get("name"))):
                steps.append(_step({key: value for key, value in fields.items() if value is not None}))
        return Graph(steps, [steps[-1].result(steps[-1].operator.results[0])])


def _step(fields: dict[str, Any]) -> Step:
    name, op = fields.pop("name", None), fields.pop("op", None)
    if not isinstance(name, str) or not name:
        raise ArgumentError("give it a name, by which later steps read NAME.output", "name")
    if not isinstance(op, str) or op not in STEPS:
        raise ArgumentError(f"op {shown(op)} is not an operator; {suggestion(str(op), STEPS)}", "op")
    operator, known = STEPS[op], STEPS[op].definition.fields()
    for key in fields.keys() - known.keys():
        raise ArgumentError(f"{op} has no field {shown(key)}; {suggestion(key, known)}", key)
    for key, field in known.items():
        if field.is_required and key not in fields:
            raise ArgumentError(f"{op} needs {key}", key)
    tensors = {}
    for role in operator.definition.tensor_names():
        is_name = isinstance(fields.get(role), str) and fields[role] not in ("NaN", "Infinity", "-Infinity")
        if is_name:
            tensors[role] = fields.pop(role)
        elif role in fields and not known[role].forms:
            raise ArgumentError(f'{role} is the name of a tensor: "{INPUT}", or an earlier step\'s NAME.output', role)
    return Step(name, operator, tensors, fields)
