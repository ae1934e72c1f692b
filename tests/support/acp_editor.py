"""An editor made of the SDK's own client, which starts the installed command and records all that it is sent."""

import asyncio
import os
import subprocess
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import acp
from acp import schema

from tests.support.installed_command import TIERLINE, using
from tierline.core.messages import Reply
from tierline.testing import StrictProvider


class ACPTestProvider(StrictProvider):
    """One server for many tests, each of which gives it a new script."""

    def __init__(self):
        super().__init__(self._next)

    def script(self, *turns):
        self._turns = list(turns)
        self.requests.clear()

    def _next(self, history):
        self.history = history
        turn = self._turns.pop(0)
        return turn(history) if callable(turn) else turn


def echo(history):
    """Answer with the last result."""
    return Reply(history[-1].text)


@dataclass
class ACPTestSession:
    """One session. `answers` are option ids, forms, or functions that return a whole response."""

    editor: "ACPTestEditor"
    id: str
    modes: object = None
    updates: list = field(default_factory=list)
    asked: list = field(default_factory=list)
    answers: list = field(default_factory=list)

    async def say(self, *blocks):
        prompt = [schema.TextContentBlock(text=block) if isinstance(block, str) else block for block in blocks]
        self.response = await self.editor.agent.prompt(session_id=self.id, prompt=prompt)
        return self.response.stop_reason

    async def cancel(self):
        await self.editor.agent.cancel(session_id=self.id)

    async def set_mode(self, mode):
        await self.editor.agent.set_session_mode(session_id=self.id, mode_id=mode)

    @property
    def commands(self):
        return self.editor.commands.get(self.id)

    def of(self, kind):
        return [update for update in self.updates if update["sessionUpdate"] == kind]

    def text(self, kind="agent_message_chunk"):
        return "".join(update["content"].get("text", "") for update in self.of(kind))

    @property
    def calls(self):
        """Each call as the editor would draw it now."""
        calls = {}
        for update in self.updates:
            if update["sessionUpdate"] == "tool_call":
                assert update["toolCallId"] not in calls
                calls[update["toolCallId"]] = dict(update)
            elif update["sessionUpdate"] == "tool_call_update":
                calls[update["toolCallId"]] |= update
        return list(calls.values())

    @property
    def statuses(self):
        return [(call["title"], call["status"]) for call in self.calls]


class ACPTestEditor:
    def __init__(self):
        self.chats, self.strays = {}, []
        self.commands = {}  # By session, and then by name.

    async def new(self, folder, *answers, servers=()):
        made = await self.agent.new_session(cwd=str(folder), mcp_servers=list(servers))
        self.chats[made.session_id] = ACPTestSession(self, made.session_id, made.modes, answers=list(answers))
        return self.chats[made.session_id]

    async def load(self, folder, id, *answers, servers=()):
        self.commands.pop(id, None)
        chat = self.chats[id] = ACPTestSession(self, id, answers=list(answers))
        chat.modes = (await self.agent.load_session(cwd=str(folder), session_id=id, mcp_servers=list(servers))).modes
        return chat

    def observe(self, event):
        """Sees messages in the order of the wire, which the SDK's handlers need not."""
        if (method := event.message.get("method")) and event.direction == "incoming":
            params = event.message["params"]
            if "availableCommands" in params.get("update", ()):  # It may come before `new` has returned.
                schema.SessionNotification.model_validate(params)
                self.commands[params["sessionId"]] = {one["name"]: one for one in params["update"]["availableCommands"]}
            elif not (chat := self.chats.get(params.get("sessionId"))):
                self.strays.append(event.message)
            elif method == "session/update":
                schema.SessionNotification.model_validate(params)
                chat.updates.append(params["update"])
            else:
                chat.asked.append(params)

    async def session_update(self, **_):
        """`observe` has it already."""

    async def request_permission(self, session_id, **_):
        if callable(answer := self.chats[session_id].answers.pop(0)):
            return await answer()
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(option_id=answer))

    async def create_elicitation(self, message, mode, **_):
        form = self.chats[mode.session_id].answers.pop(0)
        return schema.DeclineElicitationResponse() if form is None else schema.AcceptElicitationResponse(content=form)

    async def initialize(self, **capabilities):
        wanted = schema.ClientCapabilities.model_validate(capabilities)
        return await self.agent.initialize(protocol_version=acp.PROTOCOL_VERSION, client_capabilities=wanted)


def find_processes(mark):
    listing = subprocess.run(["ps", "-A", "-ww", "-o", "args"], capture_output=True, text=True, check=True)
    return [line for line in listing.stdout.splitlines() if mark in line]


async def wait_forever():
    await asyncio.Event().wait()


@asynccontextmanager
async def start_editor(provider, home, *flags):
    """`home` is where the command starts, which is no session's folder, and where it keeps its data."""
    editor, env = ACPTestEditor(), {"XDG_DATA_HOME": str(home / "data"), "PATH": os.environ["PATH"]}
    env |= {name: str(home / name) for name in ("XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME")}
    words = TIERLINE, "acp", *using(provider), *flags
    with (home / "stderr").open("w") as errors:
        pipes = {"stderr": errors.fileno(), "shutdown_timeout": 30}
        async with acp.spawn_agent_process(
            editor,
            *words,
            env=env,
            cwd=home,
            transport_kwargs=pipes,
            observers=[editor.observe],
            use_unstable_protocol=True,
        ) as (editor.agent, editor.process):
            editor.greeting, editor.env = await editor.initialize(), env
            yield editor
    assert "Traceback" not in (said := (home / "stderr").read_text()), said
    assert provider.rejections == []
