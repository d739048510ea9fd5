"""The real chat templates in TRL's package, and model-written rows to test them with."""

import re
from functools import cache
from types import SimpleNamespace

from tests.support.chats import make_assistant_turn, make_turn, make_user_turn
from tests.support.environment import require_library, require_package_file

GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_CONTROL_TOKEN = re.compile(
    r"<[|｜][^\s<>'\"]+?[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z][A-Z_]+\]|<(?:start|end)_of_\w+>|</?s>"
)


def make_tool(name, **properties):
    property_schemas = {key: {"type": kind, "description": key} for key, kind in properties.items()}
    parameters = {"type": "object", "properties": property_schemas, "required": [*properties]}
    function = {"name": name, "description": f"Calls {name}", "parameters": parameters}
    return {"type": "function", "function": function}


def make_tool_call(name, id_, **arguments):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def make_tool_result(tool_call, content):
    return make_turn(
        "tool", content, name=tool_call["function"]["name"], tool_call_id=tool_call["id"]
    )


TOOLS = [make_tool("weather", city="string"), make_tool("add", a="integer", b="integer")]
WEATHER, ADD = (
    make_tool_call("weather", "abcdefgh1", city="Oslo"),
    make_tool_call("add", "abcdefgh2", a=17, b=25),
)
SYSTEM, FIRST, SECOND = (
    make_turn("system", "Be brief."),
    make_user_turn("First question?"),
    make_user_turn("And then?"),
)
ONE, TWO = make_assistant_turn("Reply one."), make_assistant_turn("Reply two.")
THOUGHTFUL = [
    make_assistant_turn(f"Reply {n}.", reasoning_content=f"Thought {n}.") for n in ("one", "two")
]
INLINE = [
    make_assistant_turn(f"<think>\nThought {n}.\n</think>\n\nReply {n}.") for n in ("one", "two")
]
CALLING = [make_assistant_turn("", tool_calls=[WEATHER]), make_tool_result(WEATHER, "Sunny")]

CHATS = {
    "plain": {"messages": [FIRST, ONE]},
    "multi-turn": {"messages": [SYSTEM, FIRST, ONE, SECOND, TWO, make_user_turn("Last?"), ONE]},
    "ends with a question": {"messages": [FIRST, ONE, SECOND]},
    "reasoning": {"messages": [FIRST, THOUGHTFUL[0], SECOND, THOUGHTFUL[1]]},
    "inline reasoning": {"messages": [FIRST, INLINE[0], SECOND, INLINE[1]]},
    "last call": {"messages": [FIRST, CALLING[0]], "tools": TOOLS},
    "call": {"messages": [SYSTEM, FIRST, *CALLING, ONE, SECOND, TWO], "tools": TOOLS},
    "two calls at once": {
        "messages": [
            FIRST,
            make_assistant_turn("", tool_calls=[WEATHER, ADD]),
            *(make_tool_result(WEATHER, "Sunny"), make_tool_result(ADD, "42"), ONE),
        ],
        "tools": TOOLS,
    },
    "calls in turn": {
        "messages": [
            FIRST,
            make_assistant_turn("", tool_calls=[WEATHER], reasoning_content="Thought one."),
            make_tool_result(WEATHER, "Sunny"),
            make_assistant_turn("Let me add.", tool_calls=[ADD]),
            *(make_tool_result(ADD, "42"), THOUGHTFUL[1]),
        ],
        "tools": TOOLS,
    },
}
PAIRS = {
    "plain": {"prompt": [FIRST], "chosen": [ONE], "rejected": [TWO]},
    "multi-turn": {"prompt": [SYSTEM, FIRST, ONE, SECOND], "chosen": [TWO], "rejected": [ONE]},
    "one side reasons": {"prompt": [FIRST], "chosen": THOUGHTFUL[:1], "rejected": [TWO]},
    "both reason": {
        "prompt": [FIRST, THOUGHTFUL[0], SECOND],
        "chosen": THOUGHTFUL[1:],
        "rejected": THOUGHTFUL[:1],
    },
    "call": {"prompt": [FIRST], "chosen": CALLING[:1], "rejected": [TWO], "tools": TOOLS},
    "after a result": {
        "prompt": [FIRST, *CALLING],
        "chosen": [ONE],
        "rejected": [TWO],
        "tools": TOOLS,
    },
}


@cache
def list_template_files():
    directory = require_package_file("trl", "chat_templates")
    return {path.stem: path for path in sorted(directory.glob("*.jinja"))}


def read_template(name):
    return list_template_files()[name].read_text()


def read_tagged_template(name):
    """Return TRL's training variant of the template, with `{% generation %}` tags, or None."""
    utilities = require_library("trl.chat_template_utils")
    try:
        return utilities.get_training_chat_template(
            SimpleNamespace(chat_template=read_template(name))
        )
    except ValueError, AttributeError:
        return None


def remove_generation_tags(source):
    """Return a template that renders the same text but has no `{% generation %}` tags."""
    return GENERATION_TAG.sub(r"\1with\2", source)


def add_all_control_tokens(directory):
    """Load a transformers tokenizer, and add the control tokens of all the templates."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(
        directory, bos_token="<s>", eos_token="</s>"
    )
    control_tokens = {
        token
        for name in list_template_files()
        for token in _CONTROL_TOKEN.findall(read_template(name))
    }
    tokenizer.add_tokens(
        [*sorted(control_tokens), "<assistant>", "</assistant>"], special_tokens=True
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer
