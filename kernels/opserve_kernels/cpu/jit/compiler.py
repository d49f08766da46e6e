"""This module turns a function that emits a kernel into machine code, which can be called and later freed."""

import ctypes
import functools
import hashlib
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

import opserve_core
from opserve_kernels.runtime.disk_cache import stored_or_compiled
from opserve_kernels.runtime.kernel_cache import Kernel

from .code import I64, Code, Value
from .machine import machine

# A kernel takes addresses and counts: its stop flag, its sizes and strides, four tensors, its first and its end unit.
# Only integers cross into it, so alignment and flags never recompile it.
KERNEL_ARGUMENTS = 8
# A call releases the GIL. ctypes converts Python's integers to pointers twice as fast as to `c_int64`.
_Function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * KERNEL_ARGUMENTS)

# A bound kernel has been given its stop flag. It returns 0, or 1 if it met a bad index or weight.
BoundKernel: TypeAlias = Callable[[int, int, int, int, int, int, int], int]

_ON_WINDOWS = sys.platform == "win32"

# A linker takes longer to make than a stored kernel to load, but never forgets a library's name.
LINKS_PER_LINKER = 64
_links = itertools.count()

# The digest covers all source that can affect a kernel. It is read now, as an upgrade may change the files later.
_PACKAGES = Path(__file__).parents[2], Path(opserve_core.__file__).parent
_SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for package in _PACKAGES for path in sorted(package.rglob("*.py")))
).digest()


class CpuVariant(Protocol):
    """A variant's `repr` names its kernel on disk, so it must show all that `write` reads, and no address."""

    @property
    def is_tidy(self) -> bool:
        """Return whether it is long, straight code, in which LLVM's usual passes would slowly find nothing."""

    def write(self, code: Code, sizes: Value, /, *tensors_start_and_stop: Value) -> Value | None:
        """Emit the kernel, which may return whether it met a bad value."""


@functools.cache
def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    # Windows has only LLVM's older linker, which may put constants far from their code. So addresses take 64 bits.
    reloc, model = ("static", "jitdefault") if _ON_WINDOWS else ("pic", "small")
    return target.create_target_machine(machine().name, machine().features, reloc=reloc, codemodel=model, jit=True)


def _emit(write: Callable[..., Value | None], argument_count: int) -> str:
    module = ir.Module()
    module.triple, module.data_layout = llvm.get_process_triple(), str(_target_machine().target_data)
    function = ir.Function(module, ir.FunctionType(I64, [I64] * argument_count), "run")
    function.attributes.add("nounwind")
    code = Code(ir.IRBuilder(function.append_basic_block()))
    failed = write(code, *(Value(code, argument) for argument in function.args))
    code.builder.ret(I64(0) if failed is None else failed.cast("zext", I64).raw)
    text = str(module)
    # Instructions and their blocks refer to each other. Left to the garbage collector, they would stall every thread.
    for block in function.blocks:
        block.instructions.clear()
        block.terminator = None
    return text


def _few_passes() -> Any:
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


def _object_code(text: str, is_tidy: bool = False) -> bytes:
    target_machine = _target_machine()
    # Kernels come vectorised and unrolled. LLVM's own attempts only multiply the time to compile.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    # A context keeps every constant that it has seen, so each kernel has its own.
    with options, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        with (
            llvm.create_pass_builder(target_machine, options) as builder,
            _few_passes() if is_tidy else builder.getModulePassManager() as passes,
        ):
            passes.run(module, builder)
            llvm.NewPassManager._dispose(passes)  # llvmlite 0.50 never reaches this, and leaks half a megabyte
            passes.detach()
        return bytes(target_machine.emit_object(module))


@functools.lru_cache(maxsize=1)
def _linker(_generation: int) -> Any:
    return llvm.create_lljit_compiler(use_jit_link=not _ON_WINDOWS)


def _link(object_code: bytes) -> tuple[int, Callable[[], None]]:
    _target_machine()  # The linker needs LLVM's target too.
    number = next(_links)
    linker = _linker(number // LINKS_PER_LINKER)
    library = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    linked = library.export_symbol("run").link(linker, f"kernel{number}")
    linked.linker = linker  # The linker must outlive the library.
    return linked["run"], linked.close


def compile_function(write: Callable[..., Value | None], argument_count: int) -> tuple[int, Callable[[], None]]:
    """Compile `write(code, *integers)`, without the disk cache. Return its address, and a function that frees it."""
    return _link(_object_code(_emit(write, argument_count)))


def kernel_text(variant: CpuVariant) -> str:
    """Return the LLVM IR of the variant's kernel, before any optimisation."""

    def write(code: Code, _stop_flag: Value, *arguments: Value) -> Value | None:
        return variant.write(code, *arguments)

    return _emit(write, KERNEL_ARGUMENTS)


def compile_kernel(variant: CpuVariant) -> Kernel:
    """Return the variant's kernel. It is loaded from the disk if it was ever compiled."""
    key = variant, _SOURCE_DIGEST, llvmlite.__version__, llvm.llvm_version_info, llvm.get_process_triple(), machine()
    address, free = _link(stored_or_compiled(key, lambda: _object_code(kernel_text(variant), variant.is_tidy)))
    return Kernel(_Function(address), free)
