"""No secret appears in a run's output, and code that only mentions a secret is unchanged."""

import json
import logging
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codetok import Source, documents, encode_examples, evaluate, load_tokenizer, pack
from codetok.errors import CodetokError
from codetok.filters.secrets.redaction import ValueSearcher
from codetok.filters.secrets.tokens import is_high_confidence_key
from codetok.jobs.push import push
from codetok.reports.evaluation import save_evaluation
from tests.support.corpora import make_tree, read_stdlib_documents, write_jsonl
from tests.support.credentials import (
    LETTERS,
    CredentialGenerator,
    generate_credential_files,
    generate_secret_lines,
)
from tests.support.environment import GPT2, OLMO2, SMOLLM2, require_hub_tokenizer
from tests.support.runs import run_training, train_to_directory
from tests.support.shards import build_pack_config, read_sequences

KINDS = list(generate_secret_lines(CredentialGenerator(0)))


def read_filtered_texts(path, **keys):
    source = {"path": str(path), "format": "tree" if path.is_dir() else "auto", **keys}
    return [document.text for document in documents(build_pack_config(source), split="all")]


@pytest.mark.parametrize("kind", KINDS)
def test_secret_is_redacted_and_surrounding_text_is_kept(kind, tmp_path):
    files, values = {}, []
    for seed in range(8):
        generator = CredentialGenerator(seed)
        name, line = generate_secret_lines(generator)[kind]
        ending = "\r\n" if seed % 2 else "\n"
        files[f"{seed}/{name}"] = f"# before\n{line}\n# after\n".replace("\n", ending)
        values += generator.values
    texts = read_filtered_texts(make_tree(tmp_path, files), clean=["secrets"])
    assert len(texts) == 8
    for text in texts:
        assert text.startswith("# before") and text.rstrip().endswith("# after")
        assert "<REDACTED>" in text
        assert not [value for value in values if value in text]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'password = getpass.getpass("Password: ")'),
        ("a.py", "self.password = password2\ntoken = next_token_v2"),
        ("a.py", 'password = os.environ["DB_PASSWORD_V2"]'),
        ("a.py", 'url = f"postgres://{user}:{password}@db/app"'),
        ("a.py", 'key = "sha256_with_rsa_encryption"\ntoken = "<|fim_prefix|>"'),
        ("a.py", "from hub import hf_hub_download_with_progress_and_retries"),
        ("a.py", 'if line.startswith("-----BEGIN RSA PRIVATE' + ' KEY-----"):\n    parse(line)'),
        ("a.py", "def kind(private_key: SSHPrivateKeyTypes | None) -> bytes: ..."),
        ("a.py", 'load_secret("siphash_k0")\nhints = ["your-secret-key", "us-east-1"]'),
        ("a.py", 'page = {"next_page_token": "eyJpbmRleCI6IDExfQ=="}'),
        ("a.md", "bus://POLICY_NAME:SAS_KEY@NAMESPACE, or ftp://anonymous:me%40home.org@host"),
        ("a.go", "s := Outer{\n\tSecret: Bug4Secret{1},\n}"),
        ("a.yml", "POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}\ntoken: ${{ secrets.TOKEN_2 }}"),
        ("a.yml", "password: changeme123\npassword_file: /run/secrets/db1"),
        ("a.md", "Connect to https://user:password@example.com, or ssh://git@example.com:22/a."),
        ("a.json", '{"password": "Forgot your password?", "commit": "9f86d081884c7d659a2feaa0"}'),
    ],
)
def test_mention_of_secret_is_not_redacted(name, text, tmp_path):
    assert read_filtered_texts(make_tree(tmp_path, {name: text})) == [text]


def test_standard_library_is_not_redacted(tmp_path):
    files = {f"{n}.py": text for n, text in enumerate(read_stdlib_documents(150))}
    assert sorted(read_filtered_texts(make_tree(tmp_path, files), clean=["secrets"])) == sorted(
        files.values()
    )


@pytest.mark.slow
def test_train_and_pack_outputs_contain_no_secret(cli, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    generator = CredentialGenerator(1)
    code = read_stdlib_documents()
    files = generate_credential_files(generator)
    secrets_file_count = len(files)
    for number, (name, line) in enumerate(generate_secret_lines(generator).values()):
        files[f"src/{number}/{name}"] = f"{code[number][:3000]}\n{line}\n"
    make_tree(tmp_path / "tree", files)
    data = ["--data", "tree", "--offline", "--set", "dataset.holdout=0.4"]
    runs = [
        cli("train", *data, "--run-eval", "--out", "out/tok", "--set", "training.vocab_size=1000"),
        cli("pack", "out/tok", *data, "--out", "out/shards", "--fim-rate", 0),
    ]
    assert [run.status for run in runs] == [0, 0]
    assert re.search(rf"secrets file\W+{secrets_file_count}\b", runs[0].out)

    token_bytes = load_tokenizer(tmp_path / "out/tok").token_bytes
    splits = [read_sequences(tmp_path / "out/shards", split) for split in ("train", "validation")]
    decoded = b"".join(token_bytes[id_] for rows in splits for id_ in rows.flat)
    assert b"POSTGRES_PASSWORD: <REDACTED>" in decoded
    words = pq.read_table(tmp_path / "out/tok/counts.parquet")["word"].to_pylist()
    file_contents = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    logs = [(run.out + run.err + caplog.text).encode() for run in runs]
    all_output = b"\n".join([decoded, *words, *file_contents, *logs])
    assert [value for value in generator.values if value[:12].encode() in all_output] == []


def test_repeated_secret_value_is_redacted(tmp_path):
    value = CredentialGenerator(2)(24)
    tree = make_tree(tmp_path, {"a.py": f'password = "{value}"\nlogin("{value}")\n'})
    assert read_filtered_texts(tree) == ['password = "<REDACTED>"\nlogin("<REDACTED>")\n']


def test_records_are_redacted_unless_clean_is_false(tmp_path):
    text = f'password = "{CredentialGenerator(3)(20)}"'
    rows = write_jsonl(tmp_path / "a.jsonl", [text])
    assert read_filtered_texts(rows, clean=False) == [text]
    assert read_filtered_texts(rows) == ['password = "<REDACTED>"']


def test_conversation_is_redacted_including_tool_calls(trained, tmp_path):
    generator = CredentialGenerator(4)
    call = {"function": {"name": "log_in", "arguments": {"password": generator(20)}}}
    messages = [
        {"role": "user", "content": f"My key is {'gh' + 'p_' + generator(36)}."},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
    ]
    rows = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    source = {"path": str(rows), "kind": "chat", "clean": True, "holdout": 0}
    pack(trained(), tmp_path / "shards", build_pack_config(source), seq_len=512)
    token_bytes = load_tokenizer(trained()).token_bytes
    text = b"".join(token_bytes[id_] for id_ in read_sequences(tmp_path / "shards").flat).decode()
    assert text.count("<REDACTED>") == 2
    assert not [value for value in generator.values if value in text]


@pytest.fixture(scope="module")
def password_corpus():
    """Return a password, and documents of real code of which thirty contain it."""
    password = CredentialGenerator(5)(24, LETTERS)
    code = read_stdlib_documents(40)
    compose = [f"{code[n][:1500]}\n  POSTGRES_PASSWORD: {password}\n" for n in range(30)]
    return password, [*compose, *code[30:]]


def test_vocabulary_trained_on_tree_contains_no_password(password_corpus, tmp_path):
    password, texts = password_corpus
    tree = make_tree(tmp_path / "tree", {f"{n}/compose.yml": text for n, text in enumerate(texts)})
    directory = train_to_directory(tree, tmp_path / "out", vocab_size=4000)
    assert not [
        token for token in load_tokenizer(directory).token_bytes if password[:6].encode() in token
    ]


@pytest.mark.slow
def test_password_in_vocabulary_is_flagged_and_blocks_public_push(password_corpus, tmp_path):
    password, texts = password_corpus
    rows = write_jsonl(tmp_path / "a.jsonl", texts)
    directory = train_to_directory(rows, tmp_path / "out", {"clean": False}, vocab_size=4000)
    assert f" {password}".encode() in load_tokenizer(directory).token_bytes

    save_evaluation(evaluate(directory, baselines=[]), directory)
    evaluation_json = (directory / "eval.json").read_text()
    assert "secret_like_tokens" in json.dumps(json.loads(evaluation_json)["verdict"])
    assert password not in evaluation_json + (directory / "report.html").read_text()

    with pytest.raises(CodetokError, match=r"dataset\.clean=true") as error:
        push(directory, "me/t", private=False, dry_run=True)
    assert password[:5] not in str(error.value)
    assert push(directory, "me/t", dry_run=True).private


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOLLM2, OLMO2])
def test_is_high_confidence_key_matches_no_published_token(name):
    assert not any(map(is_high_confidence_key, require_hub_tokenizer(name).token_bytes))


def decode_shards(directory, tokenizer):
    token_bytes = load_tokenizer(tokenizer).token_bytes
    splits = [read_sequences(directory, split) for split in ("train", "validation")]
    return b"".join(token_bytes[id_] for rows in splits for id_ in rows.flat).decode()


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_tokens_in_data_files_reach_no_output_by_default(suffix, short_documents, tmp_path):
    generator = CredentialGenerator(6)
    texts = [f"{text}\nlogin('{'gh' + 'p_' + generator(36)}')\n" for text in short_documents[:60]]
    path = tmp_path / f"code{suffix}"
    write_jsonl(path, texts) if suffix == ".jsonl" else pq.write_table(
        pa.table({"text": texts}), path
    )
    run = run_training(path, tmp_path / "out", {"holdout": 0.3}, vocab_size=400)
    pack(run.folder, tmp_path / "shards", build_pack_config(path), fim_rate=0, seq_len=4096)
    held_out = (run.folder / "heldout.jsonl").read_text()
    shards = decode_shards(tmp_path / "shards", run.folder)
    assert shards.count("<REDACTED>") == run.manifest.sources[0].cleaning.redactions == 60
    assert "<REDACTED>" in held_out
    assert [value for value in generator.values if value in held_out + shards] == []


@pytest.mark.parametrize("count", [1, 300, 5000])
def test_every_repeat_of_any_number_of_values_is_redacted(count, tmp_path):
    generator = CredentialGenerator(count)
    values = [generator(12 + index % 30) + "7x" for index in range(count)]
    template = "".join(f'password = "{{{index}}}"\n' for index in range(count))
    template += "".join(f"use({{{index}}})\n" for index in range(count))
    # A few random values resemble placeholders, and are not detected even at their assignment.
    [text] = read_filtered_texts(write_jsonl(tmp_path / "a.jsonl", [template.format(*values)]))
    assigned, _, repeated = text.partition("use(")
    assert assigned.count("<REDACTED>") == repeated.count("<REDACTED>") >= 0.99 * count


@given(st.lists(st.binary(min_size=8, max_size=11), max_size=5), st.data())
def test_value_searcher_matches_naive_search(values, data):
    text = b"".join(data.draw(st.lists(st.sampled_from([*values, b"a", b"\0" * 7]), max_size=9)))
    expected = {(i, i + len(v)) for v in values for i in range(len(text)) if text.startswith(v, i)}
    actual = ValueSearcher(dict.fromkeys(values, "token")).find_all(text)
    assert {(secret.start, secret.stop) for secret in actual} == expected


@pytest.fixture
def chat_with_secret(tmp_path):
    value = CredentialGenerator(7)(24)
    call = {"function": {"name": "log_in", "arguments": {"input": value}}}
    messages = [
        {"role": "user", "content": f'password = "{value}"'},
        {"role": "assistant", "content": f"I will use {value}.", "tool_calls": [call]},
    ]
    return write_jsonl(tmp_path / "chat.jsonl", [{"messages": messages}]), value


def test_pack_redacts_a_value_in_every_message(chat_with_secret, trained, tmp_path):
    path, value = chat_with_secret
    pack(
        trained(),
        tmp_path / "shards",
        build_pack_config({"path": str(path), "kind": "chat", "holdout": 0}),
    )
    text = decode_shards(tmp_path / "shards", trained())
    assert text.count("<REDACTED>") == 3 and value not in text


def test_prepare_redacts_unless_no_clean_is_given(chat_with_secret, cli, tmp_path):
    path, value = chat_with_secret
    run = cli("prepare", path, "--offline", "--out", "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text().count("<REDACTED>") == 3
    assert "--no-clean" in run.err and value not in run.err + run.out
    assert cli("prepare", path, "--offline", "--out", "out.jsonl", "--no-clean").status == 0
    assert (tmp_path / "out.jsonl").read_text().count(value) == 3


@pytest.mark.parametrize(("clean", "expected_count"), [("auto", 0), (False, 3)])
def test_encode_examples_redacts_unless_clean_is_false(
    clean, expected_count, chat_with_secret, trained
):
    path, value = chat_with_secret
    [example] = encode_examples(Source(path=str(path), clean=clean), trained())
    assert load_tokenizer(trained()).decode(example["input_ids"]).count(value) == expected_count
