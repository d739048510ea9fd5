"""Extracting the prompt of a preference row: explicit, implicit or repeated in the responses."""

import re
from typing import Any

from codetok.common.text import find_common_prefix
from codetok.messages.schemas.examples import Message, Preference
from codetok.messages.schemas.turns import InvalidRowError, TurnReader, as_text

_ASSISTANT_PREFIX = "\n\nAssistant:"
_SPEAKER_PATTERN = re.compile(r"(?:\n\n|\A)(Human|Assistant): ?")
_ROLE_BY_SPEAKER = {"Human": "user", "Assistant": "assistant"}
_TRANSCRIPT_PATTERN = re.compile(r"\s*Human:")
# Replies can start with a shorter prompt by chance: "Hi", then "Hi there" and "Hi!".
_MIN_REPEATED_PROMPT_LENGTH = 12


def is_transcript(text: object) -> bool:
    return (
        isinstance(text, str)
        and bool(_TRANSCRIPT_PATTERN.match(text))
        and _ASSISTANT_PREFIX in text
    )


def parse_transcript(text: str) -> list[Message]:
    """Return the turns of an Anthropic HH transcript, omitting an empty final turn."""
    text = text.lstrip()
    ranges = find_transcript_ranges(text)
    turns = [Message(role, text[start:stop]) for start, stop, role in ranges]
    return turns if turns[-1].content.strip() else turns[:-1]


def find_transcript_ranges(text: str) -> list[tuple[int, int, str]]:
    """Return `(start, stop, role)` for the content of each turn in a transcript."""
    speakers = list(_SPEAKER_PATTERN.finditer(text))
    stops = [*(speaker.start() for speaker in speakers[1:]), len(text)]
    return [
        (speaker.end(), stop, _ROLE_BY_SPEAKER[speaker[1]])
        for speaker, stop in zip(speakers, stops, strict=False)
    ]


def read_preference(prompt: Any, responses: dict[str, Any], reader: TurnReader) -> Preference:
    """Build a preference from an optional prompt and responses, each a string or turns."""
    if isinstance(prompt, list | dict) or any(
        isinstance(response, list | dict) for response in responses.values()
    ):
        return _from_turns(prompt, responses, reader)
    texts = {name: as_text(response) for name, response in responses.items()}
    return _from_strings(as_text(prompt), texts, reader)


def _from_strings(prompt: str, texts: dict[str, str], reader: TurnReader) -> Preference:
    pair = [texts[name] for name in ("chosen", "rejected") if name in texts] or [*texts.values()]
    are_transcripts = all(map(is_transcript, pair))
    if are_transcripts and not (
        is_transcript(prompt) and all(text.startswith(prompt) for text in pair)
    ):
        prompt = _find_common_transcript(pair)
    elif not prompt:
        prompt = _find_common_word_prefix(pair)
    elif len(prompt) >= _MIN_REPEATED_PROMPT_LENGTH and all(
        text.startswith(prompt) for text in pair
    ):
        reader.notes.add("the responses repeat the prompt, which is counted once")
    else:
        return _build_string_pair(prompt, texts)
    return _build_string_pair(
        prompt, {name: text.removeprefix(prompt) for name, text in texts.items()}
    )


def _find_common_transcript(texts: list[str]) -> str:
    end = find_common_prefix(texts).rfind(_ASSISTANT_PREFIX)
    if end < 0:
        raise InvalidRowError("the transcripts differ before the first Assistant turn")
    return texts[0][: end + len(_ASSISTANT_PREFIX)]


def _find_common_word_prefix(texts: list[str]) -> str:
    """Return the common prefix, truncated at its last whitespace so that no word is split."""
    prefix = find_common_prefix(texts)
    end = next((i for i in reversed(range(len(prefix))) if prefix[i].isspace()), None)
    if end is None and not prefix[-1:].isascii():  # Some scripts have no spaces.
        return prefix
    if len(texts) < 2 or not end:
        raise InvalidRowError(
            "no prompt, and the responses have no common prefix; try --column prompt=NAME"
        )
    return prefix[:end]


def _build_string_pair(prompt: str, texts: dict[str, str]) -> Preference:
    transcript = is_transcript(prompt)
    turns = parse_transcript(prompt) if transcript else [Message("user", prompt)]
    responses = {
        name: [Message("assistant", text.removeprefix(" ") if transcript else text)]
        for name, text in texts.items()
    }
    return Preference(
        turns, responses, prompt_text=prompt, response_texts=texts, is_transcript=transcript
    )


def check_trainable(example: Preference) -> None:
    if any(turn.train is False for turns in example.responses.values() for turn in turns):
        raise InvalidRowError("a response is marked as not to be trained on")


def _from_turns(prompt: Any, values: dict[str, Any], reader: TurnReader) -> Preference:
    responses = {
        name: reader.read_messages("assistant", value, name) for name, value in values.items()
    }
    explicit_prompt = reader.read_messages("user", prompt, "prompt") if prompt else []
    # The last turn is never part of the prompt, even if it is identical in every response.
    leading_turns = [turns[:-1] for turns in responses.values() if len(turns) > 1]
    common_turns = _find_common_turns(leading_turns)
    if len(leading_turns) < len(responses):
        common_turns = common_turns[: _find_prompt_end(common_turns, explicit_prompt)]
    for name, turns in responses.items():
        responses[name] = turns = turns[len(common_turns) :] if len(turns) > 1 else turns
        if not turns or turns[0].role != "assistant":
            raise InvalidRowError(
                f"{name} doesn't continue the shared prompt with an assistant turn"
            )
    turns = _merge_prompt_turns(explicit_prompt, common_turns, isinstance(prompt, str))
    if not turns:
        raise InvalidRowError(
            "no prompt, and the responses have no common prefix; try --column prompt=NAME"
        )
    is_text = isinstance(prompt, str) and turns == [Message("user", prompt)]
    return Preference(turns, responses, prompt_text=prompt if is_text else None)


def _find_prompt_end(common_turns: list[Message], explicit_prompt: list[Message]) -> int:
    """Return how many of `common_turns` belong to the prompt when a response is a single turn.

    That response answers the last question directly, so later calls and results are not shared.
    """
    question_ends = [
        index + 1 for index, turn in enumerate(common_turns) if turn.role in ("user", "system")
    ]
    return max(
        [
            *question_ends,
            len(explicit_prompt) if common_turns[: len(explicit_prompt)] == explicit_prompt else 0,
        ]
    )


def _find_common_turns(conversations: list[list[Message]]) -> list[Message]:
    common_turns = []
    for first, *others in zip(*conversations, strict=False):
        if any(other.as_dict() != first.as_dict() for other in others):
            break
        common_turns.append(first)
    while common_turns and common_turns[-1].role == "assistant":
        common_turns.pop()
    return common_turns


def _merge_prompt_turns(
    explicit_prompt: list[Message], common_turns: list[Message], is_text_prompt: bool
) -> list[Message]:
    """Combine the explicit prompt and the responses' common turns, without duplicates."""
    if is_text_prompt and any(turn.role == "user" for turn in common_turns):
        return common_turns
    if common_turns and explicit_prompt[-len(common_turns) :] == common_turns:
        return explicit_prompt
    return (
        common_turns
        if common_turns[: len(explicit_prompt)] == explicit_prompt
        else explicit_prompt + common_turns
    )
