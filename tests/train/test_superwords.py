import json
import re
import string
from collections import Counter

import pytest
from tokenizers import Regex, pre_tokenizers

from codetok import InputError, Source, evaluate, load_tokenizer, push, train_tokenizer, visualise
from codetok.common.pretokenizers import QWEN2
from codetok.counts.rules import WordRules
from codetok.eval.metrics.superwords import SUPERWORDS_CAVEAT
from codetok.eval.suite import DatasetConfig, Suite
from codetok.jobs.extend import extend_tokenizer
from codetok.jobs.prune import prune_tokenizer
from codetok.tokenizer.audit import find_unreachable_tokens
from codetok.train.superwords import count_segments
from tests.support.browser import launch_chromium, open_page
from tests.support.corpora import read_stdlib_documents, write_jsonl
from tests.support.derived import assert_every_runtime_agrees, count_tokens
from tests.support.pages import AWKWARD_TEXTS, get_displayed_ids, paste_text

SETTINGS = {"vocab_size": 6000, "superwords": 1200}
SEGMENT_PRETOKENIZER = pre_tokenizers.Split(Regex(r"[^\p{N}\n]+\n*|\n+|\p{N}"), "isolated")
# Whitespace-only lines, CRLF, non-ASCII digits and a special token.
EDGE_CASE_TEXT = "if x² == ٣:\n    \n    y = 12\r\n\r\n  \n\n<|endoftext|>a = b ½ c\n"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    documents = [*read_stdlib_documents(), *(EDGE_CASE_TEXT * repeats for repeats in range(1, 60))]
    path = write_jsonl(tmp_path_factory.mktemp("edge_cases") / "code.jsonl", documents)
    return {"path": str(path), "holdout": 0.1}


@pytest.fixture(scope="module")
def run(configure, source):
    return train_tokenizer(configure(source, **SETTINGS))


def get_last_tokens(directory, count):
    return [
        token.decode(errors="replace") for token in load_tokenizer(directory).token_bytes[-count:]
    ]


def test_superwords_compress_better_than_the_starcoder_pretokenizer(run, configure, source, unseen):
    baseline = train_tokenizer(configure(source, vocab_size=6000, splitter="starcoder"))
    assert count_tokens(run.folder, unseen) < 0.88 * count_tokens(baseline.folder, unseen)
    manifest = run.manifest
    assert (manifest.vocab_size, manifest.superwords, manifest.splitter) == (6000, 1200, "superbpe")
    assert find_unreachable_tokens(load_tokenizer(run.folder)) == []


def test_superwords_span_words_but_not_digits_or_lines(run):
    superwords = get_last_tokens(run.folder, 1200)
    assert any(re.search(r"\w \w", token) for token in superwords)
    assert not [token for token in superwords if re.search("[0-9²٣½]|endoftext", token)]
    assert not [token for token in get_last_tokens(run.folder, 5734) if re.search("\n[^\n]", token)]


def test_saved_pretokenizer_produces_the_same_ids_as_training_segments(run, unseen):
    tokenizer = load_tokenizer(run.folder)
    segmenting_backend = tokenizer.create_backend()
    byte_level_step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    segmenting_backend.pre_tokenizer = pre_tokenizers.Sequence(
        [SEGMENT_PRETOKENIZER, byte_level_step]
    )
    for text in (*unseen[:4], EDGE_CASE_TEXT, *AWKWARD_TEXTS):
        assert tokenizer.encode(text, parse_special=True) == segmenting_backend.encode(text).ids


def test_count_segments_matches_the_reference_pattern():
    documents = ["a 1\n\nb²\n c\r\n\r\n", "\n\né ٣٤x\nb²\n c\r\n"]
    expected = Counter(
        segment.encode()
        for document in documents
        for segment in {segment for segment, _ in SEGMENT_PRETOKENIZER.pre_tokenize_str(document)}
        if not segment.isnumeric()
    )
    actual = count_segments([document.encode() for document in documents], WordRules(QWEN2))
    assert dict(actual.items()) == expected


@pytest.mark.parametrize("reply", ["    return x\n", "\tpass", " y", "  \n  z"])
def test_indented_reply_does_not_merge_with_the_chat_header(run, reply):
    tokenizer, header = load_tokenizer(run.folder), "<|im_start|>assistant\n"
    separate_ids = tokenizer.encode(header, parse_special=True) + tokenizer.encode(reply)
    assert tokenizer.encode(header + reply, parse_special=True) == separate_ids


def test_superword_ids_match_in_every_runtime(run, source):
    data = [Source(path=source["path"], max_bytes=150_000)]
    assert assert_every_runtime_agrees(run.folder, data=data).llama_cpp_name == "superbpe"


@pytest.mark.slow
def test_superword_ids_match_in_the_visualiser(run, unseen, tmp_path):
    tokenizer = load_tokenizer(run.folder)
    # A textarea drops CR.
    text = unseen[0][:2500] + EDGE_CASE_TEXT.replace("\r", "") + AWKWARD_TEXTS[0]
    expected = tokenizer.encode(text, parse_special=True)
    assert max(expected) >= 4800
    visualise("x", tokenizer).save(tmp_path / "page.html")
    with launch_chromium() as browser, open_page(browser, tmp_path / "page.html") as page:
        paste_text(page, text)
        assert get_displayed_ids(page) == expected


def test_conservative_superwords_do_not_mix_operators_and_operands(run, configure, source):
    def find_mixed_tokens(directory):
        symbols = set(string.punctuation) - {"_"}
        return [
            token
            for token in get_last_tokens(directory, 1200)
            if symbols & set(token) and re.search(r"\w", token)
        ]

    conservative = train_tokenizer(configure(source, **SETTINGS, superword_mode="conservative"))
    assert find_mixed_tokens(run.folder) and not find_mixed_tokens(conservative.folder)
    assert conservative.manifest.superwords == 1200


def test_superword_sample_depends_on_seed_but_not_on_workers(configure, source):
    def train_and_hash(seed, workers):
        settings = {"superwords": 300, "superword_sample_bytes": "300kB", "workers": workers}
        seeded_run = train_tokenizer(configure(source | {"seed": seed}, **settings))
        return seeded_run.manifest.files["tokenizer.json"]

    assert train_and_hash(1, 1) == train_and_hash(1, 3) != train_and_hash(2, 1)


def test_report_and_card_state_the_superword_cost_and_push_omits_private_files(run):
    suite = Suite(datasets=(DatasetConfig(heldout=True),), baselines=())
    metrics = evaluate(run.folder, suite).superwords
    assert metrics.count == 1200 and metrics.saving > 0.05
    assert metrics.lexer_alignment[0] < metrics.lexer_alignment[1]
    pushed = push(run.folder, "someone/tokenizer", dry_run=True)
    assert SUPERWORDS_CAVEAT in pushed.card and "1,200" in pushed.card
    public_files = {"README.md", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert set(pushed.files) == public_files


def test_superwords_reject_a_count_table_source(run, configure):
    with pytest.raises(InputError, match=r"training\.superword_sample_bytes"):
        train_tokenizer(configure({"path": str(run.folder), "kind": "counts"}, superwords=10))


def test_extend_and_prune_preserve_superword_constraints(run, configure, source):
    extended = extend_tokenizer(run.folder, 300, configure(source))
    assert (extended.manifest.superwords, extended.manifest.splitter) == (1500, "superbpe")
    assert not [
        token
        for token in get_last_tokens(extended.folder, 300)
        if re.search("\n[^\n]|[0-9]", token)
    ]
    pruned = prune_tokenizer(extended.folder, 3000, configure(source))
    old_to_new = json.loads((pruned.folder / "id_map.json").read_text())["old_to_new"]
    assert 0 < pruned.manifest.superwords == sum(id_ is not None for id_ in old_to_new[4800:])
    assert find_unreachable_tokens(load_tokenizer(pruned.folder)) == []
