"""Runs slash commands for an editor. Their output goes to it as messages, and their changes as updates."""

from collections.abc import Callable, Sequence
from functools import partial

from acp import schema
from rich.console import RenderableType
from rich.text import Text

from tierline.channels.acp.editor import ACPEditor, ACPUpdate, message_chunk
from tierline.channels.common import layout
from tierline.channels.common.markdown_text import code_fence, escape_markdown
from tierline.channels.slash.diff import ColouredPatch
from tierline.channels.slash.dispatch import ParsedCommand
from tierline.channels.slash.host import CommandChoice, list_choices
from tierline.channels.slash.plan_approval import PLAN_CHOICES, PLAN_QUESTION
from tierline.channels.slash.table import SlashCommand, available_commands
from tierline.coding.session import CodingSession
from tierline.coding.session_names import SessionNames
from tierline.core.store import Store
from tierline.foundation.system.concurrency import run_in_thread
from tierline.foundation.text.escaping import escape_controls

TABLE_WIDTH = 100


class ACPCommandHost:
    is_editor = True
    key_help = ()

    def __init__(self, coding: CodingSession, store: Store, editor: ACPEditor) -> None:
        self.coding = coding
        self.store = store
        self._editor = editor
        self._updates: list[ACPUpdate] = []

    async def announce(self, warn: Callable[[str], object]) -> None:
        commands = await run_in_thread(partial(available_commands, self.coding, is_editor=True, warn=warn))
        offered = [_available_command(name, command) for name, command in commands.items()]
        await self._editor.show([schema.AvailableCommandsUpdate(available_commands=offered)])

    async def run(self, parsed: ParsedCommand) -> str | None:
        """Returns the message to send next, if there is one."""
        session = self.coding.session.id
        names = SessionNames(self.store)
        mode = self.coding.mode
        name = names.name(session)
        self._updates = []
        goal = await parsed.run(self)
        if self.coding.mode != mode:
            self._updates.append(schema.CurrentModeUpdate(current_mode_id=self.coding.mode))
        if names.name(session) != name:
            self._updates.append(schema.SessionInfoUpdate(title=names.name(session)))
        await self._editor.show(self._updates)
        return goal

    async def offer_plan(self, seq: int) -> str | None:
        """Returns the goal to send, if the person approves. `seq` is that of the event that ended the plan."""
        id = f"plan#{seq}"
        await self._editor.show([schema.ToolCallStart(tool_call_id=id, title=PLAN_QUESTION, kind="switch_mode")])
        options = [
            schema.PermissionOption(option_id=mode, name=f"{one.label}: {one.detail}", kind="allow_once")
            for mode, one in PLAN_CHOICES.items()
        ]
        options.append(schema.PermissionOption(option_id="plan", name="No, keep planning", kind="reject_once"))
        try:
            call = schema.ToolCallUpdate(tool_call_id=id, title=PLAN_QUESTION, kind="switch_mode")
            chosen = await self._editor.request_permission(call, options)
        finally:
            await self._editor.show([schema.ToolCallProgress(tool_call_id=id, status="completed")])
        if not (mode := next((one for one in PLAN_CHOICES if one == chosen), None)):
            return None
        goal = self.coding.carry_out_plan(mode)
        await self._editor.show([schema.CurrentModeUpdate(current_mode_id=mode)])
        return goal

    def show(self, item: RenderableType, *, compact: bool = False) -> None:
        if isinstance(item, ColouredPatch):
            markdown = code_fence(escape_controls(item.text), "diff")
        elif isinstance(item, Text):
            markdown = escape_markdown(item.plain)
        else:
            markdown = code_fence("\n".join(layout.to_plain_lines(layout.draw(item, TABLE_WIDTH))))
        self._updates.append(message_chunk(f"{markdown}\n\n"))

    def write_to_terminal(self, codes: str) -> bool:
        return False

    async def choose(self, title: str, choices: Sequence[CommandChoice]) -> int | None:
        list_choices(self, title, choices)
        return None

    async def on_session_changed(self, draft: str = "", *, replay: bool = True) -> None:
        raise AssertionError("No command that an editor has goes to another session.")

    def exit(self) -> None:
        raise AssertionError("An editor has no /exit.")


def _available_command(name: str, command: SlashCommand) -> schema.AvailableCommand:
    hint = schema.UnstructuredCommandInput(hint=escape_controls(command.argument))
    return schema.AvailableCommand(
        name=name,
        description=escape_controls(command.summary),
        input=schema.AvailableCommandInput(hint) if command.argument else None,
    )
