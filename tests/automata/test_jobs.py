"""End-to-end jobs with patterns that have no fast path, and with the `editor` pre-tokenizer."""

import base64
import logging
import re
from pathlib import Path

import pytest
import tiktoken
from tokenizers import Tokenizer

from codetok import Encoder, InputError, batch_iterator, load_tokenizer, train_tokenizer, verify
from codetok.common.pretokenizers import O200K, create_custom_pretokenizer
from codetok.jobs.extend import extend_tokenizer
from codetok.jobs.prune import prune_tokenizer
from codetok.tokenizer.files.ranks import TiktokenEncoding, convert_tiktoken_encoding
from codetok.tokenizer.pretokenization import (
    PRETOKENIZER_BY_LLAMA_CPP_NAME,
    find_split_counterexample,
)
from codetok.tokenizer.probes import build_general_probes, flatten_probes, sanitize_probe
from tests.support.corpora import (
    get_merges,
    read_stdlib_documents,
    train_reference_bpe,
    write_jsonl,
)
from tests.support.environment import require_library

TEXTS = [*read_stdlib_documents(8), *map(sanitize_probe, flatten_probes(build_general_probes()))]
CUSTOM_PATTERN = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d{1,2}|\n[ \t]*| +(?= )|[^\w\s]{1,4}"


def encode_with_kernels(tokenizer):
    encoder = Encoder(tokenizer)
    assert encoder.is_fast
    encoder.encode("a " * 3_000_000)
    return [encoder.encode(text).tolist() for text in TEXTS]


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern", [CUSTOM_PATTERN, rf"(?<=\.)\w+|{CUSTOM_PATTERN}"], ids=["automaton", "look behind"]
)
def test_custom_pattern_merges_equal_bpe_trainer(pattern, configure, corpus, caplog):
    caplog.set_level(logging.WARNING)
    run = train_tokenizer(configure({"path": str(corpus), "holdout": 0}, regex=pattern))
    tokenizer = Tokenizer.from_file(str(run.folder / "tokenizer.json"))
    assert get_merges(tokenizer) == get_merges(
        train_reference_bpe(read_stdlib_documents(), create_custom_pretokenizer(pattern), 2000)
    )
    assert ("(?<=" in caplog.text) == (pattern != CUSTOM_PATTERN)


def test_custom_pattern_counts_a_large_document(configure, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["someName = 12\n" * 400_000])
    run = train_tokenizer(configure({"path": str(path), "holdout": 0}, regex=CUSTOM_PATTERN))
    assert b"Name" in load_tokenizer(run.folder).token_bytes


@pytest.mark.slow
def test_tekken_kernel_ids_match_mistral_common():
    path = Path(require_library("mistral_common").__file__).with_name("data") / "tekken_240718.json"
    reference = require_library("mistral_common.tokens.tokenizers.tekken").Tekkenizer.from_file(
        path
    )
    assert encode_with_kernels(path) == [reference.encode(text, False, False) for text in TEXTS]


@pytest.mark.slow
def test_llama_4_kernel_ids_match_tiktoken():
    directory = Path(require_library("llama_models").__file__).with_name("llama4")
    assert O200K.pattern in (directory / "tokenizer.py").read_text()
    lines = map(bytes.split, (directory / "tokenizer.model").read_bytes().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    reference = tiktoken.Encoding(
        "", pat_str=O200K.pattern, mergeable_ranks=ranks, special_tokens={}
    )
    tokenizer = convert_tiktoken_encoding("Llama 4", TiktokenEncoding(ranks, O200K.pattern, {}, {}))
    assert encode_with_kernels(tokenizer) == [reference.encode_ordinary(text) for text in TEXTS]


@pytest.fixture(scope="module")
def editor_directory(configure):
    return train_tokenizer(configure(splitter="editor")).folder


def count_unstable_cursors(directory, texts):
    """Count the cursors at line ends and after indents where truncation changes earlier tokens."""
    encode = load_tokenizer(directory).encode
    changed_count = 0
    for text in texts:
        full_ids = encode(text)
        for cursor in re.finditer(r"(?<=\S)(?=\r?\n)|\n(?: *|\t*)(?=\S)", text):
            prefix_ids = encode(text[: cursor.end()])
            changed_count += full_ids[: len(prefix_ids)] != prefix_ids
    return changed_count


@pytest.fixture(scope="module")
def excerpts(unseen):
    texts = [text[3000:3800] for text in unseen]
    return texts + [text.replace("    ", "\t").replace("\n", "\r\n") for text in texts]


def test_editor_tokens_are_stable_at_line_ends_and_indents(editor_directory, trained, excerpts):
    assert count_unstable_cursors(editor_directory, excerpts) == 0
    assert count_unstable_cursors(trained(), excerpts) > 100


def test_editor_tokens_stay_stable_after_extend_and_prune(
    editor_directory, configure, excerpts, tmp_path
):
    extended = extend_tokenizer(editor_directory, 300, configure(), out=tmp_path / "a")
    pruned = prune_tokenizer(extended.folder, 1500, configure(), out=tmp_path / "b")
    assert extended.manifest.splitter == pruned.manifest.splitter == "editor"
    assert count_unstable_cursors(extended.folder, excerpts) == 0
    assert count_unstable_cursors(pruned.folder, excerpts) == 0


def test_encoder_uses_kernels_for_a_long_digit_run(editor_directory, monkeypatch):
    monkeypatch.setattr("codetok.encoding.encoder._MIN_BYTES_FOR_TABLES", 10**9)
    monkeypatch.delattr(Encoder, "_encode_with_tokenizers")
    assert len(Encoder(editor_directory).encode("1234567890" * 600)) == 6000


def test_editor_tokenizer_passes_verification_in_every_runtime(editor_directory, llama):
    result = verify(editor_directory, require="all", llama_tokenize=llama, long_runs=False)
    assert (result.passed, result.llama_cpp_name, result.warnings) == (True, "superbpe", [])


def test_editor_loss_mask_includes_the_leading_indent_of_a_reply(editor_directory):
    messages = [
        {"role": "user", "content": "Continue."},
        {"role": "assistant", "content": "    x = 1"},
    ]
    [batch] = batch_iterator([{"messages": messages}], editor_directory)
    loss_ids = [int(label) for label in batch["labels"][0] if label >= 0]
    tokenizer = load_tokenizer(editor_directory)
    assert tokenizer.decode(loss_ids) == "    x = 1<|im_end|>"
    prompt = "<|im_start|>user\nContinue.<|im_end|>\n<|im_start|>assistant\n"
    expected = [*tokenizer.encode(prompt, parse_special=True), *loss_ids]
    assert batch["input_ids"][0][: len(expected)].tolist() == expected


def test_train_rejects_settings_that_the_pretokenizer_does_not_support(configure):
    with pytest.raises(InputError, match=r"^(?=.*training\.engine).*\beditor\b"):
        train_tokenizer(configure(splitter="editor", engine="reference"))
    config = configure(splitter="deepseek")
    output = config.output.model_copy(update={"exports": ("tiktoken",)})
    with pytest.raises(InputError, match=r"^(?=.*tiktoken)(?=.*deepseek).*(regex|pattern)"):
        train_tokenizer(config.model_copy(update={"output": output}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pretokenizer_name", "llama_cpp_name"), [("o200k", "gpt-4o"), ("deepseek", "deepseek-v3")]
)
def test_export_warns_when_llama_cpp_pretokenizer_is_approximate(
    pretokenizer_name, llama_cpp_name, trained, llama, cli
):
    result = cli("export", trained(pretokenizer_name), "--format", "gguf", "--out", "a.gguf")
    pretokenizer = load_tokenizer(trained(pretokenizer_name)).backend.pre_tokenizer
    counterexample = find_split_counterexample(
        pretokenizer, PRETOKENIZER_BY_LLAMA_CPP_NAME[llama_cpp_name].to_hf_pretokenizer()
    )
    assert result.status == 0 and counterexample
    assert llama_cpp_name in result.err and ascii(counterexample) in result.err
