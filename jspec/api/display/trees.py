"""A round's tree of drafts, drawn a node to a line."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jspec.api.outputs import DraftTree


class Line(NamedTuple):
    stem: str
    label: str
    accepted: bool


def lines(tree: "DraftTree", parent: int = -1, indent: str = "") -> Iterator[Line]:
    children = [node for node, own in enumerate(tree.parents) if own == parent]
    for node in children:
        stem, below = ("└─ ", "   ") if node == children[-1] else ("├─ ", "│  ")
        yield Line(indent + stem, repr(tree.texts[node]), node in tree.accepted)
        yield from lines(tree, node, indent + below)


def as_text(tree: "DraftTree") -> str:
    return "\n".join(f"{stem}{label}{' ✓' * accepted}" for stem, label, accepted in lines(tree))
