"""Truncation of a prompt and its responses, shared by the scanner and the batch iterator."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from codetok.errors import InputError
from codetok.messages.schemas.examples import Example, Preference
from codetok.messages.templates.sentinels import TOOL_DEFINITIONS

TruncationMode = Literal["keep_start", "keep_end"]


@dataclass(frozen=True)
class LengthLimits:
    """Length limits in tokens. None means no limit."""

    max_length: int | None = 512
    max_prompt_length: int | None = 128

    def __post_init__(self) -> None:
        for name, minimum in (("max_length", 2), ("max_prompt_length", 1)):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int | np.integer) or value < minimum):
                raise InputError(
                    f"{name} must be an integer of at least {minimum}, or None, got {value!r}."
                )

    def is_exceeded_by(self, length: int) -> bool:
        return self.max_length is not None and length > self.max_length

    def get_response_capacity(self, prompt_length: int) -> int | None:
        return None if self.max_length is None else self.max_length - prompt_length

    def is_filled_by_prompt(self, prompt_length: int) -> bool:
        """Return whether a prompt truncated to `max_prompt_length` still fills `max_length`."""
        return self.is_exceeded_by(min(prompt_length, self.max_prompt_length or prompt_length) + 1)

    def compute_prompt_length(self, prompt_length: int, max_response_length: int) -> int:
        """Return the prompt's target length, which reserves capacity for a response."""
        if self.max_length is None or not self.is_exceeded_by(prompt_length + max_response_length):
            return prompt_length
        if self.is_filled_by_prompt(prompt_length):
            return self.max_length - min(max_response_length, self.max_length // 2)
        return min(prompt_length, self.max_prompt_length or prompt_length)


class ContentTokenRange(NamedTuple):
    """The token range of a message's content. The first and last may include template text."""

    start: int
    stop: int
    inner_start: int  # Tokens from `inner_start` to `inner_stop` contain only content.
    inner_stop: int
    turn_index: int
    role: str


def get_default_truncation_mode(example: Example) -> TruncationMode | None:
    """Return `keep_end` for an HH transcript, whose latest turns matter most, or else None."""
    return "keep_end" if isinstance(example, Preference) and example.is_transcript else None


def compute_prompt_keep_mask(
    ids: NDArray[Any],
    ranges: Sequence[ContentTokenRange],
    target_length: int,
    mode: TruncationMode | None,
) -> NDArray[np.bool_]:
    """Return a mask of the tokens to keep when truncating a prompt to `target_length`.

    Only message content and complete exchanges are removed, so the result can be longer, but keeps
    the template's structure and generation prompt. If `mode` is None, the history before the last
    question is removed first, from its start, and then the end of the prompt.
    """
    excess = len(ids) - target_length
    if mode == "keep_end":
        return _mask_out_start(ids, ranges, excess, len(ids))
    if mode == "keep_start":
        return _mask_out_end(ids, ranges, excess)
    question_turn = max(
        (content.turn_index for content in ranges if content.role == "user"), default=0
    )
    question_start = min(
        (content.start for content in ranges if content.turn_index == question_turn), default=0
    )
    keep_mask = _mask_out_start(ids, ranges, excess, question_start)
    later_ranges = [content for content in ranges if content.start >= question_start]
    return keep_mask & _mask_out_end(ids, later_ranges, int(keep_mask.sum()) - target_length)


def _mask_out_end(
    ids: NDArray[Any], ranges: Sequence[ContentTokenRange], excess: int
) -> NDArray[np.bool_]:
    size = len(ids)
    mirrored = [
        ContentTokenRange(
            size - t.stop,
            size - t.start,
            size - t.inner_stop,
            size - t.inner_start,
            t.turn_index,
            t.role,
        )
        for t in reversed(ranges)
    ]
    return _mask_out_start(ids[::-1], mirrored, excess, size)[::-1]


def _mask_out_start(
    ids: NDArray[Any], ranges: Sequence[ContentTokenRange], excess: int, stop_index: int
) -> NDArray[np.bool_]:
    tool_starts = [content.start for content in ranges if content.role == TOOL_DEFINITIONS]
    ranges = [content for content in ranges if content.role != TOOL_DEFINITIONS]
    # Removing the tokens between the content starts of two questions drops an exchange, and leaves
    # the first question's header before the second. That is valid only if both headers end in the
    # same token, which is not the case if one has merged with its content.
    turns = (next(parts) for _, parts in groupby(ranges, lambda content: content.turn_index))
    question_starts = [
        content.start for content in turns if content.role == "user" and content.start
    ]
    question_starts = [
        start for start in question_starts if ids[start - 1] == ids[question_starts[0] - 1]
    ]
    # Mistral's templates put the tools before the last question. Never drop an exchange that
    # contains them.
    next_question = {
        a: b
        for a, b in pairwise(question_starts)
        if not any(a < index < b for index in tool_starts)
    }
    keep_mask = np.ones(len(ids), bool)
    dropped_stop = 0
    for content in ranges:
        if excess <= 0 or content.start >= stop_index:
            break
        if content.start < dropped_stop:
            continue
        size = max(content.inner_stop - content.inner_start, 0)
        if excess >= size and content.start in next_question:
            start = content.start
            stop = next_question[content.start]
            dropped_stop = stop
        else:
            start = content.inner_start
            stop = content.inner_start + min(size, excess)
        keep_mask[start:stop] = False
        excess -= stop - start
    return keep_mask
