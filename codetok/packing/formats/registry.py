"""The shard formats that `pack --format` accepts."""

from codetok.packing.formats.base import ShardFormat
from codetok.packing.formats.megatron import MegatronFormat
from codetok.packing.formats.nanotron import NanotronFormat
from codetok.packing.formats.npy import NpyFormat
from codetok.packing.formats.olmo import OlmoFormat
from codetok.packing.formats.parquet import ParquetFormat

FORMATS: dict[str, ShardFormat] = {
    shard_format.name: shard_format
    for shard_format in (
        NpyFormat(),
        ParquetFormat(),
        MegatronFormat(),
        NanotronFormat(),
        OlmoFormat(),
    )
}
