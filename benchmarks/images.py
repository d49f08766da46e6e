"""Images, volumes and signals on one thread, beside the fastest of OpenCV, SciPy, NumPy and TensorStore.

python -m benchmarks.images [--only TEXT]
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
import scipy
import tensorstore
from scipy import ndimage

import opserve_kernels as ok
from harness.timing import interleaved, print_header, processor, summary, table_row, wall_seconds

INPUTS = {
    "grey": ((3000, 4000), "HW"),
    "RGB": ((1440, 2560, 3), "HWC"),
    "RGBA": ((1080, 1920, 4), "HWC"),
    "volume": ((160, 224, 256), "DHW"),
    "signal": ((10_000_000,), "W"),
}
SLIDING = {
    "grey": (3, 7, 15, 51, 201),
    "RGB": (3, 15, 201),
    "RGBA": (5, 31),
    "volume": (3, 15, 201),
    "signal": (15, 201),
}
BLOCKS = {"grey": (2, 5, 16, 100, 1000), "RGB": (2, 8, 40), "RGBA": (3,), "volume": (2, 16), "signal": (2, 10, 1000)}
FILTERS = {"grey": (3, 5, 7), "RGB": (3, 5, 7), "RGBA": (3,), "volume": (3,), "signal": (9,)}
FUNCTIONS = {"max": "max_pool", "min": "min_pool", "mean": "avg_pool", "conv": "depthwise_conv"}
HOPELESS = 3  # a peer this many times slower than another is timed only once

Calls = dict[str, Callable[[], Any]]


class Work(NamedTuple):
    input: str
    dtype: str
    operation: str
    kernel: int
    slides: bool

    @property
    def label(self) -> str:
        return f"{self.input} {self.dtype}, {self.operation} {'k' if self.slides else 'blocks of '}{self.kernel}"

    @property
    def data_format(self) -> str:
        return INPUTS[self.input][1]

    @property
    def rank(self) -> int:
        return len(self.data_format.removesuffix("C"))


def workloads() -> Iterator[Work]:
    for name in INPUTS:
        for dtype, extreme in (("uint8", "max"), ("uint16", "min"), ("float32", "max")):
            for operation in (extreme, "mean"):
                yield from (Work(name, dtype, operation, kernel, True) for kernel in SLIDING[name])
                yield from (Work(name, dtype, operation, kernel, False) for kernel in BLOCKS[name])
        yield from (Work(name, "float32", "conv", kernel, True) for kernel in FILTERS[name])


@functools.lru_cache(1)
def noise(name: str, dtype: str) -> Any:
    values = np.random.default_rng(0).random(INPUTS[name][0], np.float32)
    return values if dtype == "float32" else (values * np.iinfo(dtype).max).astype(dtype)


def _as_picture(x: Any) -> Any:
    return x[None] if x.ndim == 1 else x


def convolutions(work: Work, x: Any) -> Calls:
    """With the border that OpenCV has by default."""
    weight = np.random.default_rng(1).random([work.kernel] * work.rank, np.float32)
    filters = np.tile(weight, (x.shape[-1] if x.ndim > work.rank else 1, 1, *[1] * work.rank))
    ours = getattr(ok, f"depthwise_conv{work.rank}d")
    calls: Calls = {
        "ours": lambda: ours(x, filters, padding="same", padding_mode="reflect", data_format=work.data_format),
        "SciPy": lambda: ndimage.correlate(x, weight, mode="mirror", axes=range(work.rank)),
    }
    if work.rank < 3:
        calls["OpenCV"] = lambda: cv2.filter2D(_as_picture(x), -1, _as_picture(weight)).reshape(x.shape)
    return calls


def sliding_peers(work: Work, x: Any) -> Calls:
    filter = {"max": ndimage.maximum_filter, "min": ndimage.minimum_filter, "mean": ndimage.uniform_filter}
    mode = "constant" if work.operation == "mean" else "nearest"
    calls: Calls = {"SciPy": lambda: filter[work.operation](x, work.kernel, mode=mode, axes=range(work.rank))}
    size = (work.kernel, 1 if work.rank == 1 else work.kernel)  # width first
    if work.rank < 3 and work.operation == "mean":
        calls["OpenCV"] = lambda: cv2.blur(_as_picture(x), size, borderType=cv2.BORDER_CONSTANT).reshape(x.shape)
    elif work.rank < 3:
        morphology, element = cv2.dilate if work.operation == "max" else cv2.erode, np.ones(size[::-1], np.uint8)
        calls["OpenCV"] = lambda: morphology(_as_picture(x), element).reshape(x.shape)
    return calls


def block_peers(work: Work, x: Any) -> Calls:
    side, is_mean = work.kernel, work.operation == "mean"

    def by_numpy() -> Any:
        """One axis at a time, which is much faster than all at once."""
        result = x
        for axis in range(work.rank):
            result = result.reshape(*result.shape[:axis], -1, side, *result.shape[axis + 1 :])
            if side < 16 and axis == work.rank - 1:  # NumPy is slow along a short axis
                merge = {"max": np.maximum, "min": np.minimum, "mean": functools.partial(np.add, dtype=np.float32)}
                result = functools.reduce(merge[work.operation], np.moveaxis(result, axis + 1, 0))
            else:
                result = result.sum(axis + 1, np.float32) if is_mean else getattr(result, work.operation)(axis + 1)
        return (result / side**work.rank).astype(x.dtype) if is_mean else result

    factors = [side] * work.rank + [1] * (x.ndim - work.rank)
    one_thread = tensorstore.Context({"data_copy_concurrency": {"limit": 1}})
    stored = tensorstore.array(x, context=one_thread)
    calls: Calls = {
        "NumPy": by_numpy,
        "TensorStore": lambda: tensorstore.downsample(stored, factors, work.operation).read().result(),
    }
    if is_mean and work.rank == 2:
        calls["OpenCV"] = lambda: cv2.resize(x, (x.shape[1] // side, x.shape[0] // side), interpolation=cv2.INTER_AREA)
    return calls


def calls_for(work: Work) -> Calls:
    x = noise(work.input, work.dtype)
    if work.operation == "conv":
        return convolutions(work, x)
    if not work.slides:  # NumPy takes only whole blocks
        x = np.ascontiguousarray(x[*(slice(size - size % work.kernel) for size in x.shape[: work.rank])])
    ours = getattr(ok, f"{FUNCTIONS[work.operation]}{work.rank}d")
    window = (work.kernel, 1, work.kernel // 2) if work.slides else (work.kernel,)
    peers = sliding_peers if work.slides else block_peers
    return {"ours": lambda: ours(x, *window, data_format=work.data_format)} | peers(work, x)


def race(work: Work) -> dict[str, float]:
    calls = calls_for(work)
    if work.slides and "OpenCV" in calls and work.rank == 2:
        del calls["SciPy"]  # which takes ten to a hundred times as long on a picture
    ours, once = calls["ours"](), {}
    for name in calls.keys() - {"ours"}:
        results: list[Any] = []
        once[name] = wall_seconds(lambda: results.append(calls[name]()))  # noqa: B023
        # Peers round a mean of integers in their own ways, SciPy once for each axis.
        allowed = 0 if work.operation in ("max", "min") else 1e-4 if work.dtype == "float32" else 3
        np.testing.assert_allclose(ours[::7].astype(float), results[0][::7], rtol=1e-5 if allowed else 0, atol=allowed)
    best = min(once.values())
    rivals = {name: call for name, call in calls.items() if once.get(name, 0) <= HOPELESS * best}
    return interleaved(rivals, 7 if best < 0.03 else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="work whose label holds this text")
    only = parser.parse_args().only
    ok.set_num_threads(1)
    cv2.setNumThreads(1)
    print(f"{processor()}; OpenCV {cv2.__version__}, SciPy {scipy.__version__}, NumPy {np.__version__}")
    print_header("Images, volumes and signals", ["work", "ms", "the fastest peer", "x that peer"])
    ours, ratios = {}, {}
    for work in workloads():
        if only in work.label:
            seconds = race(work)
            ours[work] = seconds.pop("ours")
            peer = min(seconds, key=seconds.__getitem__)
            ratios[work] = seconds[peer] / ours[work]
            print(table_row([work.label, f"{1e3 * ours[work]:.2f}", peer, f"{ratios[work]:.2f}"]), flush=True)
    print("\nAll:", summary(list(ratios.values())))
    for name in INPUTS:
        if found := [ratio for work, ratio in ratios.items() if work.input == name]:
            print(f"{name}: {summary(found)}")
    largest = [work for work in ours if work.kernel == 201 and work._replace(kernel=15) in ours]
    if growth := {work.label: ours[work] / ours[work._replace(kernel=15)] for work in largest}:
        worst = max(growth, key=growth.__getitem__)
        print(f"The time of k201 over that of k15: at most {growth[worst]:.2f} ({worst})")


if __name__ == "__main__":
    main()
