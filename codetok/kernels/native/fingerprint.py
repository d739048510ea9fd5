"""The cache key of a kernel, computed from the loaded code and not from its source files.

A file can change after it was imported, and a stale `.pyc` can differ from its source.
"""

import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from types import CodeType, FunctionType, ModuleType

import numpy as np
from xxhash import xxh3_128_hexdigest

_NUMBA_VARIABLES_WITHOUT_EFFECT = ("NUMBA_CACHE_DIR", "NUMBA_NUM_THREADS")


def compute_fingerprint(value: object) -> str:
    """Hash `value` with every function and constant that it refers to, and the toolchain."""
    parts = [_describe_toolchain(), *_describe_value(value, set())]
    return xxh3_128_hexdigest("\0".join(parts).encode(errors="backslashreplace"))


@cache
def _describe_toolchain() -> str:
    settings = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("NUMBA_") and name not in _NUMBA_VARIABLES_WITHOUT_EFFECT
    )
    return repr([sys.version, version("numba"), settings])


def _describe_value(value: object, visited: set[FunctionType]) -> Iterator[str]:
    match value:
        case FunctionType():
            yield value.__qualname__
            if value not in visited:
                visited.add(value)
                names = value.__code__.co_names
                referenced_globals = [
                    value.__globals__[name] for name in names if name in value.__globals__
                ]
                parts = [
                    value.__code__,
                    value.__defaults__,
                    sorted(vars(value).items()),
                    referenced_globals,
                ]
                yield from _describe_value(parts, visited)
        case CodeType():
            yield repr([value.co_code, value.co_argcount, value.co_names])
            yield from _describe_value(value.co_consts, visited)
        case tuple() | list():
            yield from _describe_value(type(value), visited)
            yield str(len(value))
            for item in value:
                yield from _describe_value(item, visited)
        case np.ndarray():
            yield repr([value.dtype.str, value.shape, xxh3_128_hexdigest(value.tobytes())])
        case type():
            yield repr([value.__qualname__, getattr(value, "_fields", None)])
        case ModuleType():
            # Its constants would be compiled in without being part of the fingerprint.
            assert not value.__name__.startswith("codetok"), "Import names into a kernel's module."
            yield value.__name__
        case _:
            yield repr(value)
