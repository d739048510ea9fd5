"""The order of markers and texts in a FIM example. Each text is encoded separately."""

from collections.abc import Iterable
from typing import NamedTuple

from codetok.encoding.encoder import Encoder, get_continuation_encoder
from codetok.fim.spans import FimParts
from codetok.tokenizer.special_tokens import Marker

type Segment = Marker | str

SPM_LAYOUTS = ("spm", "spm-joined")
LAYOUTS = ("psm", *SPM_LAYOUTS)
# Qwen ends the repository name with a newline, and puts the prefix marker after a file's path.
# StarCoder2 has no newline there, and puts the marker before the path.
REPOSITORY_STYLES = ("qwen", "starcoder2")


class RepositoryFile(NamedTuple):
    path: str
    content: str | FimParts
    layout: str  # Used only if `content` is a FimParts.


class FimFormat:
    """The marker order and prefix-space rule of codetok's, Qwen's and StarCoder's tokenizers."""

    def arrange(self, parts: FimParts, layout: str) -> list[Segment]:
        """Return one document in one of LAYOUTS, with its end marker."""
        return [*self._arrange_parts(parts, layout), Marker.END]

    def arrange_repository(
        self, name: str, files: Iterable[RepositoryFile], style: str = "qwen"
    ) -> list[Segment]:
        """Return a repository's files in one of REPOSITORY_STYLES, with the end marker."""
        segments: list[Segment] = [*self.format_repository_header(name, style)]
        for path, content, layout in files:
            marker, header = self.format_file_header(path)
            if isinstance(content, str):
                segments += [marker, header + content]
            elif style == "starcoder2":
                parts = content._replace(prefix=header + content.prefix)
                segments += [marker, *self._arrange_parts(parts, layout)]
            else:
                segments += [marker, header, *self._arrange_parts(content, layout)]
        return [*segments, Marker.END]

    def format_repository_header(self, name: str, style: str = "qwen") -> tuple[Marker, str]:
        return Marker.REPOSITORY, f"{name}\n" if style == "qwen" else name

    def format_file_header(self, path: str) -> tuple[Marker, str]:
        return Marker.FILE, f"{path}\n"

    def create_segment_encoder(self, encoder: Encoder) -> Encoder:
        """Return the encoder for text after a marker, which gets no prefix space."""
        return get_continuation_encoder(encoder)

    def _arrange_parts(self, parts: FimParts, layout: str) -> list[Segment]:
        prefix, middle, suffix = parts
        layouts: dict[str, list[Segment]] = {
            "psm": [Marker.PREFIX, prefix, Marker.SUFFIX, suffix, Marker.MIDDLE, middle],
            "spm": [Marker.SUFFIX, suffix, Marker.PREFIX, prefix, Marker.MIDDLE, middle],
            "spm-joined": [Marker.PREFIX, Marker.SUFFIX, suffix, Marker.MIDDLE, prefix, middle],
        }
        return layouts[layout]
