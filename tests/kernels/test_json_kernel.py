import json
import random
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from codetok.corpus.readers.json_field import extract_text_field

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "a", ""]), inner)
    ),
    max_leaves=8,
)
OTHER_FIELDS = st.dictionaries(
    st.sampled_from(["tex", "texts", "Text", "é", ""]), VALUES, max_size=3
)
TEXTS = st.lists(st.text() | st.sampled_from(['"', "\\", "\n", "x" * 61, "😀", "/"])).map("".join)


def extract_with_kernel(data):
    _, out, offsets = extract_text_field(data, 0, len(data), "text")
    return [out[start:end].tobytes() or None for start, end in pairwise(offsets)]


def extract_with_stdlib(line):
    try:
        return json.loads(line.decode(errors="surrogateescape"))["text"].encode()
    except ValueError, KeyError, TypeError, AttributeError:
        return None


@settings(max_examples=200)
@given(
    st.lists(st.tuples(OTHER_FIELDS, TEXTS, OTHER_FIELDS), max_size=4), st.booleans(), st.booleans()
)
def test_kernel_extracts_the_exact_text_of_every_valid_line(records, ascii_only, has_whitespace):
    separators, ending = ((" , ", "\t: "), " \r\n") if has_whitespace else ((",", ":"), "\n")
    lines = [
        json.dumps(
            {**before, "text": text, **after}, ensure_ascii=ascii_only, separators=separators
        )
        for before, text, after in records
    ]
    assert extract_with_kernel(ending.join(lines).encode()) == [
        text.encode() or None for _, text, _ in records
    ]


def test_kernel_accepts_a_mutated_line_only_if_stdlib_agrees():
    rng = random.Random(0)
    valid = rb'{"a":[1,-0.5e+3,{"text":"no"},[],{},true],"text":"x\n\u00e9\ud83d\ude00\"","b":null}'
    fragments = [
        *(bytes([byte]) for byte in b'{}[]",:\\u01e.- \0\xff'),
        b'"text":',
        b'"text":"y",',
        b"",
    ]
    lines = []
    for _ in range(60_000):
        line = bytearray(valid)
        for _ in range(rng.randint(1, 2)):
            offset = rng.randrange(len(line) + 1)
            line[offset : offset + rng.choice([0, 1, 1, 2, 6, 200])] = rng.choice(fragments)
        lines.append(bytes(line))
    texts = extract_with_kernel(b"\n".join(lines) + b"\n")
    accepted = [(line, text) for line, text in zip(lines, texts, strict=True) if text is not None]
    assert len(accepted) > 2000
    assert [line for line, text in accepted if text != extract_with_stdlib(line)] == []


def test_kernel_leaves_unusual_lines_to_the_fallback_parser():
    unusual_lines = [
        b"",
        b'"text"',
        b'["text","a"]',
        b'{"text":null}',
        b'{"text":"\\ud83d"}',
        b'{"text":"\xff"}',
    ]
    unusual_lines += [
        b'{"text":"a","text":"b"}',
        b'{"a":' + b"[" * 99 + b"]" * 99 + b',"text":"a"}',
        b'{"text":"cut',
    ]
    assert extract_with_kernel(b"\n".join([b'{"text":"a"}', *unusual_lines])) == [
        b"a",
        *[None] * len(unusual_lines),
    ]
