"""Resolve the arguments of `verify` to a reference tokenizer and the files to check."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from codetok.artefact.manifest import EXPORT_FILE_NAMES
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.models.files import ModelFiles
from codetok.tokenizer.files.gguf_header import GgufHeader, read_gguf_file, read_gguf_header
from codetok.tokenizer.files.gguf_vocabulary import GgufVocabulary, convert_gguf
from codetok.tokenizer.load import (
    TokenizerLike,
    find_vocabulary_file,
    is_hub_id,
    list_gguf_files,
    load_from_hub,
    load_tokenizer,
    select_gguf_names,
)
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.tokenizer.pretokenization import PRETOKENIZER_BY_LLAMA_CPP_NAME
from codetok.verification.gguf_files import GgufFile
from codetok.verification.inspection import Inspection


@dataclass(frozen=True)
class VerificationScope:
    tokenizer: LoadedTokenizer
    other: LoadedTokenizer | None
    files: ModelFiles
    gguf_files: list[GgufFile]
    is_from_gguf: bool = False  # True if `tokenizer` was loaded from `gguf_files[0]`.

    @property
    def can_encode(self) -> bool:
        if not self.is_from_gguf:
            return True
        file = self.gguf_files[0].vocabulary
        return not file.is_byte_level or file.pre in PRETOKENIZER_BY_LLAMA_CPP_NAME


def resolve_scope(
    tokenizer: TokenizerLike,
    against: TokenizerLike | None,
    hub: Hub,
    temp_directory: Path,
    inspection: Inspection,
) -> VerificationScope:
    """Load both arguments. A GGUF file is the reference only if no other tokenizer is available."""
    paths = []
    non_gguf_inputs = []
    for location in (tokenizer, against):
        gguf_paths = _find_gguf_paths(location)
        if gguf_paths:
            paths += gguf_paths
        elif location is not None:
            non_gguf_inputs.append(location)
    if not non_gguf_inputs and (paths[0].parent / "tokenizer.json").is_file() and against is None:
        non_gguf_inputs = [paths[0].parent]
    headers = {path: read_gguf_file(path) for path in paths}
    ggufs = list(_iter_ggufs_with_vocabulary(headers, inspection))
    if paths and not ggufs:
        convert_gguf(str(paths[0]), headers[paths[0]])  # Raises an error with the cause.
    if not non_gguf_inputs:
        loaded = convert_gguf(
            ggufs[0].name, headers[ggufs[0].path], allow_unknown_pretokenizer=True
        )
        return VerificationScope(loaded, None, ModelFiles([]), ggufs, is_from_gguf=True)
    if is_hub_id(tokenizer) and against is None:
        loaded = load_from_hub(str(tokenizer), hub, allow_unknown_pretokenizer=True)
    else:
        loaded = load_tokenizer(non_gguf_inputs[0], hub=hub)
    other = load_tokenizer(non_gguf_inputs[1], hub=hub) if non_gguf_inputs[1:] else None
    files = ModelFiles.from_tokenizer(loaded, hub)
    if loaded.repo_id and files.directory:
        check_name = f"the files of {loaded.repo_id} that aren't cached"
        inspection.record_skipped_check(check_name, "the Hub can't list them", "Try again online.")
    sibling_headers = dict(
        _iter_gguf_headers(files, temp_directory, [path.resolve() for path in paths], inspection)
    )
    is_from_gguf = bool(loaded.repo_id and not loaded.directory)
    ggufs = [*_iter_ggufs_with_vocabulary(sibling_headers, inspection), *ggufs]
    return VerificationScope(loaded, other, files, ggufs, is_from_gguf)


def _find_gguf_paths(location: object) -> list[Path]:
    """Return `location` if it is a GGUF file, or its GGUF files if it has no other tokenizer."""
    if (
        not isinstance(location, str | os.PathLike)
        or not (path := Path(location).expanduser()).exists()
    ):
        return []
    if find_vocabulary_file(path).suffix.lower() != ".gguf":
        return []
    return list_gguf_files(path) if path.is_dir() else [path]


def _iter_gguf_headers(
    files: ModelFiles, temp_directory: Path, seen_paths: list[Path], inspection: Inspection
) -> Iterator[tuple[Path, GgufHeader]]:
    exported = f"exports/{EXPORT_FILE_NAMES['gguf']}"
    names = select_gguf_names(files.names)
    if files.directory and (files.directory / exported).is_file():
        names.append(exported)
    for index, name in enumerate(names):
        path = files.directory / name if files.directory else temp_directory / f"{index}.gguf"
        if path.resolve() in seen_paths:
            continue
        try:
            with files.open(name) as file:
                header = read_gguf_header(file, name)
        except InputError as error:
            inspection.add_diagnostic(
                "damaged-file", str(error), "Or move it out of the directory."
            )
            continue
        if not files.directory:
            path.write_bytes(header.serialize_metadata())
        yield path, header


def _iter_ggufs_with_vocabulary(
    headers: dict[Path, GgufHeader], inspection: Inspection
) -> Iterator[GgufFile]:
    for path, header in headers.items():
        vocabulary = GgufVocabulary.from_header(header)
        if vocabulary.tokens:
            yield GgufFile(header, path, vocabulary)
        else:
            inspection.not_compared.append(f"{header.name} (it contains no vocabulary)")
