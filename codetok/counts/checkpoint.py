"""Partial or complete counts of one source on disk, keyed by every input that affects them."""

import logging
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import tokenizers

from codetok.common.files import read_checksummed, write_checksummed
from codetok.config import Source, Training
from codetok.corpus.holdout import SplitStats
from codetok.corpus.read import Corpus
from codetok.corpus.sampling import get_plan_settings
from codetok.counts.file import write_counts
from codetok.counts.rules import WordRules
from codetok.counts.spill import Accumulator, PartitionGroup, StoredFile
from codetok.engine.budget import SampleBudget
from codetok.engine.filtering import JOURNAL_FILE_NAME, SourceFilter, measure_valid_journal_bytes
from codetok.engine.plan import ReadPosition, ResumeState, TaskRange, compute_fingerprint

logger = logging.getLogger(__name__)

# Increment this if block planning or run partitioning changes: saved state depends on both. A
# change to a value in `get_plan_settings` is detected without it.
FORMAT_VERSION = 2
_STATE_FILE = "state.msgpack"
_WORDS_FILE = "words.parquet"
# The plan settings to assume for a state that records none.
_LEGACY_PLAN_SETTINGS = [
    2 << 20,
    8 << 20,
    16 << 10,
    256,
    32,
    16,
    256_000_000,
    4 << 20,
    256 << 10,
    4096,
]
_MAX_UNUSED_CHECKPOINTS = 8


class _CheckpointState(msgspec.Struct):
    key: str
    split_stats: SplitStats = msgspec.field(name="tally")
    resume_state: ResumeState = msgspec.field(default=ResumeState(), name="bookmark")
    # Format version 1 stores (block, chunk) instead of `resume_state`.
    position: tuple[int, int] = (0, 0)
    runs: list[StoredFile] = []
    words: StoredFile | None = None  # set once the source has been read to its end
    format_version: int = FORMAT_VERSION
    plan: list[int] | None = None  # the settings that `resume_state` and sampling depend on
    # from `hash_listing`; None if 0.3.0 or earlier started the count
    listing_hash: str | None = None


def compute_checkpoint_key(
    corpus: Corpus, rules: WordRules, sample_bytes: int, preceding: Sequence[Corpus] = ()
) -> str:
    word_rules_key = (rules.pretokenizer.identity, rules.normalizer, sorted(rules.special_tokens))
    # Word boundaries depend on the Unicode tables of `tokenizers`.
    return compute_fingerprint(
        corpus,
        word_rules_key,
        tokenizers.__version__,
        preceding=preceding,
        sample_bytes=sample_bytes,
    )


class Checkpoint:
    """One source's counting progress, which `save` persists atomically."""

    def __init__(
        self,
        directory: Path,
        source: Source,
        empty_stats: SplitStats,
        training: Training,
        listing_hash: str = "",
    ) -> None:
        """Load the state in `directory`, whose name is the key, or start from `empty_stats`."""
        self.directory = directory
        self._interval_seconds = training.checkpoint_seconds
        saved_state = self._load_state(directory.name)
        if saved_state and not _matches_current_plan(saved_state, source):
            logger.warning(
                "Another version of codetok saved the counts of %s with different block settings. "
                "Recounting from scratch.",
                source.label,
            )
            saved_state = None
        if saved_state and not _matches_listing(saved_state, listing_hash):
            saved_state = None
        self._state = saved_state or _CheckpointState(
            directory.name, empty_stats, listing_hash=listing_hash
        )
        self.split_stats = self._state.split_stats
        self.resume_state = self._state.resume_state
        self.bytes_reused = self.split_stats.stats.text_bytes
        self.accumulator = Accumulator(directory, training.memory_limit, self._state.runs)
        self._saved_at = time.monotonic()

    @property
    def words_file(self) -> Path:
        return self.directory / _WORDS_FILE

    @property
    def is_finished(self) -> bool:
        return self._state.words is not None

    @property
    def should_save(self) -> bool:
        return time.monotonic() - self._saved_at >= self._interval_seconds

    def save(self) -> None:
        """Persist the state. `accumulator` and `split_stats` must both match `resume_state`."""
        self.accumulator.spill()
        self._commit_state(
            _CheckpointState(
                self._state.key,
                self.split_stats,
                self.resume_state,
                runs=list(self.accumulator.runs),
            )
        )

    def finish(self, groups: Iterable[PartitionGroup], rules: WordRules) -> Path:
        write_counts(self.words_file, groups, rules)
        self._commit_state(
            _CheckpointState(
                self._state.key,
                self.split_stats,
                self.resume_state,
                words=StoredFile.from_path(self.words_file),
            )
        )
        return self.words_file

    def _commit_state(self, state: _CheckpointState) -> None:
        state.plan = get_plan_settings()
        state.listing_hash = self._state.listing_hash
        content = msgspec.msgpack.encode(state)
        write_checksummed(self.directory / _STATE_FILE, content)
        self._state = state
        self._saved_at = time.monotonic()
        retained_names = {
            _STATE_FILE,
            JOURNAL_FILE_NAME,
            *(file.name for file in _list_stored_files(state)),
        }
        for path in self.directory.iterdir():
            if path.name not in retained_names:
                path.unlink()

    def _load_state(self, key: str) -> _CheckpointState | None:
        try:
            content = read_checksummed(self.directory / _STATE_FILE)
        except FileNotFoundError:
            return None
        try:
            if content:
                state = msgspec.msgpack.decode(content, type=_CheckpointState)
                is_intact = all(
                    StoredFile.from_path(self.directory / file.name) == file
                    for file in _list_stored_files(state)
                )
                is_intact &= (
                    measure_valid_journal_bytes(self.directory)
                    >= state.resume_state.filter_journal_bytes
                )
                if is_intact and state.key == key and state.format_version <= FORMAT_VERSION:
                    self.directory.touch()
                    return _migrate_state(state)
        except msgspec.DecodeError, OSError:
            pass
        logger.warning("The saved counts in %s are corrupt. Recounting.", self.directory)
        return None


class CountJob(NamedTuple):
    """A source to count, with its settings and its checkpoint."""

    corpus: Corpus
    rules: WordRules
    training: Training
    checkpoint: Checkpoint
    source_filter: SourceFilter | None = None


def _migrate_state(state: _CheckpointState) -> _CheckpointState:
    block, chunk = state.position
    if chunk:
        state.resume_state = ResumeState(
            block + 1, (TaskRange(ReadPosition(block, chunk=chunk), block + 1),)
        )
    elif block:
        state.resume_state = ResumeState(block)
    return state


def _matches_listing(state: _CheckpointState, listing_hash: str) -> bool:
    """Compare listing hashes. A partial count without one resumes with its stored hold-out."""
    if state.listing_hash is None and not state.words:
        return True
    return (state.listing_hash or "") == listing_hash


def _matches_current_plan(state: _CheckpointState, source: Source) -> bool:
    if state.words and not source.is_limited:
        return True  # The counts of an entire source are independent of the plan.
    if state.words and state.plan is None:
        # A sample with no recorded plan ended at its first oversized document, regardless of the
        # remaining budget.
        budget = SampleBudget.from_source(source, state.split_stats.stats)
        if (
            source.max_bytes
            and budget.remaining_rows > 0
            and budget.remaining_bytes > budget.slack_bytes
        ):
            return False
    return (state.plan or _LEGACY_PLAN_SETTINGS) == get_plan_settings()


def _list_stored_files(state: _CheckpointState) -> list[StoredFile]:
    return [state.words] if state.words else state.runs


def evict_old_checkpoints(work_directory: Path, active_directories: Iterable[Path]) -> None:
    """Delete the least recently used checkpoints: each edit of a source tree creates a new one."""
    unused_directories = set(work_directory.glob("counts/*")) - set(active_directories)
    for directory in sorted(unused_directories, key=lambda path: -path.stat().st_mtime)[
        _MAX_UNUSED_CHECKPOINTS:
    ]:
        shutil.rmtree(directory, ignore_errors=True)
