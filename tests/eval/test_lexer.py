import ast
import io
import tokenize

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codetok.eval.metrics.lexer import LEXICAL, detect_lexer_language, lex
from tests.support.corpora import read_stdlib_documents

LEXICAL_TOKEN_TYPES = (
    tokenize.NAME,
    tokenize.NUMBER,
    tokenize.STRING,
    tokenize.OP,
    tokenize.COMMENT,
)


def lex_to_strings(source, language="python"):
    data = source.encode()
    spans = lex(data, language)
    return {name: [data[a:b].decode() for a, b in rows] for name, rows in spans.items()}


def tokenize_with_stdlib(source):
    """Return the lexical tokens from `tokenize`, with None for each f-string, which it splits."""
    tokens, depth = [], 0
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        name = tokenize.tok_name[token.type]
        if not depth and (token.type in LEXICAL_TOKEN_TYPES or name == "FSTRING_START"):
            tokens.append(token.string if token.type in LEXICAL_TOKEN_TYPES else None)
        depth += (name == "FSTRING_START") - (name == "FSTRING_END")
    return tokens


def test_lex_matches_tokenize_on_standard_library():
    compared_count = 0
    for source in read_stdlib_documents(150):
        expected = tokenize_with_stdlib(source)
        if None not in expected:
            assert lex_to_strings(source)[LEXICAL] == expected
            compared_count += len(expected)
        if compared_count > 10_000:
            break
    assert compared_count > 10_000


def test_lex_docstrings_match_ast():
    source = next(text for text in read_stdlib_documents() if "class ArgumentParser" in text)
    statements = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Expr))
    strings = [s.value.value for s in statements if isinstance(s.value, ast.Constant)]
    docstrings = [ast.literal_eval(text) for text in lex_to_strings(source)["docstrings"]]
    assert len(strings) > 10
    assert sorted(docstrings) == sorted(strings)


def test_lex_classifies_constructs_and_indentation():
    source = (
        "def __init__(max_size, HttpServer, getName, MAX_SIZE, Word, X):\n"
        "  a = 0xFF + 1.5e-3  # né\n"
        '    b = """data"""\n'
        "\tc\n\n"
        "        d\r\n    e\n   \n"
    )
    spans = lex_to_strings(source)
    assert spans["snake_case"] == ["max_size"]
    assert spans["CamelCase"] == ["HttpServer", "getName"]
    assert spans["SCREAMING_CASE"] == ["MAX_SIZE"]
    assert (spans["keywords"], spans["numbers"]) == (["def"], ["0xFF", "1.5e-3"])
    assert spans["comments"] == ["# né"]
    assert "docstrings" not in spans
    styles = [spans[name] for name in ("2 spaces", "4 spaces", "tabs", "nested", "CRLF")]
    assert styles == [["\n  "], ["\n    "], ["\n\t"], ["\n\n" + " " * 8], ["\r\n    "]]
    assert len(spans["all indented lines"]) == 5


def test_lex_recognises_comments_in_brace_languages():
    source = '/** Doc. */\nif (a !== b) { // why\n  log("// no"); /* x */\n}\n'
    spans = lex_to_strings(source, detect_lexer_language(source))
    assert (spans["docstrings"], spans["comments"]) == (["/** Doc. */"], ["// why", "/* x */"])
    assert {"!==", '"// no"'} < set(spans[LEXICAL])


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("def f(x):\r\n\treturn x", "python"),
        ("x = 1\n", "python"),
        ("#include <stdio.h>\nint main() {\n  return 0;\n}\n", "braces"),
        ('package main\n\nfunc main() {\n\tfmt.Println("hi")\n}\n', "braces"),
        ("Whereas people are free;\nWhereas they are equal;\nNow, therefore:\n", None),
        ("# A title\n\nSome prose.\n\n* one\n* two\n", None),
        ("# A title\n\nRun this:\n\n```\nx = 1\n```\n\nThat is all.\n", None),
    ],
)
def test_detect_lexer_language_uses_line_patterns(text, language):
    assert detect_lexer_language(text) == language


def test_detect_lexer_language_classifies_standard_library_as_python():
    languages = [detect_lexer_language(text) for text in read_stdlib_documents()]
    assert languages.count("python") >= 0.95 * len(languages)


@given(st.text("ab1. \n\r\t#/*'\"\\`é{", max_size=40), st.sampled_from(["python", "braces"]))
def test_lex_returns_ordered_spans_on_character_boundaries(text, language):
    spans = lex(text.encode(), language)[LEXICAL]
    offsets = [offset for span in spans for offset in span]
    assert offsets == sorted(offsets)
    assert all(lex_to_strings(text, language)[LEXICAL])
