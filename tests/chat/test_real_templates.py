"""Compare every chat template in TRL with transformers, and with TRL's tagged version of it."""

import json
import re
from collections import Counter
from contextlib import suppress
from itertools import groupby

import numpy as np
import pytest
from jinja2 import TemplateError

from codetok import InputError, encode_examples, load_tokenizer
from tests.support.chats import make_assistant_turn, make_user_turn
from tests.support.real_templates import (
    CHATS,
    GENERATION_TAG,
    PAIRS,
    add_all_control_tokens,
    list_template_files,
    read_tagged_template,
    read_template,
    remove_generation_tags,
)

pytestmark = pytest.mark.slow

# Rows that are skipped, because the template renders them in a way that no model could generate.
SKIPPED_CHATS = {
    # A second round of calls has no header, and lacks the token that opens a call.
    r"deepseekv3(_training)?": "calls in turn",
    # The text of a turn that also makes a call is written after that call's result.
    r"(diffusion_gemma|gemma4(_v[345789]|_v10)?)(_training)?": "calls in turn",
}
# The text that only codetok labels, and the text that only the tagged template labels.
THOUGHTS = {f"Thought {number}.\n</think>" for number in ("one", "two")}
LABEL_DIFFERENCES = {
    r"deepseekv4_1_flash.*": ({"</think>"}, set()),
    r"mistral_v2": ({" "}, set()),
    r"qwen3_5_nothink": ({f"<think>\n{thought}\n\n" for thought in THOUGHTS}, set()),
    # These have generation tags, which codetok follows. They differ only because this test removes
    # the tags.
    r"qwen3_5_nothink_training|minicpmv4_7(_training)?": (
        {f"{thought}\n\n" for thought in THOUGHTS},
        set(),
    ),
    r"laguna(_v2)?_training": ({f"<think>\n{thought}" for thought in THOUGHTS}, set()),
    r"laguna(_v2)?": (set(), {"<assistant>\n</think>", "<assistant>\n"}),
    r"laguna_v3": (set(), {"<assistant></think>"}),
    r"laguna_v4": (set(), {"<assistant><think>"}),
    r"lfm2_2_5_v3|lfm3": (set(), {"<think>"}),
    r"muse_spark": (set(), {"<|start|>assistant"}),
    r"smollm3": (set(), {"<|im_start|>assistant\n"}),
    r"qwen3_[68]_v2": (set(), {"<think>\n", "<think>\n\n"}),
}
# GLM's replies have no end token, so the header that stops generation is appended to the last one.
APPENDED_STOP_TOKENS = {r"glm.*(?<!_training)": {"", "<|user|>", "<|observation|>"}}
ASSISTANT_TEXT = re.compile(r"Reply \w+\.|Thought \w+\.|Let me add|Oslo")
PROMPT_TEXT = re.compile(r"Be brief|First question|And then|Last\?|Sunny|42|Calls ")


def look_up_template(table, name, default):
    return next((value for key, value in table.items() if re.fullmatch(key, name)), default)


class Oracle:
    def __init__(self, directory):
        self.hf_tokenizer = add_all_control_tokens(directory)
        self.tokenizer = load_tokenizer(self.hf_tokenizer)

    def encode_reference(self, source, messages, tools=None):
        """Return the ids and mask from transformers, or None if the template rejects the row."""
        for variant in (
            messages,
            list(map(with_content_parts, messages)),
            list(map(with_text_arguments, messages)),
        ):
            try:
                encoding = self.hf_tokenizer.apply_chat_template(
                    variant,
                    tools=tools,
                    chat_template=source,
                    return_assistant_tokens_mask=bool(GENERATION_TAG.search(source)),
                )
            except TemplateError, TypeError:
                continue
            if "First question" in self.hf_tokenizer.decode(encoding["input_ids"]):
                return encoding["input_ids"], encoding.get("assistant_masks")
        return None

    def has_missing_content(self, ids, messages):
        """Return whether a call, a result or a reply is missing from the decoded `ids`."""
        text = self.hf_tokenizer.decode(ids)
        calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        contents = [str(next(iter(call["arguments"].values()))) for call in calls]
        contents += [
            m["content"][-10:] for m in messages if m["role"] != "system" and "tool_calls" not in m
        ]
        return not all(content in text for content in contents)

    def encode_rows(self, source, rows, max_length=None, **options):
        self.tokenizer.chat_template = source
        return encode_examples(rows.values(), self.tokenizer, max_length=max_length, **options)

    def decode_runs(self, ids, mask):
        groups = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
        return [
            self.hf_tokenizer.decode([id_ for id_, _ in run])
            for is_in_loss, run in groups
            if is_in_loss
        ]

    def mask_trailing_whitespace(self, ids, mask):
        """Mask the newline after an end token, which most tagged templates include in the loss."""
        mask = [*mask, 0]
        for index in reversed(range(len(ids))):
            if (
                mask[index]
                and not mask[index + 1]
                and self.hf_tokenizer.decode(ids[index]).isspace()
            ):
                mask[index] = 0
        return mask[:-1]


def with_content_parts(message):
    """Convert the content to a list of parts, which vision templates require."""
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def with_text_arguments(message):
    """Convert call arguments to JSON text, which DeepSeek-V3's templates require."""
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def get_ids_and_mask(example, side=""):
    return example[f"{side}input_ids"].tolist(), (example[f"{side}labels"] != -100).tolist()


def check_ids(oracle, name, ids, expected):
    assert ids[: len(expected)] == expected
    assert oracle.hf_tokenizer.decode(ids[len(expected) :]) in look_up_template(
        APPENDED_STOP_TOKENS, name, {""}
    )


def check_chats(oracle, name, counts):
    """Check chat ids and labels. A tagged template is compared with itself, without its tags."""
    source = read_template(name)
    is_tagged = bool(GENERATION_TAG.search(source))
    references = {kind: oracle.encode_reference(source, **row) for kind, row in CHATS.items()}
    references = {kind: expected_ids for kind, expected_ids in references.items() if expected_ids}
    lossy = [
        kind
        for kind in references
        if oracle.has_missing_content(references[kind][0], CHATS[kind]["messages"])
    ]
    for kind in lossy:
        del references[kind]
        # The row is skipped, unless another message format renders completely.
        with suppress(InputError):
            [example] = oracle.encode_rows(source, {kind: CHATS[kind]})
            assert not oracle.has_missing_content(
                example["input_ids"].tolist(), CHATS[kind]["messages"]
            ), kind
    counts["lossy"] += len(lossy)
    chats = {kind: row for kind, row in CHATS.items() if kind not in lossy}
    if is_tagged:
        assert list(map(get_ids_and_mask, oracle.encode_rows(source, chats))) == [
            *references.values()
        ]
        counts["tagged chats"] += len(references)
    counts["refused"] += bool(references.pop(look_up_template(SKIPPED_CHATS, name, None), None))
    only_actual, only_expected, tagged_source = (
        set(),
        set(),
        None if is_tagged else read_tagged_template(name),
    )
    examples = oracle.encode_rows(remove_generation_tags(source), chats)
    for (kind, (expected_ids, expected_mask)), example in zip(
        references.items(), examples, strict=True
    ):
        ids, mask = get_ids_and_mask(example)
        check_ids(oracle, name, ids, expected_ids)
        assert not PROMPT_TEXT.search("".join(oracle.decode_runs(ids, mask))), kind
        assert not ASSISTANT_TEXT.search("".join(oracle.decode_runs(ids, np.logical_not(mask)))), (
            kind
        )
        counts["chats"] += 1
        if tagged_source:
            expected_ids, expected_mask = oracle.encode_reference(tagged_source, **CHATS[kind]) or (
                None,
                None,
            )
        if expected_mask and expected_ids == ids:
            expected_mask = oracle.mask_trailing_whitespace(ids, expected_mask)
            only_actual.update(oracle.decode_runs(ids, np.greater(mask, expected_mask)))
            only_expected.update(oracle.decode_runs(ids, np.less(mask, expected_mask)))
            counts["compared with tagged"] += 1
            counts["same as tagged"] += mask == expected_mask
    assert (only_actual, only_expected) == look_up_template(LABEL_DIFFERENCES, name, (set(), set()))


def check_pairs(oracle, name, counts):
    source, sides = read_template(name), ("chosen", "rejected")
    references = [
        (
            row,
            [
                oracle.encode_reference(source, row["prompt"] + row[s], row.get("tools"))
                for s in sides
            ],
        )
        for row in PAIRS.values()
    ]
    references = [
        (row, encodings)
        for row, encodings in references
        if all(encodings)
        and not oracle.has_missing_content(encodings[0][0], row["prompt"] + row["chosen"])
    ]
    examples = oracle.encode_rows(source, dict(enumerate(row for row, _ in references)))
    for (row, encodings), example in zip(references, examples, strict=True):
        for side, (expected_ids, _) in zip(sides, encodings, strict=True):
            ids, mask = get_ids_and_mask(example, f"{side}_")
            check_ids(oracle, name, ids, expected_ids)
            [labelled_text] = oracle.decode_runs(ids, mask)
            assert row[side][0]["content"] in labelled_text
            assert not PROMPT_TEXT.search(labelled_text)
        counts["pairs"] += 1


def check_training_flags_and_truncation(oracle, source):
    """Check that a loss-masked first reply is treated as prompt, and truncation keeps a label."""
    masked_reply, trained_reply = (
        make_assistant_turn("Reply one.", train=False),
        make_assistant_turn("Reply two."),
    )
    messages = [
        make_user_turn("7" * 999 + "First question?"),
        masked_reply,
        make_user_turn("And then?"),
        trained_reply,
    ]
    expected_ids, _ = oracle.encode_reference(source, messages)
    limit = len(expected_ids) - 500
    options = {"max_length": limit, "max_prompt_length": limit - 50, "truncation_mode": "keep_end"}
    [example] = oracle.encode_rows(source, {"": {"messages": messages}}, **options)
    ids, mask = get_ids_and_mask(example)
    assert ASSISTANT_TEXT.findall("".join(oracle.decode_runs(ids, mask))) == ["Reply two."]
    template_text = oracle.hf_tokenizer.decode(expected_ids).replace("7", "")
    assert oracle.hf_tokenizer.decode(ids).replace("7", "").startswith(template_text)


def test_ids_match_transformers_and_labels_match_tagged_templates(trained):
    oracle, counts = Oracle(trained()), Counter()
    for name in list_template_files():
        try:
            check_chats(oracle, name, counts)
            check_pairs(oracle, name, counts)
            check_training_flags_and_truncation(oracle, read_template(name))
        except Exception as error:
            error.add_note(f"The template is {name}.")
            raise
    assert min(counts["compared with tagged"], counts["pairs"]) > 700
    assert counts["lossy"] > 100
