"""`StepIndex`: a workflow's steps by their keys, to find those that one step may depend on or stand in for.

Those are all but the steps of a map's other items, which it leaves out without looking at each.
"""

from collections.abc import Iterable, Iterator

from tierline.core.event_path import EventPath


class StepIndex:
    """A tree of the parts of keys. A part that is a number, and is not the last, is an item of a map."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths: dict[str, None] = {}
        self._named: dict[str, StepIndex] = {}
        self._items: dict[str, StepIndex] = {}
        for path in paths:
            node = self
            for part in _prefix_parts(path):
                children = node._children_for(part)
                node = children.get(part) or children.setdefault(part, StepIndex())
            node._paths[path] = None

    def discard(self, path: str) -> None:
        self._discard(path, _prefix_parts(path))

    def related_to(self, path: str) -> Iterator[str]:
        node = self
        for part in _prefix_parts(path):
            yield from node._paths
            others = [*node._named.items(), *(() if part.isdecimal() else node._items.items())]
            yield from (found for name, child in others if name != part for found in child)
            if not (own := node._children_for(part).get(part)):
                return
            node = own
        yield from node

    def __iter__(self) -> Iterator[str]:
        yield from self._paths
        for child in (*self._named.values(), *self._items.values()):
            yield from child

    def _children_for(self, part: str) -> dict[str, "StepIndex"]:
        return self._items if part.isdecimal() else self._named

    def _discard(self, path: str, parts: list[str]) -> None:
        if not parts:
            self._paths.pop(path, None)
        elif child := self._children_for(parts[0]).get(parts[0]):
            child._discard(path, parts[1:])
            if not (child._paths or child._named or child._items):
                del self._children_for(parts[0])[parts[0]]


def _prefix_parts(path: str) -> list[str]:
    return EventPath(path).key.split(".")[:-1]
