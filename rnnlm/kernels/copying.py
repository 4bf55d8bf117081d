"""How far back each character of a sample is copied from a corpus.

The sample becomes a suffix automaton, and the corpus streams through it. So the time is linear in
both, and the memory in the sample alone.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnlm.kernels import jit

Ints = NDArray[np.int32]

# A node's columns. It stands for the substrings that end at the same places in the sample: LONGEST
# is the length of the longest, and LINK the node of the next suffix that is shorter than them all.
_LONGEST, _LINK, _FIRST_EDGE, _MATCHED = range(4)
# An edge's columns. Edges fill a hash table, and NEXT lists those of one node.
_SOURCE, _CODE, _TARGET, _NEXT = range(4)
_NONE = -1

_TABLES = "int32[:, ::1], int32[:, ::1]"


def copied_lengths(sample: Ints, corpus: Iterable[Ints]) -> Ints:
    """For each place in the sample, the longest stretch that ends there and is in the corpus."""
    nodes = np.full((2 * len(sample) + 1, 4), _NONE, np.int32)
    nodes[:, _MATCHED] = nodes[0, _LONGEST] = 0
    edges = np.full((1 << (4 * len(sample) + 1).bit_length(), 4), _NONE, np.int32)
    ends = np.empty(len(sample), np.int32)
    count = jit.ordinary(_build, f"({_TABLES}, int32[::1], int32[::1])")(nodes, edges, sample, ends)
    match, at = jit.ordinary(_match, f"({_TABLES}, int32[::1], int64, int64)"), (0, 0)
    for block in corpus:
        at = match(nodes, edges, block, *at)
    shortest_first = np.argsort(nodes[:count, _LONGEST])
    jit.ordinary(_spread, "(int32[:, ::1], int64[::1])")(nodes, shortest_first)
    return nodes[:, _MATCHED].take(ends)


@jit.helper
def _slot(edges: Any, node: int, code: int) -> int:
    """Where this edge is, or would go."""
    slot = ((node * 0x1E3779B97F4A7C15 + code) * 0x3F58476D1CE4E5B9 >> 32) & (len(edges) - 1)
    while edges[slot, _SOURCE] != _NONE and (
        edges[slot, _SOURCE] != node or edges[slot, _CODE] != code
    ):
        slot = (slot + 1) & (len(edges) - 1)
    return slot


@jit.helper
def _add_edge(nodes: Any, edges: Any, node: int, code: int, target: int) -> None:
    slot = _slot(edges, node, code)
    edges[slot, _SOURCE], edges[slot, _CODE], edges[slot, _TARGET] = node, code, target
    edges[slot, _NEXT], nodes[node, _FIRST_EDGE] = nodes[node, _FIRST_EDGE], slot


def _build(nodes: Any, edges: Any, sample: Any, ends: Any) -> int:
    last, count = 0, 1
    for place in range(len(sample)):
        code, node, last = sample[place], last, count
        nodes[last, _LONGEST], nodes[last, _LINK], ends[place] = place + 1, 0, last
        count += 1
        while node != _NONE and edges[_slot(edges, node, code), _TARGET] == _NONE:
            _add_edge(nodes, edges, node, code, last)
            node = nodes[node, _LINK]
        if node == _NONE:
            continue
        nodes[last, _LINK] = old = edges[_slot(edges, node, code), _TARGET]
        if nodes[old, _LONGEST] == nodes[node, _LONGEST] + 1:
            continue
        # The shorter substrings of `old` now end at one more place, so they get their own node.
        split, count = count, count + 1
        nodes[split, _LONGEST], nodes[split, _LINK] = nodes[node, _LONGEST] + 1, nodes[old, _LINK]
        nodes[old, _LINK] = nodes[last, _LINK] = split
        edge = nodes[old, _FIRST_EDGE]
        while edge != _NONE:
            _add_edge(nodes, edges, split, edges[edge, _CODE], edges[edge, _TARGET])
            edge = edges[edge, _NEXT]
        while node != _NONE and edges[_slot(edges, node, code), _TARGET] == old:
            edges[_slot(edges, node, code), _TARGET] = split
            node = nodes[node, _LINK]
    return count


def _match(nodes: Any, edges: Any, corpus: Any, node: int, length: int) -> tuple[int, int]:
    for place in range(len(corpus)):
        code = corpus[place]
        target = edges[_slot(edges, node, code), _TARGET]
        while target == _NONE and node:
            node = nodes[node, _LINK]
            length, target = nodes[node, _LONGEST], edges[_slot(edges, node, code), _TARGET]
        if target != _NONE:
            node, length = target, length + 1
            nodes[node, _MATCHED] = max(nodes[node, _MATCHED], length)
    return node, length


def _spread(nodes: Any, shortest_first: Any) -> None:
    """A match holds all its suffixes, and a node with no match has that of its longest suffix."""
    for node in shortest_first[:0:-1]:
        if nodes[node, _MATCHED]:
            nodes[nodes[node, _LINK], _MATCHED] = nodes[nodes[node, _LINK], _LONGEST]
    for node in shortest_first[1:]:
        if not nodes[node, _MATCHED]:
            nodes[node, _MATCHED] = nodes[nodes[node, _LINK], _MATCHED]
