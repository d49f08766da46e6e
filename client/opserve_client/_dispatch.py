"""Whether a call goes whole or in pieces. The service's limits are asked for only when they may matter."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from opserve_core.arrays.plain_values import to_numpy
from opserve_core.errors import ArgumentError
from opserve_core.geometry.boxes import Box, shape_of
from opserve_core.limits import Limits, flag
from opserve_core.pieces.pieces import Piece, Size, Splitter
from opserve_core.pieces.sizing import PIECE_BYTES, Cut, choose, halvings
from opserve_core.pieces.storage import Storage

from ._arrays import Array, is_stored, refusing_for
from ._http.conversations import Conversation, Series
from ._http.download import Direction, Progress
from ._http.service_address import Request
from ._progress import SharedProgress, ignore_progress
from ._requests import Requests, get, read_json
from ._sendable import Sendable
from .errors import OpserveError, TooLargeError, invalid

SMALL_BYTES = 1 << 20  # up to here, a refused upload costs little more than asking first
BYTES_PER_HEADER = 128  # of a tensor in a body, at the most
_UNKNOWN = Limits(sys.maxsize, sys.maxsize, sys.maxsize)


def _pieces_may_help(refusal: TooLargeError) -> bool:
    return any(flag(limit) in refusal.message for limit in Limits._fields)


def _input_bytes(sendable: Sendable) -> int:
    return sum(source.size * source.dtype.itemsize for source in sendable.sources.values())


class Dispatcher:
    def __init__(self, requests: Requests, progress: Progress | None) -> None:
        self._requests, self._progress = requests, progress
        self._limits = _UNKNOWN
        self._small_bytes = SMALL_BYTES

    def run(self, sendable: Sendable) -> Conversation:
        is_small = _input_bytes(sendable) < self._small_bytes
        refusal = None
        if is_small and not sendable.has_targets:
            try:
                return sendable.returned((yield self._whole(sendable)))
            except TooLargeError as error:
                refusal = error
        if refusal and not _pieces_may_help(refusal):
            raise refusal
        try:
            splitter = sendable.splitter()
        except ArgumentError as mistake:
            yield sendable.confirm(mistake)
            return sendable.returned((yield self._whole(sendable)))
        return sendable.returned((yield from self._run_measured(sendable, splitter, is_small, refusal)))

    def _whole(self, sendable: Sendable) -> Request:
        with refusing_for(sendable.name):
            arrays = {name: to_numpy(source, name) for name, source in sendable.sources.items()}
        return sendable.request(sendable.options, arrays)

    def _run_measured(
        self, sendable: Sendable, splitter: Splitter, is_small: bool, refusal: TooLargeError | None
    ) -> Conversation:
        targets = sendable.targets(splitter.outputs)
        smaller = halvings(splitter, next(iter(sendable.sources.values())), next(iter(targets.values()), None))
        cuts = [next(smaller)]
        # Its memory is to stay small, whatever the service would take at once.
        streams = (targets or any(map(is_stored, sendable.sources.values()))) and cuts[0].size.nbytes > PIECE_BYTES
        is_unsure = self._limits is _UNKNOWN and not is_small
        if refusal or is_unsure or self._exceeded(sendable, cuts[0].size):  # known limits may have risen since
            yield from self._ask_limits()
        at = 0
        if refusal or streams or self._exceeded(sendable, cuts[0].size):
            cuts += smaller
            at = self._choose(sendable, splitter, cuts, first=1 if refusal else 0, refusal=refusal)
        while True:
            try:
                if at == 0 and not targets:
                    return (yield self._whole(sendable))
                storage = Storage(sendable.sources, splitter.outputs, targets)
                yield self._series(sendable, splitter, storage, cuts[at])
                return storage.finish()
            except TooLargeError as error:  # only the service knows a kernel's true work and scratch memory
                if not _pieces_may_help(error):
                    raise
                refusal = error
            yield from self._ask_limits()
            cuts += smaller
            at = self._choose(sendable, splitter, cuts, first=at + 1, refusal=refusal)

    def _ask_limits(self) -> Conversation:
        def read(body: Any) -> Limits:
            found = read_json(body)
            return Limits(*(int(found[limit]) for limit in Limits._fields))

        try:
            self._limits = yield get("/limits")._replace(read=read, progress=ignore_progress, is_shared=True)
        except OpserveError as error:
            if error.code not in ("not_found", "unexpected_reply"):
                raise
            self._limits = Limits(*_UNKNOWN)  # an older service, or a proxy that does not pass the route on
        if self._limits.max_body_bytes < 2 * SMALL_BYTES:
            self._small_bytes = 0

    def _exceeded(self, sendable: Sendable, size: Size, surely: bool = False) -> str | None:
        """The first limit that a request of this size is past, in words."""
        # A piece's fields are a little longer than the call's: its padding is spelled out.
        text_bytes = len(repr(sendable.options)) + BYTES_PER_HEADER * (1 + len(sendable.sources))
        body_bytes = math.ceil(size.input_bytes * self._requests.bytes_per_byte) + (0 if surely else text_bytes)
        needs = Limits(body_bytes, size.output_bytes, size.least_work if surely else size.work)
        for limit, needed, most in zip(Limits._fields, needs, self._limits, strict=True):
            if needed > most:
                return f"needs {needed}, and the service's {flag(limit)} is {most}"
        return None

    def _choose(
        self, sendable: Sendable, splitter: Splitter, cuts: list[Cut], first: int, refusal: TooLargeError | None
    ) -> int:
        """The place of the cut to try, from `first` on."""
        if refusal:
            self._small_bytes = 0
        if refusal and first == len(cuts):
            sentence = f"{refusal.message}; it cannot go in smaller pieces: {splitter.why_no_smaller}"
            raise TooLargeError(sentence, refusal.code, refusal.field, refusal.status, refusal.request_id)
        if excess := self._exceeded(sendable, cuts[-1].size, surely=True):
            sentence = f"{sendable.name}: even its smallest piece {excess}; {splitter.why_no_smaller}"
            raise TooLargeError(sentence, "too_large", status=413)
        # If no piece is safely within the limits, one that may be is worth a try.
        surely = bool(self._exceeded(sendable, cuts[-1].size))
        return first + choose(cuts[first:], lambda size: not self._exceeded(sendable, size, surely))

    def _series(self, sendable: Sendable, splitter: Splitter, storage: Storage, cut: Cut) -> Series:
        result_bytes = sum(spec.nbytes for spec in splitter.outputs.values())
        totals: dict[Direction, int] = {"sent": _input_bytes(sendable), "received": result_bytes}
        progress = SharedProgress(self._progress or ignore_progress, totals, math.prod(splitter.shape))

        def read(name: str, box: Box) -> Array:
            with refusing_for(sendable.name):
                return storage.read(name, box)

        def pieces() -> Iterator[Piece]:
            try:
                yield from splitter.pieces(cut.lengths, read)
            except ArgumentError as error:
                raise invalid(str(error), error.field) from None

        def request_for(piece: Piece) -> Request:
            request = sendable.request(piece.options, piece.inputs(read))
            return request._replace(progress=progress.of_piece(math.prod(shape_of(piece.box))))

        def take(piece: Piece, results: Any) -> None:
            if isinstance(error := results, OpserveError):
                sentence = piece.locate(error.message, error.field)
                raise type(error)(
                    sentence, error.code, error.field, error.status, error.request_id
                ) from error.__cause__
            storage.write(piece, results)

        return Series(pieces(), request_for, take)
