"""Merges projections of one input, such as a layer's queries, keys and values, into one pass of the threads."""

from collections.abc import Sequence

from . import instructions
from .trace import Kernel, Node, View

LINEAR = Kernel(instructions.linear)


def merge_projections(nodes: Sequence[Node]) -> list[Node]:
    merged: list[Node] = []
    open_node = None
    for node in nodes:
        if node.op is not LINEAR:
            # Nothing moves across a branch or a write in place, which are the nodes without outputs.
            open_node = open_node if node.outputs else None
        elif (
            open_node and _same(open_node.args[0], node.args[0]) and len(open_node.outputs) < instructions.MAX_MATRICES
        ):
            open_node.args, open_node.outputs = [*open_node.args, *node.args[1:]], [*open_node.outputs, *node.outputs]
            continue
        else:
            open_node = node if isinstance(node.args[0], View) else None
        merged.append(node)
    return merged


def _same(a: View, b: object) -> bool:
    return isinstance(b, View) and a == b
