"""A pre-tokenizer's automaton: compiled once, validated against `tokenizers` and cached on disk."""

import json
import random
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any

import tokenizers
from xxhash import xxh3_128_hexdigest

from codetok.automata.boundaries import compose_dfas, find_shortest_difference
from codetok.automata.machine import START, Dfa, minimize_dfa
from codetok.automata.steps import RawStep, build_alphabet, parse_steps
from codetok.automata.syntax import UnsupportedPatternError
from codetok.automata.tables import build_split_tables
from codetok.automata.unicode import Alphabet, Ranges
from codetok.common.cache import DiskCache
from codetok.kernels.arrays import SplitTables, find_unique_rows

_CACHE = DiskCache("automata", sources="automata")
_VALIDATION_TEXT_COUNT = 300


@dataclass(frozen=True, eq=False)
class Automaton:
    """A canonical minimal automaton. Equivalent pre-tokenizers have the same `digest`."""

    alphabet: Alphabet
    dfa: Dfa
    tables: SplitTables

    @cached_property
    def digest(self) -> str:
        return xxh3_128_hexdigest(
            repr([part.tolist() for part in (*self.alphabet, *self.dfa)]).encode()
        )

    def find_counterexample(self, other: Automaton, ignoring: Ranges = ()) -> str | None:
        """Return a shortest text that `other` splits differently, or None.

        Only texts with no character in `ignoring` are considered.
        """
        representatives = self.alphabet.find_representatives(other.alphabet, ignoring)
        return find_shortest_difference(self.dfa, other.dfa, representatives)

    def accepts_words(self, words: list[str]) -> bool:
        state = START
        for word in words:
            for index, character in enumerate(word):
                flagged_symbol = 2 * self.alphabet.lookup_symbol(ord(character)) + (index == 0)
                state = self.dfa.transitions[state, flagged_symbol]
        return bool(self.dfa.is_final[state])


def load_automaton(pretokenizer: Any) -> Automaton | str:
    """Return the automaton of a `tokenizers` pre-tokenizer, or name its unsupported construct."""
    return _load_cached_automaton(pretokenizer.__getstate__() if pretokenizer else b"null")


@cache
def _load_cached_automaton(definition: bytes) -> Automaton | str:
    try:
        return _CACHE.load_or_compute(
            definition, Automaton, lambda: _compile_and_validate(definition)
        )
    except UnsupportedPatternError as error:
        return str(error)


def _compile_and_validate(definition: bytes) -> Automaton:
    automaton = _compile_automaton(json.loads(definition))
    _validate_automaton(automaton, definition)
    return automaton


def _compile_automaton(definition: RawStep | None) -> Automaton:
    steps = parse_steps(definition)
    alphabet = build_alphabet(steps)
    dfa = reduce(compose_dfas, (step.build_dfa(alphabet) for step in steps))
    # Merge the symbols that have identical transitions in the composed DFA.
    columns = dfa.transitions.reshape(-1, alphabet.size, 2).swapaxes(0, 1)
    first_indices, symbol_classes = find_unique_rows(columns)
    transitions = columns[first_indices].swapaxes(0, 1).reshape(len(dfa.transitions), -1)
    alphabet = alphabet.merge_symbols(symbol_classes)
    dfa = minimize_dfa(Dfa(transitions, dfa.is_final))
    return Automaton(alphabet, dfa, build_split_tables(dfa, alphabet))


def _validate_automaton(automaton: Automaton, definition: bytes) -> None:
    """Compare with `tokenizers` on random texts, because its regex semantics vary by release."""
    pretokenizer = tokenizers.pre_tokenizers.Sequence([])
    pretokenizer.__setstate__(definition)
    representatives = list(automaton.alphabet.find_representatives(automaton.alphabet).values())
    rng = random.Random(0)
    for _ in range(_VALIDATION_TEXT_COUNT):
        text = "".join(rng.choices(rng.choices(representatives, k=4), k=8))
        words = [text[start:end] for _, (start, end) in pretokenizer.pre_tokenize_str(text)]
        if "".join(words) != text or not automaton.accepts_words(words):
            raise UnsupportedPatternError(
                f"a pattern that `tokenizers` interprets differently, for example on {text!a}"
            )
