import hashlib
import json
import random

import pytest
import tiktoken

from codetok import Hub, InputError, UnavailableError, load_tokenizer
from codetok.tokenizer.audit import audit_tokens
from codetok.tokenizer.files.ranks import TiktokenEncoding, convert_tiktoken_encoding
from codetok.tokenizer.files.tiktoken import format_ranks
from codetok.tokenizer.probes import build_general_probes, flatten_probes
from codetok.verification.fidelity import build_tiktoken_ranks
from tests.support.directories import write_tokenizer_directory
from tests.support.environment import GPT2, require_hub_tokenizer

BYTES = {bytes([byte]): byte for byte in range(256)}
TEXTS = flatten_probes(build_general_probes())
R50K = "https://openaipublic.blob.core.windows.net/encodings/r50k_base.tiktoken"


@pytest.fixture(autouse=True)
def requested_urls(monkeypatch, tmp_path):
    """Give tiktoken an empty cache and a failing network, and return the requested URLs."""
    urls = []

    def fail_request(url):
        urls.append(url)
        raise ConnectionError("no route")

    monkeypatch.setattr("requests.get", fail_request)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    return urls


def write_ranks_file(directory, text, sidecar='{"pattern": "(?s).+"}'):
    (directory / "a.tiktoken").write_bytes(text.encode())
    if sidecar:
        (directory / "a.tiktoken.json").write_bytes(sidecar.encode())
    return directory / "a.tiktoken"


@pytest.mark.slow
def test_model_name_loads_offline_from_tiktoken_cache(tmp_path, requested_urls):
    gpt2 = require_hub_tokenizer(GPT2)
    ranks = format_ranks(build_tiktoken_ranks(gpt2).ranks)
    (tmp_path / hashlib.sha1(R50K.encode()).hexdigest()).write_text(ranks)
    from_name = load_tokenizer("tiktoken:Davinci", hub=Hub(offline=True))
    assert from_name.merges == gpt2.merges and from_name.encode_batch(TEXTS) == gpt2.encode_batch(
        TEXTS
    )
    # Without a sidecar, the encoding is recognised by the content of the ranks file.
    from_ranks = load_tokenizer(write_ranks_file(tmp_path, ranks, sidecar=None))
    assert from_ranks.definition == from_name.definition and requested_urls == []


def test_offline_mode_never_fetches(requested_urls, hub):
    with pytest.raises(UnavailableError, match="offline"):
        load_tokenizer("tiktoken:gpt-4o", hub=Hub(offline=True))
    assert requested_urls == []
    with pytest.raises(UnavailableError, match="no route"):
        load_tokenizer("tiktoken:r50k_base")
    assert requested_urls == [R50K]


def test_misspelled_encoding_name_gets_suggestion():
    with pytest.raises(InputError, match="'cl100k_base'"):
        load_tokenizer("tiktoken:cl100k-base")


@pytest.mark.parametrize(
    "pattern",
    [
        r"\p{N}{1,3}+|\P{N}",
        r"\s++$|^\S+|(?s:.)",
        r"(?:a|[0-9$^]){2}+|[\s\S]",
        "[a-z]+",
        r"(?m)^..|..$",
    ],
)
def test_converted_pattern_matches_tiktoken(pattern):
    pairs = sorted({t.encode()[i : i + 2] for t in TEXTS for i in range(len(t) - 1)})
    ranks = BYTES | {pair: 256 + index for index, pair in enumerate(pairs)}
    encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    loaded = convert_tiktoken_encoding("a", TiktokenEncoding(ranks, pattern, {}))
    assert loaded.encode_batch(TEXTS) == list(map(encoding.encode, TEXTS))


def test_random_ranks_encode_to_tiktoken_ids():
    rng = random.Random(0)

    def sample_word(max_length):
        return "".join(rng.choices("abc", k=rng.randint(2, max_length)))

    for _ in range(100):
        words = list(dict.fromkeys(sample_word(4) for _ in range(25)))
        ranks = BYTES | {token.encode(): 256 + rank for rank, token in enumerate(words)}
        encoding = tiktoken.Encoding("", pat_str=".+", mergeable_ranks=ranks, special_tokens={})
        texts = words + [sample_word(20) for _ in range(50)]
        loaded = convert_tiktoken_encoding("a", TiktokenEncoding(ranks, ".+", {}))
        assert loaded.encode_batch(texts) == list(map(encoding.encode, texts))


def test_ranks_file_with_bom_and_crlf_keeps_special_id_gaps(tmp_path, capfd):
    text = "\ufeff" + format_ranks(BYTES | {b"ab": 256}).replace("\n", " \r\n\r\n")
    sidecar = "\ufeff" + json.dumps({"pattern": ".+", "special_tokens": {"<e>": 300}})
    loaded = load_tokenizer(write_ranks_file(tmp_path, text, sidecar))
    assert loaded.encode("ab<e>", parse_special=True) == [256, 300]
    assert loaded.encode("<e>") == list(b"<e>") and capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("text", "sidecar", "message"),
    [
        ("YQ== 0\n!! 1\n", "{}", r"line 2\b.*base64"),
        ("YQ== 0\nYg== 0\n", "{}", r"line 2\b(?!.*base64).*\brank"),
        ("YQ== 99999999999\n", "{}", r"line 1\b(?!.*base64).*\brank"),
        ("\n", "{}", r"a\.tiktoken(?!\.json).*\btokens\b"),
        ("YQ== 0\n", None, r"a\.tiktoken\.json.*tokenizer\.json"),
        ("YQ== 0\n", "{}", "pattern"),
        ("YQ== 0\n", '{"pattern": "("}', "unmatched parenthesis"),
        ("YQ== 0\n", '{"format_version": 2}', r"version\W+2\b"),
        ("YQ== 0\n", '{"pattern": ".", "special_tokens": {"<e>": 0}}', r"<e>.*\branks?\b"),
    ],
)
def test_load_rejects_invalid_ranks_file(text, sidecar, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_tokenizer(write_ranks_file(tmp_path, text, sidecar))


def test_audit_distinguishes_missing_bytes_unreachable_and_partial_utf8():
    ranks = {token: rank for token, rank in BYTES.items() if token not in (b"\x04", b"\xff")}
    audit = audit_tokens(
        convert_tiktoken_encoding("a", TiktokenEncoding(ranks | {"é".encode(): 256}, ".+", {}))
    )
    assert (audit.missing_bytes, audit.unreachable) == ([4], [])
    assert audit.partial_utf8 == list(range(128, 255))


def add_hub_tokenizer(hub, tmp_path):
    directory = write_tokenizer_directory(tmp_path / "t", "a|b", template="{{ messages }}")
    hub.models["me/t"] = {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("status", [403, 404])
def test_load_treats_403_and_404_as_absent_files(status, hub, tmp_path, caplog):
    add_hub_tokenizer(hub, tmp_path)
    hub.absent_status = status
    for offline in (False, True):
        assert load_tokenizer("me/t", hub=Hub(offline)).chat_template == "{{ messages }}"
    assert not [record for record in caplog.records if record.name.startswith("codetok")]


@pytest.mark.parametrize("failure", [429, 500, "drop"])
def test_failed_auxiliary_download_is_not_treated_as_absent(failure, hub, tmp_path):
    add_hub_tokenizer(hub, tmp_path)
    hub.inject_failure = lambda request: failure if request.path.endswith(".jinja") else None
    with pytest.raises(UnavailableError, match=r"chat_template\.jinja"):
        load_tokenizer("me/t")
    with pytest.raises(UnavailableError):
        load_tokenizer("me/t", hub=Hub(offline=True))


def test_load_warns_when_only_tokenizer_json_is_cached(hub, tmp_path, caplog):
    add_hub_tokenizer(hub, tmp_path)
    Hub().download_model_file("me/t", "tokenizer.json")
    assert load_tokenizer("me/t", hub=Hub(offline=True)).chat_template is None
    [record] = [record for record in caplog.records if record.name.startswith("codetok")]
    assert record.levelname == "WARNING"
    assert "me/t" in record.message and "chat template" in record.message
