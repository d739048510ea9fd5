"""manifest.json: how a tokenizer was created. Fields may be added, but never redefined."""

from pathlib import Path
from typing import Any

import msgspec

from codetok.common.files import check_format_version, compute_sha256
from codetok.errors import InputError

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
COUNTS_FILE = "counts.parquet"  # columns `word` (bytes) and `count` (int64)
UNSCALED_COUNTS_FILE = "unscaled_counts.parquet"  # a mixture's counts before weighting
# Lines of {"source": a SourceRecord's name, "text": ...}, with a "language" where one is known.
HELD_OUT_FILE = "heldout.jsonl"
DROP_LOG_FILE = "left_out.jsonl"
EXPORTS_DIRECTORY = "exports"
# The default file name of each export format, used when the output is a directory.
EXPORT_FILE_NAMES = {"tiktoken": "tokenizer.tiktoken", "gguf": "tokenizer.gguf"}


class DocumentTotals(msgspec.Struct):
    documents: int = 0
    bytes: int = 0


class CleaningStats(msgspec.Struct, kw_only=True):
    """The filtering and redaction statistics (`dataset.clean`) of one source."""

    rules: list[str]
    kept: DocumentTotals
    left_out: dict[str, DocumentTotals]  # by reason, the largest first
    folders: dict[str, int]  # dropped bytes of the directories with the most dropped
    redactions: int
    redacted_documents: int

    @property
    def dropped_bytes(self) -> int:
        return sum(totals.bytes for totals in self.left_out.values())

    @property
    def dropped_fraction(self) -> float:
        return self.dropped_bytes / max(self.dropped_bytes + self.kept.bytes, 1)


class SourceRecord(msgspec.Struct, kw_only=True):
    name: str  # may be a local path
    identity: str = ""  # a hash of the source's location
    hf_path: str | None = None
    revision: str | None = None
    files: int = 0
    rows_read: int = 0  # documents, including held-out ones
    rows_skipped: int = 0
    rows_held_out: int = 0
    bytes_read: int = 0  # of text, by this run
    bytes_reused: int = 0  # of text, from saved counts
    bytes_skipped: int = 0
    bytes_held_out: int = 0
    bytes_trained: int = 0
    skipped: dict[str, int] = {}  # by reason
    skipped_places: dict[str, list[str]] = {}  # the first few locations for each reason
    by_extension: dict[str, dict[str, int]] = {}  # a tree's `files` and `bytes`
    cleaning: CleaningStats | None = None  # None if no filter was applied
    groups_held_out: list[str] = []  # the first hundred by name, with `holdout_by`
    weight: float | None = None  # the requested fraction of the mixture
    share: float = 1.0  # the actual fraction, in bytes of scaled counts


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    made_by: str = "train"  # or sweep, extend, prune
    created: str = ""
    config: dict[str, Any] = {}
    demonstration: bool = False  # trained on the fallback corpus
    note: str | None = None
    base: str | None = None  # the tokenizer that was extended or pruned; may be a local path
    # If only control tokens were added, the job that learned the merges and read `sources`.
    learned_by: str | None = None
    vocab_size: int = 0
    splitter: str = ""
    superwords: int = 0
    lossy: bool = False
    sources: list[SourceRecord] = []
    rows_read: int = 0
    rows_skipped: int = 0
    bytes_read: int = 0
    bytes_reused: int = 0
    bytes_skipped: int = 0
    distinct_words: int | None = None
    words_left_out_share: float = 0.0  # fraction of word occurrences dropped by `max_words`
    blocked_tokens: list[str] = []
    timings: dict[str, float] = {}
    versions: dict[str, str] = {}
    files: dict[str, str] = {}  # name to SHA-256

    @property
    def origin(self) -> str:
        """Return the name of the job that read `sources`."""
        return self.learned_by or self.made_by

    @property
    def source_settings(self) -> list[dict[str, Any]]:
        dataset = self.config.get("dataset", [])
        return dataset if isinstance(dataset, list) else [dataset]

    @property
    def chat_sources(self) -> set[str]:
        pairs = zip(self.sources, self.source_settings, strict=False)
        return {source.name for source, settings in pairs if settings.get("kind") == "chat"}


def read_manifest(directory: Path | None) -> Manifest | None:
    """Return the manifest in `directory`, or None if it has no codetok manifest."""
    if directory is None or not (path := directory / MANIFEST_FILE).is_file():
        return None
    try:
        content = msgspec.json.decode(path.read_text(encoding="utf-8-sig"))
        if not isinstance(content, dict) or not {"format_version", "made_by"} <= content.keys():
            return None
        check_format_version(path, msgspec.convert(content["format_version"], int), FORMAT_VERSION)
        return msgspec.convert(content, Manifest)
    except (msgspec.DecodeError, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is corrupt: {error}. Restore it, or remove it.") from error


def is_trained_by_codetok(directory: Path | None) -> bool:
    """Return whether codetok trained the tokenizer from scratch.

    An extended or pruned tokenizer inherits the behaviour of its base, so it doesn't count.
    """
    manifest = read_manifest(directory)
    return manifest is not None and manifest.origin in ("train", "sweep")


def verify_manifest_checksum(path: Path) -> None:
    """Raise InputError if the SHA-256 of `path` differs from the one in the adjacent manifest."""
    manifest = read_manifest(path.parent)
    if manifest and (digest := manifest.files.get(path.name)) and digest != compute_sha256(path):
        raise InputError(
            f"{path} is corrupt: its SHA-256 differs from the one in {MANIFEST_FILE}. "
            "Restore it, or train again."
        )
