"""Compile a kernel to an object file. Only this module and `intrinsics` import Numba."""

import logging
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.extending import intrinsic

from codetok.errors import InputError
from codetok.kernels import simd
from codetok.kernels.native import intrinsics
from codetok.kernels.native.machine import ENTRY_SYMBOL, create_target_machine

logger = logging.getLogger(__name__)

# Kernels allocate nothing, so they need neither Numba's runtime nor its reference counting.
_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}


def compile_object_code(function: Callable[..., Any], type_descriptor: Any) -> bytes:
    _check_numba_settings()
    _log_compilation_once()
    return bytes(create_target_machine().emit_object(build_llvm_module(function, type_descriptor)))


def build_llvm_module(function: Callable[..., Any], type_descriptor: Any) -> Any:
    """Build an LLVM module whose ENTRY_SYMBOL calls `function` with the described types."""
    arguments = _to_numba_type(type_descriptor)
    compiled = _create_dispatcher(function)

    @intrinsic  # type: ignore[untyped-decorator]
    def load_arguments(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointer = builder.inttoptr(values[0], context.get_data_type(arguments).as_pointer())
            return context.unpack_value(builder, arguments, pointer)

        return arguments(types.intp), generate

    entry = numba.njit(lambda address: _to_int64(compiled(*load_arguments(address))), **_OPTIONS)
    entry.compile((types.intp,))
    (result,) = entry.overloads.values()
    assert not result.library.has_dynamic_globals, "A kernel's constants must be under 1 MB."
    module = binding.parse_assembly(result.library.get_llvm_str())
    module.get_function(result.fndesc.llvm_func_name).name = ENTRY_SYMBOL
    return module


@intrinsic  # type: ignore[untyped-decorator]
def _to_int64(typing_context: Any, result_type: Any) -> Any:
    """Widen a kernel's result, which the caller reads as a signed 64-bit integer."""
    if not isinstance(result_type, types.Integer | types.Boolean | types.NoneType):
        raise TypeError(f"A kernel must return an integer or None, got {result_type}.")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if result_type == types.none:
            return context.get_constant(types.int64, 0)
        return context.cast(builder, values[0], result_type, types.int64)

    return types.int64(result_type), generate


def _check_numba_settings() -> None:
    """Reject disabled optimisation, which leaves calls into Numba's runtime (never loaded)."""
    if numba.config.DISABLE_JIT or numba.config.OPT == 0:
        name = "NUMBA_DISABLE_JIT" if numba.config.DISABLE_JIT else "NUMBA_OPT"
        raise InputError(
            f"{name} disables the optimizing compiler that codetok's kernels require. Unset it in "
            "the environment and in .numba_config.yaml."
        )


@cache
def _log_compilation_once() -> None:
    logger.info("Compiling the kernels. This happens once; they are cached for later runs.")


def _to_numba_type(descriptor: Any) -> Any:
    if descriptor is None:
        return types.int64
    if isinstance(descriptor[0], str):
        dtype, dimensions, layout = descriptor
        return types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, layout)
    return types.BaseTuple.from_types(list(map(_to_numba_type, descriptor[1:])), descriptor[0])


@cache
def _create_dispatcher(function: Any) -> Any:
    """Return a Numba dispatcher for a copy of `function` whose helpers are dispatchers too."""
    if function.__module__ == simd.__name__ and hasattr(intrinsics, function.__name__):
        return getattr(intrinsics, function.__name__)
    namespace = dict(function.__globals__)
    for name in function.__code__.co_names:
        if isinstance(namespace.get(name), FunctionType):
            namespace[name] = _create_dispatcher(namespace[name])
    function_copy = FunctionType(function.__code__, namespace, argdefs=function.__defaults__)
    return numba.njit(function_copy, forceinline=getattr(function, "is_inlined", True), **_OPTIONS)
