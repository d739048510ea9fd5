"""Compare two tokenizers component by component, and find whether each difference changes ids."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from tokenizers import Tokenizer

from codetok.chat.diagnostics import render_sample_chats
from codetok.tokenizer.audit import decode_ordinary_tokens, try_decode_utf8
from codetok.tokenizer.formatting import format_quoted_list, format_quoted_tokens
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import (
    WordSegmenter,
    find_split_counterexample,
    is_split_equivalent,
)
from codetok.tokenizer.probes import flatten_probes
from codetok.tokenizer.spec import PipelineStage
from codetok.verification.probes import build_parity_probes
from codetok.verification.shrink import (
    BatchEncodeFunction,
    Mismatch,
    Tokenization,
    build_tokenization,
    find_and_shrink,
    make_mismatch_predicate,
)

_STAGE_LABELS: dict[PipelineStage, str] = {
    "normalizer": "normaliser",
    "pre_tokenizer": "pre-tokenizer",
    "post_processor": "post-processor",
}
_MAX_TARGETED_PROBES = 5000


@dataclass(frozen=True)
class Difference:
    part: str
    summary: str
    changes_ids: bool
    example: Mismatch | None = None


@dataclass(frozen=True)
class Comparison:
    other: str
    changes_ids: bool
    differences: list[Difference]


def compare_tokenizers(
    first: LoadedTokenizer, second: LoadedTokenizer, texts: Sequence[str] = ()
) -> Comparison:
    """Compare `first` with `second` on the built-in probes and on `texts`."""
    pair = _TokenizerPair(first, second, texts)
    differences = [
        *pair.compare_models(),
        *pair.compare_stages(),
        *pair.compare_special_tokens(),
        *pair.compare_templates(),
    ]
    # Differences that change no ids individually may do so in combination.
    if (
        first.structure != second.structure
        and not any(difference.changes_ids for difference in differences)
        and (example := pair.find_id_mismatch(second.backend, pair.probes, add_special_tokens=True))
    ):
        differences.append(
            Difference("whole", "the combined differences change ids", True, example)
        )
    return Comparison(
        second.name, any(difference.changes_ids for difference in differences), differences
    )


def _make_encoder(backend: Tokenizer, add_special_tokens: bool) -> BatchEncodeFunction:
    encode = partial(backend.encode_batch_fast, add_special_tokens=add_special_tokens)
    return lambda texts: [encoding.ids for encoding in encode(list(texts))]


@dataclass
class _TokenizerPair:
    first: LoadedTokenizer
    second: LoadedTokenizer
    extra_texts: Sequence[str]

    @cached_property
    def probes(self) -> list[str]:
        probe_texts = [
            *flatten_probes(build_parity_probes(self.first)),
            *flatten_probes(build_parity_probes(self.second)),
        ]
        return list(dict.fromkeys([*probe_texts, *self.extra_texts]))

    def find_id_mismatch(
        self, changed: Tokenizer, texts: Sequence[str], *, add_special_tokens: bool = False
    ) -> Mismatch | None:
        """Find a short text whose ids differ between `changed` and the first tokenizer."""
        encode_original = _make_encoder(self.first.backend, add_special_tokens)
        encode_changed = _make_encoder(changed, add_special_tokens)
        text = find_and_shrink(texts, make_mismatch_predicate(encode_original, encode_changed))
        if text is None:
            return None
        expected = build_tokenization(self.first.name, encode_original([text])[0], self.first)
        ids = encode_changed([text])[0]
        actual = build_tokenization(self.second.name, ids, self.second)
        if ids != _make_encoder(self.second.backend, add_special_tokens)([text])[0]:
            # Other components differ too, so neither tokenizer produces these ids.
            actual = build_tokenization("with that component replaced", ids, self.first)
        return Mismatch(text, expected, actual)

    def find_token_mismatch(self, texts: Sequence[str]) -> Mismatch | None:
        """Find a short text that the tokenizers split into different tokens, ignoring ids."""

        def make_token_encoder(
            tokenizer: LoadedTokenizer,
        ) -> Callable[[Sequence[str]], list[list[bytes]]]:
            encode = _make_encoder(tokenizer.backend, add_special_tokens=False)
            return lambda texts: [
                [tokenizer.token_bytes[id_] for id_ in ids] for ids in encode(texts)
            ]

        text = find_and_shrink(
            texts,
            make_mismatch_predicate(
                make_token_encoder(self.first), make_token_encoder(self.second)
            ),
        )
        return None if text is None else self.build_mismatch(text, text)

    def build_mismatch(self, first_text: str, second_text: str) -> Mismatch:
        expected, actual = (
            build_tokenization(
                tokenizer.name, tokenizer.encode(text, parse_special=True), tokenizer
            )
            for tokenizer, text in ((self.first, first_text), (self.second, second_text))
        )
        return Mismatch(first_text, expected, actual)

    def create_backend_with_stage(self, stage: str) -> Tokenizer:
        """Return the first backend with the second's `stage`, to isolate that stage's effect."""
        backend = self.first.create_backend()
        setattr(backend, stage, getattr(self.second.backend, stage))
        return backend

    def compare_stages(self) -> Iterator[Difference]:
        for key, part in _STAGE_LABELS.items():
            first = self.first.structure
            second = self.second.structure
            if first.has_same_stage(second, key):
                continue
            summary = f"{first.describe_stage(key)} vs {second.describe_stage(key)}"
            if key == "pre_tokenizer" and is_split_equivalent(
                self.first.backend.pre_tokenizer, self.second.backend.pre_tokenizer
            ):
                yield Difference(part, f"proven to split every text identically: {summary}", False)
                continue
            is_post_processor = key == "post_processor"
            texts = ["a"] if is_post_processor else self.probes
            if key == "pre_tokenizer" and self._pretokenizer_counterexample:
                texts = [self._pretokenizer_counterexample, *texts]
            example = self.find_id_mismatch(
                self.create_backend_with_stage(key), texts, add_special_tokens=is_post_processor
            )
            displayed_example = example or (
                self.find_pretokenizer_mismatch() if key == "pre_tokenizer" else None
            )
            yield Difference(part, summary, example is not None, displayed_example)

    @cached_property
    def _pretokenizer_counterexample(self) -> str | None:
        return find_split_counterexample(
            self.first.backend.pre_tokenizer, self.second.backend.pre_tokenizer
        )

    def find_pretokenizer_mismatch(self) -> Mismatch | None:
        """Find a text that is pre-tokenized differently, by automaton or else from the probes."""
        first, second = (WordSegmenter(t.backend.pre_tokenizer) for t in (self.first, self.second))
        text = self._pretokenizer_counterexample or find_and_shrink(
            self.probes, make_mismatch_predicate(first, second)
        )
        if text is None:
            return None
        words = Tokenization(self.first.name, first.split_text(text))
        return Mismatch(text, words, Tokenization(self.second.name, second.split_text(text)))

    def compare_models(self) -> Iterator[Difference]:
        first = self.first
        second = self.second
        if first.ordinary_tokens != second.ordinary_tokens:
            summary, has_changed_id = self._summarize_vocab_difference(
                first.ordinary_tokens, second.ordinary_tokens
            )
            example = self.find_id_mismatch(second.backend, self._build_vocabulary_probes())
            yield Difference("vocabulary", summary, has_changed_id or example is not None, example)
        if first.merges != second.merges:
            first_merges = set(first.merges)
            second_merges = set(second.merges)
            summary = (
                f"{len(first_merges - second_merges):,} only in this tokenizer, "
                f"{len(second_merges - first_merges):,} only in the other"
            )
            example = self.find_token_mismatch([*self._build_merge_order_probes(), *self.probes])
            summary = (
                "the same merges in a different order" if first_merges == second_merges else summary
            )
            yield Difference("merges", summary, example is not None, example)
        first_options = _get_model_options(first)
        second_options = _get_model_options(second)
        if first_options != second_options:
            example = self.find_token_mismatch(self.probes)
            summary = f"{json.dumps(first_options)} vs {json.dumps(second_options)}"
            yield Difference("model options", summary, example is not None, example)

    def _summarize_vocab_difference(
        self, first: dict[str, int], second: dict[str, int]
    ) -> tuple[str, bool]:
        """Return a summary of the differences, and whether any shared token has a different id."""
        groups = {
            "only in this tokenizer": ([first[t] for t in first if t not in second], self.first),
            "only in the other": ([second[t] for t in second if t not in first], self.second),
            "with a different id": (
                [first[t] for t in first if second.get(t, first[t]) != first[t]],
                self.first,
            ),
        }
        summaries = [
            f"{name}: {format_quoted_tokens(ids, tokenizer)}"
            for name, (ids, tokenizer) in groups.items()
            if ids
        ]
        return "; ".join(summaries), bool(groups["with a different id"][0])

    def _build_vocabulary_probes(self) -> list[str]:
        first = decode_ordinary_tokens(self.first)
        second = decode_ordinary_tokens(self.second)
        changed = sorted(first.items() ^ second.items())
        return [text for _, text in changed[:_MAX_TARGETED_PROBES]] + self.probes

    def _build_merge_order_probes(self) -> list[str]:
        """Build texts `abc` in which two reordered merges, `a b` and `b c`, compete for `b`."""
        pairs = zip(self.first.merges, self.second.merges, strict=False)
        reordered = [first for first, second in pairs if first != second][:_MAX_TARGETED_PROBES]
        following = defaultdict(list)
        for left, right in reordered:
            following[left].append(right)
        triples = ((a, b, c) for a, b in reordered for c in following[b][:20])
        token_bytes = self.first.token_bytes
        vocab = self.first.vocab
        texts = (
            try_decode_utf8(b"".join(token_bytes[vocab[part]] for part in triple))
            for triple in triples
        )
        return [text for text in texts if text]

    def compare_special_tokens(self) -> Iterator[Difference]:
        first = self.first
        second = self.second
        summary, _ = self._summarize_vocab_difference(first.added_tokens, second.added_tokens)
        first_added, second_added = (
            {t.content: t for t in x.structure.added_tokens} for x in (first, second)
        )
        flagged = [
            token
            for token in first_added
            if second_added.get(token, first_added[token]) != first_added[token]
        ]
        summaries = [
            summary,
            f"with different flags: {format_quoted_list(flagged)}" if flagged else "",
        ]
        if any(summaries):
            changed = first.added_tokens.items() ^ second.added_tokens.items()
            tokens = sorted({token for token, _ in changed}.union(flagged))
            texts = [text for token in tokens for text in (token, f" {token} ", f"a{token}a")]
            candidates = (self.build_mismatch(text, text) for text in texts)
            example = next((e for e in candidates if e.expected.ids != e.found.ids), None)
            yield Difference(
                "special tokens", "; ".join(filter(None, summaries)), bool(example), example
            )
        for role in sorted(first.named_tokens.keys() | second.named_tokens.keys()):
            first_token = first.named_tokens.get(role)
            second_token = second.named_tokens.get(role)
            if first_token != second_token:
                # BOS and EOS are added to a model's input without appearing in the text.
                changes_ids = bool(first_token and second_token) and role in (
                    "bos_token",
                    "eos_token",
                )
                changes_ids &= first.vocab.get(first_token or "") != second.vocab.get(
                    second_token or ""
                )
                summary = f"{role} is {first_token or 'unset'} vs {second_token or 'unset'}"
                yield Difference("special tokens", summary, changes_ids)

    def compare_templates(self) -> Iterator[Difference]:
        first = self.first
        second = self.second
        for name in dict.fromkeys([*first.templates, *second.templates]):
            if first.templates.get(name) == second.templates.get(name):
                continue
            part = "template" if name == "default" else f"template {name}"
            # A tokenizer without this named template falls back to its default one.
            first_template, second_template = (
                t.templates.get(name, t.chat_template) for t in (first, second)
            )
            owners = [t.name for t in (first, second) if name in t.templates]
            owner_summary = f"only {owners[0]} has one" if len(owners) == 1 else ""
            chats = zip(
                render_sample_chats(first, first_template),
                render_sample_chats(second, second_template),
                strict=True,
            )
            texts = next((pair for pair in chats if pair[0] != pair[1]), None)
            if not (first_template and second_template and texts):
                yield Difference(
                    part,
                    owner_summary or "the source differs, but sample chats render identically",
                    False,
                )
                continue
            example = self.build_mismatch(*texts)
            changes_ids = example.expected.ids != example.found.ids
            yield Difference(
                part, owner_summary or "a sample chat renders differently", changes_ids, example
            )


def _get_model_options(tokenizer: LoadedTokenizer) -> dict[str, Any]:
    return {
        "type": type(tokenizer.backend.model).__name__
    } | tokenizer.structure.options.get_enabled_options()
