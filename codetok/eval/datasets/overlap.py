"""Detect overlap between an evaluation dataset and a tokenizer's training data."""

from collections.abc import Collection

from codetok.artefact.lineage import Lineage
from codetok.artefact.manifest import Manifest
from codetok.common.paths import iter_local_roots
from codetok.config import Source
from codetok.corpus.discovery.locate import list_files
from codetok.corpus.lineage.files import contains_training_files
from codetok.hub import Hub

# Unrelated projects share short stubs and a few licences, so a match needs length and count.
_MIN_MATCH_CHARACTERS = 200
_MIN_MATCH_COUNT = 3
# A corpus subset may contain this many times fewer held-out documents than expected.
_SAMPLING_TOLERANCE_FACTOR = 3


def is_training_data(
    source: Source,
    texts: list[str],
    manifest: Manifest | None,
    lineage: Lineage,
    held_out: Collection[str],
) -> bool:
    """Return whether `source` overlaps the training data.

    A copied or moved directory is detected by the held-out documents that it contains.
    """
    unique_texts = set(texts)
    shared_texts = unique_texts.intersection(held_out)
    if shared_texts == unique_texts:
        return False
    if 2 * len(shared_texts) > len(held_out) or (
        manifest and _is_corpus_subset(shared_texts, len(unique_texts), held_out, manifest)
    ):
        return True
    records = [record for job in lineage.jobs for record in job]
    if len(list(iter_local_roots(source.paths))) < max(len(source.paths), 1):
        return any(record.identity == source.identity for record in records)
    return bool(records) and contains_training_files(
        list_files(source, Hub(offline=True), needs_records=False), source, lineage
    )


def _is_corpus_subset(
    shared_texts: set[str], document_count: int, held_out: Collection[str], manifest: Manifest
) -> bool:
    """Return whether held-out documents occur at about the same rate as in the full corpus."""
    rate = len(held_out) / max(sum(source.rows_read for source in manifest.sources), 1)
    match_count = sum(len(text) >= _MIN_MATCH_CHARACTERS for text in shared_texts)
    return match_count >= max(_MIN_MATCH_COUNT, rate * document_count / _SAMPLING_TOLERANCE_FACTOR)
