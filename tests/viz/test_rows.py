"""`viz --rows` shows training rows with their loss masks."""

import json
import re

import pytest

from codetok import PackedDataset, encode_examples, load_tokenizer
from codetok.chat.encoder import MEDIA_SKIP_REASON
from tests.support.browser import has_horizontal_overflow, launch_chromium, open_page
from tests.support.chats import make_chat_row
from tests.support.corpora import write_jsonl
from tests.support.shards import run_pack

HOSTILE = "<script>alert(1)</script>\x1b[31m"


@pytest.fixture
def pack_shards(trained, short_documents, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [text[:90] for text in short_documents[:30]])

    def pack_in_format(format="npy"):
        run_pack(trained(), tmp_path / format, {"path": str(path), "holdout": 0}, format=format)
        return tmp_path / format

    return pack_in_format


@pytest.mark.parametrize("format", ["npy", "parquet", "megatron", "olmo"])
def test_packed_row_labels_match_the_dataset_in_every_format(format, pack_shards, cli):
    expected = PackedDataset(pack_shards())[1]
    [row] = json.loads(cli("viz", "--rows", pack_shards(format), "--row", 2, "--json").out)["rows"]
    labels = [
        id_ if is_in_loss else -100
        for example in row["sequences"]
        for id_, is_in_loss in zip(example["ids"], example["learned"], strict=True)
    ]
    assert len(row["sequences"]) > 1
    assert labels + [-100] * row["padding"] == expected["labels"].tolist()


def test_terminal_output_shows_the_loss_mask_and_skip_reasons(trained, cli, tmp_path):
    rows = [
        make_chat_row("Q", "A\x1b[2J"),
        make_chat_row([{"type": "image"}, {"type": "text", "text": "Q"}], "A"),
    ]
    result = cli("viz", "--rows", write_jsonl(tmp_path / "a.jsonl", rows), "--tokenizer", trained())
    [learned_line] = [line for line in result.out.splitlines() if "│" in line]
    assert "│ A" in learned_line and learned_line.endswith("[2J<|im_end|>")
    assert "┊ Q<|im_end|>" in result.out
    assert MEDIA_SKIP_REASON in result.out
    assert "\x1b" not in result.out


def test_out_of_range_row_error_names_the_valid_range(pack_shards, cli):
    result = cli("viz", "--rows", pack_shards(), "--row", 999)
    assert result.status == 2
    assert re.search(rf"--row\D+1\D+{len(PackedDataset(pack_shards()))}\b", result.err)


@pytest.mark.slow
def test_rows_page_marks_tokens_in_the_loss_and_escapes_markup(trained, cli, tmp_path):
    rows = [make_chat_row(HOSTILE + "x" * 300, "<b>Yes</b>")]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert cli("viz", "--rows", path, "--tokenizer", trained(), "--html-out", "a.html").status == 0
    [example] = encode_examples(rows, trained())
    labels = example["labels"][example["labels"] >= 0].tolist()
    with launch_chromium() as browser, open_page(browser, tmp_path / "a.html", width=360) as page:
        assert "".join(page.locator(".sequence .learned").all_text_contents()) == load_tokenizer(
            trained()
        ).decode(labels)
        assert "<script>alert(1)</script>" in "".join(
            page.locator(".sequence .masked").all_text_contents()
        )
        assert not has_horizontal_overflow(page)
