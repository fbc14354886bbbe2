"""Puts a graph's collectives, torch's and ours, back in program order.

Inductor has moved nodes toward their users by the time of the rewrite. Explicit calls have kept
their numbers, and torch's collectives are given places among those while the graph is as traced.
"""

import itertools
from collections.abc import Iterable

from torch.fx import Graph, Node

from mylib import _compile
from mylib.compiler import _internals, _operators

_PLACE = "mylib_place"


def is_ours(node: Node) -> bool:
    return node.target in _compile._twins or node.target in _operators.PUBLIC_NAMES


def is_torchs(node: Node) -> bool:
    name = _internals.collective_of(node)
    return name is not None and not name.startswith("wait_")


def note_program_order(graph: Graph) -> None:
    number = 0
    for index, node in enumerate(graph.nodes):
        if is_ours(node):
            number = max(number, _number_of(node))
        elif is_torchs(node):
            # In a backward torch's own order stands, which has recomputed calls as late as can be.
            node.meta[_PLACE] = (number, 1 if _internals.is_for_training(node) else 1 + index)


def restore_program_order(graph: Graph) -> None:
    places: dict[Node, tuple[int, int]] = {}
    for node in graph.nodes:
        own = (_number_of(node), 0) if is_ours(node) else node.meta.get(_PLACE, (0, 0))
        # One that another pass has made has no place, but must follow what it reads.
        places[node] = max([own, *(places[source] for source in node.all_input_nodes)])
    calls = sorted(filter(_is_call, graph.nodes), key=places.__getitem__)
    for later, earlier in itertools.pairwise(reversed(calls)):
        move(_needed_after(later, [earlier]), before=later)


def renumber(graph: Graph) -> None:
    for number, node in enumerate(filter(is_ours, graph.nodes), start=1):
        node.update_kwarg("number", number)


def to_move_for(call: Node, operands: Iterable[Node]) -> list[Node] | None:
    """The nodes to move before `call` so that it can read `operands`. None if that cannot be."""
    late = _needed_after(call, operands)
    if any(_is_call(node) or node.op != "call_function" for node in late):
        return None
    passed = (node for node in call.graph.nodes if late and call < node <= late[-1])
    return None if any(map(_internals.mutates, passed)) else late


def move(nodes: list[Node], before: Node) -> None:
    for node in nodes:
        before.prepend(node)


def _needed_after(start: Node, wanted: Iterable[Node]) -> list[Node]:
    """Those of `wanted` and of their ancestors that do not stand before `start`, in order."""
    found: set[Node] = set()
    pending = list(wanted)
    while pending:
        if (node := pending.pop()) not in found and not node < start:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def _is_call(node: Node) -> bool:
    return is_ours(node) or is_torchs(node)


def _number_of(node: Node) -> int:
    number = node.kwargs.get("number", 0)
    assert isinstance(number, int)
    return number
