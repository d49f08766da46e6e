"""This module defines the arguments that several operators have.

Each is a type for editors, with what requests and commands need.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, SupportsFloat, SupportsIndex, TypeAlias

from numpy.typing import DTypeLike

from opserve_core.arguments import WINDOW_MAX
from opserve_core.arrays.dtypes import FLOAT_DTYPES, INTEGER_DTYPES

Schema: TypeAlias = Mapping[str, Any]  # JSON Schema


@dataclass(frozen=True, eq=False)
class About:
    """`About` marks an argument that a request has too, and describes it."""

    text: str
    forms: Sequence[Schema] = ()  # These say what its value may look like. A tensor has none.
    request_default: object = None  # This is given only where it is not the default in Python.


def list_of(entry: Schema) -> Schema:
    return {"type": "array", "items": entry}


def one_of(*names: str) -> Schema:
    return {"type": "string", "enum": list(names)}


BOOLEAN: Schema = {"type": "boolean"}
POSITIVE: Schema = {"type": "integer", "minimum": 1, "maximum": WINDOW_MAX}
CELLS: Schema = {**POSITIVE, "minimum": 0}
PAIRS = list_of({**list_of(CELLS), "minItems": 2, "maxItems": 2})
POSITIVE_PER_AXIS = (POSITIVE, list_of(POSITIVE))
NUMBER_OR_NAME: Sequence[Schema] = ({"type": "number"}, one_of("NaN", "Infinity", "-Infinity"))
RESULT_DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES)
PER_AXIS = "An integer, a list of one, or a list with one entry per axis."

# A tensor is an array. In a rule or a plan it is a spec, and in a pipeline it may be an earlier result.
Tensor: TypeAlias = Any
Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

Input: TypeAlias = Annotated[
    Tensor, About("(N, C, spatial axes), (C, spatial axes) or one plane; or as data_format says.")
]
Indices: TypeAlias = Annotated[Tensor, About("int64 or int32 positions, each flat within its own (n, c) plane.")]
GradOutput: TypeAlias = Annotated[Tensor, About("The gradient of the forward call's output.")]

InputShape: TypeAlias = Annotated[
    Sequence[SupportsIndex], About("The shape of the forward call's input.", [list_of(CELLS)])
]
KernelSize: TypeAlias = Annotated[Ints, About(f"The window's size. {PER_AXIS}", POSITIVE_PER_AXIS)]
Stride: TypeAlias = Annotated[Ints, About(f"The step between windows. {PER_AXIS}", POSITIVE_PER_AXIS)]
PoolStride: TypeAlias = Annotated[
    Ints | None, About(f"The step between windows. {PER_AXIS} By default, kernel_size.", POSITIVE_PER_AXIS)
]
Dilation: TypeAlias = Annotated[Ints, About(f"The step between a window's taps. {PER_AXIS}", POSITIVE_PER_AXIS)]
Padding: TypeAlias = Annotated[
    Ints | str | Sequence[Sequence[SupportsIndex]],
    About(
        'Cells added on both sides; or one [before, after] pair per axis; or "valid" or "same".',
        [CELLS, list_of(CELLS), PAIRS, one_of("valid", "same")],
    ),
]
CeilMode: TypeAlias = Annotated[bool, About("Count a last window that overhangs the input.", [BOOLEAN])]
OutputSize: TypeAlias = Annotated[
    SupportsIndex | Sequence[SupportsIndex | None],
    About(
        "The output's spatial sizes: an integer, or one entry per axis, where null keeps that axis.",
        [POSITIVE, list_of({"anyOf": [POSITIVE, {"type": "null"}]})],
    ),
]
DataFormatName: TypeAlias = Annotated[
    str | None,
    About(
        'The tensors\' axes as letters, such as "HW", "HWC" or "NHWC". A colour picture needs it.', [{"type": "string"}]
    ),
]
Axes: TypeAlias = Annotated[
    Ints | None,
    About(
        "The axes that the window moves along, in ascending order; negative ones count from the end. "
        "The others are carried through.",
        [{"type": "integer"}, list_of({"type": "integer"})],
    ),
]
Nodata: TypeAlias = Annotated[
    SupportsFloat | str | None,
    About("Cells with this value are left out, and a window with too few others gives it.", NUMBER_OR_NAME),
]
MinCount: TypeAlias = Annotated[
    SupportsIndex, About("With nodata: the fewest cells that give a result.", [{"type": "integer", "minimum": 1}])
]
Holes: TypeAlias = Annotated[
    str | None,
    About(
        'With nodata: "keep" also gives a hole wherever the input has one, and needs a result on the input\'s grid. '
        '"fill" does not, and is the default for an array.',
        [one_of("fill", "keep")],
    ),
]
OutputDtype: TypeAlias = Annotated[
    DTypeLike | None,
    About(
        "The result's type. The result is rounded to it once, and an integer saturates.",
        [one_of(*(dtype.name for dtype in RESULT_DTYPES))],
    ),
]
