"""Shard formats: the files that each trainer reads, and the settings that it needs.

To add one, subclass `ShardFormat` in a new file, and list it in `registry.FORMATS`.
"""

from codetok.packing.formats.base import ShardFormat

__all__ = ["ShardFormat"]
