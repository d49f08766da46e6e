"""Rules for tensors that several operators have."""

from collections.abc import Sequence

from ..dtypes import Dtype
from ..errors import ArgumentError, shown
from ..tensors import TensorSpec
from ..windows import AXIS_NAMES


def check_dtype(spec: TensorSpec, field: str, allowed: Sequence[Dtype]) -> None:
    if not isinstance(spec, TensorSpec):
        raise ArgumentError(f"{field} must be a tensor, not {type(spec).__name__}", field)
    if spec.dtype not in allowed:
        raise ArgumentError(f"{field} has dtype {spec.dtype}; use {' or '.join(map(str, allowed))}", field)


def check_planes(shape: tuple[int, ...], field: str, rank: int) -> None:
    if len(shape) not in (rank + 1, rank + 2):
        spatial = ", ".join(name[0].upper() for name in AXIS_NAMES[rank])
        raise ArgumentError(f"{field} has shape {shown(list(shape))}; use (N, C, {spatial}) or (C, {spatial})", field)
    if 0 in shape[-rank - 1 :]:
        raise ArgumentError(f"{field} has shape {list(shape)}; only the batch axis may be empty", field)


def check_tensor(spec: TensorSpec, field: str, rank: int, allowed: Sequence[Dtype]) -> None:
    check_dtype(spec, field, allowed)
    check_planes(spec.shape, field, rank)


def check_shape(spec: TensorSpec, field: str, shape: tuple[int, ...], reason: str) -> None:
    if spec.shape != shape:
        raise ArgumentError(f"{field} has shape {shown(list(spec.shape))}; it must be {list(shape)}, {reason}", field)
