"""A model's files, in a directory or on the Hub. Remote data is downloaded only when read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from codetok.errors import InputError, summarize_error
from codetok.hub import Hub
from codetok.tokenizer.directory import read_json_object
from codetok.tokenizer.download import list_repository_files, open_hub_file
from codetok.tokenizer.loaded import LoadedTokenizer

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class ModelFiles:
    names: list[str]
    directory: Path | None = None  # None for a repository on the Hub
    repo_id: str = ""
    hub: Hub = field(default_factory=Hub)

    @classmethod
    def from_tokenizer(cls, tokenizer: LoadedTokenizer, hub: Hub) -> ModelFiles:
        """List the files beside `tokenizer`, using the cache if the Hub cannot list them."""
        repo_id = tokenizer.repo_id
        if repo_id and (names := list_repository_files(repo_id, hub)) is not None:
            return cls(names, None, repo_id, hub)
        files = cls.from_directory(tokenizer.directory) if tokenizer.directory else cls([])
        return replace(files, repo_id=repo_id or "", hub=hub)

    @classmethod
    def from_directory(cls, directory: Path) -> ModelFiles:
        return cls(sorted(path.name for path in directory.iterdir() if path.is_file()), directory)

    @property
    def weight_files(self) -> list[str]:
        return [name for name in self.names if is_weights_file(name)]

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in the file `name`, or {} if there is no such file."""
        return read_json_object(self.fetch_file(name)) if name in self.names else {}

    def fetch_file(self, name: str) -> Path:
        """Return the local path of the file `name`, downloading all of it if it is on the Hub."""
        return (
            self.directory / name
            if self.directory
            else self.hub.download_model_file(self.repo_id, name)
        )

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        if not self.directory:
            with open_hub_file(self.repo_id, name, self.hub) as remote_file:
                yield remote_file
            return
        try:
            with (self.directory / name).open("rb") as file:
                yield file
        except OSError as error:
            problem = f"Can't read {self.directory / name}: {summarize_error(error)}."
            raise InputError(f"{problem} Fix or remove the file.") from error


def is_weights_file(name: str) -> bool:
    """Return whether `name` is a weights file, unlike the tokenizer.gguf that `export` writes."""
    suffixes = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")
    return name.endswith(suffixes) and name not in ("training_args.bin", "tokenizer.gguf")
