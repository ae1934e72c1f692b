"""`FlowGram`: a document as a workflow whose steps are its nodes. It has no loop, store or pause of its own."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tierline.capabilities.web.host_allowlist import HostAllowlist
from tierline.core.context import Context, Strategy
from tierline.core.errors import ToolError, UsageError
from tierline.core.messages import ToolSpec
from tierline.core.tools import BoundCall, Tool, checked_tool_name
from tierline.foundation.files.user_files import UnusableFileError, read_text
from tierline.orchestration.workflows.flowgram.document import (
    MAX_BYTES,
    FlowGramDocumentError,
    parse_document_json,
    read_document,
)
from tierline.orchestration.workflows.flowgram.executor import FlowGramExecutor
from tierline.orchestration.workflows.flowgram.schemas import Json


class FlowGram:
    """A document of the FlowGram editor, as a tool or a strategy. One that cannot run raises `FlowGramDocumentError`.

    Args:
        document: The path of its file, or its JSON as a dict.
        name: As a tool, and in the journal.
        description: Tells a model what it is for.
        hosts: Those that it may reach, each with or without a port. "*" lets http nodes reach any public host.
            An llm node uses the agent's model unless its `apiHost` is named here.

    Example:
        agent = Agent(model, tools=[order], strategy=FlowGram("restock.json", name="restock"))
    """

    def __init__(
        self,
        document: str | os.PathLike[str] | Mapping[str, Any],
        *,
        name: str = "flowgram",
        description: str = "",
        hosts: Iterable[str] = (),
    ) -> None:
        self.name: str = checked_tool_name(name)
        allowed = HostAllowlist(hosts)
        if isinstance(document, str | os.PathLike):
            document = _load_document_file(Path(os.path.expanduser(document)))
        self._document = read_document(document, allowed)
        self._parameters: Json = {"properties": {}, **self._document.start.outputs.to_json_schema(), "type": "object"}
        self._tool = Tool(ToolSpec(name, description, self._parameters), self._bind, "composite", timeout=None)

    def as_tool(self) -> Tool:
        return self._tool

    def as_strategy(self) -> Strategy:
        async def work(ctx: Context, goal: str) -> object:
            return await self._bind(self._inputs_from_goal(goal)).run(ctx)

        return Strategy(self.name, workflow=work, takes_messages=False)

    def _bind(self, arguments: Json) -> BoundCall:
        try:
            inputs = self._document.checked(arguments)
        except FlowGramDocumentError as error:
            raise ToolError(str(error)) from None
        return BoundCall(arguments, lambda ctx: FlowGramExecutor(ctx, self._document, inputs).run())

    def _inputs_from_goal(self, goal: str) -> Json:
        """The editor seldom marks an input as required, so JSON that names only inputs always means those."""
        declared = self._parameters["properties"]
        texts = [name for name, part in declared.items() if part.get("type") == "string"]
        needed = self._parameters.get("required") or texts
        takes_text = not declared or (len(needed) == 1 and needed[0] in texts)
        with suppress(msgspec.DecodeError, RecursionError):
            if (given := msgspec.json.decode(goal, type=Json)).keys() <= declared.keys() or not takes_text:
                return given
        if not takes_text:
            raise UsageError(f"The goal of {self.name} must be a JSON object with: {', '.join(declared)}.")
        return dict.fromkeys(needed, goal)


def _load_document_file(path: Path) -> Any:
    try:
        text = read_text(path, MAX_BYTES)
    except UnusableFileError as error:
        raise FlowGramDocumentError([str(error)]) from None
    try:
        return parse_document_json(text)
    except FlowGramDocumentError as error:
        import json5  # For the comments and last commas of a file that was edited by hand. It is slow.

        with suppress(ValueError, RecursionError):
            return json5.loads(text)
        raise FlowGramDocumentError([f"{path}: {error}"]) from None
