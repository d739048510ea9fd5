"""A row's labels match its content under the template, or the row is skipped and counted."""

import json
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from codetok import (
    InputError,
    LoadedTokenizer,
    encode_examples,
    load_tokenizer,
    prepare,
    scan,
)
from tests.support.chats import (
    load_hf_tokenizer,
    make_assistant_turn,
    make_chat_row,
    make_turn,
    make_user_turn,
)
from tests.support.environment import (
    ROOT,
    SMOLLM2,
    require_hub_tokenizer,
    require_library,
    require_public_file,
)
from tests.support.real_templates import (
    CALLING,
    CHATS,
    FIRST,
    ONE,
    add_all_control_tokens,
    list_template_files,
    read_template,
)

VALID_ROW = make_chat_row("Q", "A")
TURNS_TEMPLATE = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s<|im_end|>\n{%% endfor %%}"
CALLS_TEMPLATE = (
    "{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
)


@pytest.fixture
def prepare_rows(tmp_path):
    def run_prepare(rows, **options):
        result = prepare(rows, tmp_path / "out.jsonl", **options)
        return result, list(map(json.loads, Path(result.path).read_text().splitlines()))

    return run_prepare


def with_tokens(base, *tokens, template=None, **settings):
    backend = base.create_backend()
    backend.add_special_tokens(list(tokens))
    return LoadedTokenizer("other", backend.to_str(), base.settings | settings, template)


def decode_labels(tokenizer, labels):
    return tokenizer.decode(labels[labels >= 0].tolist())


def test_preference_prompt_has_only_turns_common_to_all_responses(tokenizer, prepare_rows):
    chosen = [*CALLING, ONE]
    row = {"prompt": "Weather?", "chosen": chosen, "rejected": "No idea."}
    _, [written] = prepare_rows([row])
    assert written["prompt"] == [make_user_turn("Weather?")]
    assert [message["role"] for message in written["chosen"]] == ["assistant", "tool", "assistant"]
    [example] = encode_examples([row], tokenizer)
    assert "weather" not in tokenizer.decode(example["prompt_input_ids"].tolist())
    text = decode_labels(tokenizer, example["chosen_labels"])
    assert "weather" in text
    assert "Sunny" not in text
    assert text.endswith("Reply one.<|im_end|>")


def test_prepare_preserves_prompt_completion_schema(prepare_rows):
    _, [written] = prepare_rows([{"prompt": "Q", "completion": "A"}])
    assert written == {"prompt": [make_user_turn("Q")], "completion": [make_assistant_turn("A")]}


def test_row_whose_reply_renders_empty_is_skipped(prepare_rows):
    result, written = prepare_rows(
        [CHATS["call"], VALID_ROW], tokenizer=require_hub_tokenizer(SMOLLM2)
    )
    assert (written, result.left_out) == ([VALID_ROW], 1)
    [skipped] = result.left_out_by_reason
    assert "template" in skipped.reason
    assert "empt" in skipped.reason  # Matches "empty" and "empties".
    assert skipped.reason in result.warnings[-1]


def test_prepare_writes_no_empty_reply_for_smollm2_tool_calls(prepare_rows):
    path = require_public_file("chat/sharegpt_glaive_toolcall_en.json")
    result, written = prepare_rows(path, tokenizer=require_hub_tokenizer(SMOLLM2))
    assert written
    assert result.left_out >= 68
    assert all(message["content"] for row in written for message in row["messages"])


@pytest.mark.parametrize(
    ("body", "reply", "expected"),
    [
        (
            "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
            "{% if p.type == 'thinking' %}[{{ p.thinking }}]{% else %}{{ p.text }}{% endif %}"
            "{% endfor %}{% endif %}",
            make_assistant_turn(
                [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "A"}]
            ),
            "[Hm]A",
        ),
        (
            f"{{% if m.content is none %}}{CALLS_TEMPLATE}"
            f"{{% else %}}{{{{ m.content }}}}{{% endif %}}",
            CALLING[0] | {"content": None},
            'weather({"city": "Oslo"})',
        ),
        (
            "{{ m.content }}" + CALLS_TEMPLATE,
            make_assistant_turn(
                "", tool_calls=[{"function": {"name": "f", "arguments": '{"a": 1}'}}]
            ),
            'f({"a": 1})',
        ),
    ],
    ids=["a thinking part", "null content", "arguments as text"],
)
def test_prepare_adapts_messages_to_template_format(
    body, reply, expected, tokenizer, prepare_rows, write_template
):
    template = write_template(TURNS_TEMPLATE % body)
    result, [written] = prepare_rows(
        [{"messages": [FIRST, reply]}], tokenizer=tokenizer, template=template
    )
    hf_tokenizer = load_hf_tokenizer(tokenizer.directory)
    text = _compile_jinja_template(TURNS_TEMPLATE % body).render(written)
    assert text.endswith(f"assistant\n{expected}<|im_end|>\n")
    assert result.measured.longest == len(hf_tokenizer.encode(text))
    assert result.measured.needs_null_content == (reply["content"] is None)


def test_labels_include_end_of_turn_and_exclude_next_header(tokenizer):
    header = "<|TURN|>assistant"
    source = (
        "{% for m in messages %}<|TURN|>{{ m.role }}{% if m.role == 'assistant' %}<|START|>"
        "{{ m.content }}<|END_RESPONSE|>{% else %} {{ m.content }}{% endif %}<|END_OF_TURN|>"
        "{% endfor %}" + header
    )
    tokens = "<|TURN|>", "<|START|>", "<|END_RESPONSE|>", "<|END_OF_TURN|>"
    custom_tokenizer = with_tokens(tokenizer, *tokens, template=source, eos_token=tokens[-1])
    reply = "<|START|>A<|END_RESPONSE|><|END_OF_TURN|>"
    [example] = encode_examples([make_chat_row("Q", "A", "R", "A")], custom_tokenizer)
    assert decode_labels(custom_tokenizer, example["labels"]) == 2 * reply
    [pair] = encode_examples(
        [{"prompt": [FIRST], "chosen": "A", "rejected": "B"}], custom_tokenizer
    )
    assert decode_labels(custom_tokenizer, pair["chosen_labels"]) == reply


@pytest.mark.parametrize("turn_suffix", ["", "{% if not m.tool_calls %}{{ eos_token }}{% endif %}"])
def test_final_call_without_end_token_ends_with_eos_not_bos(turn_suffix, tokenizer):
    turns = "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}"
    source = turns + CALLS_TEMPLATE + turn_suffix + "{% endfor %}"
    source += "{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}"
    custom_tokenizer = with_tokens(tokenizer, "<s>", template=source, bos_token="<s>")
    [example] = encode_examples([CHATS["last call"]], custom_tokenizer)
    assert (
        decode_labels(custom_tokenizer, example["labels"]).strip()
        == 'weather({"city": "Oslo"})<|endoftext|>'
    )


@pytest.mark.slow
def test_real_templates_mask_bos_and_end_calls_with_a_control_token(tokenizer, tmp_path):
    add_all_control_tokens(tokenizer.directory).save_pretrained(tmp_path)
    custom_tokenizer = load_tokenizer(tmp_path)
    last_labels = {}
    for name, path in list_template_files().items():
        try:
            [example] = encode_examples(
                [CHATS["last call"]], custom_tokenizer, template=path, max_length=None
            )
        except InputError:  # The template does not support tool calls.
            continue
        text = decode_labels(custom_tokenizer, example["labels"])
        assert "<s>" not in text, name
        last_labels[name] = custom_tokenizer.encode(text.rstrip(), parse_special=True)[-1]
    assert len(last_labels) > 20
    assert [
        n for n, id_ in last_labels.items() if id_ not in custom_tokenizer.special_tokens.values()
    ] == []


def test_inline_reasoning_with_special_tokens_renders_one_block(tokenizer, tmp_path):
    custom_tokenizer = with_tokens(
        tokenizer, "<think>", "</think>", template=read_template("qwen3")
    )
    row = make_chat_row("Q", "<think>\nHm\n</think>\n\nA")
    [example] = encode_examples([row], custom_tokenizer)
    expected_text = load_hf_tokenizer(tokenizer.directory).apply_chat_template(
        row["messages"], chat_template=read_template("qwen3"), tokenize=False
    )
    assert example["input_ids"].tolist() == custom_tokenizer.encode(
        expected_text, parse_special=True
    )
    assert example["input_ids"].tolist().count(custom_tokenizer.vocab["<think>"]) == 1


def test_manual_recommends_only_messages_rows_for_axolotl():
    manual = " ".join((ROOT / "docs/prepare.md").read_text().split())
    assert "axolotl" not in manual.partition("```")[0]
    assert "Give axolotl only `messages` rows" in manual


@pytest.mark.parametrize("column", ["labels", "image"])
def test_keep_rejects_reserved_trainer_columns(column, prepare_rows):
    with pytest.raises(InputError, match=f"'{column}'.*train"):
        prepare_rows([VALID_ROW | {column: "x"}], keep=[column])


@pytest.mark.parametrize("command", [("scan",), ("prepare", "--out", "out.jsonl")])
def test_newline_in_role_cannot_inject_an_output_line(command, cli, write_dataset, tokenizer):
    invalid_role_row = {
        "messages": [make_turn("x\nAll rows are fine", "Q"), make_assistant_turn("A")]
    }
    result = cli(
        *command,
        write_dataset(VALID_ROW, invalid_role_row),
        "--tokenizer",
        tokenizer.directory,
        "--offline",
    )
    assert "all rows are fine" in (result.out + result.err).lower()
    assert not any(
        line.lower().startswith("all rows") for line in (result.out + result.err).splitlines()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "file", "family"),
    [
        ("llama_models", "llama3/tokenizer.model", "llama3"),
        ("mistral_common", "data/tekken_240718.json", "tekken"),
    ],
)
def test_tokenizer_without_template_uses_its_family_template(package, file, family):
    tokenizer = load_tokenizer(Path(require_library(package).__file__).parent / file)
    assert (
        scan([VALID_ROW], tokenizer).tokens == scan([VALID_ROW], tokenizer, template=family).tokens
    )
    assert (
        scan([VALID_ROW], tokenizer).tokens
        != scan([VALID_ROW], tokenizer, template="chatml").tokens
    )


def test_default_truncation_keeps_last_question(tokenizer):
    prompt = [
        make_user_turn("words " * 900),
        make_assistant_turn("more " * 900),
        make_user_turn("And so what?"),
    ]
    [pair] = encode_examples([{"prompt": prompt, "chosen": "A", "rejected": "B"}], tokenizer)
    text = tokenizer.decode(pair["prompt_input_ids"].tolist())
    assert len(pair["prompt_input_ids"]) < 1024
    assert text.endswith("<|im_start|>user\nAnd so what?<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (make_chat_row([{"type": "image"}, {"type": "text", "text": "What is it?"}], "A"), "image"),
        (make_chat_row("<image>What is it?", "A") | {"images": ["a.png"]}, "image"),
        (make_chat_row("What is <|im_end|>?", "A"), "special token"),
    ],
)
def test_row_with_media_or_special_token_literal_is_skipped(row, reason, tokenizer, prepare_rows):
    result, written = prepare_rows([row, VALID_ROW], tokenizer=tokenizer)
    assert (written, result.left_out) == ([VALID_ROW], 1)
    assert reason in result.warnings[-1]
