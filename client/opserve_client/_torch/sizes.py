"""A small layer gains nothing in process, because each call spends time in Python that threads cannot shorten."""

from typing import Any

import torch

# These count the input's cells for each of PyTorch's threads.
LEAST_CELLS = 75_000
LEAST_CELLS_WHERE_PYTORCH_IS_FAST = 4_000_000


def _pytorch_is_fast(layer: Any, input: Any) -> bool:
    """Return whether the call averages whole planes, or is a channels-last float32 convolution with no gradient."""
    if hasattr(layer, "groups"):
        is_channels_last = input.ndim > 3 and input.stride(1) == 1
        return is_channels_last and input.dtype == torch.float32 and not input.requires_grad
    return isinstance(layer, torch.nn.AdaptiveAvgPool2d | torch.nn.AdaptiveAvgPool3d | torch.nn.AdaptiveAvgPool1d) and (
        layer.output_size in (1, (1,), (1, 1), (1, 1, 1))
    )


def is_too_small(layer: Any, input: Any) -> Any:
    """Return whether PyTorch's own operator would be faster than our kernels on this input."""
    cells = input.numel()
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to load

        if not has_static_value(cells):  # a size that is left free must not be pinned by a comparison
            return False
        threads = 1  # a graph serves any number
    else:
        threads = torch.get_num_threads()
    return cells < LEAST_CELLS * threads or (
        cells < LEAST_CELLS_WHERE_PYTORCH_IS_FAST * threads and _pytorch_is_fast(layer, input)
    )
