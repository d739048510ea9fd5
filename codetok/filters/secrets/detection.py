"""Secret detectors. Each runs at the offset of a keyword that the prefilter kernel has matched."""

import re
from collections.abc import Callable
from string import ascii_letters, digits
from typing import NamedTuple

from codetok.filters.secrets.randomness import is_likely_random


class Secret(NamedTuple):
    start: int
    stop: int
    kind: str


# Each prefilter keyword, and the pattern of the tokens that start with it.
_TOKEN_PATTERNS_BY_KEYWORD = {
    b"akia": rb"AKIA[0-9A-Z]{16}\b",
    b"asia": rb"ASIA[0-9A-Z]{16}\b",
    b"aiza": rb"AIza[\w-]{35}",
    b"gocspx-": rb"GOCSPX-[\w-]{20,}",
    b"ya29.": rb"ya29\.[\w.-]{30,}",
    **{b"gh%c_" % kind: rb"gh%c_[A-Za-z0-9]{30,}" % kind for kind in b"pousr"},
    b"github_": rb"github_pat_\w{40,}",
    b"glpat-": rb"glpat-[\w-]{20,}",
    b"xox": rb"xox[abeprs]-[0-9]+-[A-Za-z0-9-]{16,}",
    b"xapp-": rb"xapp-[0-9]-[A-Za-z0-9-]{20,}",
    b"sk_live": rb"sk_live_[A-Za-z0-9]{16,}",
    b"sk_test": rb"sk_test_[A-Za-z0-9]{16,}",
    b"rk_live": rb"rk_live_[A-Za-z0-9]{16,}",
    b"whsec_": rb"whsec_[A-Za-z0-9+/=]{24,}",
    b"sk-": rb"sk-(?:(?:proj|ant|svcacct|admin|or)-[\w-]{30,}|[A-Za-z0-9]{32,})",
    b"hf_": rb"hf_[A-Za-z0-9]{30,40}\b",
    b"gsk_": rb"gsk_[A-Za-z0-9]{40,}",
    b"npm_": rb"npm_[A-Za-z0-9]{36}\b",
    b"pypi-ag": rb"pypi-Ag[\w-]{40,}",
    b"dckr_pa": rb"dckr_pat_[\w-]{20,}",
    b"sg.": rb"SG\.[\w-]{16,}\.[\w-]{30,}",
    b"dop_v1_": rb"dop_v1_[0-9a-f]{64}",
    b"shpat_": rb"shpat_[0-9a-fA-F]{32}",
    b"dapi": rb"dapi[0-9a-f]{32}",
    b"hvs.": rb"hvs\.[\w-]{24,}",
    b"age-sec": rb"AGE-SECRET-KEY-1[0-9A-Z]{50,}",
    b"eyj": rb"eyJ[\w-]{10,}+\.eyJ[\w-]{10,}+\.[\w-]{20,}",
}
TOKEN_PATTERN = re.compile(
    rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))(?:%b)" % b"|".join(_TOKEN_PATTERNS_BY_KEYWORD.values())
)
_WEBHOOK = re.compile(rb"hooks(?:\.slack\.com/services/T\w+/B\w+|/[0-9]{17,20})/([\w-]{20,})")
_BEARER = re.compile(rb"(?:[Bb]earer|Basic) +([\w.~+/-]{16,}=*)")

_BASE64 = rb"[A-Za-z0-9+/=]"
# The text between two lines of a key, in the string or comment syntax of any language.
_KEY_LINE_SEPARATOR = rb"""(?:\\[rn]|b?["'`]|[\s+,\\#*]|//)++"""
_PRIVATE_KEY = re.compile(
    rb"- ?BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)? ?-{4,5}(?:(?!-----)[\s\S]){0,250}?"
    rb"((?<!\\)%(b)b{40,}+(?:%(gap)b%(b)b{16,}+)*+(?:(?:%(gap)b%(b)b++){1,3}(?=(?:%(gap)b)?-{4}))?)"
    % {b"b": _BASE64, b"gap": _KEY_LINE_SEPARATOR}
)
_URL = re.compile(rb"""://([^\s:/@"'<>]{0,100}+):([^\s/"'<>`]{1,100})@(?=[\w\[$%{])""")

_NAME_AND_VALUE = re.compile(
    rb"""(?P<name>[\w.-]{3,40}+) ["'\]]{0,2}
    (?: [ \t]*+ (?: :[ \t]*+[\w<>\[\]&.|?\ ]{1,24}?= | \ string\ = | := | => | ={1,3} | : )
      | >                                   # <password>value</password>
      | (?P<beside> \( | ,[ \t]*+ | [ \t]++ ) (?=["'])  # set_password("value"), PASSWORD 'value'
      | \s++ (?i:value) ["']? [ \t]*+ [:=]    # name: PASSWORD, and then value: on the next line
      | (?P<flag> [ ] )
    ) [ \t]*+
    (?: (?:\(?\s*+[bru]?|\[\]byte\()
        (?P<quote>["'`]) (?P<quoted>(?:(?!(?P=quote))\S){8,400}+) (?P=quote)
      | (?P<bare>[^\s"'`<]{8,400}+) )""",
    re.VERBOSE,
)
_NAME_CHARACTERS = f"{ascii_letters}{digits}_.-".encode()
_NAME_SUFFIX = rb"(?:[_.-]?(?:[0-9]|base|value|str|string|prod|production|dev|live|b64|base64))?\Z"
_PASSWORD_NAME = re.compile(
    rb"(?i)(?:passw(?:or)?d|passphrase|(?<![a-z])pass|pwd|secret(?:[_.-]?(?:access[_.-]?)?key)?)"
    + _NAME_SUFFIX
)
_KEY_NAME = re.compile(
    rb"(?:(?i:(?<!page_)(?<!page)token|credentials?|(?<![a-z])auth|"
    rb"(?:api|access|account|app|auth|client|consumer|"
    rb"encryption|licen[sc]e|master|private|signing|subscription)[_.-]?key(?:-data)?)"
    rb"|\A(?![A-Z_]*PUB)[A-Z0-9_]+_KEY)(?i:%b)" % _NAME_SUFFIX
)
_PLACEHOLDER_VALUE = re.compile(
    rb"(?i)pass|pwd|secret|token|example|sample|test|dummy|fake|mock|change|your|foo|bar|xxx|"
    rb"\*\*\*|\.\.\.|redacted|placeholder|user|admin|1234|abc"
)
_TEMPLATE = re.compile(rb"\A[$%#]?[{(<\[]|\A\$[A-Za-z_]+\Z|\A%[sd]\b|\{\{|\$\{|%\(|\{\w*\}|://")
_EXPRESSION = re.compile(
    rb"\A[&*$@!]?[A-Za-z_]\w*(?:[(\[{]|(?:(?:\.|->|::)[A-Za-z_]\w*)+(?:[(\[{]|\Z))"
)
_UNQUOTED_VALUE_END = re.compile(rb"[;&]\w[\w ]*=.*|(?:\\n.*|[,;)}\]\\]+)\Z")

SecretDetector = Callable[[bytes, int, Callable[[], bool]], Secret | None]


def _detect_token(text: bytes, offset: int, is_code: Callable[[], bool]) -> Secret | None:
    match = TOKEN_PATTERN.match(text, offset)
    if not match or b"EXAMPLE" in match[0] or len(set(match[0][-16:])) < 3:
        return None
    # This prefix is short enough to match function names, so the suffix must also look random.
    if match[0].startswith(b"hf_") and not is_likely_random(match[0][3:]):
        return None
    return Secret(*match.span(), "token")


def _detect_webhook(text: bytes, offset: int, is_code: Callable[[], bool]) -> Secret | None:
    match = _WEBHOOK.match(text, offset)
    return Secret(*match.span(1), "token") if match and is_likely_random(match[1]) else None


def _detect_bearer_token(text: bytes, offset: int, is_code: Callable[[], bool]) -> Secret | None:
    match = _BEARER.match(text, offset)
    return Secret(*match.span(1), "token") if match and is_likely_random(match[1]) else None


def _detect_private_key(text: bytes, offset: int, is_code: Callable[[], bool]) -> Secret | None:
    match = _PRIVATE_KEY.match(text, offset)
    return Secret(*match.span(1), "private key") if match else None


def _detect_url_password(text: bytes, offset: int, is_code: Callable[[], bool]) -> Secret | None:
    match = _URL.match(text, offset)
    if not match:
        return None
    user, password = match.groups()
    if user == b"anonymous" or re.fullmatch(rb"[A-Z]+(?:_[A-Z]+)+", password):
        return None
    is_placeholder = len(password) < 6 or password == user or _PLACEHOLDER_VALUE.search(password)
    if _TEMPLATE.search(password) or (is_placeholder and not is_likely_random(password)):
        return None
    return Secret(*match.span(2), "password in a URL")


def _detect_assigned_secret(text: bytes, offset: int, is_code: Callable[[], bool]) -> Secret | None:
    match = _NAME_AND_VALUE.match(text, offset)
    if not match:
        return None
    start = match.start("quoted" if match["quoted"] else "bare")
    value = match["quoted"] or _UNQUOTED_VALUE_END.sub(b"", match["bare"])
    if len(value) < 8 or _TEMPLATE.search(value) or (match["bare"] and _EXPRESSION.match(value)):
        return None
    preceding_text = text[max(offset - 40, 0) : offset]
    name = preceding_text[len(preceding_text.rstrip(_NAME_CHARACTERS)) :] + match["name"]
    if match["flag"] and not (name.startswith(b"--") or name.isupper()):
        return None
    is_password_name = _PASSWORD_NAME.search(name)
    if not is_password_name and (len(value) < 16 or not _KEY_NAME.search(name)):
        return None
    is_random = is_likely_random(value)
    if is_password_name:
        has_digit_and_letter = re.search(rb"[0-9]", value) and re.search(rb"[A-Za-z]{2}", value)
        if not (
            is_random
            or has_digit_and_letter
            or (len(value) >= 16 and value.isalpha() and not is_code())
        ):
            return None
        # A human-chosen password need not be random. In code, an unquoted word is a variable.
        is_literal = match["quoted"] or (name.isupper() and match["name"] + b"=" in match[0])
        is_human_chosen = not _PLACEHOLDER_VALUE.search(value) and not re.search(
            rb"/.*/|_.*_|\.\w+\Z", value
        )
        is_human_chosen &= not (match["beside"] and re.search(rb"[-_]", value))
        is_secret = is_random or (is_human_chosen and (is_literal or not is_code()))
    else:
        is_secret = is_random
    if not is_secret or b"EXAMPLE" in value:
        return None
    return Secret(start, start + len(value), "password or key")


DETECTORS_BY_KEYWORD: dict[bytes, SecretDetector] = {
    **dict.fromkeys((b"passw", b"passphr", b"_pass", b"pwd", b"secret"), _detect_assigned_secret),
    b"-begin ": _detect_private_key,
    b"- begin": _detect_private_key,
    b"://": _detect_url_password,
}
LONG_VALUE_DETECTORS_BY_KEYWORD: dict[bytes, SecretDetector] = {
    **dict.fromkeys(_TOKEN_PATTERNS_BY_KEYWORD, _detect_token),
    **dict.fromkeys((b"key", b"token", b"auth", b"credent", b"pass"), _detect_assigned_secret),
    **dict.fromkeys((b"bearer ", b"basic "), _detect_bearer_token),
    b"hooks": _detect_webhook,
}
