"""This module reads arrays that are stored in chunks, strips or tiles, without decoding any of them many times over."""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from opserve_core.arrays.specs import TensorSpec
from opserve_core.images.lazy import Cells, Slices, cells_in, whole
from opserve_core.pieces import sizing

from .errors import ErrorContext
from .raw_arrays import Scratch

MOST_CHUNK_BYTES = 8 << 30  # A chunk is decoded whole, so a header must not be able to ask for any amount of memory.
MOST_DECODINGS = 3  # Reading a cell may cost the decoding of this many, on average.


class ChunkedArray:
    """A chunked array decodes the chunks that each box touches, for as long as boxes and chunks suit each other.

    Once they do not, as with one huge strip, or with pieces that each cross every plane, it keeps what it decodes in
    scratch space.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        chunk: Sequence[int],
        decode: Callable[[Slices], Cells],
        errors: ErrorContext,
        scratch: Scratch | None,
    ) -> None:
        self._spec = TensorSpec(shape, np.dtype(dtype).newbyteorder("="))
        self.shape, self.dtype = self._spec.shape, self._spec.dtype
        self._chunk = tuple(max(1, min(pair)) for pair in zip(chunk, shape, strict=True))
        if (claimed_bytes := math.prod(chunk) * self.dtype.itemsize) > MOST_CHUNK_BYTES:
            raise ValueError(f"it has chunks, strips or tiles of {claimed_bytes} bytes; the most is {MOST_CHUNK_BYTES}")
        self._has_huge_chunks = math.prod(self._chunk) * self.dtype.itemsize > sizing.PIECE_BYTES // 2
        self.chunks = None if self._has_huge_chunks else self._chunk
        self._decode, self._errors, self._scratch = decode, errors, scratch
        self._cells_read = self._cells_decoded = 0
        counts = [-(-length // n) for length, n in zip(self.shape, self._chunk, strict=True)]
        self._decodings = np.zeros(counts if scratch else (), np.uint8)  # It counts how often each chunk is decoded.
        self._copy: Any = None
        self._copied: set[tuple[int, ...]] = set()
        self._lock = threading.Lock()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Cells:
        return np.asarray(self[whole(self.shape)], dtype)

    def __getitem__(self, box: Slices) -> Cells:
        touched = [range(along.start // n, -(-along.stop // n)) for along, n in zip(box, self._chunk, strict=True)]
        with self._lock:
            if self._copy is None and self._scratch and self._is_wasteful(box, touched):
                self._copy = self._scratch.array(self._spec)
            if self._copy is not None:
                self._copy_chunks(touched)
        return self._decoded(box) if self._copy is None else cells_in(self._copy, box)

    def _decoded(self, box: Slices) -> Cells:
        with self._errors():
            return np.asarray(self._decode(box), self.dtype)

    def _box_of(self, chunks: Sequence[range]) -> Slices:
        return tuple(
            slice(along.start * n, min(along.stop * n, length))
            for along, n, length in zip(chunks, self._chunk, self.shape, strict=True)
        )

    def _is_wasteful(self, box: Slices, touched: Sequence[range]) -> bool:
        self._cells_read += math.prod(along.stop - along.start for along in box)
        self._cells_decoded += math.prod(along.stop - along.start for along in self._box_of(touched))
        decodings = self._decodings[tuple(slice(along.start, along.stop) for along in touched)]
        decodings += 1
        # Boxes overlap by a window's reach. The chunks of one are on average halfway through their decodings.
        is_repeated = 2 * decodings.sum() > (MOST_DECODINGS + 1) * decodings.size
        most_cells = (1 if self._has_huge_chunks else MOST_DECODINGS) * self._cells_read
        if self._cells_decoded <= most_cells and not is_repeated:
            return False
        assert self._scratch is not None
        return self._scratch.has_room_for(self._spec.nbytes)

    def _copy_chunks(self, touched: Sequence[range]) -> None:
        """Decode those of these chunks that are not yet in the copy, a few at a time."""
        places = list(itertools.product(*touched))
        if not (new := [place for place in places if place not in self._copied]):
            return
        box = self._box_of(touched)
        is_small = math.prod(along.stop - along.start for along in box) * self.dtype.itemsize <= sizing.PIECE_BYTES // 2
        if len(places) == 1 or (is_small and len(new) == len(places)):
            self._copy[box] = self._decoded(box)
            self._copied.update(new)
            return
        axis = next(at for at, along in enumerate(touched) if len(along) > 1)
        middle = len(touched[axis]) // 2
        for half in (touched[axis][:middle], touched[axis][middle:]):
            self._copy_chunks([*touched[:axis], half, *touched[axis + 1 :]])
