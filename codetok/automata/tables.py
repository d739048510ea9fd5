"""Build the tables with which a kernel finds a text's word boundaries in linear time.

In the forward pass, a state is the set of boundary DFA states (candidates) that some annotation of
the text reaches. At the end, exactly one candidate is final. In the backward pass, each candidate
has exactly one predecessor, which determines whether there is a boundary. No backtracking is
needed.
"""

import numpy as np

from codetok.automata.machine import DEAD, START, Dfa, enumerate_states
from codetok.automata.syntax import UnsupportedPatternError
from codetok.automata.unicode import Alphabet
from codetok.kernels.arrays import BOUNDARY_FLAG, SplitTables

MAX_TRANSITIONS = 1 << 16
_MAX_CANDIDATES = BOUNDARY_FLAG
Candidates = tuple[int, ...]


def build_split_tables(dfa: Dfa, alphabet: Alphabet) -> SplitTables:
    transitions = dfa.transitions.tolist()

    def find_predecessors(candidates: Candidates, symbol: int) -> dict[int, int]:
        """Map each candidate after `symbol` to its predecessor's index and BOUNDARY_FLAG bit."""
        predecessors = {
            transitions[state][2 * symbol + boundary]: index | BOUNDARY_FLAG * boundary
            for index, state in enumerate(candidates)
            for boundary in (0, 1)
        }
        return {state: predecessors[state] for state in sorted(predecessors) if state != DEAD}

    def compute_successors(candidates: Candidates) -> list[Candidates]:
        return [
            *(tuple(find_predecessors(candidates, symbol)) for symbol in range(alphabet.size)),
            candidates,
        ]

    start: Candidates = (START,)
    states, forward = enumerate_states((), start, compute_successors)
    max_candidates = max(map(len, states))
    if max_candidates > _MAX_CANDIDATES:
        raise UnsupportedPatternError(
            f"a pattern with over {_MAX_CANDIDATES} candidate splits of one text"
        )
    if forward.size > MAX_TRANSITIONS:
        raise UnsupportedPatternError(f"a pattern that needs over {MAX_TRANSITIONS:,} transitions")
    width = alphabet.size + 1  # The last symbol represents any UTF-8 continuation byte.
    backward = np.zeros((len(states), width, max_candidates), np.uint8)
    backward[:, -1] = range(max_candidates)
    is_definite_boundary = np.zeros((len(states), width), np.uint8)
    final = np.zeros((len(states), width), np.uint8)
    for state_index, candidates in enumerate(states):
        final[state_index] = next(
            (index for index, state in enumerate(candidates) if dfa.is_final[state]), 0
        )
        for symbol in range(alphabet.size):
            predecessors = list(find_predecessors(candidates, symbol).values())
            backward[state_index, symbol, : len(predecessors)] = predecessors
            is_definite_boundary[state_index, symbol] = (
                len(predecessors) == 1 and predecessors[0] >= BOUNDARY_FLAG
            )
    return SplitTables(
        symbols=alphabet.build_symbol_table(),
        width=width,
        forward=(forward * width).astype(np.uint16).ravel(),
        backward=backward.reshape(-1, max_candidates),
        is_definite_boundary=is_definite_boundary.ravel(),
        final=final.ravel(),
    )
