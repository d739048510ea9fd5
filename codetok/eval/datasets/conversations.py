"""Read a chat or preference dataset for an evaluation."""

from codetok.artefact.lineage import Lineage
from codetok.chat.reader import ExampleReader
from codetok.config import Source
from codetok.corpus.read import find_corpus
from codetok.corpus.rows import Skip
from codetok.corpus.size_estimate import estimate_population_size
from codetok.corpus.stats import ReadStats
from codetok.engine.streams import iter_records, read_records
from codetok.eval.datasets.data import EvalDataset, check_dataset_size
from codetok.hub import Hub
from codetok.messages.schemas.detection import extract_example_texts, extract_record_texts
from codetok.messages.schemas.examples import Chat, Example, Preference
from codetok.messages.schemas.turns import InvalidRowError, is_valid_text

_DETECTION_SAMPLE_ROWS = 50


def contains_conversations(source: Source, hub: Hub) -> bool:
    sample_source = source.model_copy(
        update={"shuffle": False, "max_samples": _DETECTION_SAMPLE_ROWS}
    )
    values = [record.value for record in read_records(sample_source, hub)]
    return any(extract_record_texts(value) for value in values if not isinstance(value, Skip))


def read_conversations(
    data: EvalDataset, source: Source, hub: Hub, stats: ReadStats, lineage: Lineage | None
) -> None:
    """Append the usable rows to `data` and record the skipped rows in `stats`."""
    reader = ExampleReader(source.label, data.create_schema_reader())
    corpus = find_corpus(source, hub, as_records=True, lineage=lineage)
    for record, example in reader.read(iter_records(corpus)):
        texts = _extract_message_texts(example)
        if not texts:
            reader.skipped.record(record.location, "no text")
            continue
        data.kind = "chat" if isinstance(example, Chat) else "preference"
        data.records.append(record)
        data.messages.append(texts)
        data.texts.append("".join(texts))
        stats.text_bytes += len(data.texts[-1].encode())
        check_dataset_size(data.name, stats.text_bytes)
    reader.check()
    data.sampled_from = estimate_population_size(corpus, len(data.texts) + reader.skipped.total)
    stats.merge_skips(reader.skipped)
    stats.malformed_rows = reader.skipped.total


def _extract_message_texts(example: Example) -> list[str]:
    """Return the non-empty message texts, or [] if any is invalid. Transcripts stay verbatim."""
    try:
        texts = extract_example_texts(example)
    except InvalidRowError:
        return []
    if isinstance(example, Preference) and example.is_transcript and example.response_texts:
        texts = [example.prompt_text or "", *example.response_texts.values()]
    return [text for text in texts if text] if all(map(is_valid_text, texts)) else []
