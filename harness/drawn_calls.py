"""This module draws valid calls of every family, for the tests and benchmarks of how long kernels take to compile."""

import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opserve_core.errors import ArgumentError
from opserve_core.operators import OPERATORS
from opserve_core.operators.problem import Problem
from opserve_kernels import TensorSpec
from opserve_kernels.cpu.jit.compiler import CpuVariant, kernel_text

DTYPES = ("uint8", "uint8", "int8", "uint16", "int16", "int32", "int64", "bool")
DTYPES += ("float16", "bfloat16", "float32", "float32", "float64")
KERNELS = {
    1: (2, 3, 5, 9, 16, 31, 64, 101, 127, 1001),
    2: (1, 2, 3, 3, 4, 5, 6, 7, 8, 9, 11, 13, 31),
    3: (1, 2, 3, 4, 5, 7),
}
SIZES = {1: (3000, 200_000), 2: (28, 112, 512, 1500), 3: (24, 96)}
PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")


class DrawnCall(NamedTuple):
    description: str
    problem: Problem


def emitted_lines(variant: CpuVariant) -> int:
    """Return the size of a kernel's IR, without compiling it."""
    return kernel_text(variant).count("\n")


def _spec(shape: list[int], dtype: str, channels_last: bool) -> TensorSpec:
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    strides = [math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))]
    return TensorSpec(shape, dtype, strides)


def _draw(rng: random.Random) -> DrawnCall:
    """Return one call, or raise `ArgumentError` if the drawn arguments do not go together."""
    rank, dtype, channels_last = rng.choice([1, 2, 2, 2, 3]), rng.choice(DTYPES), rng.random() < 0.3
    shape = [rng.choice([1, 2]), rng.choice([1, 1, 3, 4, 7, 64]), *[rng.choice(SIZES[rank])] * rank]

    def per_axis(options: tuple[int, ...]) -> list[int]:
        return [rng.choice(options)] * rank if rng.random() < 0.7 else rng.choices(options, k=rank)

    def sometimes(**fields: Any) -> dict[str, Any]:
        return fields if rng.random() < 0.3 else {}

    kernel = per_axis(KERNELS[rank])
    stride = rng.choice([[1] * rank, kernel, per_axis((2, 2, 3, 4, 5, 7, 8, 13, 16, 17))])
    window = {"kernel_size": kernel, "stride": stride, "padding": rng.choice([0, [length // 2 for length in kernel]])}
    dilation, mode = sometimes(dilation=per_axis((2, 3, 7))), sometimes(padding_mode=rng.choice(PADDING_MODES))
    scattered = np.random.default_rng(rng.getrandbits(32)).random(kernel) < 0.6
    pooling = window | mode | sometimes(footprint=rng.choice(["disc", scattered])) | sometimes(nodata=0)
    indices, adaptive = sometimes(return_indices=True), {"output_size": per_axis((1, 2, 7, 20, 100))}
    filters = {"weight": TensorSpec([shape[1] * rng.choice([1, 1, 2]), 1, *kernel], dtype)}
    typed, holes = sometimes(output_dtype=rng.choice(DTYPES)), sometimes(nodata=0, holes=rng.choice(["fill", "keep"]))
    pattern, fields = rng.choice(
        [
            ("maxpool{}d", pooling | dilation | indices),
            ("maxpool{}d", window | dilation | indices),
            ("minpool{}d", pooling | dilation | indices),
            ("avgpool{}d", pooling | typed | holes),
            ("avgpool{}d", window),
            ("medianpool{}d", pooling | dilation),
            ("quantilepool{}d", pooling | dilation | {"q": 0.9}),
            ("modepool{}d", pooling | dilation),
            ("stdpool{}d", pooling | dilation | typed | holes),
            ("stdpool{}d", window),
            ("gaussian{}d", {"sigma": [length / 8 for length in kernel]} | mode | typed | holes),
            ("adaptive_maxpool{}d", adaptive | indices),
            ("adaptive_avgpool{}d", adaptive),
            ("depthwise_conv{}d", window | dilation | mode | filters),
            ("depthwise_conv{}d", window | dilation | mode | filters | typed | holes),
        ]
    )
    name, tensors = pattern.format(rank), {"input": _spec(shape, dtype, channels_last)}
    problem = OPERATORS[name].problem(**tensors, **fields)
    if rng.random() < 0.3 and f"{name}_backward" in OPERATORS:
        result = list(problem.outputs["output"].shape)
        gradient, picks = _spec(result, dtype, channels_last), _spec(result, "int64", channels_last)
        fields.pop("return_indices", None)
        if "conv" in name:
            name, tensors = f"{name}_backward", tensors | {"grad_output": gradient}
            fields = window | dilation | mode | filters
        elif "avg" in name:
            name, tensors = f"{name}_backward", {"grad_output": gradient}
            fields = {"input_shape": shape} | ({} if "adaptive" in name else window)
        else:
            name, tensors, fields = rng.choice(
                [
                    (f"maxpool{rank}d_backward", {"grad_output": gradient}, window | {"input_shape": shape}),
                    (f"maxunpool{rank}d", {"input": gradient}, {"output_size": shape[2:]}),
                    (f"maxunpool{rank}d_backward", {"grad_output": tensors["input"]}, {}),
                ]
            )
            tensors["indices"] = picks
        problem = OPERATORS[name].problem(**tensors, **fields)
    shown = {
        field: "scattered" if value is scattered else value for field, value in fields.items() if field != "weight"
    }
    return DrawnCall(f"{name} {dtype} {shape}{' channels last' * channels_last} {shown}", problem)


def drawn_calls(count: int, seed: int) -> Iterator[DrawnCall]:
    """Yield `count` valid calls. The same seed gives the same calls."""
    rng = random.Random(seed)
    while count:
        try:
            call = _draw(rng)
        except ArgumentError:
            continue
        count -= 1
        yield call
