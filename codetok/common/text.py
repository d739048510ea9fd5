"""Text formatting, escaping and redaction for messages, tables and HTML pages."""

import re
from collections.abc import Iterable, Sequence

# Control characters other than tab and newline, bidirectional controls, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LINE_BREAK = re.compile("[\n\r\u2028\u2029]")
_URL_USERINFO = re.compile(r"(?<=://)[^/@:]*:[^/@]*@|(?<=http://)[^/@]*@|(?<=https://)[^/@]*@")
_CREDENTIAL_PARAMETER = re.compile(
    r"(?i)[?&][\w.-]*(auth|credential|key|pass|secret|sig|token)[\w.-]*="
)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # a `surrogateescape` byte in a file name


def escape_unprintable(text: str) -> str:
    """Escape the characters that a terminal would interpret or could not encode."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_line_breaks(text: str) -> str:
    """Escape line breaks, so that user text can be embedded in a single output line."""
    return _LINE_BREAK.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_non_utf8(name: str) -> str:
    """Make a file name encodable as UTF-8, by escaping invalid bytes as in \\xe9."""
    if name.isascii():
        return name
    name = _UNDECODED_BYTE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:x}", name)
    return name.encode(errors="backslashreplace").decode()


def format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def redact_url(location: str) -> str:
    """Remove a URL's credentials and query string, where signed URLs have their tokens."""
    location = _URL_USERINFO.sub("", location)
    return location.partition("?")[0] if re.search("https?://", location) else location


def strip_credentials(location: str) -> str:
    """Redact as `redact_url` does, but keep a credential-free query, which may select the file."""
    is_signed = _CREDENTIAL_PARAMETER.search(location)
    return redact_url(location) if is_signed else _URL_USERINFO.sub("", location)


def find_common_prefix(texts: list[str]) -> str:
    first = min(texts)
    last = max(texts)
    differences = (i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: next(differences, len(first))]


def join_with_and(items: Sequence[str]) -> str:
    """Join `items` as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def parse_name_list(lists: Iterable[str]) -> set[str]:
    """Return the lower-case names in a repeatable, comma-separated option."""
    texts = [lists] if isinstance(lists, str) else lists
    return {part.strip().lower() for text in texts for part in text.split(",")} - {""}


def format_sample_size(count: int, unit: str, total: int | None, *, is_exact: bool) -> str:
    """Format a sample size, as in "a sample of 20 of about 300 chat rows"."""
    if total is None:
        return f"a sample of {format_count(count, unit)}"
    qualifier = "" if is_exact else "about "
    return f"a sample of {count:,} of {qualifier}{format_count(total, unit)}"
