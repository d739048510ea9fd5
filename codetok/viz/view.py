"""Tokenize a text with one or more tokenizers, and render the interactive HTML page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codetok.artefact.ownership import check_output_file
from codetok.common.files import write_atomically
from codetok.common.text import format_count
from codetok.errors import InputError
from codetok.hub import Hub
from codetok.tokenizer.load import load_tokenizer
from codetok.tokenizer.loaded import LoadedTokenizer
from codetok.viz.inputs import MAX_TEXT_BYTES, check_text
from codetok.viz.tokens import Tokenization, tokenize
from codetok.viz.vocabulary import ID_SYNTAX
lazy from codetok.viz.page.data import build_tokenizer_data
lazy from codetok.viz.page.notebook import render_notebook_view
lazy from codetok.viz.rendering import render_page

MAX_TOKENIZERS = 8
_SCRIPTS = "bytes vocabulary encoder draw layout map inspector lookup visualiser"


@dataclass(frozen=True)
class View:
    """The result of `visualise`. A notebook displays it as a token map.

    Attributes:
        text: The input text.
        tokenizations: One tokenization per tokenizer, with the main tokenizer's first.
    """

    text: str
    tokenizations: list[Tokenization]

    def __repr__(self) -> str:
        """Return a short summary, because a notebook stores the repr next to the HTML."""
        counts = (
            f"{t.tokenizer.name!r}: {format_count(len(t.tokens), 'token')}"
            for t in self.tokenizations
        )
        return f"<View of {format_count(len(self.text), 'character')}; {', '.join(counts)}>"

    def _repr_html_(self) -> str:
        return render_notebook_view(self.tokenizations)

    def html(
        self,
        *,
        title: str = "Token map",
        high_contrast: bool = False,
        show_splits: bool = False,
        decode: str = "",
        search: str = "",
    ) -> str:
        """Render the interactive page.

        Args:
            title: The page title.
            high_contrast: Whether the high-contrast palette is initially enabled.
            show_splits: Whether pre-tokenizer splits are initially shown.
            decode: The initial value of the "Ids to text" input.
            search: The initial vocabulary search query.

        Returns:
            A self-contained HTML document that embeds the text and every vocabulary.
        """
        data = {
            "text": self.text,
            "maxBytes": MAX_TEXT_BYTES,
            "idSyntax": ID_SYNTAX,
            "tokenizers": [
                build_tokenizer_data(tokenization) for tokenization in self.tokenizations
            ],
        }
        return render_page(
            "visualiser.html",
            title=title,
            styles=["visualiser.css"],
            scripts=[f"{name}.js" for name in _SCRIPTS.split()],
            high_contrast=high_contrast,
            show_splits=show_splits,
            decode=decode,
            search=search,
            data=data,
        )

    def save(
        self, path: str | Path, *, title: str = "Token map", high_contrast: bool = False
    ) -> None:
        """Write the interactive page atomically, creating parent directories.

        Args:
            path: The output file. An existing file is overwritten only if it is a codetok page.
            title: The page title.
            high_contrast: Whether the high-contrast palette is initially enabled.

        Raises:
            InputError: `path` is a directory, or a file that must not be overwritten.
        """
        page = self.html(title=title, high_contrast=high_contrast)
        write_atomically(check_page_path(Path(path)), page)


def check_page_path(path: Path, input_paths: Sequence[Path] = ()) -> Path:
    """Return the expanded `path`, after checking that it overwrites at most a codetok page."""
    path = path.expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a directory. Pass a file path, such as {path}/viz.html.")
    check_output_file(
        path, "page", input_paths=input_paths, fix="choose another output path for the page"
    )
    return path


def visualise(
    text: str,
    tokenizer: str | Path | LoadedTokenizer,
    *,
    compare: Sequence[str | Path | LoadedTokenizer] = (),
    hub: Hub | None = None,
) -> View:
    """Tokenize `text` with each tokenizer, parsing the special tokens in it and adding none.

    Args:
        text: The text to tokenize, at most 5 MB in UTF-8.
        tokenizer: The main tokenizer, as anything that `load_tokenizer` accepts.
        compare: Up to 7 other tokenizers to show next to the main one.
        hub: The Hub access settings. Defaults to `Hub()`.

    Returns:
        A `View` with one tokenization per tokenizer.

    Raises:
        InputError: `text` is too large or isn't valid Unicode, there are more than 8 tokenizers,
            or a tokenizer is invalid or can't encode `text`.
        UnavailableError: A tokenizer can't be downloaded.
    """
    check_text(text)
    if len(compare) >= MAX_TOKENIZERS:
        raise InputError(f"A view supports at most {MAX_TOKENIZERS} tokenizers. Compare fewer.")
    hub = hub or Hub()
    tokenizers = [load_tokenizer(source, hub=hub) for source in (tokenizer, *compare)]
    return View(text, [tokenize(loaded, text) for loaded in tokenizers])
