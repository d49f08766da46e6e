"""The one path that every request with tensors takes: admit, receive, plan, admit the results, run, reply."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from opserve_client import wire
from opserve_kernels import ArgumentError, DeviceLostError
from opserve_kernels.buffers import IDLE_SECONDS, BufferPool, host_buffers
from opserve_kernels.errors import shown

from .admission import SMALL_BODY_BYTES, TINY_BODY_BYTES, Admission, Ticket
from .bodies import read_body
from .devices import Device, Devices
from .errors import Disconnected, Refusal
from .exchange import Exchange, Reply
from .jobs import Job
from .limits import check_limits
from .planning import Planner
from .settings import Settings

Arrays: TypeAlias = dict[str, NDArray[Any]]

INLINE_WORK = 1 << 16  # a hop to a thread costs more than this much work does
INLINE_LIST_ITEMS = 1 << 12
LIGHT_WORK = 1 << 23
HOUSEKEEPING_SECONDS = 1

log = logging.getLogger(__name__)


class Call(NamedTuple):
    """What a face makes of a body."""

    job: Job
    tensors: Mapping[str, Any]  # holds the decoded map of each of the job's inputs
    reply: Callable[[Arrays, str], Reply]  # from the results and the device's name
    list_items: int = 0  # how many values the reply has in lists
    field: str | None = None  # the field that holds all the tensors, if one does


# A face: it decodes and plans. If it gives a reply, there is nothing to run.
Parse: TypeAlias = Callable[[memoryview], Call | Reply]


class Engine:
    devices: Devices  # once it has started

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.planner = Planner(settings)
        self.admission = Admission(settings)
        self.pools = BufferPool(settings.max_inflight_bytes), host_buffers  # the second has the kernels' temporaries
        self.started = self.draining = False
        self._limits = wire.Limits(settings.max_list_bytes, settings.max_list_items, settings.max_nesting)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.start()
        housekeeping = asyncio.create_task(self._keep_house())
        try:
            yield
        finally:
            self.draining = True
            housekeeping.cancel()
            self.devices.close()

    async def start(self) -> None:
        if not self.started:
            self.devices = await asyncio.to_thread(Devices, self.settings, self.pools[0])
            self.started = True

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(HOUSEKEEPING_SECONDS)
            try:
                await asyncio.to_thread(self._free_idle_buffers)
                await asyncio.to_thread(self.devices.check)
            except Exception:
                log.exception("housekeeping failed")

    def _free_idle_buffers(self, idle_seconds: float = IDLE_SECONDS) -> None:
        for pool in self.pools:
            pool.trim(idle_seconds)

    def decode(self, body: memoryview, media_type: str) -> dict[str, Any]:
        try:
            return wire.decode(body, media_type, self._limits)
        except wire.LimitError as error:
            raise Refusal("too_large", f"{error} ({self.settings.cite('max_' + error.limit)})") from None
        except wire.WireError as error:
            raise Refusal("malformed_body", str(error)) from None

    async def serve(self, exchange: Exchange, parse: Parse) -> None:
        with Ticket(self.admission) as ticket:
            try:
                reply = await self._answer(exchange, ticket, parse)
            except MemoryError:
                self._free_idle_buffers(idle_seconds=0)
                raise
            except DeviceLostError as error:
                self.devices.mark_lost(error)
                raise
            await exchange.respond(reply)

    async def _answer(self, exchange: Exchange, ticket: Ticket, parse: Parse) -> Reply:
        started = time.perf_counter()
        body = await read_body(exchange, ticket, self.devices)
        received = time.perf_counter()
        stages = {"receive": received - started - ticket.waited, "decode": 0.0, "queue": 0.0}

        def plan() -> Call | Reply:
            began = time.perf_counter()
            call = parse(body)
            stages["decode"] = time.perf_counter() - began
            return call

        cpu, small = self.devices.cpu, len(body) <= SMALL_BODY_BYTES
        tiny = len(body) <= TINY_BODY_BYTES
        call = plan() if tiny else await asyncio.wrap_future(cpu.lane(small).submit(plan))
        if isinstance(call, Reply):
            return call

        job, device = call.job, self.devices.choose(call.job)
        light = small and job.work <= LIGHT_WORK
        await ticket.add_results(*check_limits(job, device.backend, call.list_items, self.settings), light)
        exchange.device = device.name
        if device is cpu and tiny and job.work <= INLINE_WORK and call.list_items <= INLINE_LIST_ITEMS:
            reply = _run(call, device, stages)
        else:
            reply = await self._run_on_worker(exchange, call, device, light, stages)
        stages["queue"] = max(0.0, time.perf_counter() - started - sum(stages.values()))
        exchange.stages = stages
        return reply

    async def _run_on_worker(
        self, exchange: Exchange, call: Call, device: Device, light: bool, stages: dict[str, float]
    ) -> Reply:
        if device is not self.devices.cpu and self.devices.lost.is_set():
            raise DeviceLostError
        future = device.lane(light).submit(_run, call, device, stages)

        async def drop_on_hangup() -> None:
            # Only a job that has not begun can be dropped. One that has still uses what its ticket holds.
            while (await exchange.receive())["type"] != "http.disconnect":
                pass
            future.cancel()

        watcher = None if light else asyncio.create_task(drop_on_hangup())
        device.jobs, device.work = device.jobs + 1, device.work + call.job.work + 1
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if watcher and watcher.done():
                raise Disconnected from None
            raise
        finally:
            device.jobs, device.work = device.jobs - 1, device.work - call.job.work - 1
            if watcher:
                watcher.cancel()


def _arrays(call: Call) -> Arrays:
    arrays = {}
    for name, spec in call.job.inputs.items():
        tensor = call.tensors[name]
        # The plan's numbers, since the sender may have written 2.0 for 2.
        checked = {"shape": spec.shape, "strides": tensor.get("strides") and spec.strides, "data": tensor.get("data")}
        try:
            arrays[name] = wire.to_array(tensor | checked)
        except wire.WireError as error:
            subject = f"tensor {shown(name)}" if call.field else name
            raise ArgumentError(f"{subject}: {error}", call.field or name) from None
    return arrays


def _run(call: Call, device: Device, stages: dict[str, float]) -> Reply:
    began = time.perf_counter()
    inputs = _arrays(call)
    decoded = time.perf_counter()
    results = call.job.run(device.backend, inputs)
    computed = time.perf_counter()
    reply = call.reply(results, device.name)
    stages["decode"] += decoded - began
    stages["compute"], stages["encode"] = computed - decoded, time.perf_counter() - computed
    return reply
