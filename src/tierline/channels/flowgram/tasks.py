"""FlowGram tasks. Each is a session whose goal holds a document and its inputs; its API keys stay in memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

import msgspec

from tierline.capabilities.web.host_allowlist import HostAllowlist
from tierline.channels.hub import Caller, Hub, ServedAgent
from tierline.channels.limits.json_payload import JsonLimitError, check_json_text
from tierline.core.context import Context, InternalContext, Strategy
from tierline.core.errors import UsageError
from tierline.core.json_values import as_text, checked_json_value, digest
from tierline.foundation.system.concurrency import run_in_thread
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.workflows.flowgram.document import (
    FlowGramDocument,
    FlowGramDocumentError,
    parse_document_json,
    read_document,
)
from tierline.orchestration.workflows.flowgram.executor import FlowGramExecutor
from tierline.orchestration.workflows.flowgram.nodes.base import NodeSecrets

FLOWGRAM_AGENT = "flowgram"
MAX_KEPT = 1000  # Documents whose keys are remembered,
MAX_KEY_BYTES = 64_000  # and how much those of one may have.


def add_flowgram(hub: Hub, hosts: Iterable[str] = ()) -> None:
    """Let a hub run documents that its users send, with its first agent's model, tools, policy, plugins and budget.

    If that agent is limited to some tenants, so are the documents.

    Args:
        hub: `http_app` then serves FlowGram's task API for it, under /api.
        hosts: Those that documents may reach, as for `FlowGram`.

    Example:
        add_flowgram(hub, hosts=["api.example.com"])
        app = http_app(hub, identify)
    """
    service = FlowGramTaskService(HostAllowlist(hosts))
    default = hub.served(None)
    strategy = Strategy(FLOWGRAM_AGENT, workflow=partial(service.run_task, default.name), takes_messages=False)

    def run_request(session: str) -> RunRequest:
        request = default.run_request(session)
        return replace(request, agent=replace(request.agent, name=FLOWGRAM_AGENT, strategy=strategy, output=None))

    hub.add(FlowGramServedAgent(run_request, "Runs the documents that are sent to /api/task/run.", service=service))


class FlowGramGoal(msgspec.Struct):
    inputs: dict[str, Any]
    schema: dict[str, Any]
    keys: str = ""  # What they are remembered under. See `_keys_label`.


class _KeysEntry(NamedTuple):
    tenant: str | None
    user: str | None
    label: str


class FlowGramTaskService:
    def __init__(self, hosts: HostAllowlist) -> None:
        self._hosts = hosts
        self._keys: dict[_KeysEntry, dict[str, NodeSecrets]] = {}  # The least recently used come first.

    async def accept(self, caller: Caller, schema: str, inputs: dict[str, Any]) -> str:
        """The goal for a task, or else `FlowGramDocumentError`."""
        caller.require("user", "send a document")
        try:
            check_json_text(schema, "The document")
        except JsonLimitError as error:
            raise FlowGramDocumentError([str(error)]) from None
        document = await run_in_thread(lambda: read_document(parse_document_json(schema), self._hosts))
        goal = FlowGramGoal(checked_json_value(inputs, "The inputs"), document.source, _keys_label(document))
        if len(as_text(document.keys)) > MAX_KEY_BYTES:
            raise UsageError(f"The document's keys have more than {MAX_KEY_BYTES:,} characters. Use fewer.")
        if document.keys:
            self._remember(_KeysEntry(caller.tenant, caller.name, goal.keys), document.keys)
        await run_in_thread(lambda: document.checked(goal.inputs))
        return as_text(goal)

    async def run_task(self, default_agent: str, ctx: Context, text: str) -> object:
        if not (goal := read_goal(text)):
            raise UsageError(f"The agent {FLOWGRAM_AGENT} takes no messages. Send a document to /api/task/run.")
        with ctx.busy():
            document = await run_in_thread(lambda: read_document(goal.schema, self._hosts))
            inputs = await run_in_thread(lambda: document.checked(goal.inputs))
        remembered = self._keys.get(_KeysEntry(ctx.tenant, ctx.user, goal.keys), {})
        document = replace(document, keys=document.keys | remembered)
        # The rules that name the first agent hold for whoever borrows its tools.
        return await FlowGramExecutor(cast(InternalContext, ctx).on_behalf_of(default_agent), document, inputs).run()

    def _remember(self, entry: _KeysEntry, keys: dict[str, NodeSecrets]) -> None:
        """Nobody pushes another's out: the room is made where most is kept."""
        self._keys.pop(entry, None)
        self._keys[entry] = keys
        if len(self._keys) > MAX_KEPT:
            tenant, _ = Counter(one.tenant for one in self._keys).most_common(1)[0]
            of_tenant = [one for one in self._keys if one.tenant == tenant]
            user, _ = Counter(one.user for one in of_tenant).most_common(1)[0]
            del self._keys[next(one for one in of_tenant if one.user == user)]


@dataclass(frozen=True)
class FlowGramServedAgent(ServedAgent):
    service: FlowGramTaskService = field(kw_only=True)


def _keys_label(document: FlowGramDocument) -> str:
    """Sixteen bits tell a test key from a live one in the same document, and are too few to give either away."""
    return f"{digest(document.source)}-{digest(document.keys)[:4]}" if document.keys else ""


def read_goal(text: str) -> FlowGramGoal | None:
    try:
        return msgspec.json.decode(text, type=FlowGramGoal)
    except (msgspec.DecodeError, RecursionError):
        return None
