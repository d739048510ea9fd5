"""A pre-tokenizer as a regular language of texts annotated with their word boundaries.

Its DFA reads `2 * symbol + 1` for a character that starts a word, and `2 * symbol` for any other.
It accepts exactly one annotation of each text. A sequence of steps is then a product of DFAs, and
two pre-tokenizers are equivalent if and only if their minimal DFAs are equal.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from codetok.automata.machine import DEAD, START, Dfa, enumerate_states, minimize_dfa
from codetok.automata.matcher import Matcher

SegmentKind = Literal["match", "gap", "nothing"]


class _NfaState(NamedTuple):
    segment_kind: SegmentKind  # of the segment that contains the last character
    state: int  # the matcher's state, inside a match
    # Matcher states of higher-priority matches than the chosen ones. None of them may succeed.
    forbidden_states: frozenset[int]


def build_boundary_dfa(
    matcher: Matcher, joined_kinds: frozenset[tuple[SegmentKind, SegmentKind]]
) -> Dfa:
    """Build one step's DFA, which splits between adjacent segments except for `joined_kinds`."""
    transitions, matches = matcher

    def iter_moves(nfa_state: _NfaState, symbol: int) -> Iterator[tuple[bool, _NfaState]]:
        if any(matches[state][symbol] for state in nfa_state.forbidden_states):
            return
        forbidden = frozenset(
            transitions[state][symbol] for state in nfa_state.forbidden_states
        ) | {DEAD}
        if nfa_state.segment_kind == "match":
            extended_state = transitions[nfa_state.state][symbol]
            if extended_state not in forbidden:
                yield False, _NfaState("match", extended_state, forbidden)
            if not matches[nfa_state.state][symbol]:
                return
            forbidden |= {extended_state}
        new_match_state = transitions[START][symbol]
        if new_match_state not in forbidden:
            yield (
                (nfa_state.segment_kind, "match") not in joined_kinds,
                _NfaState("match", new_match_state, forbidden),
            )
        # An empty match consumes no text, but ends a gap.
        continues_gap = nfa_state.segment_kind == "gap" and not matches[START][symbol]
        is_boundary = not continues_gap and (nfa_state.segment_kind, "gap") not in joined_kinds
        yield is_boundary, _NfaState("gap", DEAD, forbidden | {new_match_state})

    def is_accepting(nfa_state: _NfaState) -> bool:
        is_complete = nfa_state.segment_kind != "match" or matches[nfa_state.state][-1]
        return is_complete and not any(matches[state][-1] for state in nfa_state.forbidden_states)

    start = _NfaState("nothing", DEAD, frozenset({DEAD}))
    return _determinize(start, iter_moves, is_accepting, len(transitions[START]))


def compose_dfas(first: Dfa, second: Dfa) -> Dfa:
    """Build the DFA that applies `second` to each word of `first` as a separate text."""
    outer, inner = first.transitions.tolist(), second.transitions.tolist()

    def iter_moves(pair: tuple[int, int], symbol: int) -> Iterator[tuple[bool, tuple[int, int]]]:
        options = [(0, pair[1], 0), (0, pair[1], 1)]
        options += [(1, START, 1)] if second.is_final[pair[1]] else []
        for outer_boundary, inner_state, boundary in options:
            next_state = (
                outer[pair[0]][2 * symbol + outer_boundary],
                inner[inner_state][2 * symbol + boundary],
            )
            if DEAD not in next_state:
                yield bool(boundary), next_state

    def is_accepting(pair: tuple[int, int]) -> bool:
        return bool(first.is_final[pair[0]] and second.is_final[pair[1]])

    return _determinize((START, START), iter_moves, is_accepting, len(outer[START]) // 2)


def _determinize[S: Hashable](
    start: S,
    iter_moves: Callable[[S, int], Iterable[tuple[bool, S]]],
    is_accepting: Callable[[S], bool],
    symbol_count: int,
) -> Dfa:
    """Convert an NFA to a minimal DFA by subset construction."""

    @cache
    def get_flagged_moves(nfa_state: S) -> list[tuple[int, S]]:
        return [
            (2 * symbol + boundary, next_state)
            for symbol in range(symbol_count)
            for boundary, next_state in iter_moves(nfa_state, symbol)
        ]

    def get_successors(nfa_states: frozenset[S]) -> Iterable[frozenset[S]]:
        row: list[list[S]] = [[] for _ in range(2 * symbol_count)]
        for nfa_state in nfa_states:
            for flagged_symbol, next_state in get_flagged_moves(nfa_state):
                row[flagged_symbol].append(next_state)
        return map(frozenset, row)

    states, table = enumerate_states(frozenset[S](), frozenset({start}), get_successors)
    return minimize_dfa(Dfa(table, np.array([any(map(is_accepting, state)) for state in states])))


def find_shortest_difference(
    first: Dfa, second: Dfa, representatives: dict[tuple[int, int], str]
) -> str | None:
    """Return a shortest text that the two DFAs split differently, or None.

    `representatives` maps each pair of their symbols to a character.
    """
    first_transitions, second_transitions = first.transitions.tolist(), second.transitions.tolist()
    texts = {(START, START): ""}
    queue = [(START, START)]
    for pair in queue:
        if first.is_final[pair[0]] != second.is_final[pair[1]]:
            return texts[pair]
        for (symbol, other_symbol), character in representatives.items():
            for boundary in (0, 1):
                next_state = (
                    first_transitions[pair[0]][2 * symbol + boundary],
                    second_transitions[pair[1]][2 * other_symbol + boundary],
                )
                if next_state not in texts:
                    texts[next_state] = texts[pair] + character
                    queue.append(next_state)
    return None
