"""Streaming decompression."""

import io
import lzma
from typing import IO, cast

from isal import igzip
from isal.igzip_lib import IsalError
lazy import pyarrow as pa

DECOMPRESSION_ERRORS: tuple[type[Exception], ...] = (
    OSError,
    ValueError,
    EOFError,
    cast(type[Exception], IsalError),  # Its stub declares an instance.
    lzma.LZMAError,
)


def open_decompressor(stream: IO[bytes], compression: str) -> IO[bytes]:
    if compression == "gzip":
        return cast(IO[bytes], igzip.IGzipFile(fileobj=stream))
    if compression == "xz":
        return cast(IO[bytes], lzma.LZMAFile(stream))
    return io.BufferedReader(pa.input_stream(stream, compression=compression))
