"""Conversion of SentencePiece BPE, a list of scored pieces, to a tokenizer.json.

SentencePiece merges the adjacent pair that forms the highest-scoring piece, so a piece's index in
descending score order is a rank, as in tiktoken.
"""

import json
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import msgspec

from codetok.errors import wrap_as_input_error
from codetok.tokenizer.alphabets import METASPACE
from codetok.tokenizer.build import build_post_processor
from codetok.tokenizer.files.ranks import derive_merges
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.prefix_space import (
    PREPEND,
    REPLACE_SPACES,
    STRIP_PREFIX,
    Json,
    update_prefix_exemption,
)
from codetok.tokenizer.spec import AddedToken

_DECODERS: list[Json] = [
    {"type": "Replace", "pattern": {"String": METASPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


class PieceType(IntEnum):
    """Piece types, which have the same values in GGUF and SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


ADDED_PIECE_TYPES = (PieceType.UNKNOWN, PieceType.CONTROL, PieceType.USER_DEFINED)


def format_placeholder_token(id_: int) -> str:
    """Return llama.cpp's placeholder for an id that has no token."""
    return f"[PAD{id_}]"


class ScoredPiece(NamedTuple):
    text: str
    score: float
    piece_type: int


def convert_pieces(
    name: str,
    pieces: Sequence[ScoredPiece],
    *,
    add_prefix_space: bool,
    bos_eos_ids: tuple[int | None, int | None],
    normalizer_steps: Sequence[Json] = (),
    split_user_defined_first: bool = False,
) -> LoadedTokenizer:
    """Convert `pieces` to a tokenizer.

    `bos_eos_ids` are the ids that the post-processor adds, and `normalizer_steps` run before spaces
    are replaced. With `split_user_defined_first`, user-defined pieces are matched before
    normalisation, as in llama.cpp, so a prefix space follows each. SentencePiece matches them in
    the normalised text.
    """
    added = []
    for id_, (text, _, piece_type) in enumerate(pieces):
        if piece_type in ADDED_PIECE_TYPES:
            is_user_defined = piece_type == PieceType.USER_DEFINED
            normalized = is_user_defined and not split_user_defined_first
            token = AddedToken(text, normalized=normalized, special=not is_user_defined)
            added.append({"id": id_} | msgspec.structs.asdict(token))
    steps = [*normalizer_steps, *([PREPEND] if add_prefix_space else []), REPLACE_SPACES]
    decoders = [*_DECODERS, *([STRIP_PREFIX] if add_prefix_space else [])]
    raw = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": update_prefix_exemption(steps, added)},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": next((p.text for p in pieces if p.piece_type == PieceType.UNKNOWN), None),
            "fuse_unk": True,
            "byte_fallback": any(piece.piece_type == PieceType.BYTE for piece in pieces),
            "vocab": {piece.text: id_ for id_, piece in enumerate(pieces)},
            "merges": _derive_piece_merges(pieces),
        },
    }
    with wrap_as_input_error(f"Can't convert {name}", "Check that its file is complete."):
        backend = LoadedTokenizer(name, json.dumps(raw)).backend
        if bos_eos_ids != (None, None):
            backend.post_processor = build_post_processor(backend, *bos_eos_ids)
    return LoadedTokenizer(name, backend.to_str())


def _derive_piece_merges(pieces: Sequence[ScoredPiece]) -> list[tuple[str, str]]:
    """Return the merges in descending score order, with the longer piece first on a tie.

    Runs of spaces have equal scores. SentencePiece then merges the leftmost pair, which extends the
    longer run.
    """
    normal_pieces = [piece for piece in pieces if piece.piece_type == PieceType.NORMAL]
    normal_pieces.sort(key=lambda piece: (-piece.score, -len(piece.text)))
    return derive_merges({piece.text: rank for rank, piece in enumerate(normal_pieces)})
