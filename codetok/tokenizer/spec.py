"""A typed view of tokenizer.json, which code outside this package uses instead of the JSON."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

from codetok.automata.steps import flatten_steps

PipelineStage = Literal["normalizer", "pre_tokenizer", "post_processor", "decoder"]

UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")


class PipelineStep(msgspec.Struct, frozen=True):
    """One step of a normaliser or pre-tokenizer. Each type uses only some of the options."""

    type: str = ""
    pattern: dict[str, str] = {}  # under the key "Regex" or "String"
    behavior: str = ""
    invert: bool = False
    individual_digits: bool = False
    add_prefix_space: bool = False
    use_regex: bool = True


class AddedToken(msgspec.Struct, frozen=True):
    """A token that is matched literally, before pre-tokenization."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True

    @property
    def is_context_dependent(self) -> bool:
        return self.single_word or self.lstrip or self.rstrip


class ModelOptions(msgspec.Struct, frozen=True):
    ignore_merges: bool | None = False  # Encode a word that is in the vocabulary as one token.
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool | None = False
    fuse_unk: bool | None = False
    unk_token: str | None = None
    unk_id: int | None = None
    max_input_chars_per_word: int | None = None

    def get_enabled_options(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value}


def _parse_field(key: str, part: msgspec.Raw) -> Any:
    return part if key in ("vocab", "merges") else msgspec.json.decode(part)


@dataclass(frozen=True)
class TokenizerSpec:
    """A parsed tokenizer.json. `raw` must be a definition that `tokenizers` accepts."""

    raw: dict[str, Any]

    @classmethod
    def from_json(cls, definition: str) -> TokenizerSpec:
        """Parse `definition`, deferring the vocabulary and merges, which are most of the file."""
        parts = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
        raw = {key: _parse_field(key, part) for key, part in parts.items() if key != "model"}
        if "model" in parts:
            model = msgspec.json.decode(parts["model"], type=dict[str, msgspec.Raw])
            raw["model"] = {key: _parse_field(key, part) for key, part in model.items()}
        return cls(raw)

    @cached_property
    def options(self) -> ModelOptions:
        return msgspec.convert(self.raw["model"], ModelOptions)

    @cached_property
    def model_vocab(self) -> dict[str, int]:
        """The BPE model's vocabulary, which may or may not include the added tokens."""
        return msgspec.json.decode(self.raw["model"]["vocab"], type=dict[str, int])

    @property
    def merges(self) -> list[tuple[str, str]]:
        raw_merges = self.raw["model"].get("merges", b"[]")
        merges = msgspec.json.decode(raw_merges, type=list[tuple[str, str] | str])
        return [merge.partition(" ")[::2] if isinstance(merge, str) else merge for merge in merges]

    @cached_property
    def added_tokens(self) -> list[AddedToken]:
        return msgspec.convert(self.raw.get("added_tokens") or [], list[AddedToken])

    @cached_property
    def normalizers(self) -> list[str]:
        """The type of each step, such as NFC."""
        return [step.get("type", "unknown") for step in self.get_raw_steps("normalizer")]

    @cached_property
    def pre_tokenizers(self) -> list[PipelineStep]:
        return msgspec.convert(self.get_raw_steps("pre_tokenizer"), list[PipelineStep])

    @property
    def has_byte_level_decoder(self) -> bool:
        """Whether decoding only concatenates the tokens' bytes."""
        return [step.get("type") for step in self.get_raw_steps("decoder")] == ["ByteLevel"]

    @property
    def has_simple_normalizer(self) -> bool:
        """Whether the normaliser is absent or is a single Unicode normalisation form."""
        return len(self.normalizers) <= 1 and set(self.normalizers) <= set(UNICODE_FORMS)

    @property
    def truncation_length(self) -> int | None:
        return (self.raw.get("truncation") or {}).get("max_length")

    @property
    def has_padding(self) -> bool:
        return bool(self.raw.get("padding"))

    @property
    def has_pair_type_ids(self) -> bool:
        """Whether the second text of a pair gets different type ids, as in BERT."""
        pieces = (
            piece for step in self.get_raw_steps("post_processor") for piece in step.get("pair", ())
        )
        return any(part.get("type_id") for piece in pieces for part in piece.values())

    def has_same_stage(self, other: TokenizerSpec, stage: PipelineStage) -> bool:
        return self.raw.get(stage) == other.raw.get(stage)

    def describe_stage(self, stage: PipelineStage) -> str:
        descriptions = []
        for step in self.get_raw_steps(stage):
            options = json.dumps({k: v for k, v in step.items() if k != "type"}, ensure_ascii=False)
            descriptions.append(f"{step.get('type')}({options[1:-1][:240]})")
        return " then ".join(descriptions) or "none"

    def get_raw_steps(self, stage: PipelineStage) -> list[dict[str, Any]]:
        return flatten_steps(self.raw.get(stage))
