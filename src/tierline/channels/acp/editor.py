"""One session's connection to the editor, which is sent only what it said that it understands."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import acp
from acp import schema

ACPUpdate = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AgentPlanUpdate
    | schema.UsageUpdate
    | schema.AvailableCommandsUpdate
    | schema.CurrentModeUpdate
    | schema.SessionInfoUpdate
    | schema.SessionUpdateNotice
)


def message_chunk(text: str, message_id: str | None = None) -> schema.AgentMessageChunk:
    return schema.AgentMessageChunk(content=schema.TextContentBlock(text=text), message_id=message_id)


def warning_notice(text: str) -> schema.SessionUpdateNotice:
    return schema.SessionUpdateNotice(severity="warning", title=text)


def info_notice(text: str) -> schema.SessionUpdateNotice:
    return schema.SessionUpdateNotice(severity="info", title=text)


class CancelledByUserError(Exception):
    """The person stopped the turn while it was asking them something."""


@dataclass(frozen=True)
class ACPEditor:
    client: acp.Client
    capabilities: schema.ClientCapabilities
    session_id: str

    @property
    def has_forms(self) -> bool:
        return bool(self.capabilities.elicitation and self.capabilities.elicitation.form)

    async def show(self, updates: Iterable[ACPUpdate]) -> None:
        has_notices = self.capabilities.session and self.capabilities.session.notices
        for update in updates:
            if isinstance(update, schema.SessionUpdateNotice) and not has_notices:
                update = message_chunk(f"\n\n**Note:** {update.title}\n\n")
            await self.client.session_update(session_id=self.session_id, update=update)

    async def warn(self, text: str) -> None:
        await self.show([warning_notice(text)])

    async def request_permission(
        self, call: schema.ToolCallUpdate, options: Sequence[schema.PermissionOption]
    ) -> str | None:
        """The id of the option that was chosen, or None if it is not one that was offered."""
        response = await self.client.request_permission(
            session_id=self.session_id, tool_call=call, options=list(options)
        )
        if not isinstance(chosen := response.outcome, schema.AllowedOutcome):
            raise CancelledByUserError
        return chosen.option_id if any(chosen.option_id == option.option_id for option in options) else None

    async def fill_form(self, call_id: str, message: str, form: schema.ElicitationSchema) -> dict[str, Any] | None:
        """The filled form, or None if the person would not fill it."""
        mode = schema.ElicitationFormSessionMode(
            session_id=self.session_id, tool_call_id=call_id, requested_schema=form
        )
        response = await self.client.create_elicitation(message=message, mode=mode)
        return dict(response.content or {}) if isinstance(response, schema.AcceptElicitationResponse) else None
