"""This times the CPU kernels, through the public functions, beside PyTorch, ONNX Runtime and a memory copy.

python -m benchmarks.cpu [--only TEXT] [SECTION ...]
"""

import argparse
import functools
import json
import os
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx.helper
import onnx.numpy_helper
import onnxruntime
import torch
import torch.nn.functional as F

import opserve_kernels as ok
from benchmarks.layers import AVERAGES, LAYERS, ONE_INPUT, Layer
from harness.timing import (
    in_repeats,
    interleaved,
    print_header,
    print_peers_not_held,
    processor,
    summary,
    table_row,
    wall_seconds,
)

SECTIONS = ["row-major", "averages", "one-input", "channels-last", "other", "backward"]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# Idle peers spin for a while before they sleep, and would take a core from whichever call is timed next.
SETTLE_SECONDS = 0.02


def as_numpy(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def check(ours: Sequence[Any], theirs: Sequence[torch.Tensor], sums: bool) -> None:
    for got, want in zip(ours, theirs, strict=True):
        wide = want.double().numpy()
        allowed = TOLERANCE[want.dtype] * max(1, np.abs(wide).max()) if sums else 0
        np.testing.assert_allclose(got.astype(np.float64), wide, rtol=0, atol=allowed)


def onnx_runtime(layer: Layer, arrays: Sequence[Any], threads: int) -> Callable[[], Any]:
    rank, make = layer.rank, onnx.helper
    window = {
        "kernel_shape": [layer.kernel] * rank,
        "strides": [layer.stride] * rank,
        "pads": [layer.padding] * 2 * rank,
        "dilations": [layer.dilation] * rank,
    }
    results = ["output", "indices"] if layer.operator == "pool+indices" else ["output"]
    constants = list(map(onnx.numpy_helper.from_array, arrays[1:], ["weight", "bias"]))
    if layer.operator == "conv":
        node = make.make_node("Conv", ["input", "weight", "bias"], results, group=layer.shape[1], **window)
    elif layer.is_adaptive:
        node = make.make_node("GlobalAveragePool" if layer.is_sum else "GlobalMaxPool", ["input"], results)
    elif layer.operator == "average":
        node = make.make_node("AveragePool", ["input"], results, count_include_pad=1, **window)
    else:
        node = make.make_node("MaxPool", ["input"], results, **window)
    source = make.make_tensor_value_info("input", onnx.TensorProto.FLOAT, layer.shape)
    graph = make.make_graph([node], "layer", [source], list(map(make.make_empty_tensor_value_info, results)), constants)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 21)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return functools.partial(session.run, results, {"input": arrays[0]})


def memory_copy(moved_bytes: int) -> Callable[[], None]:
    """Copy on one thread, reading half of the bytes and writing the other half, between buffers that already exist."""
    source, target = np.ones((2, moved_bytes // 2), np.uint8)
    return lambda: np.copyto(target, source)


def race(calls: dict[str, Callable[[], Any]], threads: int) -> dict[str, float]:
    repeated = in_repeats(min(wall_seconds(calls["ours"]) for _ in range(3)))

    def settled(call: Callable[[], object]) -> float:
        time.sleep(SETTLE_SECONDS)
        call()  # wakes the call's own threads
        return repeated(call)

    return interleaved(calls, 9, settled if threads > 1 else repeated)


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
    ok.set_num_threads(count)


def forward(layer: Layer, dtype: str, channels_last: bool, threads: int, all_peers: bool) -> dict[str, float]:
    """Return the seconds for each rival, and the bytes that the operator must move."""
    use_threads(threads)
    tensors = layer.torch_inputs(dtype, channels_last)
    arrays = list(map(as_numpy, tensors))
    calls = {"ours": layer.bound(ok, *arrays), "PyTorch": layer.bound(F, *tensors)}
    results = layer.call(ok, *arrays)
    check(results, layer.call(F, *(tensor.contiguous() for tensor in tensors)), sums=layer.is_sum)
    moved = sum(array.nbytes for array in (*arrays, *results))
    if all_peers and not (layer.is_adaptive and layer.kernel > 1):  # which ONNX lacks
        calls |= {"ONNX Runtime": onnx_runtime(layer, arrays, threads), "copy": memory_copy(moved)}
        check(calls["ONNX Runtime"]()[:1], layer.call(F, *tensors)[:1], sums=layer.is_sum)
    del results
    return race(calls, threads) | {"bytes": moved}


def call_overhead() -> None:
    """Time a call so small that its kernel takes well under a microsecond."""
    tiny = [Layer("", "pool", (1, 2, 4, 4), 3, 2, 1), Layer("", "conv", (1, 2, 4, 4), 3, 1, 1)]
    for layer in tiny:
        call = layer.bound(ok, *map(as_numpy, layer.torch_inputs("float32")))
        print(f"A tiny {layer.operator}: {min(timeit.repeat(call, number=1000, repeat=30)) * 1e3:.1f} microseconds")


def row_major(layers: Sequence[Layer]) -> dict[str, Any]:
    columns = ["layer", "GB/s", "of a copy", "x PyTorch", "x ONNX Runtime", "x the faster, 2 threads"]
    print_header("Row-major float32", columns)
    rows = {}
    for layer in layers:
        if layer.operator != "unpool":
            one, two = (forward(layer, "float32", False, threads, all_peers=True) for threads in (1, 2))
            row = {name: one[name] / one["ours"] for name in ("copy", "PyTorch", "ONNX Runtime")}
            row["two"] = min(two["PyTorch"], two["ONNX Runtime"]) / two["ours"]
            rows[layer] = row
            ratios = (f"{row[name]:.1f}" for name in ("PyTorch", "ONNX Runtime", "two"))
            rate = f"{one['bytes'] / one['ours'] / 1e9:.1f}"
            print(table_row([layer.label, rate, f"{row['copy']:.0%}", *ratios]), flush=True)
    if rows:
        print("\nThe faster peer, 1 thread:", summary([min(r["PyTorch"], r["ONNX Runtime"]) for r in rows.values()]))
        print("The faster peer, 2 threads:", summary([row["two"] for row in rows.values()]))
    if small := [row["copy"] for layer, row in rows.items() if layer.is_small_window]:
        print("A copy, k2 and k3 on planes of 28 x 28 and up:", summary(small))
    return {layer.label: row for layer, row in rows.items()}


def gain_from_two_threads(layer: Layer) -> float:
    call = layer.bound(ok, *map(as_numpy, layer.torch_inputs("float32")))

    def on(threads: int) -> None:
        ok.set_num_threads(threads)
        timeit.timeit(call, number=10)

    seconds = interleaved({"one": lambda: on(1), "two": lambda: on(2)})
    return seconds["one"] / seconds["two"]


def beside_both(title: str, layers: Sequence[Layer]) -> None:
    print_header(title, ["layer", "microseconds", "x PyTorch", "x ONNX Runtime", "x 1 thread, on 2"])
    ratios = []
    for layer in layers:
        one = forward(layer, "float32", False, threads=1, all_peers=True)
        peers = {name: one[name] / one["ours"] for name in ("PyTorch", "ONNX Runtime") if name in one}
        ratios.append(min(peers.values()))
        cells = [f"{peers[name]:.2f}" if name in peers else "" for name in ("PyTorch", "ONNX Runtime")]
        print(
            table_row([layer.label, f"{1e6 * one['ours']:.0f}", *cells, f"{gain_from_two_threads(layer):.2f}"]),
            flush=True,
        )
    if ratios:
        print("\nThe faster peer, 1 thread:", summary(ratios))


def beside_pytorch(title: str, layers: Sequence[Layer], columns: dict[str, Callable[[Layer], float | None]]) -> None:
    print_header(title, ["layer", *columns])
    ratios: dict[str, list[float]] = {name: [] for name in columns}
    for layer in layers:
        row = {name: measure(layer) for name, measure in columns.items()}
        print(
            table_row([layer.label, *("" if ratio is None else f"{ratio:.1f}" for ratio in row.values())]), flush=True
        )
        for name, ratio in row.items():
            ratios[name] += [] if ratio is None else [ratio]
    print("", *(f"{name}: {summary(found)}" for name, found in ratios.items() if found), sep="\n")


def other_forms(layers: Sequence[Layer], threads: int) -> None:
    def column(dtype: str, channels_last: bool) -> Callable[[Layer], float | None]:
        def measure(layer: Layer) -> float | None:
            in_first_table = dtype == "float32" and not channels_last and layer.operator != "unpool"
            pytorch_lacks = (channels_last and layer.rank == 1) or (
                dtype == "uint8" and layer.operator in ("conv", "unpool")
            )
            if in_first_table or pytorch_lacks:
                return None
            seconds = forward(layer, dtype, channels_last, threads, all_peers=False)
            return seconds["PyTorch"] / seconds["ours"]

        return measure

    columns = {dtype: column(dtype, False) for dtype in ("float32", "float16", "bfloat16", "uint8")}
    columns |= {f"channels-last {dtype}": column(dtype, True) for dtype in ("float32", "float16")}
    beside_pytorch(f"Other layouts and types, x PyTorch, threads: {threads}", layers, columns)


def channels_last_convolution(layers: Sequence[Layer]) -> None:
    def ratio(threads: int, layer: Layer) -> float:
        seconds = forward(layer, "float32", True, threads, all_peers=False)
        return seconds["PyTorch"] / seconds["ours"]

    convolutions = [layer for layer in layers if layer.operator == "conv" and layer.rank > 1]
    columns = {"1 thread": functools.partial(ratio, 1), "2 threads": functools.partial(ratio, 2)}
    beside_pytorch("Channels-last float32 convolution, x PyTorch", convolutions, columns)


def backward_ratio(layer: Layer, channels_last: bool, threads: int) -> float | None:
    if layer.operator == "pool" or (channels_last and layer.rank == 1):
        return None
    use_threads(threads)
    tensors = layer.torch_inputs("float32", channels_last)
    leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
    output, *indices = layer.call(F, *tensors)
    gradient = torch.randn_like(output)
    window = (layer.stride, layer.padding, layer.dilation)
    name, others, arguments = {
        "pool+indices": ("max_pool", indices, (layer.shape, layer.kernel, *window)),
        "unpool": ("max_unpool", tensors[1:], ()),
        "conv": ("depthwise_conv", tensors[:2], window),
    }[layer.operator]
    ours, arrays = getattr(ok, f"{name}{layer.rank}d_backward"), list(map(as_numpy, (gradient, *others)))
    calls = {
        "ours": lambda: ours(*arrays, *arguments),
        "PyTorch": lambda: torch.autograd.grad(output, leaves, gradient, retain_graph=True),
    }
    results = calls["ours"]()
    check(results if layer.operator == "conv" else [results], calls["PyTorch"](), sums=True)
    seconds = race(calls, threads)
    return seconds["PyTorch"] / seconds["ours"]


def backward(layers: Sequence[Layer], threads: int) -> None:
    columns = {
        "row-major": lambda layer: backward_ratio(layer, False, threads),
        "channels-last": lambda layer: backward_ratio(layer, True, threads),
    }
    with_indices = [layer for layer in layers if layer.operator != "pool"]
    beside_pytorch(f"Backward, float32, x PyTorch, threads: {threads}", with_indices, columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--only", default="", help="layers whose label holds this text")
    parser.add_argument("--threads", type=int, default=1, help="for the other and backward sections")
    parser.add_argument("--json", type=Path, help="save the row-major ratios, for benchmarks.chart")
    options = parser.parse_args()
    layers, averages, one_input = (
        [layer for layer in listed if options.only in layer.label] for listed in (LAYERS, AVERAGES, ONE_INPUT)
    )
    sections = options.sections or SECTIONS
    print(f"{processor()}, {os.cpu_count()} cores; PyTorch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}")
    print(f"PyTorch's own kernels use {torch.backends.cpu.get_cpu_capability()}")
    print_peers_not_held("ONNX Runtime")
    if "row-major" in sections:
        rows = row_major(layers)
        if options.json:
            options.json.write_text(json.dumps(rows))
    if "averages" in sections:
        beside_both("Average and adaptive pooling, row-major float32", averages)
    if "one-input" in sections:
        call_overhead()
        beside_both("One input at a time, row-major float32", one_input)
    if "channels-last" in sections:
        channels_last_convolution(layers)
    if "other" in sections:
        other_forms(layers, options.threads)
    if "backward" in sections:
        backward(layers, options.threads)


if __name__ == "__main__":
    main()
