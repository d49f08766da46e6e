"""This harness draws valid requests that are cheap to send and expensive to run, such as broadcast tensors.

python -m harness.expensive_requests [--requests 400] [--seed 0]

It starts its own server with default settings. A client waits briefly for each reply, then hangs up. It fails on a
500, on a probe or a small request that takes over 0.1 s, and on work that goes on for a second after the hang-up.
"""

import argparse
import collections
import math
import random
import sys
from typing import Any, NamedTuple

from harness import calls
from harness.probe import probing, seconds_until_idle
from harness.server import Server, running_server
from harness.stalls import MOST_PROBE_SECONDS, MOST_STOP_SECONDS, repeated

PATIENCE_SECONDS = 0.4
DTYPES = ("float32", "float32", "float16", "float64")
LABEL_DTYPES = ("int8", "int16", "int64")


class Generator(random.Random):
    def __init__(self, seed: int, most_bits: int) -> None:
        super().__init__(seed)
        self._most_bits = most_bits

    def _lengths(self, count: int, bits: float) -> list[int]:
        """Return lengths whose product is about 2^bits, and is often all in one of them."""
        shares = [self.random() ** 6 for _ in range(count)]
        return [round(2 ** (bits * share / sum(shares))) for share in shares]

    def _up_to(self, most: int) -> int:
        return self.choice([1, min(2, most), most, round(most ** self.random())])

    def _tensor(self, shape: list[int], dtype: str) -> dict[str, Any]:
        if dtype.startswith("int"):
            return repeated(shape, 0, dtype)
        tensor = repeated(shape, self.choice([1, 1, math.nan, math.inf]), dtype)
        # With real data along one short axis, other kernels take it.
        if (axis := self.choice([1, -1])) < len(shape) and shape[axis] <= 4096 and self.random() < 0.6:
            tensor["strides"][axis], tensor["data"] = 1, tensor["data"] * shape[axis]
        return tensor

    def _call(self) -> tuple[str, dict[str, list[int]], dict[str, Any]]:
        """Return an operator, its tensors' shapes and its other fields."""
        rank = self.randint(1, 3)
        shape = batch, channels, *sizes = self._lengths(rank + 2, self.uniform(8, self._most_bits))
        kernel = [self._up_to(size) for size in sizes]
        stride = [self._up_to(size) for size in sizes]
        padding = [self.choice([0, k // 2]) for k in kernel]
        outs = [(size + 2 * p - k) // s + 1 for size, k, s, p in zip(sizes, kernel, stride, padding, strict=True)]
        window = {"kernel_size": kernel, "stride": stride, "padding": padding}
        pooled, filters = [batch, channels, *outs], channels * self.choice([1, 1, 3, 64])
        convolution = {"input": shape, "weight": [filters, 1, *kernel]}
        picks = {"return_indices": self.random() < 0.5}
        counts = {"count_include_pad": self.random() < 0.5}
        dilated = {"dilation": [self._up_to(max(1, size // k)) for size, k in zip(sizes, kernel, strict=True)]}
        adaptive = {"output_size": [self._up_to(2 * size) for size in sizes]}
        adapted = {"grad_output": [batch, channels, *adaptive["output_size"]]}
        mode = {"padding_mode": self.choice(["zeros", "zeros", "reflect", "replicate", "circular", "symmetric"])}
        extras = [
            {"footprint": "disc", "kernel_size": [k | 1 for k in kernel], "padding": "same"},
            {"nodata": 1, "min_count": self._up_to(math.prod(kernel))},
            mode | {"padding": [self._up_to(4 * size) for size in sizes]},
        ]
        general = window | {name: value for extra in extras if self.random() < 0.5 for name, value in extra.items()}
        return self.choice(
            [
                (f"maxpool{rank}d", {"input": shape}, window | picks),
                (f"minpool{rank}d", {"input": shape}, window | picks | dilated),
                (f"avgpool{rank}d", {"input": shape}, window | counts),
                (f"{self.choice(['max', 'min', 'avg'])}pool{rank}d", {"input": shape}, general),
                (f"medianpool{rank}d", {"input": shape}, general),
                (f"quantilepool{rank}d", {"input": shape}, general | {"q": 0.9}),
                (f"modepool{rank}d", {"input": shape}, general),
                (f"adaptive_maxpool{rank}d", {"input": shape}, adaptive | picks),
                (f"adaptive_avgpool{rank}d", {"input": shape}, adaptive),
                (f"avgpool{rank}d_backward", {"grad_output": pooled}, window | counts | {"input_shape": shape}),
                (f"adaptive_avgpool{rank}d_backward", adapted, {"input_shape": shape}),
                (f"maxunpool{rank}d", {"input": pooled, "indices": pooled}, {"output_size": sizes}),
                (f"depthwise_conv{rank}d", convolution, window | mode),
                (
                    f"maxpool{rank}d_backward",
                    {"grad_output": pooled, "indices": pooled},
                    window | {"input_shape": shape},
                ),
                (f"maxunpool{rank}d_backward", {"grad_output": shape, "indices": pooled}, {}),
                (
                    f"depthwise_conv{rank}d_backward",
                    convolution | {"grad_output": [batch, filters, *outs]},
                    window | mode,
                ),
            ]
        )

    def request(self) -> tuple[str, dict[str, Any]]:
        operator, shapes, fields = self._call()
        dtype = self.choice(LABEL_DTYPES if operator.startswith("mode") else DTYPES)
        tensors = {name: self._tensor(shape, "int32" if name == "indices" else dtype) for name, shape in shapes.items()}
        layout = {"output_layout": self.choice(["row_major", "channels_last"])}
        if self.random() < 0.7:
            return f"/{operator}", tensors | fields | layout
        steps = [{"op": operator, **{name: name for name in tensors}, **fields}] * self.choice([2, 8, 64])
        result = "grad_input" if "grad_output" in tensors else "output"
        return "/pipeline", calls.pipeline(tensors, steps, result) | layout


class Trial(NamedTuple):
    outcome: str  # It is the status, or "hung up".
    probe_seconds: float
    stop_seconds: float
    description: str


def _try(server: Server, route: str, request: dict[str, Any]) -> Trial:
    with probing(server.url) as waits, calls.connection(server.url, calls.raw_request(route, request)) as peer:
        peer.settimeout(PATIENCE_SECONDS)
        try:
            outcome = peer.recv(12)[-3:].decode()
        except TimeoutError:
            outcome = "hung up"
    stop_seconds = seconds_until_idle(server) if outcome == "hung up" else 0
    fields = request | request.get("tensors", {}) | request.get("steps", [{}])[0]
    tensors = request.get("tensors", request)
    shown = {
        name: [tensors[name][key] for key in ("dtype", "shape", "strides")]
        if isinstance(tensors.get(name), dict)
        else value
        for name, value in fields.items()
        if name not in ("tensors", "steps")
    }
    return Trial(outcome, waits.worst, stop_seconds, f"{route} x{len(request.get('steps', [0]))} {shown}")


def fuzz(server: Server, requests: int, seed: int, most_bits: int = 28) -> list[Trial]:
    generator = Generator(seed, most_bits)
    return [_try(server, *generator.request()) for _ in range(requests)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with running_server() as server:
        trials = fuzz(server, options.requests, options.seed)
    failures = [
        trial
        for trial in trials
        if trial.outcome.startswith("5")
        or trial.probe_seconds > MOST_PROBE_SECONDS
        or trial.stop_seconds > MOST_STOP_SECONDS
    ]
    print(*failures, f"replies: {dict(collections.Counter(trial.outcome for trial in trials))}", sep="\n")
    print(f"worst probe or small request: {max(trial.probe_seconds for trial in trials):.3f} s")
    print(f"worst time to stop after a hang-up: {max(trial.stop_seconds for trial in trials):.1f} s")
    sys.exit(bool(failures))
