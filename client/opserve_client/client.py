"""This module has the two clients. They differ only in how a request is sent, and so in what a call's type is."""

import os
import pickle
import sys
import uuid
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar, cast

from opserve_core.arrays.specs import Layout
from opserve_core.arrays.targets import Target, targets_of_call
from opserve_core.devices import Device
from opserve_core.errors import error_context
from opserve_core.graph import Graph
from opserve_core.operators import Call, Operator, Operators
from opserve_core.operators.functions import One, Three, Two
from opserve_core.pieces.progress import Progress

from ._arguments import plain_graph, refuse_targets
from ._arrays import Array
from ._executor import Service
from ._http.headers import checked_headers, has_authorization
from ._http.service_address import ServiceAddress, service_url
from ._http.sessions import AsyncSession, AsyncTransport, Session, Transport
from ._requests import Encoding, Requests, TensorInfo, get
from .errors import as_sdk_errors, invalid
from .pipeline import Pipeline

DEFAULT_URL = "http://127.0.0.1:8000"

_Result = TypeVar("_Result")
_Later: TypeAlias = Coroutine[Any, Any, _Result]
_Transport = TypeVar("_Transport")
_Map = TypeVar("_Map")
_Several = TypeVar("_Several")
_TwoInfos: TypeAlias = tuple[TensorInfo, TensorInfo]
_ThreeInfos: TypeAlias = tuple[TensorInfo, TensorInfo, TensorInfo]


class Settings(NamedTuple):
    """These are the options of a client that are pickled with it."""

    url: str
    device: Device
    encoding: Encoding
    timeout: float | None
    retries: int
    shared_memory: bool


def _unpickled(kind: Callable[..., Any], settings: dict[str, Any]) -> Any:
    """Make a client again. It takes the environment's key, unless `OPSERVE_URL` says that the key is another's."""
    own_url = os.environ.get("OPSERVE_URL", "").strip()
    is_foreign = own_url and service_url(own_url) != service_url(settings["url"])
    return kind(**settings, api_key="" if is_foreign else None)


class _BaseClient(Operators[One, Two, Three], Generic[One, Two, Three, _Several, _Map, _Transport]):
    _session_type: ClassVar[type[Session | AsyncSession]]
    shape: Any

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        device: Device = None,
        encoding: Encoding = "msgpack",
        timeout: float | None = 120.0,
        retries: int = 5,
        progress: Progress | None = None,
        transport: _Transport | None = None,
        shared_memory: bool = False,
    ) -> None:
        """Make a client. It connects at its first call.

        Args:
            url: Where the service is. By default `OPSERVE_URL`, else `http://127.0.0.1:8000`.
            api_key: Sent as a bearer token. By default `OPSERVE_API_KEY`.
            headers: Sent with every request, such as a gateway's token. They are never pickled.
            device: Runs the calls that name none. By default the service chooses.
            encoding: "json" sends tensors as base64, for proxies that pass nothing else.
            timeout: The longest silence, in seconds, while sending or waiting for the reply.
            retries: How many more tries a call gets after a 429, 502, 503 or 504, a proxy's 500, or a lost connection.
            progress: Called with "sent" or "received", the bytes so far, and their total if it is known.
            transport: An httpx transport to use in place of the default one. Closing the client closes it.
            shared_memory: Pass tensors in shared memory, to a service on this machine that allows it. Needs Linux.
        """
        url = (url or os.environ.get("OPSERVE_URL", "")).strip() or DEFAULT_URL
        headers = checked_headers(headers)
        if api_key is None and not has_authorization(headers):
            # The service reads this variable too, as a list of keys.
            api_key = os.environ.get("OPSERVE_API_KEY", "").split(",")[0]
        address = ServiceAddress(url, (api_key or "").strip(), headers, timeout, retries, progress)
        self.url = address.url
        requests, regions = Requests(encoding, device), None
        if shared_memory:
            if sys.platform != "linux":
                raise invalid("shared_memory needs Linux", "shared_memory")
            from ._shared_memory.calls import SharedMemory

            regions = SharedMemory(requests)
        session: Any = self._session_type(address, cast(Any, transport))
        self._session = session
        self._settings = Settings(self.url, device, encoding, timeout, retries, shared_memory)
        self._has_own_transport = transport is not None
        self._token = uuid.uuid4().hex  # It tells this client from others with the same settings.
        self._service = service = Service(requests, regions, progress)

        def run_graph(graph: Graph, arrays: Mapping[str, Any], targets: Mapping[str, Target]) -> Any:
            return session.converse(service.run(graph, arrays, targets))

        def run_call(operator: Operator, call: Call) -> Any:
            graph, targets = Graph.of_call(operator, call), {}
            if call.out is not None or call.indices_target() is not None:
                with as_sdk_errors(), error_context(operator.name):
                    targets = targets_of_call(graph.outputs, call.out, call.indices_target())
            return run_graph(graph, call.tensors(), targets)

        def ask_shapes(operator: Operator, call: Call) -> Any:
            refuse_targets(operator, call, "a question about shapes")
            return session.send(requests.shapes(plain_graph(Graph.of_call(operator, call)), call.tensors()))

        self._run_graph = run_graph
        super().__init__(run_call)
        self.shape = Operators(ask_shapes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the client without its key, its headers and `progress`."""
        if self._has_own_transport:
            raise pickle.PicklingError(f"{self!r} has a transport of its own, which cannot be pickled")
        return _unpickled, (type(self), self._settings._asdict())

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def pipeline(
        self, *, device: Device = None, output_layout: Layout | None = None, data_format: str | None = None
    ) -> Pipeline[One, _Several]:
        """Start a chain of operators that will run as one request."""
        return Pipeline(self._run_graph, device, output_layout, data_format)

    def devices(self) -> _Map:
        """Return the service's `/devices` document."""
        devices: _Map = self._session.send(get("/devices"))
        return devices

    def health(self) -> _Map:
        """Return the service's `/health` document. It raises at once, with no retry, if the service is not ready."""
        health: _Map = self._session.send(get("/health", retry=False))
        return health


class Client(
    _BaseClient[Array, tuple[Array, Array], tuple[Array, Array, Array], tuple[Array, ...], dict[str, Any], Transport]
):
    """A client runs operators on an opserve service. Threads may share one.

    `shape` has the same operators, which answer with their outputs' shapes and send no data.
    """

    _session_type = Session
    shape: Operators[TensorInfo, _TwoInfos, _ThreeInfos]

    def close(self) -> None:
        self._service.close()
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(
    _BaseClient[
        _Later[Array],
        _Later[tuple[Array, Array]],
        _Later[tuple[Array, Array, Array]],
        _Later[tuple[Array, ...]],
        _Later[dict[str, Any]],
        AsyncTransport,
    ]
):
    """This is `Client` for asyncio: every call is awaited. Leave its arrays unchanged until it has finished."""

    _session_type = AsyncSession
    shape: Operators[_Later[TensorInfo], _Later[_TwoInfos], _Later[_ThreeInfos]]

    async def aclose(self) -> None:
        self._service.close()
        await self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
