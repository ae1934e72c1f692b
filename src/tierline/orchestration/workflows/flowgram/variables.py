"""A run's variables: the nodes' outputs so far. Only their records change them, so a resume rebuilds the same."""

from collections import ChainMap
from typing import Any

import msgspec

from tierline.core.errors import ToolError
from tierline.orchestration.workflows.flowgram.schemas import Json
from tierline.orchestration.workflows.flowgram.values import FlowGramReference

GLOBAL_SCOPE = "global"
MAX_BYTES = 100_000_000  # Of all that the nodes of one run read and record.


def loop_scope_name(loop: str) -> str:
    """What holds a loop's `item` and `index`."""
    return f"{loop}_locals"


class FlowGramByteCounter:
    """References and loops multiply, so a small document could otherwise fill the memory and the store."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, value: Any, extra_bytes: int = 0) -> None:
        self._bytes += len(msgspec.json.encode(value)) + extra_bytes

    def check(self) -> None:
        if self._bytes > MAX_BYTES:
            raise ToolError(f"The run has passed on more than {MAX_BYTES:,} bytes, which is the limit. Pass on less.")


class FlowGramVariables:
    def __init__(self, outputs: ChainMap[str, Json], byte_counter: FlowGramByteCounter) -> None:
        self._outputs = outputs
        self._byte_counter = byte_counter

    def for_iteration(self, loop: str, item: Any, index: int) -> "FlowGramVariables":
        outputs = self._outputs.new_child({loop_scope_name(loop): {"item": item, "index": index}})
        return FlowGramVariables(outputs, self._byte_counter)

    def set_outputs(self, node: str, outputs: Json) -> None:
        self._outputs[node] = outputs

    def find(self, ref: FlowGramReference) -> Any:
        value: Any = self._outputs.get(ref.path[0])
        for key in ref.path[1:]:
            value = _get_member(value, key)
        self._byte_counter.add(value)
        self._byte_counter.check()
        return value

    def assign(self, path: list[str], value: Any) -> None:
        """Set a variable where it was made, so that a loop can add to one outside it."""
        owner = next((level for level in self._outputs.maps if path[0] in level), self._outputs.maps[-1])
        owner[path[0]] = _copy_with_value(owner.get(path[0]), path[1:], value)


def _get_member(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return value.get(key)
    if isinstance(value, list | str) and key == "length":
        return len(value)
    return value[int(key)] if _is_index(value, key) else None


def _copy_with_value(old: Any, path: list[str], value: Any) -> Any:
    """A copy, as other nodes may hold the same object."""
    if not path:
        return value
    key = path[0]
    new = _copy_with_value(_get_member(old, key), path[1:], value)
    if _is_index(old, key):
        return [*old[: int(key)], new, *old[int(key) + 1 :]]
    return (old if isinstance(old, dict) else {}) | {key: new}


def _is_index(value: Any, key: str) -> bool:
    return isinstance(value, list) and key.isdecimal() and len(key) < 10 and int(key) < len(value)
