"""This package has the functions, plans and pipelines. The service reaches the kernels only through this module."""

# ruff: noqa: F401

from opserve_kernels.cuda.backend import CudaBackend
from opserve_kernels.cuda.discovery import discover
from opserve_kernels.lowering.axes import prepare
from opserve_kernels.reference.backend import NumpyBackend
from opserve_kernels.runtime.backend import BYTES_PER_PASS, BYTES_PER_TENSOR, Backend, Program
from opserve_kernels.runtime.buffers import IDLE_SECONDS, POOLED_BYTES, BufferPool, Bytes
from opserve_kernels.runtime.caches import SizedCache
from opserve_kernels.runtime.kernel_cache import Kernel, KernelGroup, Variant
from opserve_kernels.runtime.stopping import StopFlag, current_stop_flag

from .devices import compile_native, cpu_backend
from .programs import GraphProgram
