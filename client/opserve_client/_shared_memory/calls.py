"""This module makes the requests whose tensors travel in shared memory."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve_core import wire
from opserve_core.arrays.dtypes import DTYPES
from opserve_core.arrays.specs import TensorSpec
from opserve_core.graph import Graph
from opserve_core.pieces.pieces import Arrays
from opserve_core.pieces.progress import ignore_progress
from opserve_core.wire.shared_files import offsets_of

from .._http.conversations import Blocking, Conversation
from .._http.processes import PerProcess
from .._http.service_address import Request
from .._requests import Requests, message_of, outputs_in, path_of, read_json
from ..errors import OpserveError, TooLargeError
from .regions import OwnedRegion, RegionPool

_REGION_LIMITS = ("max_shared_regions", "max_shared_bytes")


def _copy_in(arrays: Arrays, region: OwnedRegion, offsets: list[int]) -> dict[str, Any]:
    """Copy the arrays into a region, and return their headers. An array with no gaps keeps its layout."""
    tensors = {}
    for (name, array), offset in zip(arrays.items(), offsets, strict=False):
        header, flat = wire.described(array, always_strides=False)
        np.ndarray(flat.shape, flat.dtype, region.mapping, offset)[...] = flat
        tensors[name] = header | {"data": {"region": region.name, "offset": offset, "nbytes": flat.nbytes}}
    return tensors


def _result(tensor: Mapping[str, Any], memory: Any) -> Any:
    dtype, strides = DTYPES[tensor["dtype"]], tensor.get("strides")
    byte_strides = strides and [stride * dtype.itemsize for stride in strides]
    return np.ndarray(tensor["shape"], dtype, memory, tensor["data"]["offset"], byte_strides)


class SharedMemory:
    """This sends one client's calls with their tensors in regions, which it registers with the service."""

    def __init__(self, requests: Requests) -> None:
        self._requests, self._pools = requests, PerProcess(RegionPool(), RegionPool)

    def close(self) -> None:
        self._pools.get().clear()

    def request(self, graph: Graph, arrays: Arrays, outputs: Mapping[str, TensorSpec]) -> Request:
        """Return the request that runs a graph. Its result is the `outputs` by name."""

        def converse(request: Request) -> Conversation:
            try:
                return (yield from self._call(request, graph, arrays, outputs))
            except OpserveError as error:
                lacks_room = isinstance(error, TooLargeError) and error.limit in _REGION_LIMITS
                if not lacks_room and error.code not in ("no_such_region", "out_of_memory"):
                    raise
            self._pools.get().clear()  # The service has restarted, or our idle regions are in the way.
            return (yield from self._call(request, graph, arrays, outputs))

        return Request(path_of(graph), read=bytes, conversation=converse)

    def _region(self, nbytes: int) -> Conversation:
        if region := self._pools.get().take(nbytes):
            return region
        region = yield Blocking(functools.partial(OwnedRegion, nbytes))
        body = wire.encode({"key": region.name, "byte_size": region.nbytes}, wire.JSON)
        path = f"/v2/systemsharedmemory/region/{region.name}/register"
        with region.named():
            yield Request(path, read_json, body, wire.JSON, progress=ignore_progress)
        return region

    def _call(self, request: Request, graph: Graph, arrays: Arrays, outputs: Mapping[str, TensorSpec]) -> Conversation:
        pool, offsets = self._pools.get(), offsets_of(array.nbytes for array in arrays.values())
        result_bytes = offsets_of(spec.nbytes for spec in outputs.values())[-1]
        for_inputs = yield from self._region(offsets[-1])
        for_results = yield from self._region(result_bytes)
        tensors = yield Blocking(functools.partial(_copy_in, arrays, for_inputs, offsets))
        message = message_of(graph, tensors) | {"results_in": {"region": for_results.name, "nbytes": result_bytes}}
        call = self._requests.post(request.path, message, functools.partial(outputs_in, graph))
        reply = yield call._replace(progress=request.progress)
        pool.put_back(for_inputs)
        memory = pool.lend(for_results, result_bytes)
        return {name: _result(reply[name], memory) for name in outputs}
