"""The base class of FlowGram nodes. A node holds no API key: those are set apart as it is read."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import msgspec

from tierline.capabilities.web.host_allowlist import HostAllowlist
from tierline.core.context import Context
from tierline.core.errors import UsageError
from tierline.foundation.text.redaction import REDACTION_MARK
from tierline.orchestration.workflows.flowgram.schemas import FlowGramSchema, Json
from tierline.orchestration.workflows.flowgram.values import NULL_CONSTANT, FlowGramConstant, FlowGramValue, read_fields

T = TypeVar("T")
ACTION_STEP_KEY = "act"  # The key of the one step by which a node acts.
NodeSecrets = dict[str, str]  # Those of one node, by where they go.


@dataclass
class FlowGramNodeData:
    """A node's data as the document has it, and the keys that have been taken out of that."""

    id: str
    node_type: str
    content: Json
    hosts: HostAllowlist
    secrets: NodeSecrets = field(default_factory=dict)

    def get(self, path: str, kind: type[T], default: T | None = None) -> T:
        """The part at a dotted path. Without a default, it must be there."""
        found: Any = self.content
        for key in path.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        if found is not None:
            return convert_or_raise(found, kind, f"Its {path}")
        if default is None:
            raise UsageError(f"It has no {path}. Fill that in.")
        return default

    def raw(self, path: str) -> Json | None:
        return self.get(path, Json, {}) or None

    def fields(self, values: str, declared: str) -> dict[str, FlowGramValue]:
        return read_fields(self.raw(values) or {}, f"{values}.", self.get(declared, FlowGramSchema, FlowGramSchema()))

    def extract_secret(self, group: str, name: str, key: str) -> FlowGramConstant:
        """Take a key out of the data. In a document that has been stored, only its mark is left."""
        self.content[group][name] = {"type": "constant", "content": REDACTION_MARK}
        self.secrets[f"{group}.{name}"] = key
        return FlowGramConstant(REDACTION_MARK)


class FlowGramNode:
    """As it stands, a node that passes its inputs on. An action does its work in `act`, and any other in `decide`."""

    builtin_outputs: ClassVar[tuple[str, ...] | None] = ()  # Besides those that it declares. None is any at all.
    is_action: ClassVar[bool] = False

    def __init__(self, data: FlowGramNodeData) -> None:
        self.id = data.id
        self.type = data.node_type
        self.outputs = data.get("outputs", FlowGramSchema, FlowGramSchema())
        self.size = len(msgspec.json.encode(data.content))
        self.values = data.fields("inputsValues", "inputs")

    def has_output(self, output: str) -> bool:
        return self.builtin_outputs is None or output in self.builtin_outputs or output in self.outputs.properties

    def decide(self, inputs: Json) -> Json:
        """The node's record: its `outputs`, and any `branch` or `assignments`."""
        return {"outputs": inputs}

    async def act(self, ctx: Context, inputs: Json, keys: NodeSecrets) -> Json:
        """Run the step `ACTION_STEP_KEY`, and return the outputs."""
        raise NotImplementedError

    def require(self, name: str) -> None:
        if is_blank(self.values.get(name, NULL_CONSTANT)):
            raise UsageError(f"Its {name} is empty. Fill that in.")


def is_blank(value: FlowGramValue) -> bool:
    return isinstance(value, FlowGramConstant) and (value.value is None or not str(value.value).strip())


def convert_or_raise(value: Any, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{what} is not as the editor writes it: {str(error).replace('`$.', '`'):.300}.") from None
