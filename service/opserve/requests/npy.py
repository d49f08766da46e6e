"""This module reads and writes bodies in NumPy's .npy format. It never unpickles anything."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from opserve_core import wire
from opserve_core.arrays.dtypes import DTYPES, Dtype
from opserve_core.errors import ArgumentError, shown

from ..engine.cost import Allowance
from ..engine.jobs import Job
from .decoding import WORK_TO_VIEW_A_TENSOR, InputReader, Message

MOST_HEADER_BYTES = 1 << 12  # A tensor's header takes about a hundred.
WORK_PER_HEADER_BYTE = 1 << 9  # NumPy gives the header to Python's parser.
# Version 3 differs from version 2 only in allowing UTF-8 in the names of a record's fields.
_HEADER_READERS = {
    (1, 0): npy_format.read_array_header_1_0,
    (2, 0): npy_format.read_array_header_2_0,
    (3, 0): npy_format.read_array_header_2_0,
}


class NpyFile(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: Dtype  # This has the file's byte order.
    data: memoryview

    @property
    def header(self) -> Message:
        """Return the tensor's map without its data, as a JSON request would have it."""
        header = {"dtype": self.dtype.name, "shape": list(self.shape)}
        strides = [math.prod(self.shape[:axis]) for axis in range(len(self.shape))]
        return header | {"strides": strides} if self.is_fortran_order else header

    def reader(self, job: Job) -> InputReader:
        """Return the reader of the input. It copies the data only if the byte order is not the machine's."""
        spec = job.inputs["input"]
        if len(self.data) != spec.nbytes:
            need = f"{spec.dtype} of shape {list(spec.shape)} needs {spec.nbytes}"
            raise ArgumentError(f"the .npy file has {len(self.data)} bytes of data, but its {need}", "input")

        def read() -> dict[str, NDArray[Any]]:
            flat = np.frombuffer(self.data, self.dtype).astype(spec.dtype, copy=False)
            return {"input": np.ndarray(spec.shape, spec.dtype, flat, strides=spec.byte_strides)}

        copied_bytes = 0 if self.dtype.isnative else spec.nbytes
        return InputReader(read, WORK_TO_VIEW_A_TENSOR + copied_bytes, copied_bytes)


def parse_npy(body: memoryview, allowance: Allowance) -> NpyFile:
    """Read a file's header, and leave its data where it is."""
    file = io.BytesIO(body[:MOST_HEADER_BYTES])
    if bytes(body[:6]) != npy_format.MAGIC_PREFIX:
        raise ArgumentError("the body is not a .npy file; send one array, as numpy.save writes it", "input")
    allowance.require(WORK_PER_HEADER_BYTE * min(int.from_bytes(body[8:10], "little"), MOST_HEADER_BYTES))
    try:
        shape, is_fortran_order, dtype = _HEADER_READERS[npy_format.read_magic(file)](file)
    except Exception:  # Python's parser raises many kinds of error, and their messages quote the whole header.
        raise ArgumentError("the .npy file's header is damaged, cut short or too long", "input") from None
    if dtype.hasobject:
        raise ArgumentError("the .npy file holds pickled objects, which are never loaded; save numbers", "input")
    if dtype.kind not in "biufc":
        rule = f"use {', '.join(name for name in DTYPES if name != 'bfloat16')}"
        raise ArgumentError(f"the .npy file's dtype is {shown(dtype.str)}; {rule}", "input")
    return NpyFile(shape, is_fortran_order, dtype, body[file.tell() :])


def encode_npy(array: NDArray[Any]) -> wire.Encoded:
    """Return the pieces of a row-major array's file. Those of its data are views."""
    header, body = io.BytesIO(), wire.Encoded()
    npy_format.write_array_header_1_0(header, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape})
    body.add_text(header.getvalue())
    body.add_data(array.ravel())
    return body
