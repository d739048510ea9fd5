"""Provenance: the data that a run read, and the files that record it beside the tokenizer."""

import json
import platform
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from codetok.artefact.lineage import Lineage
from codetok.artefact.manifest import (
    COUNTS_FILE,
    DROP_LOG_FILE,
    HELD_OUT_FILE,
    UNSCALED_COUNTS_FILE,
    Manifest,
    SourceRecord,
)
from codetok.common.text import redact_url
from codetok.common.version import VERSION
from codetok.config import Config

FALLBACK_NOTICE = "This is a fallback run, trained on the Python source installed on this machine."
OWN_DATA_HINT = (
    "`python main.py --data path/to/your/code --run-eval` trains on your own code "
    "(or `codetok train`, with the same options)."
)
_LIBRARIES = (
    "tokenizers",
    "llvmlite",
    "numpy",
    "msgspec",
    "pyarrow",
    "datasets",
    "huggingface_hub",
)


class _HeldOutRecord(msgspec.Struct, omit_defaults=True):
    source: str
    text: str
    language: str = ""


@dataclass
class Provenance:
    sources: list[SourceRecord]
    held_out: Mapping[str, Mapping[bytes, str]]  # by source: each text, and its language or ""
    fallback_reason: str | None = None
    counts_file: Path | Future[Path] | None = None  # a future while it is being written
    distinct_words: int | None = None
    dropped_word_fraction: float = 0.0
    # The output directory, if its own counts were the input. Its hold-out remains valid.
    reused_directory: Path | None = None
    unscaled_counts_file: Path | None = None
    drop_log_file: Path | None = None
    lineage: Lineage = field(default_factory=Lineage)

    def to_files(self) -> dict[str, bytes | Path]:
        lines = (
            msgspec.json.encode(_HeldOutRecord(name, text.decode(), language)) + b"\n"
            for name, texts in self.held_out.items()
            for text, language in texts.items()
        )
        files: dict[str, bytes | Path] = {HELD_OUT_FILE: b"".join(lines), **self.lineage.to_files()}
        counts = self.counts_file
        if counts:
            files[COUNTS_FILE] = counts.result() if isinstance(counts, Future) else counts
        if self.unscaled_counts_file:
            files[UNSCALED_COUNTS_FILE] = self.unscaled_counts_file
        if self.drop_log_file:
            files[DROP_LOG_FILE] = self.drop_log_file
        if self.reused_directory:
            reused_paths = (
                self.reused_directory / name
                for name in (HELD_OUT_FILE, COUNTS_FILE, UNSCALED_COUNTS_FILE, DROP_LOG_FILE)
            )
            files |= {path.name: path for path in reused_paths if path.is_file()}
        return files

    def build_manifest(self, config: Config, **tokenizer_fields: Any) -> Manifest:
        """Build the manifest. `tokenizer_fields` are its fields that describe the tokenizer."""
        total_fields = ("rows_read", "rows_skipped", "bytes_read", "bytes_reused", "bytes_skipped")
        tokenizer_fields |= {
            name: sum(getattr(source, name) for source in self.sources) for name in total_fields
        }
        library_versions = {
            name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules
        }
        return Manifest(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            config=_dump_redacted_config(config),
            demonstration=self.fallback_reason is not None,
            note=self.fallback_reason and format_fallback_note(self.fallback_reason),
            sources=self.sources,
            distinct_words=self.distinct_words,
            words_left_out_share=self.dropped_word_fraction,
            versions={"codetok": VERSION, "python": platform.python_version()} | library_versions,
            **tokenizer_fields,
        )


def format_fallback_note(reason: str) -> str:
    return f"{FALLBACK_NOTICE} {reason}\nNext: {OWN_DATA_HINT}"


def _dump_redacted_config(config: Config) -> dict[str, Any]:
    # pydantic's own JSON mode rejects a path that isn't UTF-8.
    values: dict[str, Any] = json.loads(json.dumps(config.model_dump()))
    for source in values["dataset"] if isinstance(values["dataset"], list) else [values["dataset"]]:
        path = source["path"]
        if isinstance(path, list):
            source["path"] = list(map(redact_url, path))
        elif path:
            source["path"] = redact_url(path)
    return values
