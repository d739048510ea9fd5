"""Ignore files. `pathspec` compiles each line, and entries are matched one at a time, as in git."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from codetok.common.text import escape_non_utf8
from codetok.errors import InputError

MAX_IGNORE_FILE_BYTES = 1_000_000


class _IgnoreRule(NamedTuple):
    regex: re.Pattern[str]
    is_ignore: bool  # False for a line that starts with "!"
    is_basename_pattern: bool  # The pattern has no slash, so it is matched against the basename.

    def matches(self, name: str, path: str) -> bool:
        return self.regex.search(name if self.is_basename_pattern else path) is not None


class IgnoreRules:
    """The rules of one ignore file, for the entries under the absolute path `directory`."""

    def __init__(self, directory: str, lines: Iterable[str]) -> None:
        self._prefix_length = len(directory.rstrip("/")) + 1
        self._reversed_rules = [rule for line in lines for rule in _parse_rules(line)][::-1]
        # Most entries match no rule, which one combined regex detects.
        self._basename_prefilter = _compile_alternation(
            rule for rule in self._reversed_rules if rule.is_basename_pattern
        )
        self._path_prefilter = _compile_alternation(
            rule for rule in self._reversed_rules if not rule.is_basename_pattern
        )

    @classmethod
    def from_ignore_file(cls, directory: str, file: Path) -> IgnoreRules:
        return cls(directory, _read_lines(file, "set dataset.gitignore to false"))

    @classmethod
    def read_attribute(cls, directory: str, file: Path, name: str) -> IgnoreRules:
        """Read the patterns that set git attribute `name`, negating any that unset it."""
        prefixes = {name: "", f"{name}=true": "", f"-{name}": "!", f"{name}=false": "!"}
        lines = []
        for pattern, *attributes in filter(None, map(str.split, _read_lines(file, "remove it"))):
            if not pattern.startswith(("#", "!")):
                lines += [
                    prefixes[attribute] + pattern
                    for attribute in attributes
                    if attribute in prefixes
                ]
        return cls(directory, lines)

    def match_entry(self, directory: str, name: str) -> bool | None:
        """Return whether the last matching rule ignores the entry, or None if no rule matches.

        The `name` of a directory ends in a slash.
        """
        path = f"{directory.rstrip('/')}/{name}"[self._prefix_length :]
        if not (self._basename_prefilter.search(name) or self._path_prefilter.search(path)):
            return None
        return next(
            (rule.is_ignore for rule in self._reversed_rules if rule.matches(name, path)), None
        )


def _parse_rules(line: str) -> list[_IgnoreRule]:
    with suppress(ValueError, re.error):  # Git also skips a line that it can't parse.
        body = line.rstrip().removeprefix("!").rstrip("/")
        is_basename_pattern = "/" not in body.removeprefix("**/")
        # `dir/**` matches only the contents of `dir`, so rewrite it as `dir/**/*`.
        line = re.sub(r"/\*\*(/?)\s*$", r"/**/*\1", line)
        # `pathspec` also matches the descendants of a matching directory, but git checks each entry
        # separately. A match must therefore extend to the end of the path.
        return [
            _IgnoreRule(
                re.compile(rf"(?:{pattern.regex.pattern})\Z"), pattern.include, is_basename_pattern
            )
            for pattern in GitIgnoreSpec.from_lines([line]).patterns
            if pattern.regex and pattern.include is not None
        ]
    return []


def _compile_alternation(rules: Iterable[_IgnoreRule]) -> re.Pattern[str]:
    patterns = (re.sub(r"\(\?P<\w+>", "(?:", rule.regex.pattern) for rule in rules)
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")


def _read_lines(file: Path, alternative_fix: str) -> list[str]:
    name = escape_non_utf8(str(file))
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_IGNORE_FILE_BYTES + 1)
    except OSError as error:
        problem = f"can't be read: {error.strerror}"
        raise InputError(f"{name} {problem}. Fix the file, or {alternative_fix}.") from error
    if len(content) > MAX_IGNORE_FILE_BYTES:
        raise InputError(f"{name} exceeds 1 MB. Shorten it, or {alternative_fix}.")
    return re.split(r"\r?\n", content.decode("utf-8-sig", "surrogateescape"))
