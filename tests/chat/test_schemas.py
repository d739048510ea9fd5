import copy
import json

import pytest

from codetok import InputError
from codetok.messages.schemas.detection import SchemaReader, extract_record_texts
from codetok.messages.schemas.turns import InvalidRowError
from tests.support.chats import (
    CALL,
    TOOL,
    make_assistant_turn,
    make_chat_row,
    make_turn,
    make_user_turn,
    to_dicts,
)

Q, A, B, S = (
    make_user_turn("Q"),
    make_assistant_turn("A"),
    make_assistant_turn("B"),
    make_turn("system", "S"),
)
read_row = SchemaReader().read


def get_prompt_and_responses(example):
    return to_dicts(example.prompt), {
        name: to_dicts(turns) for name, turns in example.responses.items()
    }


def make_sharegpt_turns(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


CHATS = {
    "openai": ({"messages": [S, Q, A]}, [S, Q, A]),
    "sharegpt": ({"conversations": make_sharegpt_turns(("human", "Q"), ("gpt", "A"))}, [Q, A]),
    "letter case": (
        {"Messages ": [{"Role": "HUMAN", "Content": "Q"}, make_turn("Bard", "A")]},
        [Q, A],
    ),
    "system column": ({"system": "S", "conversations": [Q, A]}, [S, Q, A]),
    "json text": ({"messages": json.dumps([Q, A])}, [Q, A]),
    "parquet nulls": ({"messages": [Q | {"tool_calls": None}, A], "tools": None}, [Q, A]),
    "null content": ({"messages": [Q, make_assistant_turn(None)]}, [Q, make_assistant_turn("")]),
    "digits stay text": (
        make_chat_row("42", 42),
        [make_user_turn("42"), make_assistant_turn("42")],
    ),
    "parts": (make_chat_row([{"type": "text", "text": "Q"}], ["A", {"text": ""}]), [Q, A]),
    "alpaca": ({"instruction": "Q", "input": " ", "output": "A"}, [Q, A]),
    "alpaca input": (
        {"instruction": "Q", "input": "I", "response": "A"},
        [make_user_turn("Q\nI"), A],
    ),
    "alpaca history": (
        {"instruction": "Q", "output": "B", "history": [["Q", "A"]], "system": "S"},
        [S, Q, A, Q, B],
    ),
    "completion": ({"prompt": "Q", "completion": "A"}, [Q, A]),
    "completion turns": ({"prompt": [S, Q], "completion": [A]}, [S, Q, A]),
    "json answer": (
        {"prompt": "Q", "completion": '{"role": "admin"}'},
        [Q, make_assistant_turn('{"role": "admin"}')],
    ),
    "steps": ({"prompt": "Q", "completions": ["A", "B"]}, [Q, make_assistant_turn("A\nB")]),
    "metadata": ({"messages": [Q, A], "variant": "a", "random": "b", "label": 3}, [Q, A]),
}


@pytest.mark.parametrize(("row", "messages"), CHATS.values(), ids=CHATS)
def test_chat_schemas_parse_to_the_same_messages(row, messages):
    original = copy.deepcopy(row)
    assert to_dicts(read_row(row).messages) == messages
    assert row == original


FUNCTION_JSON = json.dumps(CALL["function"])
CALLS = {
    "openai": [{"role": "assistant", "tool_calls": [CALL]}, make_turn("tool", "3")],
    "older openai": [
        make_assistant_turn(None, function_call=CALL["function"]),
        make_turn("function", 3),
    ],
    "sharegpt": make_sharegpt_turns(("function_call", FUNCTION_JSON), ("observation", "3")),
    "value parts": [
        make_assistant_turn([{"type": "tool_call", "value": FUNCTION_JSON}]),
        make_turn("tool", "3"),
    ],
    "anthropic": [
        make_assistant_turn([{"type": "tool_use", "name": "add", "input": {"a": 1, "b": 2}}]),
        make_user_turn([{"type": "tool_result", "content": "3"}]),
    ],
}


@pytest.mark.parametrize("turns", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL["function"]])])
def test_tools_calls_and_results_are_normalized(turns, tools):
    example = read_row({"messages": [Q, *turns], "tools": tools})
    assert to_dicts(example.messages) == [
        Q,
        make_assistant_turn("", tool_calls=[CALL]),
        make_turn("tool", "3"),
    ]
    assert example.tools == [TOOL]


def test_non_text_parts_are_dropped_with_a_note():
    example = read_row(
        make_chat_row([{"type": "image_url", "image_url": {}}, {"type": "text", "text": "Q"}])
    )
    assert to_dicts(example.messages) == [Q]
    assert ["image_url" in note for note in example.notes] == [True]


HH_PROMPT = "\n\nHuman: Q\n\nAssistant:"
PAIRS = {
    "strings": {"prompt": "Q", "chosen": "A", "rejected": "B"},
    "lists": {"prompt": [Q], "chosen": [A], "rejected": [B]},
    "string and lists": {"prompt": "Q", "chosen": [A], "rejected": [B]},
    "list and strings": {"prompt": [Q], "chosen": "A", "rejected": "B"},
    "implicit": {"chosen": [Q, A], "rejected": [Q, B]},
    "repeated": {"prompt": [Q], "chosen": [Q, A], "rejected": [Q, B]},
    "ultrafeedback": {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
    "sharegpt": {"conversations": [Q], "chosen": {"from": "gpt", "value": "A"}, "rejected": B},
    "alpaca": {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
    "older alpaca": {"instruction": "Q", "output": ["A", "B"]},
    "orca": {"system": "", "question": "Q", "chosen": "A", "rejected": "B"},
    "paired messages": {"chosen_messages": [Q, A], "rejected_messages": [Q, B]},
    "openai": {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
    "csv cells": {"chosen": json.dumps([Q, A]), "rejected": json.dumps([Q, B])},
    "objects as text": {
        "chosen": json.dumps({"messages": [Q, A]}),
        "rejected": json.dumps({"messages": [Q, B]}),
    },
    "objects": {"chosen": {"messages": [Q, A]}, "rejected": {"messages": [Q, B]}},
    "rejected messages": {"messages": [Q, A], "rejected_messages": [Q, B]},
    "rejected messages as text": {
        "messages": json.dumps([Q, A]),
        "rejected_messages": json.dumps([Q, B]),
    },
    "rejected response": {"messages": [Q, A], "rejected_response": "B"},
    "rejected response as turns": {"messages": [Q, A], "rejected_response": [B]},
    "alpaca, rejected response": {"instruction": "Q", "response": "A", "rejected_response": "B"},
    "hh": {"chosen": HH_PROMPT + " A", "rejected": HH_PROMPT + " B"},
    "hh prompt": {"prompt": HH_PROMPT, "chosen": " A", "rejected": " B"},
    "hh repeated": {"prompt": HH_PROMPT, "chosen": HH_PROMPT + " A", "rejected": HH_PROMPT + " B"},
}


@pytest.mark.parametrize("row", PAIRS.values(), ids=PAIRS)
def test_preference_schemas_parse_to_the_same_pair(row):
    assert get_prompt_and_responses(read_row(row)) == ([Q], {"chosen": [A], "rejected": [B]})


@pytest.mark.parametrize(
    ("row", "prompt", "chosen"),
    [
        (
            {"chosen": HH_PROMPT * 2 + " Four", "rejected": HH_PROMPT * 2 + " Five"},
            HH_PROMPT * 2,
            " Four",
        ),
        (
            {"chosen": HH_PROMPT + " A" + HH_PROMPT + " C", "rejected": HH_PROMPT + " B"},
            HH_PROMPT,
            " A" + HH_PROMPT + " C",
        ),
        ({"chosen": "It is four.", "rejected": "It is five."}, "It is", " four."),
        ({"prompt": "Hi", "chosen": "Hi there", "rejected": "Hi!"}, "Hi", "Hi there"),
        (
            {"prompt": "Two and two:", "chosen": "Two and two: 4", "rejected": "Two and two: 5"},
            "Two and two:",
            " 4",
        ),
    ],
)
def test_common_prompt_is_never_split_inside_a_word(row, prompt, chosen):
    example = read_row(row)
    assert (example.prompt_text, example.response_texts["chosen"]) == (prompt, chosen)


def test_identical_conversations_keep_their_last_turn_as_the_response():
    assert to_dicts(read_row({"chosen": [Q, A], "rejected": [Q, A]}).responses["rejected"]) == [A]


@pytest.mark.parametrize(
    "row",
    [{"prompt": "Q", "completion": "A", "label": False}, {"messages": [Q, A], "kto_tag": False}],
)
def test_labelled_completion_is_an_unpaired_preference(row):
    example = read_row(row)
    assert (*get_prompt_and_responses(example), example.label) == ([Q], {"completion": [A]}, False)


def test_built_in_and_custom_response_columns_are_read():
    names = ["chosen", "rejected", "random", "paraphrase", "variant", "nonresponse", "Terse"]
    row = dict.fromkeys([*names, "other", "prompt"], "text")
    assert list(SchemaReader(responses=["Terse"]).read(row).responses) == names


def test_columns_and_roles_can_be_mapped():
    reader = SchemaReader({"messages": "log", "role": "who", "content": "said"}, {"Client": "user"})
    row = {"log": [{"who": "client", "said": "Q"}, {"who": "bot", "said": "A"}]}
    assert to_dicts(reader.read(row).messages) == [Q, A]
    swapped = SchemaReader({"prompt": "output", "completion": "input"})
    assert to_dicts(swapped.read({"output": "Q", "input": "A"}).messages) == [Q, A]
    with pytest.raises(InputError, match=r"'promt'.*'prompt'"):
        SchemaReader({"promt": "q"})


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [make_turn("narrator", "N")]}, "'narrator'.*--role"),
        ({"messages": [{"role": "user", "msg": "Q"}]}, "msg.*--column content="),
        ({"messages": [{"who": "user"}]}, "who.*--column role="),
        ({"messages": ["Q", "A"]}, "object"),
        ({"messages": []}, "(no|empty|zero) .*(turn|message)"),
        ({"messages": "[{'role': 'user'}]"}, "messages.*JSON"),
        ({"prompt": "Q", "chosen": "A", "rejected": None, "random": "R"}, "rejected.*null"),
        ({"chosen": "A", "rejected": "B"}, "--column prompt="),
        ({"chosen": [Q, A], "rejected": [make_user_turn("other"), B]}, "chosen.*assistant"),
    ],
)
def test_invalid_row_raises_with_its_reason(row, reason):
    with pytest.raises(InvalidRowError, match=reason):
        read_row(row)


def test_extract_record_texts_returns_only_tools_and_message_text():
    reply = make_assistant_turn("A", reasoning_content="R", tool_calls=[CALL])
    texts = extract_record_texts({"messages": [Q, reply], "tools": [TOOL], "id": "x"})
    assert texts == [json.dumps(TOOL), "Q", "R", "A", "add", '{"a": 1, "b": 2}']
    assert extract_record_texts(PAIRS["repeated"]) == ["Q", "A", "B"]
    assert extract_record_texts({"text": "code"}) is None
