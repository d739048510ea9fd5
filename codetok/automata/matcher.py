"""Compile a pattern to a DFA that finds the same anchored match as a backtracking engine.

A state is the tuple of live threads in priority order. A match discards all lower-priority threads,
so the last match that the DFA passes is the one that the engine returns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from codetok.automata.machine import DEAD, MAX_STATES, START, enumerate_states
from codetok.automata.syntax import (
    Alternation,
    CharacterClass,
    Concatenation,
    Lookahead,
    Node,
    Repeat,
    UnsupportedPatternError,
)
from codetok.automata.unicode import Alphabet, Ranges

Threads = tuple[int, ...]
_MATCH = 0


class Matcher(NamedTuple):
    transitions: list[list[int]]  # by state and symbol
    matches: list[list[bool]]  # by state and the next symbol; the last column is the text's end

    def can_fail(self) -> bool:
        """Return whether some non-empty text has no non-empty match at its start."""
        pending = list(dict.fromkeys(self.transitions[START]))
        for state in pending:
            if state == DEAD or not self.matches[state][-1]:
                return True
            steps = zip(self.transitions[state], self.matches[state], strict=False)
            pending += {next_state for next_state, matched in steps if not matched}.difference(
                pending
            )
        return False


def iter_ranges(node: Node) -> Iterator[Ranges]:
    if isinstance(node, CharacterClass | Lookahead):
        yield node.ranges
    else:
        for part in [node.part] if isinstance(node, Repeat) else node.parts:
            yield from iter_ranges(part)


def build_matcher(node: Node, alphabet: Alphabet) -> Matcher:
    program = _Program(alphabet)
    matches = []

    def compute_successors(threads: Threads) -> list[Threads]:
        steps = [program.advance_threads(threads, symbol) for symbol in range(alphabet.size + 1)]
        matches.append([matched for _, matched in steps])
        return [next_threads for next_threads, _ in steps[:-1]]

    start: Threads = (program.compile_node(node, _MATCH),)
    return Matcher(enumerate_states((), start, compute_successors)[1].tolist(), matches)


@dataclass
class _Instruction:
    targets: list[int]  # in priority order
    symbols: frozenset[int] | None = None  # The next symbol must be in this set.
    consumes: bool = False


class _Program:
    def __init__(self, alphabet: Alphabet) -> None:
        self._alphabet = alphabet
        self._instructions = [_Instruction([])]

    def _append_instruction(self, instruction: _Instruction) -> int:
        self._instructions.append(instruction)
        if len(self._instructions) > MAX_STATES:
            raise UnsupportedPatternError(
                f"a pattern that compiles to over {MAX_STATES:,} instructions"
            )
        return len(self._instructions) - 1

    def compile_node(self, node: Node, continuation: int) -> int:
        """Return the index of an instruction that matches `node` and jumps to `continuation`."""
        match node:
            case CharacterClass(ranges):
                return self._append_instruction(
                    _Instruction([continuation], self._alphabet.find_symbols(ranges), True)
                )
            case Lookahead(ranges, matches_end, is_negated):
                end = self._alphabet.size
                symbols = self._alphabet.find_symbols(ranges) | ({end} if matches_end else set())
                complement = frozenset(range(end + 1)) - symbols
                return self._append_instruction(
                    _Instruction([continuation], complement if is_negated else symbols)
                )
            case Alternation(parts):
                return self._append_instruction(
                    _Instruction([self.compile_node(part, continuation) for part in parts])
                )
            case Concatenation(parts):
                for part in reversed(parts):
                    continuation = self.compile_node(part, continuation)
                return continuation
        return self._compile_repeat(node, continuation)

    def _compile_repeat(self, repeat: Repeat, continuation: int) -> int:
        order = 1 if repeat.is_greedy else -1
        entry = continuation
        if repeat.max_count is None:
            entry = self._append_instruction(_Instruction([]))
            self._instructions[entry].targets = [
                self.compile_node(repeat.part, entry),
                continuation,
            ][::order]
        for _ in range(repeat.min_count, repeat.max_count or 0):
            entry = self._append_instruction(
                _Instruction([self.compile_node(repeat.part, entry), continuation][::order])
            )
        for _ in range(repeat.min_count):
            entry = self.compile_node(repeat.part, entry)
        return entry

    def advance_threads(self, threads: Threads, symbol: int) -> tuple[Threads, bool]:
        """Return the threads after `symbol`, and whether a match ends before it."""
        next_threads: dict[int, None] = {}
        visited = set()
        pending = list(reversed(threads))
        while pending:
            index = pending.pop()
            if index == _MATCH:
                return tuple(next_threads), True
            instruction = self._instructions[index]
            if index in visited or not (
                instruction.symbols is None or symbol in instruction.symbols
            ):
                continue
            visited.add(index)
            if instruction.consumes:
                next_threads[instruction.targets[0]] = None
            else:
                pending += reversed(instruction.targets)
        return tuple(next_threads), False
