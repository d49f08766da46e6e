"""This times the GPU kernels beside PyTorch, torch.compile and a copy, and then whole requests on each device.

python -m benchmarks.gpu [--only TEXT] [SECTION ...]
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import opserve_kernels as ok
from benchmarks.layers import LAYERS, Layer
from harness.server import running_server
from harness.timing import interleaved, print_header, processor, summary, table_row
from opserve_client import Client
from opserve_kernels.cuda.discovery import discover
from opserve_kernels.cuda.library import import_cupy

CALLS_PER_TIMING = 5  # queued back to back, so that Python's share hides behind the previous kernel
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2}
REQUESTS = [
    Layer("ResNet stem", "pool+indices", (1, 64, 112, 112), 3, 2, 1),
    Layer("MobileNet", "conv", (1, 144, 56, 56), 3, 1, 1),
    Layer("ConvNeXt", "conv", (1, 96, 56, 56), 7, 1, 3),
    Layer("RepLKNet", "conv", (1, 128, 56, 56), 31, 1, 15),
]
BATCHES = (1, 4, 16)


def device_seconds(call: Callable[[], object]) -> float:
    """CuPy and PyTorch both use the default stream, so one pair of events times either."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    for _ in range(CALLS_PER_TIMING):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / CALLS_PER_TIMING


def check(layer: Layer, results: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
    expected = layer.call(F, *(tensor.contiguous() for tensor in tensors))
    for got, want in zip(results, expected, strict=True):
        allowed = TOLERANCE[want.dtype] if layer.operator == "conv" else 0
        torch.testing.assert_close(torch.from_dlpack(got), want, rtol=allowed, atol=allowed)


def race(layer: Layer, dtype: str, channels_last: bool) -> tuple[dict[str, float], int]:
    """Return the seconds for each rival, and the bytes that the operator must move."""
    tensors = layer.torch_inputs(dtype, channels_last, "cuda")
    arrays = list(map(import_cupy().from_dlpack, tensors))
    results = layer.call(ok, *arrays)
    check(layer, results, tensors)
    moved = sum(array.nbytes for array in (*arrays, *results))
    source, target = torch.zeros((2, moved // 2048, 256), device="cuda")
    torch.compiler.reset()
    calls = {
        "ours": partial(layer.call, ok, *arrays),
        "PyTorch": partial(layer.call, F, *tensors),
        "torch.compile": partial(torch.compile(lambda *inputs: layer.call(F, *inputs), dynamic=False), *tensors),
        "copy": partial(target.copy_, source),
    }
    return interleaved(calls, 5, device_seconds), moved


def kernels(layers: Sequence[Layer]) -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32 for every rival
    speedups = []
    for dtype in ("float32", "float16"):
        print_header(f"GPU kernels, {dtype}", ["layer", "layout", "GB/s", "of a copy", "x PyTorch", "x torch.compile"])
        small_windows = []
        for layer in layers:
            for layout in ["row-major", "channels-last"][: min(layer.rank, 2)]:  # PyTorch has no 1d channels-last
                seconds, moved = race(layer, dtype, layout == "channels-last")
                copy, *peers = (seconds[name] / seconds["ours"] for name in ("copy", "PyTorch", "torch.compile"))
                rate = f"{moved / seconds['ours'] / 1e9:.0f}"
                print(table_row([layer.label, layout, rate, f"{copy:.0%}", *(f"{x:.2f}" for x in peers)]), flush=True)
                speedups.append(min(peers))
                small_windows += [copy] if layer.kernel <= 3 else []
                import_cupy().get_default_memory_pool().free_all_blocks()
                torch.cuda.empty_cache()
        if small_windows:
            typical = statistics.geometric_mean(small_windows)
            print(f"\nOf a copy, k2 and k3 windows: geometric mean {typical:.0%}, lowest {min(small_windows):.0%}")
    print("The faster peer:", summary(speedups))


def requests(layers: Sequence[Layer]) -> None:
    print_header("Whole requests, msgpack, float32", ["layer", "input MB", "CPU ms", "GPU ms", "the GPU's gain"])
    with running_server() as server, Client(server.url) as client:
        for layer in layers:
            tensors = layer.torch_inputs("float32")
            arrays = [tensor.numpy() for tensor in tensors]
            calls = {device: partial(layer.call, client, *arrays, device=device) for device in ("cpu", "cuda")}
            for call in calls.values():
                check(layer, call(), tensors)
            cpu, gpu = interleaved(calls).values()
            figures = [f"{arrays[0].nbytes / 1e6:.1f}", f"{cpu * 1e3:.1f}", f"{gpu * 1e3:.1f}", f"{cpu / gpu:.2f}x"]
            print(table_row([layer.label, *figures]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help="kernels, requests (default: both)")
    parser.add_argument("--only", default="", help="layers whose label holds this text")
    parser.add_argument("--elements", type=int, default=1 << 27, help="of a kernel's input; keep it far above the L2")
    options = parser.parse_args()
    sections = options.sections or ["kernels", "requests"]
    if unknown := set(sections) - {"kernels", "requests"}:
        parser.error(f"there is no section {', '.join(unknown)}")
    layers = [layer.with_elements(options.elements) for layer in LAYERS if options.only in layer.label]
    if not layers:
        parser.error(f"no layer's label holds {options.only!r}")
    found = discover()
    if not found.gpus:
        sys.exit(f"This benchmark needs a GPU. {'; '.join(found.problems)}")
    print(f"{found.gpus[0].name}, {processor()}; PyTorch {torch.__version__}, CuPy {import_cupy().__version__}")
    if "kernels" in sections:
        if not torch.cuda.is_available():
            sys.exit(f"The kernels section needs a CUDA build of PyTorch, not {torch.__version__}")
        kernels(layers)
    if "requests" in sections:
        chosen = [layer for layer in REQUESTS if options.only in layer.label]
        requests([replace(layer, shape=(batch, *layer.shape[1:])) for layer in chosen for batch in BATCHES])


if __name__ == "__main__":
    main()
