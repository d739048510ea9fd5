"""Texts on which pre-tokenizers and runtimes tend to disagree. The samples are model-written."""

import random
import re
from functools import cache
from pathlib import Path

ProbeGroups = dict[str, list[str]]  # texts by group

MAX_RUN_LENGTH = 1000  # Regex engines overflow the stack or time out on much longer runs.

RARE_CHARACTERS_GROUP = "rare characters"
RANDOM_GROUP = "seeded random text"

_CODE = [
    "self.value = 123456\n\n",
    'def area(r: float) -> float:\n    """It\'s πr²."""\n    return 3.14159 * r**2\n',
    "class HTTPServer(Base):\n    MAX_SIZE = 0xFF_FF\n\n    def __init__(self):\n        pass\n",
    "if (a != b && c->d[0] >= 1e-9) {\n  return x , y . z ;\n}\n// done\n/* a */\n",
    "print(\"a\\n\\t\\\\\", r'\\d+', f\"{x!r:>10}\")  # DON'T, they'Re, I'LL, we've",
    '<div class="row">\n  <a href="https://example.com/a/b?c=1">x</a>\n</div>\n',
    "SELECT id, COUNT(*) FROM t WHERE x IS NOT NULL;\n\n\n$ ls -la ~/src | wc -l\n",
]
_WHITESPACE = [
    *("", " ", "\n", "\r", "\r\n", "\t", "a ", " a", "a  b", "a \n b", "a\n\n\n", "  \n  \n  "),
    *("if a:\r\n    b()\r\n\r\n", "all:\n\tcc -o a\ta.c\n\t\t\n", "x;\r\n\t y\r\r\n", " " * 100),
]
_RARE = [
    *("a\u00a0\u00a0b \u3000c\u2028\u2029d\x85e\x0b\x0c", "\ufeffimport os", "a\u200b\u200db"),
    *("١٢٣٤٥٦٧", "१२३४५", "１２３４", "x² ½ Ⅷ ①", "12٣456²7890", "ǅ İstanbul", "e\u0301 \u212b ﬁ"),
    "a▁b",
    *("naïveÉcole ПриветМир", "ሰላም ᏣᎳᎩ 𐐀𐐨 𝐀𝐁 𠀀", "a→b ∑ \ufffd \U000f0000"),
    "".join(map(chr, range(0x100))),
]
_PROSE = [
    "It's a small library, isn't it? We'll read 12,500 files (about 3.5 GB) in one pass.\n\n",
    "# Getting started\n\n1. Install **the package**.\n2. Run `make test`; see [docs](a/b.md)!\n",
    'She said, "Don\'t worry: the API returns JSON - or an error."  Then the meeting ended...',
]
_DIGITS = [
    *("1234567890"[:length] for length in range(1, 11)),
    *("  1", "x\n  1", "v2.10.300", "1,000,000.00", "a1b22c333d4444", "2000000 100000", "9" * 100),
]
_SCRIPTS = [
    *("größe Ärger", "Привет, мир", "Καλημέρα", "变量名，函数。", "こんにちはカタカナ"),
    *("안녕하세요", "مرحبًا بالعالم", "שָׁלוֹם", "नमस्ते दुनिया", "สวัสดี", "Tiếng Việt"),
    "l'école était fermée",
]
_EMOJI = ["🙂", "ok ✅🚀!", "👩🏽‍💻 👨‍👩‍👧", "🇸🇪🇯🇵", "1️⃣ ❤️\n"]
_FRAGMENTS = [
    *"   \n\n\t\r'\"._-=/(){}#,;aAsStTdé中0123456789²٣\u0301\u00a0🙂",
    *("    ", "\r\n", "'s", "'LL", "'Re", "self", "return", "Name", "URL", " the", "000", "):"),
]
_RUN_PATTERN = re.compile(r"\s+|\S+")


@cache
def load_unicode_14_ranges() -> list[tuple[int, int]]:
    """Return the inclusive ranges of code points that Unicode 14 assigns.

    They are stored in a file because the version of `unicodedata` changes with Python's.
    """
    ranges = re.findall(r"(\w+)-(\w+)", Path(__file__).with_name("unicode14.txt").read_text())
    return [(int(first, 16), int(last, 16)) for first, last in ranges]


@cache
def _compile_unportable_pattern() -> re.Pattern[str]:
    assigned_ranges = "".join(
        rf"\U{first:08x}-\U{last:08x}" for first, last in load_unicode_14_ranges()
    )
    return re.compile(rf"[^{assigned_ranges}]|(?<=')ſ")


def sanitize_probe(text: str) -> str:
    """Replace unportable characters and split long runs, on which runtimes have known limits."""
    text = _compile_unportable_pattern().sub("?", text)
    return _RUN_PATTERN.sub(lambda run: _split_long_run(run[0]), text)


def _split_long_run(run: str) -> str:
    if len(run) <= MAX_RUN_LENGTH:
        return run
    parts = (run[start : start + MAX_RUN_LENGTH] for start in range(0, len(run), MAX_RUN_LENGTH))
    return ("x" if run.isspace() else " ").join(parts)


@cache
def build_general_probes() -> ProbeGroups:
    """Return the probe texts that apply to every tokenizer. The result is deterministic."""
    rng = random.Random(0)

    def sample_fragment() -> str:
        if rng.random() < 0.9:
            return rng.choice(_FRAGMENTS)
        return chr(rng.randint(*rng.choice(load_unicode_14_ranges())))

    texts = ["".join(sample_fragment() for _ in range(rng.randint(2, 24))) for _ in range(1000)]
    return {
        "code": _CODE,
        "prose": _PROSE,
        "CRLF, tabs, blanks": _WHITESPACE,
        "digits": _DIGITS,
        "scripts": _SCRIPTS,
        "emoji": _EMOJI,
        RARE_CHARACTERS_GROUP: _RARE,
        RANDOM_GROUP: [sanitize_probe(text) for text in texts],
    }


def flatten_probes(probes: ProbeGroups) -> list[str]:
    return [text for group in probes.values() for text in group]
