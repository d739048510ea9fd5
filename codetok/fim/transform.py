"""One tokenizer's FIM marker ids, format and sampler, shared by `pack` and `FimEncoder`."""

from random import Random
from typing import NamedTuple

from codetok.encoding.encoder import Encoder
from codetok.errors import InputError
from codetok.fim.formats import FimFormat
from codetok.fim.spans import CharacterSpanSampler, SpanSampler
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.roles import find_end_of_text_token, find_marker_token
from codetok.tokenizer.special_tokens import END_OF_MIDDLE_LITERALS, Marker, get_marker_literals

FIM_MARKERS = (Marker.PREFIX, Marker.SUFFIX, Marker.MIDDLE)


class BoundaryIds(NamedTuple):
    """The ids that start and end an example, matching those used at inference."""

    start: list[int]
    end: int
    end_of_middle: int

    @classmethod
    def from_tokenizer(cls, tokenizer: LoadedTokenizer) -> BoundaryIds:
        end = find_end_of_text_token(tokenizer)
        if end is None:
            raise InputError(
                f"{tokenizer.name} has no EOS token to end documents with. Set eos_token in its "
                "tokenizer_config.json."
            )
        added_tokens = tokenizer.added_tokens
        end_of_middle = next(
            (token for token in END_OF_MIDDLE_LITERALS if token in added_tokens), end
        )
        start, _ = tokenizer.bos_eos_ids
        return cls(start, tokenizer.vocab[end], tokenizer.vocab[end_of_middle])


class FimTransform:
    """FIM settings for one tokenizer. Thread-safe, since each call takes its own `Random`."""

    def __init__(self, encoder: Encoder, spm_rate: float, spm_layout: str) -> None:
        self.format = FimFormat()
        self.sampler: SpanSampler = CharacterSpanSampler()
        self.segment_encoder = self.format.create_segment_encoder(encoder)
        self.boundary_ids = BoundaryIds.from_tokenizer(encoder.tokenizer)
        self._tokenizer = encoder.tokenizer
        self._spm_rate = spm_rate
        self._spm_layout = spm_layout

    def sample_layout(self, random: Random) -> str:
        return self._spm_layout if random.random() < self._spm_rate else "psm"

    def get_marker_id(self, marker: Marker, fix: str, *, is_fim_example: bool = True) -> int:
        """Return the marker's id. The end marker of a FIM example can differ from EOS.

        Raises:
            InputError: The tokenizer lacks the marker. The message ends with `fix`.
        """
        if marker is Marker.END:
            return self.boundary_ids.end_of_middle if is_fim_example else self.boundary_ids.end
        token = find_marker_token(self._tokenizer, marker)
        if token is None:
            raise InputError(
                f"{self._tokenizer.name} has no {get_marker_literals(marker)[0]} token or known "
                f"equivalent. {fix}"
            )
        return self._tokenizer.vocab[token]
