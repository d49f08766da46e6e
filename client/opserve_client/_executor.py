"""This module runs a graph on a service: whole if the service takes it, and otherwise in pieces.

The service's limits are asked for only when they may matter, and a small call is left for the service to check.
"""

import copy
import functools
import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from opserve_core.arrays.plain_values import to_numpy
from opserve_core.arrays.stored import is_stored, spec_of
from opserve_core.arrays.targets import Target, checked_targets
from opserve_core.errors import ArgumentError, error_context
from opserve_core.graph import Graph, check
from opserve_core.images.data_arrays import LabelledGraph, has_data_array
from opserve_core.limits import Limits, flag
from opserve_core.operators.functions import as_tuple, one_or_tuple
from opserve_core.pieces import sizing
from opserve_core.pieces.driver import Driver
from opserve_core.pieces.executor import Executor, TooLarge
from opserve_core.pieces.pieces import Arrays
from opserve_core.pieces.progress import Progress, ignore_progress
from opserve_core.pieces.splitters import splitter_for
from opserve_core.pieces.splitters.base import Size, Splitter

from ._arguments import plain_graph
from ._arrays import as_source, as_target, is_torch, to_torch
from ._http.conversations import Conversation, Send, Sending, converse
from ._http.service_address import Request
from ._requests import Requests, get, read_json
from .errors import InvalidArgumentError, OpserveError, TooLargeError, as_sdk_errors

if TYPE_CHECKING:
    from ._shared_memory.calls import SharedMemory

SMALL_BYTES = 1 << 20  # Up to this size, an upload that is refused costs little more than asking first.
BYTES_PER_HEADER = 128  # A tensor's name, type and shape take at most this much of a body.
MOST_CACHED_SPLITTERS = 64
# A proxy does not tell its limit, so bodies are kept to this share of the smallest that it has refused. That is a
# little over a half, because a halved piece still has its overlap and its headers.
SHARE_OF_REFUSED_BODY = 0.6
_UNKNOWN = Limits(sys.maxsize, sys.maxsize, sys.maxsize)

_splitters: dict[object, Splitter] = {}


def splitter_of(graph: Graph, sources: Mapping[str, Any]) -> Splitter:
    """Check a graph as a service would, and return its splitter. That takes as long as pooling megabytes does."""
    key = repr(graph), *((name, source.shape, source.dtype) for name, source in sources.items())
    if (splitter := _splitters.get(key)) is None:
        if len(_splitters) >= MOST_CACHED_SPLITTERS:
            _splitters.clear()
        specs = {name: spec_of(source) for name, source in sources.items()}
        splitter = splitter_for(graph, check(graph, specs, default_layout="row_major"))
        _ = splitter.whole_size  # It is worked out here, so that the copies have it.
        _splitters[key] = splitter
    return copy.copy(splitter)  # One that has been used may remember its call's indices.


class _Excess(NamedTuple):
    """This says how a piece is too large. `limit` is the service's setting, or None for a proxy's limit."""

    limit: str | None
    message: str


class Service:
    """This class is what one client knows of its service, and decides how each graph is sent to it."""

    def __init__(self, requests: Requests, shared_memory: "SharedMemory | None", progress: Progress | None) -> None:
        self._requests, self._shared_memory, self._progress = requests, shared_memory, progress
        self._limits = _UNKNOWN
        self._small_bytes = SMALL_BYTES
        self._proxy_body_bytes = sys.maxsize  # A proxy in front of the service is thought to take this much.

    def close(self) -> None:
        if self._shared_memory:
            self._shared_memory.close()

    def run(self, graph: Graph, given: Mapping[str, Any], targets: Mapping[str, Target]) -> Conversation:
        """Return the conversation that runs a graph on the caller's arrays, and gives its outputs: one, or a tuple.

        Arguments that cannot be sent are refused at once, before the conversation starts.
        """
        if has_data_array(given):
            with as_sdk_errors():
                labelled = LabelledGraph(graph, given, targets, lambda value, name: as_source(value, graph.name, name))
            return self._with_labels(labelled, self.run(labelled.graph, labelled.arrays, labelled.targets), graph)
        graph = plain_graph(graph)
        sources = {name: as_source(value, graph.name, name) for name, value in given.items()}
        return self._run_for_caller(graph, sources, targets, as_torch=is_torch(next(iter(given.values()))))

    @staticmethod
    def _with_labels(labelled: LabelledGraph, running: Conversation, graph: Graph) -> Conversation:
        outputs = as_tuple((yield from running))
        results = labelled.results(dict(zip(labelled.graph.outputs, outputs, strict=True)))
        return one_or_tuple([results[name] for name in graph.outputs])

    def _run_for_caller(
        self, graph: Graph, sources: Mapping[str, Any], targets: Mapping[str, Target], as_torch: bool
    ) -> Conversation:
        with as_sdk_errors():
            results = yield from self._run(graph, sources, targets)

        def in_callers_type(name: str) -> Any:
            if name in targets:
                return targets[name].array
            return to_torch(results[name]) if as_torch else results[name]

        return one_or_tuple(list(map(in_callers_type, graph.outputs)))

    def _run(self, graph: Graph, sources: Mapping[str, Any], targets: Mapping[str, Target]) -> Conversation:
        is_small = (
            sum(math.prod(source.shape) * source.dtype.itemsize for source in sources.values()) < self._small_bytes
        )
        refusal = None
        if is_small and not targets:
            request = self._whole(graph, sources)
            try:
                return (yield request)
            except TooLargeError as error:
                refusal = self.note_refusal(request, error)
        try:
            splitter = splitter_of(graph, sources)
        except ArgumentError as error:
            if targets or not graph.is_call:
                raise InvalidArgumentError(str(error), "invalid_argument", error.field, status=422) from None
            # The service has the last word, since a later version may take what this one refuses.
            yield self._requests.shapes(graph, sources)
            return (yield self._whole(graph, sources))
        with error_context(graph.name):
            arrays = checked_targets(targets, splitter.checked.outputs, sources, as_target)

        size, exceeded_limit = splitter.whole_size, functools.partial(self.exceeded_limit, splitter)
        # Limits that are known may have risen since.
        if refusal or (self._limits is _UNKNOWN and not is_small) or exceeded_limit(size):
            yield from self.ask_limits()
        is_streamed = any(map(is_stored, sources.values())) and size.nbytes > sizing.PIECE_BYTES
        if not (refusal or targets or is_streamed or exceeded_limit(size)):
            request = self._whole(graph, sources)
            try:
                return (yield request)
            except TooLargeError as error:
                refusal = self.note_refusal(request, error)
            yield from self.ask_limits()
        if refusal:
            del request  # It may hold a copy of the whole input.
            self._small_bytes = 0
        return (yield Sending(functools.partial(self._run_in_pieces, splitter, sources, arrays, refusal)))

    def _run_in_pieces(
        self,
        splitter: Splitter,
        sources: Mapping[str, Any],
        targets: Mapping[str, Any],
        refusal: TooLarge | None,
        send: Send,
    ) -> dict[str, Any]:
        executor = _RemoteExecutor(self, splitter, send)
        try:
            with as_sdk_errors():
                return Driver(executor, self._progress).run(splitter, sources, targets, refusal)
        except TooLarge as error:
            if isinstance(last := error.__cause__, TooLargeError):
                last.args = (str(error),)
                raise last from None
            too_large = TooLargeError(str(error), "too_large", status=413)
            too_large.limit = executor.certain_limit
            raise too_large from None

    def note_refusal(self, request: Request, error: TooLargeError) -> TooLarge:
        """Return the driver's form of a refusal that smaller pieces may avoid, and raise any other."""
        if error.code == "unexpected_reply" and request.body:
            self._proxy_body_bytes = min(self._proxy_body_bytes, int(SHARE_OF_REFUSED_BODY * request.body.nbytes))
        elif error.limit not in Limits._fields:
            raise error
        refusal = TooLarge(error.message)
        refusal.__cause__ = error
        return refusal

    def _whole(self, graph: Graph, sources: Mapping[str, Any]) -> Request:
        with error_context(graph.name):
            arrays = {name: to_numpy(source, name) for name, source in sources.items()}
        return self.request(graph, arrays)

    def request(self, graph: Graph, arrays: Arrays) -> Request:
        """Return the request that runs a graph whole. Its result is the outputs by name."""
        if self._shared_memory:
            try:
                return self._shared_memory.request(graph, arrays, splitter_of(graph, arrays).checked.outputs)
            except ArgumentError:
                pass  # A bad call is sent the usual way, so that the service says what is wrong.
        return self._requests.run(graph, arrays)

    def ask_limits(self) -> Conversation:
        def read(body: Any) -> Limits:
            found = read_json(body)
            return Limits(*(int(found[limit]) for limit in Limits._fields))

        try:
            self._limits = yield get("/limits")._replace(read=read, progress=ignore_progress, is_shared=True)
        except OpserveError as error:
            if error.code not in ("not_found", "unexpected_reply"):
                raise
            self._limits = Limits(*_UNKNOWN)  # It is an older service, or a proxy that does not pass the route on.
        if self._limits.max_body_bytes < 2 * SMALL_BYTES:
            self._small_bytes = 0

    def exceeded_limit(self, splitter: Splitter, size: Size, surely: bool = False) -> _Excess | None:
        """Return the limit that a piece of this size is likely to pass, or with `surely` one that it must pass."""
        body_bytes = math.ceil(size.input_bytes * self._requests.bytes_per_byte)
        if not surely:
            steps = splitter.graph.steps
            headers = len(steps) + len(splitter.checked.inputs)
            body_bytes += sum(len(repr(step.options)) for step in steps) + BYTES_PER_HEADER * headers
        needs = Limits(body_bytes, size.output_bytes, size.least_work if surely else size.work)
        for limit, needed, most in zip(Limits._fields, needs, self._limits, strict=True):
            if needed > most:
                return _Excess(limit, f"needs {needed}, and the service's {flag(limit)} is {most}")
        # A proxy's limit is only a guess, and may have been raised since, so it never stops a call from being tried.
        if not surely and body_bytes > self._proxy_body_bytes:
            return _Excess(None, f"needs {body_bytes}, and a proxy has refused about that much")
        return None


class _RemoteExecutor(Executor):
    """This executor sends each piece to the service as a request."""

    def __init__(self, service: Service, splitter: Splitter, send: Send) -> None:
        self._service, self._splitter, self._send = service, splitter, send
        self.certain_limit: str | None = None  # This is the last limit that a piece was sure to pass.

    def run(self, graph: Graph, arrays: Arrays, progress: Progress) -> Arrays:
        request = self._service.request(graph, arrays)._replace(progress=progress)
        try:
            results: Arrays = self._send(request)
        except TooLargeError as error:
            raise self._service.note_refusal(request, error) from error
        return results

    def exceeded_limit(self, size: Size, surely: bool = False) -> str | None:
        if (excess := self._service.exceeded_limit(self._splitter, size, surely)) is None:
            return None
        if surely:
            self.certain_limit = excess.limit
        return excess.message

    def refresh_limits(self) -> None:
        converse(self._service.ask_limits(), self._send)
