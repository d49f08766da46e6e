"""This benchmark checks the CPU's chooser, by timing every algorithm that applies to drawn calls, on one thread.

python -m benchmarks.chooser [--count N] [--seed S]
"""

import argparse
import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import opserve_kernels as ok
from harness.timing import interleaved, print_header, processor, table_row
from opserve_core.operators import OPERATORS
from opserve_core.operators.problem import Problem
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.cpu.choose import offers
from opserve_kernels.runtime.kernel_cache import LEAST_TAPS_TO_SPECIALISE

HOPELESS = 20  # an algorithm whose cost is this many times the least is not timed
backend_taking = functools.cache(lambda algorithm: CpuBackend(algorithm=algorithm))


class Drawn(NamedTuple):
    problem: Problem
    inputs: list[Any]
    label: str


def noise(rng: np.random.Generator, shape: list[int], dtype: str) -> Any:
    return (rng.random(shape, np.float32) * 250).astype(dtype)


def drawn_input(rng: np.random.Generator) -> tuple[list[int], str]:
    """Draw a shape and its format. Half are pictures, volumes and signals, and half are a network's layers."""

    def between(least: int, most: int) -> int:
        return round(math.exp(rng.uniform(math.log(least), math.log(most))))

    side = between(7, 120)
    channels = 8 * between(2, max(2, 250_000 // side**2))
    return [
        ([between(200, 1500), between(200, 2500)], "HW"),
        ([between(200, 1500), between(200, 2500)], "HW"),
        ([between(200, 900), between(200, 1200), int(rng.integers(3, 5))], "HWC"),
        ([between(20, 100), between(40, 200), between(40, 200)], "DHW"),
        ([between(1, 8), between(20_000, 500_000)], "CW"),
        ([channels, side, side], "CHW"),
        ([channels, side, side], "CHW"),
        ([side, side, min(channels, 1024)], "HWC"),
        ([between(4, 32), between(8, 24), side, side], "CDHW"),
    ][rng.integers(9)]


def drawn_call(rng: np.random.Generator) -> tuple[str, dict[str, Any]]:
    """Draw an operator's name without its rank, and its fields."""
    name = str(rng.choice(["maxpool"] * 3 + ["avgpool"] * 3 + ["medianpool", "depthwise_conv"]))
    sides = [2, 2, 3, 3, 3, 4, 5, 5, 7, 9, 11, 15, 31]
    kernel = int(rng.choice(sides if name in ("maxpool", "avgpool") else sides[:-2]))
    stride = int(rng.choice([1, 1, 1, 2, kernel]))
    fields: dict[str, Any] = {"kernel_size": kernel, "stride": stride, "padding": kernel // 2 * (stride < kernel)}
    if rng.random() < 0.2:
        fields["padding_mode"] = "symmetric"
    elif name in ("maxpool", "avgpool") and rng.random() < 0.1:
        name, fields = f"adaptive_{name}", {"output_size": int(rng.choice([1, 1, 3, 7]))}
    if "max" in name:
        fields["return_indices"] = bool(rng.random() < 0.25)
    return name, fields


def drawn_problems(seed: int) -> Iterator[Drawn]:
    rng = np.random.default_rng(seed)
    while True:
        (shape, data_format), (name, fields) = drawn_input(rng), drawn_call(rng)
        dtype = str(rng.choice(["float32"] * 4 + ["uint8", "uint8", "uint16", "uint16", "float16", "float64"]))
        rank = len(data_format.replace("C", ""))
        label = " ".join(map(str, [f"{name}{rank}d", dtype, data_format, "x".join(map(str, shape)), *fields.values()]))
        tensors = {"input": noise(rng, shape, dtype)}
        if name == "depthwise_conv":
            channels = shape[data_format.index("C")] if "C" in data_format else 1
            weight_shape = [channels, 1, *[fields.pop("kernel_size")] * rank]
            tensors["weight"] = noise(rng, weight_shape, dtype if "float" in dtype else "float32")
        specs = {field: ok.TensorSpec.of(array) for field, array in tensors.items()}
        try:
            problem = OPERATORS[f"{name}{rank}d"].problem(**specs, data_format=data_format, **fields)
        except ok.ArgumentError:  # the window is larger than the input
            continue
        if problem.taps >= LEAST_TAPS_TO_SPECIALISE and len(offers(problem, specialise=True)) > 1:
            yield Drawn(problem, list(tensors.values()), label)


def timed(drawn: Drawn) -> tuple[dict[str, float], dict[str, float]]:
    """Return each algorithm's cost, and its time in nanoseconds."""
    costs = {name: schedule.cost for name, schedule in offers(drawn.problem, specialise=True).items()}
    costs = {name: cost for name, cost in costs.items() if cost < HOPELESS * min(costs.values())}
    calls = {name: functools.partial(ok.Plan(drawn.problem, backend_taking(name)), *drawn.inputs) for name in costs}
    return costs, {name: 1e9 * seconds for name, seconds in interleaved(calls, 7).items()}


def largest_drop() -> tuple[float, str]:
    """Return the least share of a smaller window's time that a larger one takes, at stride 1."""
    drops = []
    for dtype in ("uint8", "uint16", "float32"):
        image = noise(np.random.default_rng(0), [1080, 1920], dtype)
        for pool in (ok.max_pool2d, ok.avg_pool2d):
            seconds = interleaved({k: functools.partial(pool, image, k, 1, k // 2) for k in (*range(2, 16), 21, 31)}, 7)
            pairs = ((small, large) for small in seconds for large in seconds if small < large)
            drops += [(seconds[b] / seconds[a], f"{pool.__name__} of {dtype}, k{b} over k{a}") for a, b in pairs]
    return min(drops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ok.set_num_threads(1)
    print(processor())
    print_header("The chooser", ["problem", "chosen", "its time over its cost", "fastest", "chosen over fastest"])
    losses = []
    for _, drawn in zip(range(options.count), drawn_problems(options.seed), strict=False):
        costs, times = timed(drawn)
        chosen, fastest = min(costs, key=costs.__getitem__), min(times, key=times.__getitem__)
        losses.append(times[chosen] / times[fastest])
        cells = [drawn.label, chosen, f"{times[chosen] / costs[chosen]:.2f}", fastest, f"{losses[-1]:.2f}"]
        print(table_row(cells), flush=True)
    print(f"\nThe chosen over the fastest: {statistics.mean(losses):.2f} on average, {max(losses):.2f} at worst")
    print("A larger window's time over a smaller one's: at least {:.2f} ({})".format(*largest_drop()))


if __name__ == "__main__":
    main()
