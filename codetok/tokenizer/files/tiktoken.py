"""NAME.tiktoken, with lines of `base64(token) rank`, and NAME.tiktoken.json beside it."""

import base64
import json
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from codetok.common.constants import MAX_VOCAB_SIZE
from codetok.common.files import check_format_version
from codetok.errors import InputError, summarize_error
from codetok.tokenizer.files.ranks import TiktokenEncoding

FORMAT_VERSION = 1
MAX_TOKEN_BYTES = 10_000  # Deriving a token's merge takes time quadratic in its length.


class _Sidecar(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    pattern: Annotated[str, msgspec.Meta(min_length=1, max_length=10_000)]
    special_tokens: dict[
        Annotated[str, msgspec.Meta(min_length=1)],
        Annotated[int, msgspec.Meta(ge=0, lt=MAX_VOCAB_SIZE)],
    ] = {}
    named_tokens: dict[str, str] = {}
    not_special: list[str] = []
    chat_template: str | None = None
    named_templates: dict[str, str] = {}
    normalizer: Literal["nfc"] | None = None
    bos_id: Annotated[int, msgspec.Meta(ge=0, lt=MAX_VOCAB_SIZE)] | None = None


def get_sidecar_path(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def create_unknown_pattern_error(path: Path, problem: str) -> InputError:
    example = '{"pattern": "...", "special_tokens": {"<|endoftext|>": 100257}}'
    return InputError(
        f"{path} {problem}, and ids also depend on the pattern that splits the text. "
        f"Write {get_sidecar_path(path)} like {example}, or pass the model's tokenizer.json."
    )


def format_ranks(ranks: dict[bytes, int]) -> str:
    by_rank = sorted(ranks.items(), key=lambda item: item[1])
    return "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in by_rank)


def format_sidecar(source: TiktokenEncoding) -> str:
    sidecar = _Sidecar(**{key: value for key, value in vars(source).items() if key != "ranks"})
    return json.dumps(msgspec.to_builtins(sidecar), indent=2) + "\n"


def parse_ranks(text: str, path: Path) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    used_ranks: set[int] = set()
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            encoded, rank_text = line.split()
            # Whisper's file contains an empty token, written "=", that reserves one rank.
            token = base64.b64decode(encoded.removeprefix("="), validate=True)
            rank = int(rank_text)
        except ValueError as error:
            raise InputError(
                f"{path}, line {line_number}: expected a token in base64, a space and its rank, "
                f"and found {line[:40]!r}. Download or export the file again."
            ) from error
        if token in ranks or rank in used_ranks:
            raise InputError(
                f"{path}, line {line_number}: duplicate token or rank. Remove one entry."
            )
        if not 0 <= rank < MAX_VOCAB_SIZE or len(token) > MAX_TOKEN_BYTES:
            raise InputError(
                f"{path}, line {line_number}: a rank must be from 0 to {MAX_VOCAB_SIZE - 1:,}, "
                f"and a token at most {MAX_TOKEN_BYTES:,} bytes. Fix or remove the line."
            )
        ranks |= {token: rank} if token else {}
        used_ranks.add(rank)
    if not ranks:
        raise InputError(f"{path} contains no tokens. Download or export it again.")
    return ranks


def parse_sidecar(ranks: dict[bytes, int], text: str, path: Path) -> TiktokenEncoding:
    try:
        content = msgspec.json.decode(text)
        version = content.get("format_version") if isinstance(content, dict) else None
        check_format_version(path, version if isinstance(version, int) else 0, FORMAT_VERSION)
        fields = msgspec.structs.asdict(msgspec.convert(content, _Sidecar))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path}: {summarize_error(error)}. Expected an object like "
            '{"pattern": "...", "special_tokens": {"<|endoftext|>": 100257}}.'
        ) from error
    del fields["format_version"]
    return TiktokenEncoding(ranks, **fields)
