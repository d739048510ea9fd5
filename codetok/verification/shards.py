"""Check a shard directory against the checksums and the tokenizer in its index."""

from pathlib import Path

from codetok.common.concurrency import get_cpu_count, map_in_threads
from codetok.common.files import compute_sha256
from codetok.common.text import format_count
from codetok.packing.index import INDEX_FILE, matches_tokenizer, read_index
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.verification.inspection import Inspection


def is_shard_directory(location: object) -> bool:
    if not isinstance(location, str | Path):
        return False
    directory = Path(location).expanduser()
    return (directory / INDEX_FILE).is_file() and not (directory / "tokenizer.json").exists()


def check_shards(directory: Path, tokenizer: LoadedTokenizer | None) -> Inspection:
    """Hash every file in full, because disk corruption doesn't change modification times."""
    index = read_index(directory)
    digests = {name: digest for name, digest in index.digests.items() if digest}

    def check_file(name: str) -> str | None:
        if not (directory / name).is_file():
            return f"{name} is missing."
        if compute_sha256(directory / name) != digests[name]:
            return f"{name} doesn't match its checksum in {INDEX_FILE}."
        return None

    inspection = Inspection()
    for problem in filter(None, map_in_threads(check_file, digests, get_cpu_count())):
        inspection.add_diagnostic("damaged-file", problem, "Run `codetok pack` again.")
    inspection.compared.append(f"the checksums of {format_count(len(digests), 'file')}")
    for name in index.digests:
        if name not in digests:
            inspection.record_skipped_check(name, "it has no checksum", "Run `codetok pack` again.")
    if tokenizer:
        inspection.compared.append(tokenizer.name)
        if not matches_tokenizer(index, tokenizer):
            inspection.add_diagnostic(
                "ids-differ",
                f"The shards were packed with {index.tokenizer.name} as it was at packing time, "
                f"and {tokenizer.name} produces different ids.",
                "Use that tokenizer, or pack again.",
            )
    return inspection
