"""Reading SentencePiece's tokenizer.model, and updating it to match an edited tokenizer."""

import base64
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
lazy import sentencepiece
lazy from sentencepiece import sentencepiece_model_pb2

from codetok.common.optional_imports import require_library
from codetok.errors import InputError, wrap_as_input_error
from codetok.tokenizer.alphabets import CHARACTERS
from codetok.tokenizer.files.pieces import (
    PieceType,
    ScoredPiece,
    convert_pieces,
    format_placeholder_token,
)
from codetok.tokenizer.loaded import LoadedTokenizer, SentencePieceModel
from codetok.tokenizer.prefix_space import Json
from codetok.tokenizer.probes import RANDOM_GROUP, build_general_probes

logger = logging.getLogger(__name__)

MODEL_FILE = "tokenizer.model"
_ROLES = ("unk", "bos", "eos", "pad")
_UNSUPPORTED_MODEL_TYPES = {1: "Unigram", 3: "word", 4: "character"}
_REMOVE_EXTRA_SPACES: list[Json] = [
    {"type": "Replace", "pattern": {"Regex": r"\A +| +\z| (?= )"}, "content": ""}
]


def is_sentencepiece(head: bytes) -> bool:
    """Return whether `head`, the first bytes of a file, starts a SentencePiece model.

    The tag of its first protobuf field is a newline. A ranks file may also start with a newline,
    but contains only base64 and whitespace.
    """
    return head.startswith(b"\n") and not re.fullmatch(rb"[\w+/=\s]*", head[:64])


def require_sentencepiece() -> None:
    require_library("sentencepiece")
    require_library("protobuf", module="google.protobuf")


def _parse_model(content: bytes, name: object) -> tuple[Any, Any]:
    """Return the parsed ModelProto and a SentencePieceProcessor for it."""
    require_sentencepiece()
    with wrap_as_input_error(f"{name} isn't a valid SentencePiece model", "Download it again."):
        model = sentencepiece_model_pb2.ModelProto.FromString(content)
        return model, sentencepiece.SentencePieceProcessor(model_proto=content)


def load_sentencepiece_model(name: str, path: Path, settings: dict[str, Any]) -> LoadedTokenizer:
    """Load a SentencePiece BPE model. `settings` is the accompanying tokenizer_config.json."""
    content = path.read_bytes()
    model, processor = _parse_model(content, path)
    unsupported_type = _UNSUPPORTED_MODEL_TYPES.get(model.trainer_spec.model_type)
    if unsupported_type:
        raise InputError(
            f"{path} is a SentencePiece {unsupported_type} model, and codetok reads only BPE from "
            "such a file. Pass the model's tokenizer.json: transformers' `save_pretrained` "
            "writes one."
        )
    ids = {role: getattr(processor, f"{role}_id")() for role in _ROLES}
    ids = {role: id_ for role, id_ in ids.items() if id_ >= 0}
    loaded = convert_pieces(
        name,
        [ScoredPiece(piece.piece, piece.score, piece.type) for piece in model.pieces],
        add_prefix_space=model.normalizer_spec.add_dummy_prefix,
        normalizer_steps=_build_normalizer_steps(model.normalizer_spec),
        # The file does not specify this, but language model runtimes add BOS by default.
        bos_eos_ids=(
            ids.get("bos") if settings.get("add_bos_token", True) else None,
            ids.get("eos") if settings.get("add_eos_token") else None,
        ),
    )
    loaded.settings = {f"{role}_token": model.pieces[id_].piece for role, id_ in ids.items()}
    loaded.sentencepiece = SentencePieceModel(content, loaded.sha256)
    _check_conversion(loaded, processor, path)
    return loaded


def _build_normalizer_steps(spec: Any) -> list[Json]:
    steps: list[Json] = []
    if spec.precompiled_charsmap:
        table = base64.b64encode(spec.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": table})
    return steps + (_REMOVE_EXTRA_SPACES if spec.remove_extra_whitespaces else [])


def _check_conversion(loaded: LoadedTokenizer, processor: Any, path: Path) -> None:
    for group in (name for name in build_general_probes() if name != RANDOM_GROUP):
        # Skip texts that are exactly one user-defined piece: they get no prefix space here.
        texts = [text for text in build_general_probes()[group] if text not in loaded.added_tokens]
        results = zip(texts, loaded.encode_batch(texts), processor.encode(texts), strict=True)
        mismatch = next((text for text, actual, expected in results if actual != expected), None)
        if mismatch is None:
            continue
        problem = f"{path} has settings that tokenizer.json can't represent: {mismatch!a:.60} gets"
        if group == "code":
            raise InputError(f"{problem} different ids. Pass the model's own tokenizer.json.")
        logger.warning("%s different ids than in sentencepiece.", problem)
        return


def attach_sentencepiece_model(tokenizer: LoadedTokenizer, directory: Path) -> LoadedTokenizer:
    """Attach the tokenizer.model in `directory` to a SentencePiece-style tokenizer."""
    path = directory / MODEL_FILE
    if not tokenizer.sentencepiece and tokenizer.alphabet is CHARACTERS and path.is_file():
        content = path.read_bytes()
        if is_sentencepiece(content):
            tokenizer.sentencepiece = SentencePieceModel(content, tokenizer.sha256)
    return tokenizer


def serialize_sentencepiece_model(tokenizer: LoadedTokenizer) -> bytes:
    """Return the attached tokenizer.model, with its pieces updated to match `tokenizer`."""
    assert tokenizer.sentencepiece
    content, definition_sha256 = tokenizer.sentencepiece
    if definition_sha256 == tokenizer.sha256:
        return content
    model, _ = _parse_model(content, f"The {MODEL_FILE} of {tokenizer.name}")
    old_pieces = {
        piece.piece: ScoredPiece(piece.piece, piece.score, piece.type) for piece in model.pieces
    }
    roles = {role: getattr(model.trainer_spec, f"{role}_id") for role in _ROLES}
    for role, id_ in roles.items():
        old_token = model.pieces[id_].piece if 0 <= id_ < len(old_pieces) else ""
        setattr(model.trainer_spec, f"{role}_id", tokenizer.vocab.get(old_token, -1))
    # The model's self-test data expects the old pieces, so copy only the `*_spec` fields.
    settings = {field.name: value for field, value in model.ListFields() if "_spec" in field.name}
    model = type(model)(**settings)
    for text, score, piece_type in _build_pieces(tokenizer, old_pieces):
        model.pieces.add(piece=text, score=score, type=piece_type)
    model.trainer_spec.vocab_size = len(model.pieces)
    return bytes(model.SerializeToString())


def _build_pieces(
    tokenizer: LoadedTokenizer, old_pieces: dict[str, ScoredPiece]
) -> list[ScoredPiece]:
    scores = {text: piece.score for text, piece in old_pieces.items()} | _compute_monotonic_scores(
        tokenizer, old_pieces
    )
    pieces = [
        ScoredPiece(format_placeholder_token(id_), 0, PieceType.UNUSED)
        for id_ in range(tokenizer.vocab_size)
    ]
    for text, id_ in tokenizer.vocab.items():
        piece_type = old_pieces[text].piece_type if text in old_pieces else PieceType.NORMAL
        if CHARACTERS.is_fallback(text):
            piece_type = PieceType.BYTE
        elif piece_type == PieceType.NORMAL and text in tokenizer.added_tokens:
            piece_type = (
                PieceType.CONTROL if text in tokenizer.special_tokens else PieceType.USER_DEFINED
            )
        pieces[id_] = ScoredPiece(text, scores.get(text, 0), piece_type)
    return pieces


def _compute_monotonic_scores(
    tokenizer: LoadedTokenizer, old_pieces: dict[str, ScoredPiece]
) -> dict[str, float]:
    """Return non-increasing scores in merge order, keeping each old score that fits that order."""
    scores = {}
    previous_score = np.float32(np.finfo(np.float32).max)
    for text in dict.fromkeys(left + right for left, right in tokenizer.merges):
        if text in old_pieces and old_pieces[text].score <= previous_score:
            previous_score = np.float32(old_pieces[text].score)
        else:  # Runs of spaces score -1e9, where subtracting 1 has no effect in float32.
            decremented = np.minimum(previous_score, 0) - np.float32(1)
            previous_score = np.minimum(
                decremented, np.nextafter(previous_score, np.float32("-inf"))
            )
        scores[text] = float(previous_score)
    return scores
