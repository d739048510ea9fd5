import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codetok import FimEncoder, InputError
from tests.support.environment import GPT2, SMOLLM2, require_hub_tokenizer, require_library

PRE, SUF, MID, EOT = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|endoftext|>"
REPO, SEP = "<|repo_name|>", "<|file_sep|>"
source_code = st.lists(st.text() | st.sampled_from([PRE, SEP, EOT, "\r\n", "    "])).map("".join)


def split_at_special_tokens(tokenizer, ids):
    """Return each special token with the text that follows it."""
    names = {id_: name for name, id_ in tokenizer.special_tokens.items()}
    segments = [("", [])]
    for id_ in ids:
        if id_ in names:
            segments.append((names[id_], []))
        else:
            segments[-1][1].append(id_)
    return [(name, tokenizer.decode(text_ids)) for name, text_ids in segments]


def reassemble_text(parts):
    """Return the original text: in every layout, the texts after PRE, MID and SUF in order."""
    text_by_marker = dict(parts)
    assert len(text_by_marker) == len(parts)
    return "".join(text_by_marker.get(marker, "") for marker in ("", SEP, PRE, MID, SUF))


@pytest.mark.parametrize(
    ("layout", "order"),
    [
        ("psm", [PRE, "de", SUF, "()", MID, "f x", EOT]),
        ("spm", [SUF, "()", PRE, "de", MID, "f x", EOT]),
        ("spm-joined", [PRE, SUF, "()", MID, "de", "f x", EOT]),
    ],
)
def test_encode_parts_encodes_each_part_separately(tokenizer, layout, order):
    expected = [id_ for part in order for id_ in tokenizer.encode(part, parse_special=True)]
    assert FimEncoder(tokenizer).encode_parts("de", "f x", "()", layout) == expected


@given(source_code, st.sampled_from(["spm", "spm-joined"]), st.integers())
def test_fim_example_reassembles_to_its_source(tokenizer, source, layout, seed):
    ids = FimEncoder(tokenizer, fim_rate=0.9, spm_layout=layout, seed=seed).encode(source)
    parts = split_at_special_tokens(tokenizer, ids)
    assert (reassemble_text(parts), parts[-1]) == (source, (EOT, ""))


@given(st.lists(source_code, max_size=3), st.sampled_from(["qwen", "starcoder2"]), st.integers())
def test_repository_example_reassembles_to_its_files(tokenizer, sources, style, seed):
    files = {f"src/{number}.py": source for number, source in enumerate(sources)}
    _, name, *parts, end = split_at_special_tokens(
        tokenizer, FimEncoder(tokenizer, seed=seed).encode_repository("r", files, style)
    )
    starts = [index for index, (marker, _) in enumerate(parts) if marker == SEP]
    actual = [
        reassemble_text(parts[a:b]) for a, b in zip(starts, [*starts[1:], None], strict=False)
    ]
    assert (name, end) == ((REPO, "r\n" if style == "qwen" else "r"), (EOT, ""))
    assert actual == [f"{path}\n{source}" for path, source in files.items()]


@pytest.mark.parametrize(
    ("style", "header"), [("qwen", f"r\n{SEP}a.py\n{PRE}"), ("starcoder2", f"r{SEP}{PRE}a.py\n")]
)
def test_repository_style_determines_path_position(tokenizer, style, header):
    ids = FimEncoder(tokenizer, fim_rate=1, spm_rate=0).encode_repository("r", {"a.py": ""}, style)
    assert tokenizer.decode(ids) == f"{REPO}{header}{SUF}{MID}{EOT}"


def test_fim_and_spm_rates_are_applied_and_seeded(tokenizer):
    def sample_texts(seed):
        encoder = FimEncoder(tokenizer, fim_rate=0.8, spm_rate=0.25, spm_layout="spm", seed=seed)
        return [tokenizer.decode(encoder.encode("x = 1")) for _ in range(1000)]

    first_token_counts = Counter(re.match(r"<\|\w+\|>|x", text)[0] for text in sample_texts(1))
    assert dict(first_token_counts) == pytest.approx({"x": 200, SUF: 200, PRE: 600}, abs=45)
    assert sample_texts(1) == sample_texts(1) != sample_texts(2)


def test_fim_encoder_rejects_missing_fim_tokens_and_invalid_options(tokenizer):
    with pytest.raises(InputError, match=re.escape(PRE)):
        FimEncoder(require_hub_tokenizer(GPT2))
    with pytest.raises(InputError, match=r"fim_rate.*50"):
        FimEncoder(tokenizer, fim_rate=50)
    with pytest.raises(InputError, match="psm, spm, spm-joined"):
        FimEncoder(tokenizer).encode_parts("", "", "", "pms")


def test_per_call_seed_makes_spans_independent_of_call_order(tokenizer):
    source, seeds = "x = 1\n" * 50, [(epoch, index) for epoch in range(2) for index in range(3)]
    first, second = FimEncoder(tokenizer, fim_rate=1), FimEncoder(tokenizer, fim_rate=1)
    examples = [first.encode(source, seed=seed) for seed in seeds]
    assert examples == [second.encode(source, seed=seed) for seed in reversed(seeds)][::-1]
    assert len(set(map(tuple, examples))) == len(seeds)
    assert examples[0] != FimEncoder(tokenizer, fim_rate=1, seed=1).encode(source, seed=seeds[0])
    files = {"a.py": source}
    assert first.encode_repository("r", files, seed=3) == first.encode_repository(
        "r", files, seed=3
    )


def test_fim_spans_differ_between_data_loader_workers_and_epochs(tokenizer):
    torch, encoder = require_library("torch"), FimEncoder(tokenizer, fim_rate=1)
    loader = torch.utils.data.DataLoader(
        ["x = 1\n" * 50] * 2,
        batch_size=None,
        collate_fn=encoder.encode,
        num_workers=2,
        multiprocessing_context="fork",
        generator=torch.Generator().manual_seed(0),
    )
    assert len({tuple(ids) for _ in range(2) for ids in loader}) == 4


def test_smollm2_repository_marker_matches_its_file_separator():
    tokenizer = require_hub_tokenizer(SMOLLM2)
    ids = FimEncoder(tokenizer, fim_rate=0).encode_repository("r", {"a": "b"}, "starcoder2")
    assert tokenizer.decode(ids) == "<repo_name>r<file_sep>a\nb<|endoftext|>"
