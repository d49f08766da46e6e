"""A call or a pipeline, as something that can be sent whole or in pieces."""

import contextlib
import copy
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from opserve_core.arrays.specs import TensorSpec
from opserve_core.arrays.targets import check_target, named_targets
from opserve_core.errors import ArgumentError
from opserve_core.operators import Call, Operator
from opserve_core.pieces import splitter_for
from opserve_core.pieces.pieces import Arrays, Splitter
from opserve_core.pieces.pipelines import PipelineSplitter
from opserve_core.pieces.storage import spec_of

from ._arguments import plain_options, problem_of
from ._arrays import as_source, as_target, is_torch, refusing_for, result, to_torch
from ._http.service_address import Request
from ._requests import Requests, one_or_tuple
from .errors import InvalidArgumentError, invalid

_MOST_CACHED_SPLITTERS = 64
_splitters: dict[object, Splitter] = {}  # making one takes as long as a kernel does on a few megabytes


class Sendable(ABC):
    name: str
    options: Mapping[str, Any]  # its request, but for the tensors
    sources: Mapping[str, Any]
    has_targets = False

    def __init__(self, requests: Requests, result_names: Sequence[str], as_torch: bool) -> None:
        self._requests, self._result_names, self._as_torch = requests, result_names, as_torch
        self._own_results: dict[str, Any] = {}  # the caller's, as they were given

    def request(self, options: Mapping[str, Any], arrays: Arrays) -> Request:
        """Its result is the reply's arrays, by name."""
        path, message_with = f"/{self.name}", functools.partial(self._message, options)
        if shared_memory := self._requests.shared_memory:
            with contextlib.suppress(ArgumentError):  # a mistake goes the usual way, for the service to name
                return shared_memory.request(path, arrays, self._cached_splitter(options, arrays).outputs, message_with)

        def read(reply: dict[str, Any]) -> Arrays:
            tensors = reply.get("outputs", reply)  # a pipeline's are one level down
            return {name: result(tensors[name]) for name in dict.fromkeys(self._result_names)}

        return self._requests.post(path, message_with(arrays), read)

    def splitter(self) -> Splitter:
        """Raises the core's `ArgumentError` for a mistake."""
        return self._cached_splitter(self.options, self.sources)

    def _cached_splitter(self, options: Mapping[str, Any], sources: Mapping[str, Any]) -> Splitter:
        key = self.name, repr(options), *((name, source.shape, source.dtype) for name, source in sources.items())
        if (splitter := _splitters.get(key)) is None:
            if len(_splitters) >= _MOST_CACHED_SPLITTERS:
                _splitters.clear()
            splitter = self._splitter(options, sources)
            _ = splitter.whole_size  # so that the copies have it
            _splitters[key] = splitter
        return copy.copy(splitter)  # one that has been used may remember its call's indices

    @abstractmethod
    def _message(self, options: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def _splitter(self, options: Mapping[str, Any], sources: Mapping[str, Any]) -> Splitter: ...

    @abstractmethod
    def confirm(self, mistake: ArgumentError) -> Request:
        """A request with no data, to which the service gives its own refusal. If there is none, this raises one."""

    def targets(self, outputs: Mapping[str, TensorSpec]) -> dict[str, Any]:
        """The caller's arrays for the results, checked."""
        return {}

    def returned(self, results: Mapping[str, Any]) -> Any:
        def in_callers_type(name: str) -> Any:
            if name in self._own_results:
                return self._own_results[name]
            return to_torch(results[name]) if self._as_torch else results[name]

        return one_or_tuple(list(map(in_callers_type, self._result_names)))


class OperatorCall(Sendable):
    def __init__(self, requests: Requests, operator: Operator, call: Call) -> None:
        tensors = call.tensors()
        super().__init__(requests, call.result_names(), as_torch=is_torch(next(iter(tensors.values()))))
        self._operator, self._call, self.name = operator, call, operator.name
        self.options = plain_options(operator, call)
        self.sources = {field: as_source(value, self.name, field) for field, value in tensors.items()}
        self.has_targets = call.out is not None or call.indices_target() is not None

    def _message(self, options: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {**options, **tensors}

    def _splitter(self, options: Mapping[str, Any], sources: Mapping[str, Any]) -> Splitter:
        return splitter_for(problem_of(self._operator, options, sources), options)

    def confirm(self, mistake: ArgumentError) -> Request:
        if self.has_targets:  # they cannot be checked, even if the service finds no mistake
            raise invalid(str(mistake), mistake.field)
        return self._requests.shape(self._operator, dataclasses.replace(self._call, **self.sources))

    def targets(self, outputs: Mapping[str, TensorSpec]) -> dict[str, Any]:
        targets: dict[str, Any] = {}
        with refusing_for(self.name):
            for name, field, given in named_targets(outputs, self._call.out, self._call.indices_target()):
                target = as_target(given, self.name, field)
                check_target(target, outputs[name], {**self.sources, **targets}, field)
                targets[name], self._own_results[name] = target, given
        return targets


class PipelineRun(Sendable):
    name = "pipeline"

    def __init__(
        self,
        requests: Requests,
        options: Mapping[str, Any],
        sources: Mapping[str, Any],
        result_names: Sequence[str],
        as_torch: bool,
    ) -> None:
        super().__init__(requests, result_names, as_torch)
        self.options, self.sources = {**options, "outputs": list(dict.fromkeys(result_names))}, sources

    def _message(self, options: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {**options, "tensors": tensors}

    def _splitter(self, options: Mapping[str, Any], sources: Mapping[str, Any]) -> Splitter:
        return PipelineSplitter(options, {name: spec_of(source) for name, source in sources.items()})

    def confirm(self, mistake: ArgumentError) -> Request:
        raise InvalidArgumentError(str(mistake), "invalid_argument", mistake.field, status=422)
