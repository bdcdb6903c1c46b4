"""What belongs to the user: plug-ins and HTTP services. In the lists that they return, every result keeps its place."""

from collections.abc import Iterable
from typing import Any

import jmespath
from jmespath.parser import ParsedResult

_PROJECTIONS = ("projection", "filter_projection", "value_projection")


def hit_ids(hits: Iterable[object]) -> list[str]:
    """A hit that has no id is ahead of those below it all the same, so it gets a name of its own."""
    texts = (hit.decode(errors="replace") if isinstance(hit, bytes) else hit for hit in hits)
    names = ("" if text is None else str(text).encode(errors="replace").decode() for text in texts)
    return [name or f"(no id, place {place})" for place, name in enumerate(names, 1)]


def path_to_hits(expression: str) -> ParsedResult:
    """A JMESPath that gives "" for a hit without the field. By the standard, `hits[].id` leaves such a hit out."""

    def keeping(node: Any) -> Any:
        if not isinstance(node, dict):  # the bounds of a slice
            return node
        children = [keeping(child) for child in node["children"]]
        if node["type"] in _PROJECTIONS:  # its second child is what is taken from each element
            either = [children[1], {"type": "literal", "value": "", "children": []}]
            children[1] = {"type": "function_expression", "value": "not_null", "children": either}
        return node | {"children": children}

    return ParsedResult(expression, keeping(jmespath.compile(expression).parsed))
