"""State enumeration and minimisation for deterministic finite automata."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from codetok.automata.syntax import UnsupportedPatternError
from codetok.kernels.arrays import find_unique_rows

TransitionTable = NDArray[np.int32]

MAX_STATES = 5000
DEAD, START = 0, 1


class Dfa(NamedTuple):
    transitions: TransitionTable  # by state and symbol
    is_final: NDArray[np.bool_]


def enumerate_states[S: Hashable](
    dead: S, start: S, get_successors: Callable[[S], Iterable[S]]
) -> tuple[list[S], TransitionTable]:
    """Return the reachable states in breadth-first order, and their transition table."""
    states = [dead, start]
    state_indices = {dead: DEAD, start: START}
    rows = []
    for state in states:
        row = []
        for successor in get_successors(state):
            if successor not in state_indices:
                state_indices[successor] = len(states)
                states.append(successor)
            row.append(state_indices[successor])
        rows.append(row)
        if len(states) > MAX_STATES:
            raise UnsupportedPatternError(f"a pattern that needs over {MAX_STATES:,} states")
    return states, np.array(rows, np.int32)


def minimize_dfa(dfa: Dfa) -> Dfa:
    """Merge equivalent states, and number the result in breadth-first order."""
    transitions, is_final = dfa
    groups = is_final.astype(np.int64)
    while True:
        _, refined_groups = find_unique_rows(np.column_stack([groups, groups[transitions]]))
        if refined_groups.max() == groups.max():
            break
        groups = refined_groups
    state_by_group = dict(zip(groups.tolist(), range(len(groups)), strict=True))
    rows = groups[transitions].tolist()
    order, table = enumerate_states(
        groups.item(DEAD), groups.item(START), lambda group: rows[state_by_group[group]]
    )
    return Dfa(table, is_final[[state_by_group[group] for group in order]])
