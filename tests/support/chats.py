"""Helpers that build and encode small conversations."""

from functools import cache

from codetok.chat.encoder import ChatEncoder
from codetok.chat.reader import ExampleReader
from codetok.corpus.discovery.locate import create_source
from codetok.encoding.encoder import Encoder
from codetok.engine.streams import read_records
from codetok.messages.schemas.detection import SchemaReader

TOOL = {"type": "function", "function": {"name": "add", "description": "Adds <two> numbers"}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}


def make_turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_user_turn(content):
    return make_turn("user", content)


def make_assistant_turn(content, **fields):
    return make_turn("assistant", content, **fields)


def make_chat_row(*contents):
    """Return a row of alternating user and assistant turns, starting with the user."""
    return {
        "messages": [
            (make_user_turn, make_assistant_turn)[i % 2](text) for i, text in enumerate(contents)
        ]
    }


def to_messages(turns):
    return SchemaReader().read({"messages": turns}).messages


def to_dicts(messages):
    return [message.as_dict() for message in messages]


@cache
def load_hf_tokenizer(directory):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(directory)


def encode_rows(path, tokenizer, template=None):
    """Yield each row's example and the ids of each of its parts."""
    reader = ExampleReader(str(path), SchemaReader())
    for chunk in ChatEncoder(Encoder(tokenizer), template).encode_records(
        read_records(create_source(path)), reader
    ):
        parts = (chunk.tokens[part].tolist() for part in range(len(chunk.tokens.lengths)))
        for row in chunk.rows:
            yield row.example, [next(parts) for _ in row.parts]
