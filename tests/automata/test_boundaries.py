"""The automaton finds the same word boundaries as `tokenizers` for any supported pattern."""

import json
import random
import re
from collections import Counter

import pytest
from tokenizers import Regex
from tokenizers import pre_tokenizers as steps

from codetok.automata.automaton import _compile_automaton, load_automaton
from codetok.automata.syntax import UnsupportedPatternError
from codetok.automata.unicode import get_all_characters
from codetok.common.cache import DiskCache
from codetok.common.pretokenizers import (
    DEEPSEEK,
    LETTER_CASE_CLASSES,
    LLAMA3,
    O200K,
    QWEN2,
    Pretokenizer,
    build_case_aware_pattern,
)
from codetok.counts.rules import WordRules
from codetok.counts.table import WordTable
from codetok.tokenizer.bytelevel import to_token_bytes
from codetok.tokenizer.pretokenization import (
    PRETOKENIZER_BY_LLAMA_CPP_NAME,
    InheritedPretokenizer,
    WordSegmenter,
)

BYTE_LEVEL_STEP = steps.ByteLevel(add_prefix_space=False, use_regex=False)
CHARACTERS = "aabbA1  \n.é中ſ"
ATOMS = [
    *"ab1 .",
    r"\n",
    r"\s",
    r"\S",
    r"\d",
    r"\p{L}",
    r"\P{L}",
    "[ab]",
    "[^a\\s]",
    "(?i:a)",
    "中",
]
LOOKAHEADS = ["$", r"\z", r"(?!\S)", "(?=a)", "(?![ab])", r"(?=\s|$)"]
QUANTIFIERS = ["*", "+", "?", "*?", "+?", "??", "*+", "++", "?+", "{2}", "{1,3}", "{2,}", "{,2}"]
QUANTIFIERS += ["{1,2}?", "{1,2}+", "{2}?"]
BEHAVIOURS = ["isolated", "contiguous", "merged_with_previous", "merged_with_next"]


@pytest.fixture(autouse=True)
def use_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "codetok.automata.automaton._CACHE", DiskCache("automata", "", "TEST_CACHE")
    )
    monkeypatch.setenv("TEST_CACHE", str(tmp_path))


def build_sequence(*splits):
    return steps.Sequence([*splits, BYTE_LEVEL_STEP])


def build_regex_pretokenizer(pattern, behaviour="isolated", invert=False):
    return build_sequence(steps.Split(Regex(pattern), behaviour, invert))


def assert_same_words(pretokenizer, texts):
    rules = WordRules(InheritedPretokenizer(None, WordSegmenter(pretokenizer), "", ()))
    assert not isinstance(rules.split_plan, str), rules.split_plan
    table = WordTable()
    table.count_words([text.encode() for text in texts], rules)
    expected = Counter(word for text in texts for word, _ in pretokenizer.pre_tokenize_str(text))
    actual = dict(table.drain()[0].items())
    assert actual == {to_token_bytes(word): count for word, count in expected.items()}, (
        pretokenizer.__getstate__()
    )


def generate_pattern(rng, depth=0):
    def generate_term():
        is_group = depth < 2 and rng.random() < 0.2
        atom = f"(?:{generate_pattern(rng, depth + 1)})" if is_group else rng.choice(ATOMS)
        return atom + (rng.choice(QUANTIFIERS) if rng.random() < 0.5 else "")

    def generate_alternative():
        parts = [generate_term() for _ in range(rng.randint(1, 3))]
        if rng.random() < 0.3:
            parts.insert(rng.randint(0, len(parts)), rng.choice(LOOKAHEADS))
        return "".join(parts)

    return "|".join(generate_alternative() for _ in range(rng.randint(1, 3)))


def generate_step(rng):
    behaviour = rng.choice(["isolated"] * 4 + BEHAVIOURS)
    return steps.Split(Regex(generate_pattern(rng)), behaviour, rng.random() < 0.3)


def generate_texts(rng, characters, count, max_length=16):
    sizes = (rng.randrange(max_length) for _ in range(count))
    return ["".join(rng.choices(rng.choices(characters, k=5), k=size)) for size in sizes]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_automaton_matches_tokenizers_on_random_patterns_and_sequences(seed):
    rng = random.Random(seed)
    compiled_count = 0
    for _ in range(100):
        pretokenizer = build_sequence(*(generate_step(rng) for _ in range(rng.choice([1, 1, 2]))))
        automaton = load_automaton(pretokenizer)
        if isinstance(automaton, str):
            # The rejection must come from the compiler, not from validation against `tokenizers`.
            with pytest.raises(UnsupportedPatternError):
                _compile_automaton(json.loads(pretokenizer.__getstate__()))
            continue
        compiled_count += 1
        texts = generate_texts(rng, CHARACTERS, 100)
        # On a long text, nested quantifiers can exceed the backtracking limit of `tokenizers`.
        is_flat = not re.search(rb"\)[*+{]|\}\+", pretokenizer.__getstate__())
        assert_same_words(pretokenizer, [*texts, "".join(texts[: 40 * is_flat])])
    assert compiled_count > 50


TEKKEN = build_case_aware_pattern(*LETTER_CASE_CLASSES, r"\p{N}", with_contractions=False)
FAMILIES = {
    "o200k": O200K.to_hf_pretokenizer(),
    "tekken": build_regex_pretokenizer(TEKKEN, "removed", invert=True),
    "kimi": build_regex_pretokenizer(
        r"[\p{Han}]+|" + O200K.pattern.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/", "")
    ),
    "deepseek": DEEPSEEK.to_hf_pretokenizer(),
    "deepseek-coder": PRETOKENIZER_BY_LLAMA_CPP_NAME["deepseek-coder"].to_hf_pretokenizer(),
    "qwen 3.5": PRETOKENIZER_BY_LLAMA_CPP_NAME["qwen35"].to_hf_pretokenizer(),
    "seed-coder": build_regex_pretokenizer(QWEN2.pattern.replace(r"]+[\r\n]*", r"\r\n]+")),
    "cl100k, tiktoken pattern": build_regex_pretokenizer(
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*+"
        r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
    ),
    "llama3": LLAMA3.to_hf_pretokenizer(),
    "other steps": steps.Sequence(
        [
            *(steps.Split("=>", "merged_with_next"), steps.Punctuation("contiguous")),
            *(steps.Digits(), steps.ByteLevel(add_prefix_space=False)),
        ]
    ),
    "no boundaries": BYTE_LEVEL_STEP,
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_automaton_matches_each_model_family_on_all_code_points(family):
    rng = random.Random(0)
    automaton = load_automaton(FAMILIES[family])
    representatives = automaton.alphabet.find_representatives(automaton.alphabet).values()
    texts = generate_texts(
        rng, [*representatives, *CHARACTERS, "'s", "'LL", "\r\n", "/", "=>"], 3000
    )
    # Shuffling puts characters of different classes side by side. The omitted planes are empty.
    assigned_characters = [*get_all_characters()[:0x33000], *get_all_characters()[0xDF800:0xDFA00]]
    rng.shuffle(assigned_characters)
    assert_same_words(
        FAMILIES[family],
        [*texts, "".join(texts), get_all_characters(), "".join(assigned_characters)],
    )


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("a*b|a", "a" * 3000 + "c" + "a" * 20_000 + "b"),
        ("(?:aa)*b|a", "a" * 3001 + "b" + "a" * 3000),
        (".{7}", "é1" * 20_000),
        (O200K.pattern, "\n" + " " * 30_000 + "\n" + " " * 30_000 + "X" * 30_000 + "1" * 30_000),
    ],
    ids=["late end", "parity", "never synchronises", "long runs"],
)
def test_automaton_finds_boundaries_that_depend_on_distant_text(pattern, text):
    assert_same_words(build_regex_pretokenizer(pattern), [text, text[1:]])


@pytest.mark.parametrize(
    ("pretokenizer", "construct"),
    [
        (build_regex_pretokenizer("(?<=a)b"), r"\(\?<="),
        (build_regex_pretokenizer("^a"), r"`\^`"),
        (build_regex_pretokenizer(r"\ba"), r"`\\b`"),
        (build_regex_pretokenizer(r"(a)\1"), r"`\\1`"),
        (build_regex_pretokenizer("a(?=bc)"), "look-?ahead"),
        (build_regex_pretokenizer("(?:ab)++"), "possessive|atomic"),
        (build_regex_pretokenizer("(?:a*)*b"), r"`\*`"),
        (build_regex_pretokenizer("(?i:class)"), "`ss`"),
        (build_regex_pretokenizer("[ab]*a[ab]{14}c"), "^(?=.*state).*5,000"),
        (build_regex_pretokenizer("(?:(?:a{200}){200}){200}"), "^(?!.*state).*5,000"),
        (build_regex_pretokenizer("a" + "{1}" * 900), r"\b3\b"),
        (build_regex_pretokenizer("|".join(map(chr, range(0x4E00, 0x5000)))), r"\b256\b"),
        (build_regex_pretokenizer("a+", "removed", invert=True), "^(?=.*Split).*[Rr]emov"),
        (build_sequence(steps.Whitespace()), "Whitespace"),
        (steps.Metaspace(), "ByteLevel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_automaton_names_the_unsupported_construct(pretokenizer, construct):
    assert re.search(construct, load_automaton(pretokenizer))


def test_load_automaton_recomputes_a_corrupt_cache_entry(tmp_path):
    from codetok.automata.automaton import _load_cached_automaton

    pretokenizer = Pretokenizer("", "x+y|z").to_hf_pretokenizer()
    digests = [load_automaton(pretokenizer).digest]
    [cache_entry] = (tmp_path / "codetok/automata").iterdir()
    for content in (cache_entry.read_bytes(), cache_entry.read_bytes()[:-1] + b"?"):
        cache_entry.write_bytes(content)
        digests.append(_load_cached_automaton.__wrapped__(pretokenizer.__getstate__()).digest)
    assert len(set(digests)) == 1
