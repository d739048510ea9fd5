"""Fill-in-the-middle (FIM), for `pack`, `FimEncoder` and `eval`.

A `SpanSampler` chooses the middle, and a `FimFormat` arranges the three parts between markers.
"""

from codetok.fim.formats import FimFormat
from codetok.fim.spans import SpanSampler

__all__ = ["FimFormat", "SpanSampler"]
