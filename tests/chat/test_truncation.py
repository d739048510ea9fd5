"""Truncation removes message content, and never the template text before a reply."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codetok import InputError, encode_examples, scan
from codetok.messages.templates.built_in import BUILT_IN_TEMPLATES
from tests.support.chats import TOOL, make_assistant_turn, make_chat_row, make_turn
from tests.support.environment import SMOLLM2, require_hub_tokenizer, require_public_file
from tests.support.real_templates import CHATS, remove_generation_tags

CONTENT_PATTERN = "[0-9 é\\n\ufffd]*"  # Truncation can split a multi-byte character.
# Each template's formats for a system turn, a question with the generation prompt, and a reply.
TURN_FORMATS = {
    "chatml": (
        "<|im_start|>system\n{}<|im_end|>\n",
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "{}<|im_end|>\n",
    ),
    "tekken": ("[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}</s>"),
    "llama3": (
        "<|start_header_id|>system<|end_header_id|>\n\n{}<|eot_id|>",
        "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "{}<|eot_id|>",
    ),
    "hh": ("{}", "\n\nHuman:{}\n\nAssistant:", "{}"),
}


def build_prompt_pattern(name, has_system):
    system, question, reply = (
        CONTENT_PATTERN.join(map(re.escape, p.split("{}"))) for p in TURN_FORMATS[name]
    )
    bos = re.escape({"tekken": "<s>", "llama3": "<|begin_of_text|>"}.get(name, ""))
    return f"{bos}{system if has_system else ''}({question}{reply})*{question}"


texts = st.text("0123 é\n", max_size=60)


@pytest.mark.slow
@settings(max_examples=300)
@given(
    name=st.sampled_from([*TURN_FORMATS]),
    has_tags=st.booleans(),
    system=st.none() | texts,
    contents=st.integers(0, 2).flatmap(lambda n: st.tuples(*[texts] * (2 * n + 1))),
    replies=st.tuples(texts, texts),
    limits=st.fixed_dictionaries(
        {
            "max_length": st.integers(2, 200),
            "max_prompt_length": st.none() | st.integers(1, 150),
            "truncation_mode": st.sampled_from(["keep_start", "keep_end"]),
        }
    ),
)
def test_truncated_row_keeps_template_text_and_a_label(
    tokenizer, write_template, name, has_tags, system, contents, replies, limits
):
    prompt = [make_turn("system", system)] * (system is not None) + make_chat_row(*contents)[
        "messages"
    ]
    prompt = [message | {"train": False} for message in prompt]
    chosen, rejected = ([make_assistant_turn(f"9{reply}")] for reply in replies)
    template = (
        name if has_tags else write_template(remove_generation_tags(BUILT_IN_TEMPLATES[name]))
    )
    pair = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    for row, sides in (({"messages": prompt + chosen}, [""]), (pair, ["chosen_", "rejected_"])):
        [untruncated] = encode_examples([row], tokenizer, template=template, max_length=None)
        try:
            [truncated] = encode_examples([row], tokenizer, template=template, **limits)
        except InputError as error:
            assert "max_length" in str(error)
            assert (untruncated[f"{sides[0]}labels"] != -100).argmax() >= limits["max_length"]
            continue
        for side in sides:
            ids, labels, untruncated_labels = (
                truncated[f"{side}input_ids"],
                truncated[f"{side}labels"],
                untruncated[f"{side}labels"],
            )
            start, loss_ids = (labels != -100).argmax(), labels[labels != -100].tolist()
            assert len(ids) <= limits["max_length"]
            assert loss_ids
            assert (
                loss_ids == untruncated_labels[untruncated_labels != -100][: len(loss_ids)].tolist()
            )
            prompt_text = tokenizer.decode(ids[:start])
            assert re.fullmatch(build_prompt_pattern(name, system is not None), prompt_text)


def test_truncated_prompts_of_public_file_keep_generation_prompt():
    path, tokenizer = (
        require_public_file("preference/sharegpt_dpo_en.json"),
        require_hub_tokenizer(SMOLLM2),
    )
    prompts = [tokenizer.decode(e["prompt_input_ids"]) for e in encode_examples(path, tokenizer)]
    exchange = r"<\|im_start\|>(system|user|assistant)\n((?!<\|im_).)*<\|im_end\|>\n"
    assert len(prompts) == 80
    assert all(re.fullmatch(f"(?s)({exchange})+<.im_start.>assistant\n", p) for p in prompts)
    assert scan(path, tokenizer).preference.truncation.prompts_cut > 30


@pytest.mark.parametrize(("mode", "kept_text"), [("keep_start", "1111"), ("keep_end", "3333")])
def test_truncation_drops_complete_exchanges_before_the_kept_question(tokenizer, mode, kept_text):
    row = {
        "prompt": make_chat_row("1111", "2222", "3333")["messages"],
        "chosen": "9" * 40,
        "rejected": "8",
    }
    expected = f"<|im_start|>user\n{kept_text}<|im_end|>\n<|im_start|>assistant\n"
    size = len(tokenizer.encode(expected, parse_special=True))
    [pair] = encode_examples(
        [row], tokenizer, max_length=40, max_prompt_length=size, truncation_mode=mode
    )
    assert tokenizer.decode(pair["prompt_input_ids"]) == expected


def test_tool_definitions_are_never_truncated(tokenizer, caplog):
    rows = [CHATS["plain"], CHATS["last call"]]
    assert len(encode_examples(rows, tokenizer, max_length=64)) == 1
    [warning] = [message for message in caplog.messages if "row 2" in message]
    assert "max_length" in warning
    assert "64" in warning


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_truncation_keeps_tools_that_precede_the_last_question(tokenizer, write_template, mode):
    template = write_template(
        "{% for m in messages %}{{ tools | tojson if loop.index == 3 }}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    prompt = make_chat_row(*["7" * 100] * 3)["messages"]
    row = {"prompt": prompt, "chosen": "8", "rejected": "9", "tools": [TOOL]}
    [pair] = encode_examples(
        [row], tokenizer, template=template, max_length=200, truncation_mode=mode
    )
    assert json.dumps(TOOL) in tokenizer.decode(pair["prompt_input_ids"])
