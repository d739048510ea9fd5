"""Find a job's input files, so that its output never overwrites them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from codetok.artefact.directory import OUTPUT_DIRECTORY_HINT
from codetok.artefact.manifest import COUNTS_FILE
from codetok.common.paths import iter_local_roots
from codetok.config import Config, Source
from codetok.corpus.discovery.locate import list_local_files
from codetok.corpus.discovery.tree import TreeWalker
from codetok.corpus.stats import ReadStats
from codetok.errors import InputError
from codetok.tokenizer.load import find_vocabulary_file
from codetok.tokenizer.loaded import LoadedTokenizer


def iter_protected_corpus_files(
    output_directory: Path, sources: Iterable[Source]
) -> Iterator[Path]:
    """Yield the files of `sources` that saving in `output_directory` must not overwrite.

    Raise InputError if a source's directory or glob is `output_directory` itself, or includes it
    and matches a file there.
    """
    resolved_output = output_directory.resolve()
    for source in sources:
        for location, root in iter_local_roots(source.paths):
            if source.kind == "counts" and (root / COUNTS_FILE).is_file():
                root /= COUNTS_FILE
            if root.is_file():
                yield root
            elif resolved_output.is_relative_to(root.resolve()):
                corpus_file = next(
                    _iter_source_files_under(resolved_output, location, source), None
                )
                if corpus_file or resolved_output == Path(location).expanduser().resolve():
                    example = f", such as {corpus_file.name}" if corpus_file else ""
                    raise InputError(
                        f"The output directory {output_directory} contains corpus files{example}. "
                        f"Separate the two: {OUTPUT_DIRECTORY_HINT}, or exclude those files with "
                        "dataset.exclude."
                    )


def _iter_source_files_under(directory: Path, location: str, source: Source) -> Iterator[Path]:
    """Yield the non-empty files of `source` that are under `directory`."""
    # Listing a large tree twice is slow, so first check whether `directory` has any candidates.
    if not (directory.is_dir() and any(TreeWalker(source, ReadStats(), str(directory)).walk())):
        return
    for file in list_local_files(location, source).files:
        if file.size and Path(file.location).parent.resolve().is_relative_to(directory):
            yield Path(file.location)


def is_in_place_retraining(config: Config) -> bool:
    """Return whether the only source is the counts file in the output directory."""
    source, *other_sources = config.sources
    output_directory = config.output.directory.resolve()
    roots = [root.resolve() for _, root in iter_local_roots(source.paths)]
    return (
        not other_sources
        and source.kind == "counts"
        and roots in ([output_directory], [output_directory / COUNTS_FILE])
    )


def list_tokenizer_inputs(tokenizer: LoadedTokenizer) -> list[Path]:
    """Return the vocabulary file of a local tokenizer, or an empty list if there is none."""
    if not tokenizer.repo_id:
        with suppress(InputError):
            return [find_vocabulary_file(tokenizer.directory or tokenizer.name)]
    return []
