"""Measure tokenization of fixed probe texts, independent of the datasets."""

import keyword
from itertools import pairwise

from codetok.encoding.encoder import Encoder, encode_flat, get_continuation_encoder
from codetok.encoding.offsets import compute_token_spans
from codetok.eval.result import ProbeMetrics


def _build_probe_function(indent: str, newline: str = "\n") -> str:
    lines = [
        (0, "def total(rows):"),
        (1, "result = 0"),
        (1, "for row in rows:"),
        (2, "if row.valid:"),
        (3, "result += row.size"),
        (1, "return result"),
    ]
    return "".join(indent * depth + line + newline for depth, line in lines)


# The same function in each indentation style, because a corpus rarely contains all styles.
INDENTATION_PROBES = {
    "no indentation": _build_probe_function(""),
    "2 spaces": _build_probe_function("  "),
    "4 spaces": _build_probe_function("    "),
    "tabs": _build_probe_function("\t"),
    "nested": _build_probe_function("    ").replace("\n ", "\n" + " " * 17),
    "CRLF": _build_probe_function("    ", "\r\n"),
}
PROBES = INDENTATION_PROBES | {
    "identifiers": "max_retry_count\nHttpRequestHandler\nDEFAULT_TIMEOUT_SECONDS\ngetStatusCode",
    "numbers": "limits = [7, 42, 1024, 65536, 3.14159, 1e-05, 0xFF00, 1_000_000]",
    "comments": '# Skip the header row.\n"""Return the parsed value, or None if it is missing."""',
}

# Texts that lossy tokenizers commonly alter. Every evaluation round-trips them.
EDGE_CASE_DATASET = "awkward texts"
EDGE_CASE_TEXTS = (
    "x² = ﬁle_size / ½",  # NFKC and NFKD
    "cafe\u0301 = caf\u00e9",  # NFC and NFD
    "if a:\r\n\tB()  \r\n\r\n",
    " leading = a , b . c\n\n\n",
    'q = "Ω 中文 🦀\u00a0\u200b"',
    "".join(map(chr, range(128))),
    's = "<|endoftext|><|fim_prefix|>"',
)


def measure_probes(encoder: Encoder) -> ProbeMetrics:
    continuation_encoder = get_continuation_encoder(encoder)

    def count_tokens(texts: list[str]) -> list[int]:
        return list(encode_flat(continuation_encoder, texts).lengths.tolist())

    def find_split_keywords(prefix: str) -> list[str]:
        pairs = zip(
            keyword.kwlist, count_tokens([prefix + word for word in keyword.kwlist]), strict=True
        )
        return [word for word, count in pairs if count != 1]

    # A word follows the spaces, as some tokenizers special-case trailing whitespace.
    one_space, eight_spaces = count_tokens(["x\n y", f"x\n{' ' * 8}y"])
    return ProbeMetrics(
        tokenizer=encoder.tokenizer.name,
        tokens={name: _split_at_token_boundaries(encoder, text) for name, text in PROBES.items()},
        keywords=len(keyword.kwlist),
        split_keywords=find_split_keywords(""),
        split_keywords_after_space=find_split_keywords(" "),
        whitespace_merges=eight_spaces - one_space < 7,
    )


def _split_at_token_boundaries(encoder: Encoder, text: str) -> list[str]:
    """Split ASCII `text` at token ends. Dropped whitespace is attached to the next token."""
    ends = compute_token_spans(encoder.tokenizer, [text], [encoder.encode(text)]).ends
    return [text[start:end] for start, end in pairwise([0, *ends.tolist()])]
