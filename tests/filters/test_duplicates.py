"""Deduplication agrees with exact Jaccard similarity, for any workers, cluster or resume."""

import gzip
import json
import random
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codetok import Config, InputError, documents, train_tokenizer
from codetok.jobs.extend import extend_tokenizer
from codetok.kernels import filters, sketch
from codetok.kernels.texts import TextBatch
from tests.support.cluster import ChunkSizePlugin, start_local_cluster
from tests.support.corpora import make_tree, read_stdlib_documents, write_jsonl
from tests.support.runs import build_config, read_results, run_training
from tests.support.shards import build_pack_config, read_shard_files, run_pack

pytestmark = pytest.mark.usefixtures("small_tasks")
DEDUPLICATE = {"clean": ["duplicates"]}


def collect_five_grams(text):
    words = text.split()
    return set(zip(*(words[offset:] for offset in range(5)), strict=False))


def compute_jaccard(left, right):
    return len(left & right) / max(len(left | right), 1)


def replace_random_lines(text, fraction, seed=0):
    generator = random.Random(seed)
    lines = text.split("\n")
    return "\n".join(
        f"x = {generator.random()}" if generator.random() < fraction else line for line in lines
    )


def read_document_texts(*sources, split="all"):
    return [document.text for document in documents(build_pack_config(*sources), split=split)]


@pytest.fixture(scope="module")
def modules():
    return [text for text in read_stdlib_documents() if len(text) > 5000]


@pytest.mark.slow
def test_deduplication_drops_similar_pairs_and_keeps_dissimilar_pairs(modules, tmp_path):
    def measure_pair(number, fraction):
        pair = [modules[number], replace_random_lines(modules[number], fraction, number)]
        rows = write_jsonl(tmp_path / "pair.jsonl", pair)
        return compute_jaccard(*map(collect_five_grams, pair)), len(
            read_document_texts({"path": str(rows), **DEDUPLICATE})
        ) == 1

    results = [
        measure_pair(n, fraction) for n in range(len(modules)) for fraction in (0.02, 0.04, 0.5)
    ]
    similar = [is_dropped for similarity, is_dropped in results if similarity >= 0.85]
    dissimilar = [is_dropped for similarity, is_dropped in results if similarity < 0.4]
    assert len(similar) > 40 and sum(similar) >= 0.95 * len(similar)
    assert len(dissimilar) > 30 and not any(dissimilar)


def test_deduplication_ignores_whitespace_and_matches_edited_prose(modules, tmp_path):
    prose = " ".join(modules[1].split())
    texts = [modules[0], "\r\n".join(f"\t{line}" for line in modules[0].split("\n"))]
    texts += [prose, f"A new opening. {prose[:3000]} Another sentence. {prose[3000:]}"]
    rows = write_jsonl(tmp_path / "a.jsonl", texts)
    assert read_document_texts({"path": str(rows), **DEDUPLICATE}) == [modules[0], prose]


def test_deduplication_keeps_distinct_short_documents(tmp_path):
    texts = [f"x = {n}" for n in range(20_000)]
    rows = write_jsonl(tmp_path / "a.jsonl", texts * 2)
    assert sorted(read_document_texts({"path": str(rows), **DEDUPLICATE})) == sorted(texts)


@pytest.fixture
def vendored_tree(modules, tmp_path):
    """Create three directories, each with a vendored copy of one library and four unique files."""
    files = {}
    for number, directory in enumerate("abc"):
        files |= {
            f"{directory}/{n}.py": replace_random_lines(modules[n], 0.01, number) for n in range(12)
        }
        files |= {f"{directory}/own{n}.py": modules[12 + 4 * number + n] for n in range(4)}
    return make_tree(tmp_path / "tree", files)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"holdout_by": "folder"}], ids=str)
def test_holdout_has_no_near_duplicate_in_training(keys, vendored_tree, tmp_path):
    source = {"path": str(vendored_tree), "holdout": 0.5, **keys}
    training, held_out = (
        read_document_texts(source, split=split) for split in ("train", "validation")
    )
    assert training and held_out and len(training + held_out) == 24
    assert (
        max(
            compute_jaccard(*p)
            for p in combinations(map(collect_five_grams, training + held_out), 2)
        )
        < 0.5
    )
    [record] = run_training(vendored_tree, tmp_path / "out", source).manifest.sources
    assert record.rows_held_out == len(held_out)
    assert bool(record.groups_held_out) == bool(keys) and set(record.groups_held_out) < set("abc")


def test_extend_deduplicates_training_and_holdout_data(vendored_tree, trained, tmp_path):
    deduplicated = write_jsonl(
        tmp_path / "once.jsonl", read_document_texts({"path": str(vendored_tree)})
    )
    for name, path in (("a", vendored_tree), ("b", deduplicated)):
        config = build_pack_config({"path": str(path), "holdout": 0})
        extend_tokenizer(trained(), 200, config, out=tmp_path / name)
    tokenizer_files = [(tmp_path / name / "tokenizer.json").read_bytes() for name in "ab"]
    assert tokenizer_files[0] == tokenizer_files[1]
    extend_tokenizer(
        trained(),
        200,
        build_pack_config({"path": str(vendored_tree), "holdout": 0.3}),
        out=tmp_path / "c",
    )
    lines = (tmp_path / "c/heldout.jsonl").read_text().splitlines()
    assert (
        set()
        < {json.loads(line)["text"] for line in lines}
        < set(read_document_texts({"path": str(deduplicated)}))
    )


def test_deduplication_spans_sources_and_invalidates_cached_counts(modules, tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", modules[:5])
    second = write_jsonl(tmp_path / "b.jsonl", modules[3:9])
    sources = [{"path": str(path), **DEDUPLICATE} for path in (first, second)]
    assert sorted(read_document_texts(*sources)) == sorted(modules[:9])

    def count_rows_read(sources):
        config = Config(**build_config("", tmp_path / "out") | {"dataset": sources})
        return [source.rows_read for source in train_tokenizer(config).manifest.sources]

    assert count_rows_read(sources) == [5, 4]
    entry = json.loads((tmp_path / "out/left_out.jsonl").read_text().splitlines()[0])
    assert (entry["path"], entry["twin"]) == (f"{second}, line 1", f"{first}, line 4")
    assert count_rows_read(sources[::-1]) == [6, 3]
    write_jsonl(second, modules[4:9])
    assert count_rows_read(sources[::-1]) == [5, 4]


@pytest.fixture(scope="module")
def corpus_directory(short_documents, tmp_path_factory):
    """Write shuffled near-duplicates in each source format."""
    directory = tmp_path_factory.mktemp("stored")
    texts = short_documents[:500] + [f"{text}\n# edited" for text in short_documents[:250]]
    random.Random(0).shuffle(texts)
    lines = write_jsonl(directory / "a.jsonl", texts).read_bytes().splitlines(keepends=True)
    shards = {f"gzip/{n}.jsonl.gz": gzip.compress(b"".join(lines[n::3]), 0) for n in range(3)}
    pq.write_table(pa.table({"text": texts}), directory / "a.parquet", row_group_size=200)
    return make_tree(directory, shards | {f"tree/{n}.py": text for n, text in enumerate(texts)})


@pytest.fixture(scope="module")
def cluster():
    with start_local_cluster() as client:
        yield client


def interrupt_run(update):
    if update.stage.startswith(("Counting", "Packing")) and update.done > 400_000:
        raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{}, {"max_samples": 400}], ids=str)
@pytest.mark.parametrize("name", ["a.jsonl", "gzip", "a.parquet", "tree"])
def test_deduplication_is_independent_of_workers_resume_and_cluster(
    name, limit, corpus_directory, cluster, tmp_path
):
    cluster.register_plugin(ChunkSizePlugin())
    keys = {"clean": True, "holdout": 0.1, **limit}

    def train_and_read_results(directory, **training):
        run = run_training(
            corpus_directory / name, tmp_path / directory, keys, vocab_size=400, **training
        )
        [source] = run.manifest.sources
        drop_log = (run.folder / "left_out.jsonl").read_text()
        return read_results(run.folder), drop_log, source.cleaning, source.rows_read

    expected = train_and_read_results("one", workers=1)
    assert expected[-1] == 400 if limit else 480 < expected[-1] <= 500
    assert train_and_read_results("three", workers=3) == expected
    assert train_and_read_results("cluster", scheduler=cluster.address) == expected
    with pytest.raises(KeyboardInterrupt):
        run_training(
            corpus_directory / name, tmp_path / "stopped", keys, interrupt_run, vocab_size=400
        )
    assert train_and_read_results("stopped", workers=3) == expected
    assert train_and_read_results("stopped") == expected  # from the saved counts

    held_out = (tmp_path / "one/heldout.jsonl").read_text().splitlines()
    validation_texts = read_document_texts(
        {"path": str(corpus_directory / name), **keys}, split="validation"
    )
    assert sorted(validation_texts) == sorted(json.loads(line)["text"] for line in held_out)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gzip", "tree"])
def test_packed_shards_are_independent_of_resume_and_cluster(
    name, corpus_directory, cluster, trained, tmp_path
):
    cluster.register_plugin(ChunkSizePlugin())
    source = {"path": str(corpus_directory / name), "clean": True}
    run_pack(trained(), tmp_path / "one", source, training={"workers": 1})
    with pytest.raises(KeyboardInterrupt):
        run_pack(trained(), tmp_path / "other", source, progress=interrupt_run)
    run_pack(trained(), tmp_path / "other", source, training={"scheduler": cluster.address})
    assert read_shard_files(tmp_path / "other") == read_shard_files(tmp_path / "one")
    assert read_shard_files(tmp_path / "one")["left_out.jsonl"].count(b'"duplicate"') >= 245


def test_deduplication_rejects_more_than_max_documents(corpus_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("codetok.filters.duplicates.MAX_DOCUMENTS", 100)
    with pytest.raises(InputError, match=r"\b100\b.*dataset\.clean"):
        run_training(corpus_directory / "tree", tmp_path)


FRAGMENTS = st.sampled_from(
    [b"\n", b"\r\n", b" ", b"7", b"ab", "é".encode(), b"x1" * 40, b"y" * 1001]
)
DOCUMENTS = st.lists(st.lists(FRAGMENTS, max_size=12).map(b"".join), min_size=1, max_size=5)


def run_kernel(kernel, texts, *arguments):
    joined = TextBatch.from_sequence(texts)
    kernel(joined.data, np.column_stack([joined.starts, joined.ends]), *arguments)
    return arguments[-1].tolist()


@given(DOCUMENTS)
def test_measure_documents_matches_python_reference(texts):
    out = np.empty((len(texts), len(filters.METRICS)), np.int64)
    for text, row in zip(texts, run_kernel(filters.measure_documents, texts, out), strict=True):
        assert row[filters.DIGITS] == text.count(b"7") + text.count(b"1")
        assert row[filters.SPACES] == len(text) - len(b"".join(text.split()))
        assert row[filters.LINE_FEEDS] == text.count(b"\n")
        assert row[filters.NON_ASCII] == 2 * text.count("é".encode())
        assert row[filters.IN_LONG_LINES] == sum(
            len(line) for line in text.splitlines() if len(line) > 1000
        )


@pytest.mark.slow
@given(DOCUMENTS)
def test_sketch_depends_only_on_set_of_stripped_lines(texts):
    def compute_sketches(texts):
        out = np.empty((len(texts), sketch.KEY_COUNT), np.uint64)
        return run_kernel(
            sketch.compute_sketches, texts, np.empty((2, sketch.BIN_COUNT), np.uint64), out
        )

    normalized = [
        b"\n".join(sorted({line.strip() for line in text.split(b"\n")})) for text in texts
    ]
    assert compute_sketches(texts) == [compute_sketches([text])[0] for text in normalized]
