"""The `generated` filter: generated code, lock files, source maps and bundles."""

import re
from collections.abc import Mapping
from functools import cache
from typing import ClassVar

lazy import numpy as np

from codetok.common.paths import get_uncompressed_name
from codetok.filters.base import DocumentBatch, DocumentFilter
lazy from codetok.kernels import filters as kernels

GENERATED, LOCK_FILE, BUNDLE, SOURCE_MAP = "generated", "lock file", "bundle", "source map"

_NAME_PATTERNS = {
    LOCK_FILE: r"""
        .*\.lock | .*[.-]lock\.(json|ya?ml|hcl) | .*\.lockfile | npm-shrinkwrap\.json
        | go\.(work\.)?sum | package\.resolved | \.cargo-checksum\.json""",
    SOURCE_MAP: r".*\.([cm]?[jt]s|css)\.map",
    BUNDLE: r".*[.-](min|bundle)\.([cm]?js|css)",
    GENERATED: r"""
        .*\.pb(\.gw)?\.(go|cc|h|c|swift|dart) | .*_pb2(_grpc)?\.pyi? | .*_pb\.(js|d\.ts|rb)
        | zz_generated.*\.go | .*\.(g|freezed)\.dart | .*\.(designer|g)\.(cs|vb)
        | .*\.generated\.\w+ | .*\.pbxproj""",
}
_NAME = re.compile(
    "|".join(f"(?P<r{index}>{pattern})" for index, pattern in enumerate(_NAME_PATTERNS.values())),
    re.VERBOSE,
)
_HEADER_LINES = 40  # A licence may come first.
_MIN_BUNDLE_BYTES = 2_000
_PROSE_LANGUAGES = {"Markdown", "reStructuredText", "Text", "TeX", "HTML", "XML", "Notebook"}

_LEADING_COMMENTS = re.compile(
    rb"""(?: \xef\xbb\xbf | \s++ | /\*.*?(?:\*/|\Z) | <!--.*?(?:-->|\Z) | \(\*.*?(?:\*\)|\Z)
      | r?\"\"\".*?(?:\"\"\"|\Z) | r?'''.*?(?:'''|\Z)
      | (?:\#|//|--|;|%|!|\.\\"|\.\.\ |<\?|<!|package\ |["']use\ strict)[^\n]*+ )*+""",
    re.VERBOSE | re.DOTALL,
)
_GENERATED_NOTICE = re.compile(
    rb"""@generated\b | <auto-?generated
      | ^\W*+ (?:(?:warning|note|attention|do\ not\ edit\w*)\W++)*+ (?:\w+\.\w+\W++)?
        (?: (?:this\ (?:[\w+#.-]+\ )?(?:file|code|module|header|class|source)
               \ (?:is|was|has\ been)
               \ (?:auto(?:matically)?[- ]?|machine[- ]|programmatically\ )?generated
              |this\ is\ an?\ (?:auto(?:matically)?[- ]?)?generated\ )
          | (?:(?:code|file)\ )? (?:auto(?:matically)?|machine)[- ]?generated
               (?:\ (?:by|from|with|file|code|using|on)\b|\W*$|\W+do\ not)
          | (?:(?:code|file)\ g|(?-i:G))enerated\ (?:by|from|with|automatically|using|file|code)\b )
      | \A\W*+ generated\ (?:by|from|with)\b
      | \bgenerated\b[^\n]{0,80}\bdo\ not\ (?:edit|modify)
      | \bdo\ not\ edit\b[^\n]{0,80}generated""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_WEBPACK = re.compile(rb"^/\*{6}/.*webpackBootstrap|^\(function webpackUniversalModule", re.M)
_SOURCE_MAP = re.compile(rb'\s*\{\s*"version"\s*:\s*3\s*,\s*"(?:file|sources|sourceRoot|names)"')
_NPM_LOCK = re.compile(rb'\s*\{[^{]{0,300}"lockfileVersion"')


class GeneratedFilter(DocumentFilter):
    name = "generated"
    drop_reasons = (GENERATED, LOCK_FILE, BUNDLE, SOURCE_MAP)
    git_attributes: ClassVar[Mapping[str, str]] = {"linguist-generated": GENERATED}

    def check_path(self, path: str, size: float) -> str:
        match = _NAME.fullmatch(get_uncompressed_name(path))
        return list(_NAME_PATTERNS)[int(str(match.lastgroup)[1:])] if match else ""

    def check_batch(self, batch: DocumentBatch) -> dict[int, str]:
        reasons = dict.fromkeys(_find_minified(batch), BUNDLE)
        for index, head in batch.iter_heads(_build_head_keywords()):
            if reason := _check_head(head):
                reasons[index] = reason
        return reasons


@cache
def _build_head_keywords() -> kernels.KeywordTable:
    """Build the prefilter: `_check_head` matches only a head that contains one of its keywords."""
    return kernels.build_keyword_table([b"nerated", b"webpack", b'"versio', b'"lockfi'], [])


def _check_head(head: bytes) -> str:
    if _SOURCE_MAP.match(head):
        return SOURCE_MAP
    if _NPM_LOCK.match(head):
        return LOCK_FILE
    if _WEBPACK.search(head):
        return BUNDLE
    # Below the leading comments, such words describe what the code itself generates.
    comments = _LEADING_COMMENTS.match(b"\n".join(head.split(b"\n")[:_HEADER_LINES]))
    return GENERATED if comments and _GENERATED_NOTICE.search(comments[0]) else ""


def _find_minified(batch: DocumentBatch) -> list[int]:
    sizes = batch.sizes
    _, spaces, _, non_ascii, _, in_long_lines = batch.byte_counts.T
    # Prose has long lines too, but with spaces in them, or in a script that needs none.
    is_dense = (8 * spaces < sizes) & (4 * non_ascii < sizes)
    is_minified = (sizes >= _MIN_BUNDLE_BYTES) & (2 * in_long_lines >= sizes) & is_dense
    indices = np.flatnonzero(is_minified).tolist()
    return [index for index in indices if batch.get_language(index) not in _PROSE_LANGUAGES]
