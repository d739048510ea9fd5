"""Atomic and checksummed file I/O, and the packaged default configs."""

import hashlib
import os
import re
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
lazy import fcntl

from xxhash import xxh3_64, xxh3_64_digest
lazy import msgspec

from codetok.common.text import escape_non_utf8
from codetok.errors import CodetokError, InputError

WORK_DIRECTORY = ".codetok"  # in an output directory: its lock, checkpoints and saved counts
PACK_DIRECTORY = "pack"  # in the work directory; exists only if the output is packed shards

MAX_POINTER_BYTES = 1024
_CHECKSUM_BYTES = 8
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(ext-.*\n)*oid ")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has config.yaml, train/ and eval/ inside the package; a checkout has them beside it.
DEFAULTS_DIRECTORY = (
    _PACKAGE_DIRECTORY / "defaults"
    if (_PACKAGE_DIRECTORY / "defaults").is_dir()
    else _PACKAGE_DIRECTORY.parent
)


def resolve_config_path(path: str | Path) -> Path:
    """Return `path` if it exists, else the packaged recipe or suite of that name, else `path`."""
    local = Path(path).expanduser()
    packaged = DEFAULTS_DIRECTORY / local
    is_packaged = packaged.suffix == ".yaml" and packaged.is_file()
    return packaged if is_packaged and not local.exists() else local


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CodetokError(
            f"Can't write {path}: {error.strerror or error}. "
            "Free some disk space or choose another path, then run the same command again."
        ) from error


@contextmanager
def replace_atomically(path: Path, *, sync: bool = True, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.part")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.touch(mode, exist_ok=False)
            with temporary.open("rb+") as locked_file:
                with suppress(OSError):  # Some file systems have no locks.
                    _lock_file(locked_file)
                yield temporary
                if sync:
                    sync_to_disk(temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def remove_stale_temp_files(directory: Path) -> None:
    """Remove the temporary files of killed runs. Files in use are locked, and are skipped."""
    for path in filter(is_temporary, directory.glob(".*.part")):
        with suppress(OSError):
            with path.open("rb+") as file:
                _lock_file(file)
            path.unlink()


def _lock_file(file: IO[bytes]) -> None:
    if sys.platform != "win32":  # On Windows, an open file can't be removed.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, encode_json(value))


def encode_json(value: object) -> bytes:
    """Encode `value` as indented JSON, escaping any non-UTF-8 bytes of file names in it."""
    content = msgspec.json.encode(_escape_json_strings(msgspec.to_builtins(value, enc_hook=str)))
    return msgspec.json.format(content) + b"\n"


def _escape_json_strings(value: object) -> object:
    if isinstance(value, dict):
        return {
            _escape_json_strings(key): _escape_json_strings(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(_escape_json_strings, value))
    return escape_non_utf8(value) if isinstance(value, str) else value


def is_temporary(path: Path) -> bool:
    """Return whether `path` is named like a temporary file of `replace_atomically`."""
    return re.fullmatch(r"\.[0-9a-f]{12}\.part", path.name) is not None


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link or copy `source` to `target`. Neither may be modified in place afterwards."""
    with replace_atomically(target) as temporary:
        temporary.unlink()
        try:
            temporary.hardlink_to(source)
        except OSError:  # The paths are on different file systems, or hard links are unsupported.
            shutil.copyfile(source, temporary)


def write_checksummed(path: Path, content: bytes, salt: str = "", *, mode: int = 0o666) -> None:
    """Write `content` after a checksum of it and `salt`, so that corruption is detected."""
    write_atomically(path, xxh3_64_digest(content, _derive_seed(salt)) + content, mode=mode)


def read_checksummed(path: Path, salt: str = "") -> bytes | None:
    """Return the content given to `write_checksummed`, or None if the checksum does not match."""
    stored = path.read_bytes()
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == xxh3_64_digest(content, _derive_seed(salt)) else None


def _derive_seed(salt: str) -> int:
    return zlib.crc32(salt.encode())  # 0, which is xxHash's default seed, for no salt


def write_atomically(path: Path, content: str | bytes, *, mode: int = 0o666) -> None:
    with replace_atomically(path, mode=mode) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_xxh3(path: Path) -> str:
    """Return a fast, non-cryptographic checksum of a file, which detects corruption."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def write_defaults(folder: str | Path = ".") -> dict[Path, bool]:
    """Write the default config, recipes and suites, without overwriting existing files.

    Args:
        folder: The destination directory.

    Returns:
        For each destination path, True if it was written and False if it already existed.

    Raises:
        CodetokError: A file can't be written.
    """
    written = {}
    for pattern in ("config.yaml", "train/*.yaml", "eval/*.yaml"):
        for default in sorted(DEFAULTS_DIRECTORY.glob(pattern)):
            path = Path(folder, default.relative_to(DEFAULTS_DIRECTORY))
            written[path] = not os.path.lexists(path)
            if written[path]:
                write_atomically(path, default.read_bytes())
    return written


def read_text(path: Path, description: str, max_bytes: int) -> str:
    """Read a UTF-8 file of at most `max_bytes`.

    `description` names the expected content in error messages, as in "a chat template".
    """
    try:
        if path.stat().st_size > max_bytes:
            limit = f"{max_bytes // 10**6} MB"
            raise InputError(
                f"{path} is over {limit}, too large for {description}. Check the path."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(
            f"Can't read {path}: {error.strerror}. Pass the path of {description}."
        ) from error
    except UnicodeDecodeError as error:
        problem = f"isn't UTF-8 text (byte {error.start})"
        raise InputError(f"{path} {problem}. Pass {description} encoded as UTF-8.") from error


def check_format_version(name: object, version: int, max_version: int) -> None:
    if version > max_version:
        raise InputError(f"{name} has format version {version}. Upgrade codetok to open it.")


def is_lfs_pointer(content: bytes) -> bool:
    """Return whether `content` is a Git LFS pointer, which git checks out for unfetched files."""
    return len(content) <= MAX_POINTER_BYTES and _LFS_POINTER.match(content) is not None


def reject_lfs_pointer(name: object, content: bytes) -> None:
    if is_lfs_pointer(content):
        raise InputError(
            f"{name} is a Git LFS pointer, not the file's content. Run `git lfs pull` in its "
            "repository."
        )
