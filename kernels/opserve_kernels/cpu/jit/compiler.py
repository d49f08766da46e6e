"""From a function that emits a kernel to machine code that can be called, and freed."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import llvmlite.binding as llvm
from llvmlite import ir

from opserve_kernels.runtime.kernel_cache import Kernel

from .code import I64, Code, Value
from .machine import machine

# A kernel takes addresses and counts: its stop flag, its sizes and strides, four tensors, its first and its end unit.
# Only integers cross into it, so alignment and flags never recompile it.
KERNEL_ARGUMENTS = 8
_Function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * KERNEL_ARGUMENTS)  # a call releases the GIL

# A kernel that has been given its stop flag. It returns 0, or 1 if it met a bad index or weight.
BoundKernel: TypeAlias = Callable[[int, int, int, int, int, int, int], int]


@functools.cache
def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(machine().name, machine().features, reloc="pic", codemodel="small", jit=True)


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


def _object_code(text: str) -> bytes:
    target_machine = _target_machine()
    # Kernels come vectorised and unrolled. LLVM's own attempts only multiply the time to compile.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    # A context keeps every constant that it has seen, so each kernel has its own.
    with options, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        with llvm.create_pass_builder(target_machine, options) as builder, builder.getModulePassManager() as passes:
            passes.run(module, builder)
            llvm.NewPassManager._dispose(passes)  # llvmlite 0.50 never reaches this, and leaks half a megabyte
            passes.detach()
        return bytes(target_machine.emit_object(module))


def compile_function(write: Callable[..., Value | None], argument_count: int) -> tuple[int, Callable[[], None]]:
    """Compile `write(code, *integers)`. Gives its address, and what frees it."""
    object_code = _object_code(_emit(write, argument_count))
    library = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    linker = llvm.create_lljit_compiler(use_jit_link=True)  # its own, as a linker never forgets a library's name
    linked = library.export_symbol("run").link(linker, "kernel")

    def free() -> None:
        linked.close()
        linker.close()

    return linked["run"], free


def compile_kernel(write: Callable[..., Value | None]) -> Kernel:
    """Compile `write(code, sizes, *tensors, start, stop)`, which may return whether it met a bad value."""
    address, free = compile_function(lambda code, _stop_flag, *arguments: write(code, *arguments), KERNEL_ARGUMENTS)
    return Kernel(_Function(address), free)
