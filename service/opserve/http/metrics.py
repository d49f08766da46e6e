"""This module keeps the Prometheus metrics. Every label is from a fixed set of routes, statuses, stages or devices.

A request only notes its numbers, on the event loop. They are sorted into buckets in batches, and turned into the
library's types when somebody asks.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from opserve_core.version import VERSION

from ..engine.engine import Engine
from .exchange import STAGES, Exchange

BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)
BATCH_REQUESTS = 512


class _Histogram:
    def __init__(self) -> None:
        self.counts, self.total = np.zeros(len(BUCKETS) + 1, np.int64), 0.0

    def observe(self, seconds: ArrayLike) -> None:
        self.counts += np.bincount(np.searchsorted(BUCKETS, seconds), minlength=len(self.counts))
        self.total += float(np.sum(seconds))


def _histograms(name: str, about: str, label: str, series: Mapping[str, _Histogram]) -> Metric:
    family = HistogramMetricFamily(f"opserve_{name}", about, labels=[label])
    for value, histogram in series.items():
        buckets = zip([*map(str, BUCKETS), "+Inf"], histogram.counts.cumsum().tolist(), strict=True)
        family.add_metric([value], list(buckets), histogram.total)
    return family


def _numbers(name: str, about: str, labels: list[str], rows: Iterable[tuple[object, ...]]) -> Metric:
    """Return a counter or a gauge. Each row has the values of its labels, and then its number."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"opserve_{name}", about, labels=labels)
    for *values, number in rows:
        family.add_metric([str(value) for value in values], float(str(number)))
    return family


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._requests: collections.Counter[tuple[str, int]] = collections.Counter()
        self._durations: dict[str, _Histogram] = collections.defaultdict(_Histogram)
        self._stages: dict[str, _Histogram] = collections.defaultdict(_Histogram)
        # This holds each request's seconds, by route and status.
        self._batch: dict[tuple[str, int], list[float]] = collections.defaultdict(list)
        self._batch_stages: list[float] = []  # This holds each stage's milliseconds, for one request after another.
        self._batch_requests = self._received = self._sent = 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def record(self, exchange: Exchange, route: str, seconds: float) -> None:
        self._batch[route, exchange.status].append(seconds)
        self._batch_stages += exchange.stage_milliseconds
        self._received += exchange.received_bytes
        self._sent += exchange.sent_bytes
        self._batch_requests += 1
        if self._batch_requests == BATCH_REQUESTS:
            self._count_batch()

    def _count_batch(self) -> None:
        for (route, status), seconds in self._batch.items():
            self._requests[route, status] += len(seconds)
            self._durations[route].observe(seconds)
        if self._batch_stages:
            for at, stage in enumerate(STAGES):
                self._stages[stage].observe(np.divide(self._batch_stages[at :: len(STAGES)], 1e3))
        self._batch.clear()
        self._batch_stages, self._batch_requests = [], 0

    def text(self) -> bytes:
        self._count_batch()
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        admission, devices = self._engine.admission, self._engine.devices
        yield _numbers("build_info", "Always 1. The label says what is running.", ["version"], [(VERSION, 1)])
        requests = [(*labels, count) for labels, count in self._requests.items()]
        yield _numbers("requests_total", "Requests answered.", ["route", "status"], requests)
        yield _histograms("request_seconds", "From the headers to the reply's end.", "route", self._durations)
        yield _histograms("stage_seconds", "Time in each stage of a request that ran.", "stage", self._stages)
        yield _numbers("received_bytes_total", "Request bodies, as far as they were read.", [], [(self._received,)])
        yield _numbers("sent_bytes_total", "Reply bodies, but for refusals.", [], [(self._sent,)])
        held = [("small", admission.small.held_bytes), ("large", admission.large.held_bytes)]
        yield _numbers("inflight_bytes", "Bytes that admitted requests hold.", ["lane"], held)
        waiting = len(admission.small.waiting) + len(admission.large.waiting)
        yield _numbers("queue_length", "Requests waiting for admission.", [], [(waiting,)])
        compiles = [(self._engine.compiler.queue_length,)]
        yield _numbers("compile_queue_length", "Requests waiting for their turn with the compiler.", [], compiles)
        active = [(device.name, device.active_jobs) for device in devices.all]
        yield _numbers("device_requests", "Requests on a device's workers, or waiting for one.", ["device"], active)
        memory = [("cpu", self._engine.buffers.total_bytes)]
        memory += [(gpu.name, gpu.memory_used_bytes) for gpu in devices.gpus if not devices.lost.is_set()]
        yield _numbers("device_memory_bytes", "Memory held for tensors, reusable buffers too.", ["device"], memory)
        compiled = [(device.name, device.kernels_compiled) for device in devices.all]
        yield _numbers("kernel_compiles_total", "Kernels compiled.", ["device"], compiled)
