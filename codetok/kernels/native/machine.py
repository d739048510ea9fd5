"""Describe the target CPU, and load machine code for it."""

import ctypes
from functools import cache
from typing import Any

ENTRY_SYMBOL = "kernel_entry"
# Numba's calling convention: result pointer, exception pointer, then the argument.
_NativeFunction = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
)


@cache
def get_host_cpu() -> tuple[str, str]:
    """Return the name and features of the host CPU, which kernels are compiled for."""
    from llvmlite import binding

    try:
        return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    except RuntimeError:  # On some systems, LLVM cannot detect the CPU's features.
        return binding.get_host_cpu_name(), ""


def describe_target() -> str:
    """Describe everything that determines whether cached machine code can run on this host."""
    from llvmlite import binding

    return repr([binding.llvm_version_info, binding.get_process_triple(), *get_host_cpu()])


def create_target_machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(*get_host_cpu(), opt=3, reloc=relocation, jit=True)


def link_object_code(code: bytes) -> Any:
    """Load the object file `code`, and return its entry function."""
    from llvmlite import binding

    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(ENTRY_SYMBOL)
    # A kernel may still be running on a daemon thread at exit, so its code is never freed.
    engine.detach()
    return _NativeFunction(address)
