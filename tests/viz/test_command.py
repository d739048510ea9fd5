"""`codetok viz`, visualise_tokenizer.py and example_viz.py."""

import io
import json
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from tokenizers import Tokenizer

from codetok import load_tokenizer
from codetok.cli.output.tokens import render_token_map
from codetok.viz.inputs import MAX_TEXT_BYTES
from codetok.viz.tokens import tokenize
from codetok.viz.visible import escape_invisible
from tests.support.environment import ROOT
from tests.support.pages import PRINTED_IDS, mock_tiktoken_ranks

HELLO = "def hello_world(x): return x + 42"
ESCAPED = r"for i in range(3):\n print(i)\n\tprint('tab')"
# The index of each table in the output. Search results are the only table.
SPLITS_TABLE, TOKEN_TABLE, SUMMARY_TABLE, SEARCH_TABLE = -3, -2, -1, 0


@pytest.fixture
def run_viz(cli, trained, tmp_path):
    """Return a function that runs `codetok viz` in a directory with a trained tokenizer."""
    shutil.copytree(trained(), tmp_path / "artefacts")
    return lambda *arguments: cli("viz", "--offline", *arguments)


@pytest.fixture
def reference(trained):
    return Tokenizer.from_file(str(trained() / "tokenizer.json"))


def parse_table(output, table_index):
    """Return the rows of the table at `table_index` in `output`, as lists of cells."""
    table = output.split("\n\n")[table_index]
    return [line.split() for line in table.splitlines()[3:]]


def get_ids(result):
    return json.loads(result.out)["tokenizers"][0]["ids"]


def mock_stdin(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def test_token_table_has_index_id_token_and_offsets(run_viz, reference):
    result = run_viz("--text", HELLO, "--show-pre-tokenizer")
    expected = reference.encode(HELLO)
    assert parse_table(result.out, TOKEN_TABLE) == [
        [str(index), str(id_), HELLO[start:end].replace(" ", "·"), f"{start}:{end}"]
        for index, (id_, (start, end)) in enumerate(
            zip(expected.ids, expected.offsets, strict=True)
        )
    ]
    splits = [
        piece.replace("Ġ", "·") for piece, _ in reference.pre_tokenizer.pre_tokenize_str(HELLO)
    ]
    assert [row[1] for row in parse_table(result.out, SPLITS_TABLE)] == splits
    token_count = len(expected.ids)
    summary = ["artefacts", "2,000", str(token_count), f"{len(HELLO) / token_count:.2f}", "exact"]
    assert parse_table(result.out, SUMMARY_TABLE) == [summary]


def test_special_tokens_are_atomic_in_token_and_split_tables(run_viz):
    output = run_viz(
        "--text", "<|fim_prefix|>def add(x, y):<|fim_suffix|>", "--show-pre-tokenizer"
    ).out
    assert parse_table(output, TOKEN_TABLE)[0] == ["0", "1", "<|fim_prefix|>", "0:14", "special"]
    assert parse_table(output, SPLITS_TABLE)[-1][1] == "<|fim_suffix|>"


def test_four_token_emoji_has_four_table_rows(run_viz):
    table = parse_table(run_viz("--text", "🦜").out, TOKEN_TABLE)
    assert [row[2:] for row in table] == [[f"<0x{byte:X}>", "0:1"] for byte in "🦜".encode()]


def test_escapes_are_decoded_only_with_the_flag_and_otherwise_print_a_hint(run_viz, reference):
    literal, unescaped = (
        run_viz("--text", ESCAPED, "--json"),
        run_viz("--text", ESCAPED, "--json", "--escapes"),
    )
    assert get_ids(literal) == reference.encode(ESCAPED).ids and "--escapes" in literal.err
    assert (
        get_ids(unescaped) == reference.encode("for i in range(3):\n print(i)\n\tprint('tab')").ids
    )
    assert unescaped.err == run_viz("--text", "print('\\n')\n").err == ""
    assert (
        get_ids(run_viz("--text", r"é\\n", "--json", "--escapes")) == reference.encode(r"é\n").ids
    )


def test_file_and_stdin_input_preserve_every_byte(run_viz, reference, tmp_path, monkeypatch):
    text = "\ufeffif a:\r\n\tb()\r\n\r\n"
    (tmp_path / "a.py").write_bytes(text.encode())
    mock_stdin(monkeypatch, text.encode())
    assert get_ids(run_viz("--file", "a.py", "--json")) == reference.encode(text).ids
    assert get_ids(run_viz("--json")) == reference.encode(text).ids


def test_json_has_bytes_offsets_and_splits_for_each_tokenizer(run_viz, trained):
    result = run_viz(
        "--text", "é = 1234", "--compare", trained("gpt2"), "--show-pre-tokenizer", "--json"
    )
    first, second = json.loads(result.out)["tokenizers"]
    assert (
        bytes.fromhex("".join(token["bytes"] for token in first["tokens"])) == "é = 1234".encode()
    )
    assert [split["text"] for split in first["splits"]] == ["é", " =", " ", *"1234"]
    assert [split["text"] for split in second["splits"]] == ["é", " =", " 1234"]


def test_default_tokenizer_is_the_configured_output_directory(run_viz, tmp_path):
    (tmp_path / "artefacts").rename(tmp_path / "elsewhere")
    missing = run_viz("--text", "x")
    assert missing.status == 2 and "python main.py" in missing.err
    (tmp_path / "run.yaml").write_text("dataset: {path: .}\noutput: {output_dir: elsewhere}\n")
    assert (
        parse_table(run_viz("--text", "x", "--config", "run.yaml").out, SUMMARY_TABLE)[0][0]
        == "elsewhere"
    )


@pytest.mark.parametrize("name", ["tiktoken:cl100k_base", "tiktoken:gpt-4"])
def test_viz_accepts_tiktoken_names(run_viz, monkeypatch, name):
    """Use tiktoken's real pattern and special tokens with mock ranks."""
    tokens = [bytes([byte]) for byte in range(256)] + [b"de", b"def"]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    mock_tiktoken_ranks(monkeypatch, ranks)
    result = run_viz("--tokenizer", name, "--text", "def f<|endoftext|>", "--json")
    assert get_ids(result) == [257, ord(" "), ord("f"), 100257]
    unused = run_viz("--tokenizer", name, "--decode", "300")
    assert unused.status == 2 and "300" in unused.err and "unused" in unused.err


def test_decode_accepts_spaces_commas_and_lists(run_viz, reference):
    text = "x = '🦜'\n<|endoftext|>"
    ids = reference.encode(text).ids
    for ids_text in (" ".join(map(str, ids)), f"{ids}\r\n", f"array({ids}, dtype=int32)"):
        assert run_viz("--decode", ids_text).out == text + "\n"


@pytest.mark.parametrize("ids_text", PRINTED_IDS)
def test_decode_accepts_printed_python_values(run_viz, reference, ids_text):
    assert run_viz("--decode", ids_text).out == reference.decode([329, 44]) + "\n"


def test_search_matches_token_strings_shows_lengths_and_explains_no_match(run_viz, reference):
    assert parse_table(run_viz("--search", "Ġself").out, SEARCH_TABLE)[0] == [
        str(reference.token_to_id("Ġself")),
        "·self",
        "5",
    ]
    assert "--text" in run_viz("--search", "selfzq").out
    assert "1999" in run_viz("--search", "32768").out


def test_summary_marks_the_minimum_token_count(run_viz, trained):
    output = run_viz("--text", HELLO, "--compare", trained(vocab_size=400)).out
    assert [row[-1] == "exact" for row in parse_table(output, SUMMARY_TABLE)] == [False, True]
    assert [row[4] for row in parse_table(output, SUMMARY_TABLE)] == ["exact", "exact"]


def test_escape_invisible_escapes_zero_width_characters():
    assert (
        escape_invisible("\u0301\u0302e\u0301 \u0301❤\ufe0f")
        == "\\u0301\\u0302e\u0301·\\u0301❤\\ufe0f"
    )


def test_search_counts_every_match_and_lists_the_exact_match_first(run_viz, reference):
    expected = [id_ for id_ in range(2000) if "re" in reference.decode([id_], False)]
    actual = [
        match["id"] for match in json.loads(run_viz("--search", "re", "--json").out)["matches"]
    ]
    assert sorted(actual) == expected and actual[0] == reference.token_to_id("re")
    output = run_viz("--search", "re").out
    first_line, *_, last_line = output.splitlines()
    assert re.findall(r"\d+", first_line) == [str(len(expected))]
    assert re.findall(r"\d+", last_line) == [str(len(expected) - 50)]
    assert parse_table(run_viz("--search", "1999").out, SEARCH_TABLE)[0][0] == "1999"


def test_output_escapes_terminal_control_codes(run_viz, reference, tmp_path):
    text = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\r[bold]"
    reference.add_tokens(["\x1b[2J"])
    reference.save(str(tmp_path / "\x1b[1m.json"))
    flags = [
        "--text",
        text,
        "--tokenizer",
        "\x1b[1m.json",
        "--search",
        "\x1b",
        "--show-pre-tokenizer",
    ]
    flags += ["--decode", str(reference.encode(text).ids)]
    for result in (
        run_viz(*flags),
        run_viz(*flags, "--json"),
        run_viz("--file", text),
        run_viz("--decode", "\x1b"),
    ):
        assert result.out + result.err and not set(result.out + result.err) & set(
            "\x1b\x07\x9b\u202e\r"
        )
    assert r"\x1b[2J" in run_viz(*flags).out


def test_terminal_token_map_alternates_colours(trained):
    tokenization = tokenize(load_tokenizer(trained()), "if x:\n\x1b[2J")
    rendered = render_token_map(tokenization, high_contrast=True)
    assert rendered.plain == "if·x:↵\n\\x1b[2J"
    backgrounds = [Console().get_style(span.style).bgcolor for span in rendered.spans]
    assert len(backgrounds) == len(tokenization.ids)
    assert len(set(backgrounds)) == 2 and len(set(backgrounds[::2])) == 1


@given(st.text())
def test_escape_invisible_returns_one_printable_line(text):
    assert escape_invisible(text).isprintable() and " " not in escape_invisible(text)
    assert escape_invisible(text).count("·") == text.count(" ")


@pytest.mark.parametrize(
    ("content", "arguments", "patterns"),
    [
        (b"", [], ["standard input|stdin", "empty"]),
        (b"", ["--text", ""], ["--text", "empty"]),
        (b"", ["--file", "given"], ["given", "empty"]),
        (b"\x89PNG\r\n\x1a\n", ["--file", "given"], ["given", "binary"]),
        (b"ab\0\0", [], ["UTF-8", r"\b2\b"]),
        ("x = 1".encode("utf-16"), ["--file", "given"], ["given", "UTF-8"]),
        (b"", ["--text", "a\udcff"], ["Unicode", r"\b1\b"]),
        (b"", ["--file", "absent.py"], ["absent.py", "No such file"]),
        (b"", ["--file", "artefacts"], ["artefacts", "Is a directory"]),
        (b"x", ["--text", "x", "--file", "given"], ["--text", "--file"]),
        (b"x", ["--file", "given", "--html-out", "./given"], ["given", "overwrit"]),
        (b"x", ["--html-out", "artefacts"], ["artefacts/viz.html"]),
        (b'{"model": {"ty', ["--text", "x", "--tokenizer", "given"], ["given", "tokenizer.json"]),
        (b"", ["--decode", "1 2000"], ["2000", r"\b2\b", "1999"]),
        (b"", ["--decode", "-100"], ["-100", "1999"]),
        (b"", ["--decode", "1, two"], ["'two'", r"\b2\b"]),
        (b"", ["--decode", "tensor([1, ..., 2])"], [r"\.tolist\(\)"]),
        (b"", ["--decode", "[]"], ["12 345 6"]),
        (b"x", ["--compare", "artefacts"] * 8, [r"\b8\b", "tokenizers"]),
    ],
)
def test_invalid_input_exits_with_a_descriptive_error(
    run_viz, tmp_path, monkeypatch, content, arguments, patterns
):
    (tmp_path / "given").write_bytes(content)
    mock_stdin(monkeypatch, content)
    result = run_viz(*arguments)
    assert (result.status, result.out) == (2, "")
    assert all(re.search(pattern, result.err) for pattern in patterns), result.err
    assert (tmp_path / "given").read_bytes() == content


def test_oversized_input_is_rejected_without_a_full_read(run_viz, monkeypatch):
    mock_stdin(monkeypatch, b"x" * (2 * MAX_TEXT_BYTES))
    result = run_viz()
    assert result.status == 2 and "5.0 MB" in result.err
    assert sys.stdin.buffer.tell() == MAX_TEXT_BYTES + 1


@pytest.mark.slow
def test_visualise_tokenizer_and_example_scripts_write_pages(run_viz, tmp_path):
    def run_script(script, *arguments):
        command = [sys.executable, ROOT / script, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    flags = ["--html-out", "artifacts/viz.html", "--no-table", "--high-contrast", "--offline"]
    output = run_script("visualise_tokenizer.py", "--file", ROOT / "main.py", *flags).stdout
    assert "\n\n" not in output and [row[0] for row in parse_table(output, SUMMARY_TABLE)] == [
        "artefacts"
    ]
    assert '<html lang="en" class="high-contrast">' in (tmp_path / "artifacts/viz.html").read_text()
    example_output = run_script("example_viz.py").stdout
    pages = list((tmp_path / "artefacts/examples").glob("*.html"))
    assert len(pages) >= 3 and all(page.name in example_output for page in pages)
