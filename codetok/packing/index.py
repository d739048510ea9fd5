"""index.json, the shard directory's metadata. Fields may be added but never redefined."""

import hashlib
from pathlib import Path
from typing import Literal, get_args

import msgspec
from xxhash import xxh3_64_hexdigest

from codetok.artefact.manifest import DROP_LOG_FILE, CleaningStats
from codetok.common.files import check_format_version, read_text
from codetok.errors import InputError
from codetok.fim.formats import SPM_LAYOUTS
from codetok.packing.formats.base import ShardFormat
from codetok.packing.formats.registry import FORMATS
from codetok.packing.records import RecordLayout
from codetok.packing.tokenizer_info import PackedTokenizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import find_fast_path

FORMAT_VERSION = 1
INDEX_FILE = "index.json"
TOKEN_BYTES_FILE = "token_bytes.npy"
MIN_SEQ_LEN = 32
MAX_SEQ_LEN = 1 << 20
_MAX_INDEX_BYTES = 500_000_000
_NPY_HEADER_BYTES = 128
_SIGNATURE_PREFIX_BYTES = 256

Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = get_args(Split)


class PackSettings(msgspec.Struct, frozen=True, kw_only=True):
    seq_len: int
    fim_rate: float
    spm_rate: float
    spm_layout: str
    repository: bool
    seed: int
    format: str
    shard_bytes: int

    @property
    def shard_format(self) -> ShardFormat:
        if self.format not in FORMATS:
            raise InputError(f"--format is {self.format!r}, but must be {' or '.join(FORMATS)}.")
        return FORMATS[self.format]

    @property
    def width(self) -> int:
        """Return the number of ids in a packed sequence."""
        return self.seq_len + self.shard_format.extra_token_count

    def validate(self) -> None:
        min_shard_bytes = 4 * self.width
        rules = {
            "seq_len": (
                MIN_SEQ_LEN <= self.seq_len <= MAX_SEQ_LEN,
                f"from {MIN_SEQ_LEN} to {MAX_SEQ_LEN:,}",
            ),
            "fim_rate": (0 <= self.fim_rate <= 1, "from 0 to 1"),
            "spm_rate": (0 <= self.spm_rate <= 1, "from 0 to 1"),
            "spm_layout": (self.spm_layout in SPM_LAYOUTS, " or ".join(SPM_LAYOUTS)),
            "seed": (0 <= self.seed < 2**63, "from 0 to 2^63 - 1"),
            "shard_bytes": (
                min_shard_bytes <= self.shard_bytes <= 2_000_000_000,
                f"from {min_shard_bytes:,} (one sequence) to 2GB",
            ),
        }
        for name, (is_valid, expected) in rules.items():
            if not is_valid:
                flag = f"--{name.replace('_', '-')}"
                raise InputError(f"{flag} is {getattr(self, name)!r}, but must be {expected}.")


class PackTotals(msgspec.Struct, kw_only=True):
    """The totals for one pass over a set of documents."""

    documents: int = 0
    bytes: int = 0  # UTF-8 bytes of text
    rows: int = 0
    tokens: int = 0  # excluding padding
    padding: int = 0
    documents_cut: int = 0  # split across multiple sequences
    documents_changed: int = 0  # altered by a normaliser, or containing bytes that have no token
    documents_unnamed: int = 0  # lacking a repository name or a path, with `--repository`
    fim_examples: int = 0

    def add(self, other: PackTotals) -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class PackedSource(msgspec.Struct, kw_only=True):
    name: str
    train: PackTotals
    validation: PackTotals
    passes: float  # how many times its train sequences are repeated in the shards
    share: float  # fraction of the train shards' text bytes
    skipped: dict[str, int]  # count by skip reason
    skipped_places: dict[str, list[str]]
    cut_short_by: str | None  # max_samples or max_bytes, if the sample ended there
    cleaning: CleaningStats | None = None  # None if it wasn't cleaned
    groups_held_out: list[str] = []  # the first 100 by name, with `holdout_by`


class FileSignature(msgspec.Struct, frozen=True):
    """A size and a prefix hash, to distinguish a corrupt file from an unrelated one."""

    size: int
    opening: str  # hash of the first `_SIGNATURE_PREFIX_BYTES` bytes

    @classmethod
    def from_path(cls, path: Path) -> FileSignature:
        with path.open("rb") as file:
            return cls(path.stat().st_size, xxh3_64_hexdigest(file.read(_SIGNATURE_PREFIX_BYTES)))

    def matches(self, other: FileSignature) -> bool:
        return other.size in (0, self.size) or other.opening == self.opening


class Shard(msgspec.Struct, kw_only=True):
    split: Split
    rows: int
    files: dict[str, str]  # file name to SHA-256; the ids file is first
    outlines: dict[str, FileSignature] = {}  # by file name


class Packed(msgspec.Struct, kw_only=True):
    """The result of `pack`, and the schema of index.json and `codetok pack --json`."""

    format_version: int = FORMAT_VERSION
    key: str  # hash of the corpus, the tokenizer and the settings
    tokenizer: PackedTokenizer
    settings: PackSettings
    dtype: str
    sources: list[PackedSource]
    shards: list[Shard]
    warnings: list[str]
    demonstration: bool = False  # packed from the fallback corpus
    token_bytes_sha256: str = ""
    left_out_sha256: str = ""  # empty unless a source was cleaned

    @property
    def digests(self) -> dict[str, str]:
        """Map the name of each file except the index to its SHA-256 ("" if not recorded)."""
        files = {name: digest for shard in self.shards for name, digest in shard.files.items()}
        files[TOKEN_BYTES_FILE] = self.token_bytes_sha256
        if self.left_out_sha256:
            files[DROP_LOG_FILE] = self.left_out_sha256
        return files

    @property
    def file_signatures(self) -> dict[str, FileSignature]:
        return {
            name: signature for shard in self.shards for name, signature in shard.outlines.items()
        }

    def matches_token_bytes_size(self, path: Path) -> bool:
        size = _NPY_HEADER_BYTES + 4 * self.tokenizer.vocab_size
        return path.is_file() and path.stat().st_size == size


def get_record_layout(settings: PackSettings, tokenizer: PackedTokenizer) -> RecordLayout:
    return RecordLayout(settings.width, tokenizer.dtype)


def read_index(directory: Path) -> Packed:
    path = directory / INDEX_FILE
    if not path.is_file():
        raise InputError(
            f"{directory} contains no {INDEX_FILE}. Pass the --out directory of `codetok pack`. "
            "If packing was interrupted, rerun it to finish."
        )
    try:
        content = msgspec.json.decode(read_text(path, "a shard index", _MAX_INDEX_BYTES))
        check_format_version(path, content["format_version"], FORMAT_VERSION)
        index = msgspec.convert(content, Packed)
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a valid shard index: {error}. Rerun `codetok pack`."
        ) from error
    for name in index.digests:
        base_name = name.removeprefix("train/").removeprefix("validation/")
        if base_name != Path(base_name).name or base_name in ("", ".."):
            raise InputError(
                f"{path} lists {name}, which is not a file in its directory. Rerun `codetok pack`."
            )
    return index


def compute_tokenizer_fingerprint(tokenizer: LoadedTokenizer) -> str:
    return _compute_fingerprint(tokenizer, find_fast_path(tokenizer.backend.pre_tokenizer))


def matches_tokenizer(index: Packed, tokenizer: LoadedTokenizer) -> bool:
    # Stored fingerprints omit the pre-tokenizer if its pattern was not recognised at packing time.
    return index.tokenizer.fingerprint in (
        compute_tokenizer_fingerprint(tokenizer),
        _compute_fingerprint(tokenizer, None),
    )


def _compute_fingerprint(tokenizer: LoadedTokenizer, pretokenizer_name: str | None) -> str:
    steps = tokenizer.structure.normalizers, pretokenizer_name
    tokens = list(tokenizer.token_bytes)
    for token, id_ in tokenizer.added_tokens.items():
        tokens[id_] = token.encode()
    content = msgspec.msgpack.encode([tokens, tokenizer.merges, steps])
    return hashlib.sha256(content).hexdigest()
