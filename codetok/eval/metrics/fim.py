"""Measure fill-in-the-middle (FIM) tokens, layout overhead and token stability at a cursor.

These metrics re-encode text, so they use a bounded sample of excerpts.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from random import Random
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from codetok.encoding.encoder import Encoder, encode_flat
from codetok.eval.result import FimMetrics, FimToken
from codetok.fim.formats import LAYOUTS, FimFormat, RepositoryFile, Segment
from codetok.fim.spans import CharacterSpanSampler
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_marker_token
from codetok.tokenizer.special_tokens import Marker

EXCERPT_COUNT = 500
EXCERPT_CHARACTERS = 600
REQUIRED_ROLES = ("prefix", "suffix", "middle", "end")
# Cursor positions where an editor requests a completion: result field -> description.
LINE_CURSORS = {
    "cursor_at_line_end": "at a line's end",
    "cursor_at_line_start": "at a line's start",
    "cursor_after_indent": "after the indent",
}
CURSORS: dict[str, str] = LINE_CURSORS | {"cursor_anywhere": "at any character"}

_FORMAT = FimFormat()
_LINE_END = re.compile(r"(?<=[^\r\n])\r?\n")
_INDENT = re.compile(r"(?<=\n)[ \t]*(?=\S)")  # zero-length match on an unindented line


class Excerpt(NamedTuple):
    text: str
    cursors: dict[str, int]  # offsets by `CURSORS` key; positions absent from the text are omitted
    layouts: dict[str, list[Segment]]


def sample_excerpts(texts: Sequence[str], seed: int) -> list[Excerpt]:
    """Sample excerpts, cursors and FIM spans for all tokenizers, weighting texts by length."""
    random = Random(seed)
    candidates = [text for text in texts if len(text) > 1]
    if not candidates:
        return []
    sampled_texts = random.choices(candidates, [len(text) for text in candidates], k=EXCERPT_COUNT)
    return [_sample_excerpt(text, random) for text in sampled_texts]


def _sample_excerpt(document: str, random: Random) -> Excerpt:
    start = random.randint(0, max(0, len(document) - EXCERPT_CHARACTERS))
    start = document.rfind("\n", max(0, start - EXCERPT_CHARACTERS), start) + 1 or start
    text = document[start : start + EXCERPT_CHARACTERS]
    fim_parts = CharacterSpanSampler().sample(text, random)
    layouts = {layout: _FORMAT.arrange(fim_parts, layout) for layout in LAYOUTS}
    layouts["repository"] = _FORMAT.arrange_repository(
        "owner/project", [RepositoryFile("src/main.py", fim_parts, "psm")]
    )
    indents = [match.span() for match in _INDENT.finditer(text)]
    offsets_by_position: dict[str, Sequence[int]] = {
        "cursor_at_line_end": [match.start() for match in _LINE_END.finditer(text)],
        "cursor_at_line_start": [indent_start for indent_start, _ in indents],
        "cursor_after_indent": [
            indent_end for indent_start, indent_end in indents if indent_end > indent_start
        ],
        "cursor_anywhere": range(1, len(text)),
    }
    cursors = {
        name: random.choice(offsets) for name, offsets in offsets_by_position.items() if offsets
    }
    return Excerpt(text, cursors, layouts)


def inspect_fim_tokens(tokenizer: LoadedTokenizer) -> list[FimToken]:
    fim_tokens = []
    for marker in Marker:
        token = find_marker_token(tokenizer, marker, include_ordinary=True)
        ids = tokenizer.encode(f"x{token}y", parse_special=True) if token else []
        fim_tokens.append(FimToken(marker.value, token, tokenizer.vocab.get(token or "") in ids))
    return fim_tokens


def find_unusable_fim_tokens(fim: FimMetrics) -> list[FimToken]:
    """Return the tokens in `REQUIRED_ROLES` that are missing or do not encode to a single id."""
    return [token for token in fim.tokens if token.role in REQUIRED_ROLES and not token.atomic]


def measure_cursors(encoder: Encoder, excerpts: Sequence[Excerpt]) -> dict[str, float]:
    """Return the fraction of cursors that change the preceding tokens, by cursor position."""
    ids = _encode_unique_texts(
        encoder,
        (
            excerpt.text[:offset]
            for excerpt in excerpts
            for offset in (None, *excerpt.cursors.values())
        ),
    )
    changed = defaultdict(list)
    for text, cursors, _ in excerpts:
        for name, cursor in cursors.items():
            prefix_ids = ids[text[:cursor]]
            changed[name].append(prefix_ids != ids[text][: len(prefix_ids)])
    return {name: fmean(flags) for name, flags in changed.items()}


def measure_fim(encoder: Encoder, excerpts: Sequence[Excerpt], datasets: list[str]) -> FimMetrics:
    fim = FimMetrics(encoder.tokenizer.name, inspect_fim_tokens(encoder.tokenizer))
    if not excerpts:
        return fim
    texts = {excerpt.text for excerpt in excerpts}
    segments = (
        segment for excerpt in excerpts for layout in excerpt.layouts.values() for segment in layout
    )
    ids = _encode_unique_texts(
        _FORMAT.create_segment_encoder(encoder),
        (segment for segment in segments if isinstance(segment, str)),
    )
    plain_ids = _encode_unique_texts(encoder, texts)

    def count_extra_tokens(excerpt: Excerpt, layout: str) -> int:
        # Each marker counts as one token, even if the tokenizer does not have it yet.
        segments = excerpt.layouts[layout]
        token_count = sum(
            len(ids[segment]) if isinstance(segment, str) else 1 for segment in segments
        )
        return token_count - len(plain_ids[excerpt.text]) - 1  # A non-FIM document also has EOS.

    return replace(
        fim,
        datasets=datasets,
        excerpts=len(texts),
        bytes=sum(len(text.encode()) for text in texts),
        extra_tokens={
            name: fmean(count_extra_tokens(excerpt, name) for excerpt in excerpts)
            for name in excerpts[0].layouts
        },
        **measure_cursors(encoder, excerpts),
    )


def _encode_unique_texts(encoder: Encoder, texts: Iterable[str]) -> dict[str, list[int]]:
    unique_texts = list(dict.fromkeys(texts))
    return dict(zip(unique_texts, encode_flat(encoder, unique_texts).tolist(), strict=True))
