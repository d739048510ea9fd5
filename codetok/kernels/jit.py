"""Kernel dispatch. Numba compiles each kernel once, and later runs load the cached machine code.

Importing Numba takes longer than most jobs spend in kernels, and its dispatch takes longer than
encoding a short text. A kernel therefore takes one pointer to its arguments, packed as 64-bit
words.
"""

import ctypes
import inspect
from array import array
from collections.abc import Callable, Hashable
from functools import cached_property, update_wrapper
from typing import Any

import numpy as np

from codetok.common.cache import DiskCache
from codetok.common.concurrency import FORK_LOCK
from codetok.errors import CodetokError
from codetok.kernels.native.fingerprint import compute_fingerprint
from codetok.kernels.native.machine import describe_target, link_object_code

_CACHE = DiskCache("kernels", sources="kernels/native", root_variable="NUMBA_CACHE_DIR")
_RESULT, _EXCEPTION, _ARGUMENTS = range(3)
_MAX_INTERPRETED_ITEMS = 1_000_000
_SUCCESS_STATUSES = (0, -2)  # Numba's statuses for returning a value, and for returning None.


class Kernel[**P, R]:
    """A compiled function that is callable from Python and releases the GIL.

    Arguments are arrays, integers and named tuples of them. The result is an integer or None.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self.function = function
        self._name = f"{function.__module__}.{function.__name__}"
        self._signature = inspect.signature(function)
        self._loaded: dict[Hashable, Any] = {}
        update_wrapper(self, function)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        return self.bind_arguments(*arguments, **keywords)()

    def bind_arguments(self, *arguments: P.args, **keywords: P.kwargs) -> Callable[[], R]:
        """Return a low-overhead call with these arguments bound.

        The call is not thread-safe. Array contents may change between calls.
        """
        values: tuple[Any, ...] = arguments
        if keywords or len(values) != len(self._signature.parameters):
            binding = self._signature.bind(*arguments, **keywords)
            binding.apply_defaults()
            values = binding.args
        packed_values = [0] * _ARGUMENTS
        type_descriptor = _pack_argument(values, packed_values)
        native_function = self._loaded.get(type_descriptor) or self._load_native_function(
            type_descriptor
        )
        words: Any = array("q", packed_values)
        base_address = words.buffer_info()[0]
        result_pointer, exception_pointer, arguments_pointer = (
            ctypes.c_void_p(base_address + 8 * index) for index in range(3)
        )

        def call(keepalive: object = values) -> R:
            if (
                native_function(result_pointer, exception_pointer, arguments_pointer)
                not in _SUCCESS_STATUSES
            ):
                raise CodetokError(
                    f"Kernel {self._name} indexed an array out of bounds. This is a bug in codetok."
                )
            return words[_RESULT]  # type: ignore[no-any-return]

        return call

    @cached_property
    def _fingerprint(self) -> str:
        return compute_fingerprint(self.function)

    @property
    def is_compiled(self) -> bool:
        """Return whether machine code is loaded or cached for at least one signature."""
        return bool(self._loaded) or _CACHE.contains(self._fingerprint)

    def select_implementation(self, item_count: int) -> Callable[P, R]:
        """Return the kernel, or the Python function if that is faster than compiling first."""
        return self if item_count > _MAX_INTERPRETED_ITEMS or self.is_compiled else self.function

    def _load_native_function(self, type_descriptor: Hashable) -> Any:
        def compile_kernel() -> bytes:
            from codetok.kernels.native.compiler import compile_object_code

            return compile_object_code(self.function, type_descriptor)

        with FORK_LOCK:
            if type_descriptor not in self._loaded:
                key = compute_fingerprint([self._fingerprint, type_descriptor, describe_target()])
                self._loaded[type_descriptor] = link_object_code(
                    _CACHE.load_or_compute(key, bytes, compile_kernel)
                )
                # This empty entry tells `is_compiled` that some signature is in the cache.
                _CACHE.load_or_compute(self._fingerprint, bytes, bytes)
        return self._loaded[type_descriptor]


def kernel[**P, R](function: Callable[P, R]) -> Kernel[P, R]:
    return Kernel(function)


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Mark a helper to be inlined into kernels. It remains callable from Python."""
    vars(function)["is_inlined"] = True
    return function


def not_inlined[F: Callable[..., Any]](function: F) -> F:
    """Mark a large helper whose inlined code would slow its caller's fast path."""
    vars(function)["is_inlined"] = False
    return function


def _pack_argument(value: Any, words: list[int]) -> Hashable:
    """Append `value` to `words` in Numba's memory layout, and return its type descriptor."""
    if isinstance(value, np.ndarray):
        words += (0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides)
        return value.dtype.str, value.ndim, "C" if value.flags.c_contiguous else "A"
    if isinstance(value, tuple):
        return type(value), *[_pack_argument(member, words) for member in value]
    words.append(value.__index__())
    return None
