"""A task is a session whose goal holds its document and inputs. The document's keys stay behind, in memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec

from tierline.capabilities.web.hosts import Hosts
from tierline.channels.hub import Caller, Hub, Served
from tierline.channels.json_limits import JsonLimitError, check_json_text
from tierline.core.context import Strategy
from tierline.core.errors import UsageError
from tierline.core.values import as_text, digest, storable
from tierline.foundation.threads import in_thread
from tierline.orchestration.drive import Job
from tierline.orchestration.flowgram.document import Document, DocumentError, parse, read_document
from tierline.orchestration.flowgram.node import Keys
from tierline.orchestration.flowgram.walk import Walk
from tierline.orchestration.scope import Scope

AGENT = "flowgram"
MAX_KEPT = 1000  # Documents whose keys are remembered,
MAX_KEY_BYTES = 64_000  # and how much those of one may have.


def add_flowgram(hub: Hub, hosts: Iterable[str] = ()) -> None:
    """Let a hub run documents that its users send, with its first agent's model, tools, policy, plugins and budget.

    Args:
        hub: `http_app` then serves FlowGram's task API for it, under /api.
        hosts: Those that documents may reach, as for `FlowGram`.
    """
    desk, default = Desk(Hosts(hosts)), hub.served(None)
    strategy = Strategy(AGENT, workflow=partial(desk.work, default.name), converses=False)

    def job(session: str) -> Job:
        usual = default.job(session)
        return replace(usual, agent=replace(usual.agent, name=AGENT, strategy=strategy, output=None))

    hub.add(Tasks(job, "Runs the documents that are sent to /api/task/run.", desk=desk))


class Goal(msgspec.Struct):
    inputs: dict[str, Any]
    schema: dict[str, Any]
    keys: str = ""  # What they are remembered under. See `_label`.


class Desk:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._keys: dict[tuple[str | None, str], dict[str, Keys]] = {}  # The longest unused come first.

    async def accept(self, caller: Caller, schema: str, inputs: dict[str, Any]) -> str:
        """The goal for a task, or else `DocumentError`."""
        caller.require("user", "send a document")
        try:
            check_json_text(schema, "The document")
        except JsonLimitError as error:
            raise DocumentError([str(error)]) from None
        document = await in_thread(lambda: read_document(parse(schema), self._hosts))
        goal = Goal(storable(inputs, "The inputs"), document.source, _label(document))
        if len(as_text(document.keys)) > MAX_KEY_BYTES:
            raise UsageError(f"The document's keys have more than {MAX_KEY_BYTES:,} characters. Use fewer.")
        if document.keys:
            self._keys.pop((caller.name, goal.keys), None)
            self._keys[caller.name, goal.keys] = document.keys
            if len(self._keys) > MAX_KEPT:
                ((most, _),) = Counter(name for name, _ in self._keys).most_common(1)  # Nobody pushes another's out.
                del self._keys[next(place for place in self._keys if place[0] == most)]
        await in_thread(lambda: document.checked(goal.inputs))
        return as_text(goal)

    async def work(self, default: str, ctx: Scope, text: str) -> object:
        if not (goal := read_goal(text)):
            raise UsageError(f"The agent {AGENT} takes no messages. Send a document to /api/task/run.")
        with ctx.busy():
            document = await in_thread(lambda: read_document(goal.schema, self._hosts))
            inputs = await in_thread(lambda: document.checked(goal.inputs))
        document = replace(document, keys=document.keys | self._keys.get((ctx.user, goal.keys), {}))
        # The rules that name the first agent hold for whoever borrows its tools.
        return await Walk(replace(ctx, agents=(default, *ctx.agents)), document, inputs).run()


@dataclass(frozen=True)
class Tasks(Served):
    desk: Desk = field(kw_only=True)


def _label(document: Document) -> str:
    """Sixteen bits tell a test key from a live one in the same document, and are too few to give either away."""
    return f"{digest(document.source)}-{digest(document.keys)[:4]}" if document.keys else ""


def read_goal(text: str) -> Goal | None:
    try:
        return msgspec.json.decode(text, type=Goal)
    except (msgspec.DecodeError, RecursionError):
        return None
