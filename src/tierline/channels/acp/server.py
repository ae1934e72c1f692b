"""The ACP server's methods. Each session has its own folder, and a mistake in one request spoils no other."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import acp
from acp import RequestError, schema

from tierline.channels.acp.editor import ACPEditor
from tierline.channels.acp.request_parser import (
    ACPContentBlock,
    EditorMCPServer,
    parse_folder,
    parse_mcp_servers,
    parse_prompt,
)
from tierline.channels.acp.session import ACPSession
from tierline.channels.common.questions import describe_untrusted
from tierline.coding.agent_setup import read_origin
from tierline.coding.project import CodingProject
from tierline.coding.session import CodingSession, list_project_sessions
from tierline.coding.session_names import SessionNames
from tierline.core.errors import TierlineError, UsageError
from tierline.core.store import SessionSummary, Store
from tierline.foundation.stores import open_store, store_location
from tierline.governance.policy.modes import PERMISSION_MODES, validate_permission_mode
from tierline.orchestration.session_client import checked_session_id

MAX_LISTED = 200  # Sessions of one folder.
INVALID_PARAMS = -32602
RESOURCE_NOT_FOUND = -32002
INTERNAL_ERROR = -32603


class ACPServer:
    """`project` and `store` are what the flags say, for any folder."""

    def __init__(self, project: CodingProject, store: str | None) -> None:
        self._project = project
        self._named_store = store
        self._stores: dict[str, Store] = {}
        self._capabilities = schema.ClientCapabilities()
        self._sessions: dict[str, ACPSession] = {}
        self._folders: set[Path] = set()
        self._loading = asyncio.Lock()

    def on_connect(self, conn: acp.Client) -> None:
        self._client = conn

    async def initialize(
        self, protocol_version: int, client_capabilities: schema.ClientCapabilities | None = None, **_: Any
    ) -> schema.InitializeResponse:
        self._capabilities = client_capabilities or self._capabilities
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="tierline", title="Tierline", version=version("tierline")),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(), close=schema.SessionCloseCapabilities()
                ),
            ),
        )

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[EditorMCPServer] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        with _as_request_errors():
            session = await self._open(parse_folder(cwd), None, mcp_servers or ())
        session.announce_commands()
        return schema.NewSessionResponse(session_id=session.coding.session.id, modes=_mode_state(session.coding))

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[EditorMCPServer] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        with _as_request_errors():
            async with self._loading:
                session = await self._load(parse_folder(cwd), session_id, mcp_servers or ())
                await session.replay()
        session.announce_commands()
        return schema.LoadSessionResponse(modes=_mode_state(session.coding))

    async def list_sessions(self, cwd: str | None = None, **_: Any) -> schema.ListSessionsResponse:
        """Each folder may have a store of its own. So where none is named, these are the folders in use."""
        with _as_request_errors():
            folders = {parse_folder(cwd)} if cwd else {self._project.folder, *self._folders}
            found = []
            for folder in folders:
                project = replace(self._project, folder=folder)
                summaries = await list_project_sessions(self._store(folder), project, MAX_LISTED)
                found += [(summary, folder) for summary in summaries]
        found.sort(key=lambda pair: pair[0].updated, reverse=True)
        return schema.ListSessionsResponse(sessions=[self._session_info(summary, folder) for summary, folder in found])

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        with _as_request_errors():
            self._find(session_id).coding.set_mode(validate_permission_mode(mode_id))

    async def prompt(self, session_id: str, prompt: Sequence[ACPContentBlock], **_: Any) -> schema.PromptResponse:
        session = self._find(session_id)
        with _as_request_errors():
            return await session.prompt(*parse_prompt(prompt, session.folder))

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            session.cancel()

    async def close_session(self, session_id: str, **_: Any) -> None:
        session = self._find(session_id)
        del self._sessions[session_id]
        with _as_request_errors():
            await session.close()

    async def close(self) -> None:
        """The editor has gone. Open questions stay open, for when it loads their sessions again."""
        await asyncio.gather(*(session.detach() for session in self._sessions.values()))

    async def _load(self, folder: Path, session_id: str, servers: Sequence[EditorMCPServer]) -> ACPSession:
        """A session that is at work stays the one object, or a cancel would miss its turn."""
        old = self._sessions.get(session_id)
        store = self._store(folder)
        if old and old.folder == folder and (old.is_busy or old.servers == list(servers)):
            return old
        if not await store.read(checked_session_id(session_id)):
            raise RequestError(RESOURCE_NOT_FOUND, f"{folder} has no session {session_id!r:.60}. Start a new one.")
        if (home := (await read_origin(store, session_id)).get("folder", str(folder))) != str(folder):
            raise UsageError(f"Session {session_id} ran in {home}. Open it from there.")
        session = await self._open(folder, session_id, servers)
        if old:
            session.coding.set_mode(old.coding.mode)
            await old.close()
        return session

    def _store(self, folder: Path) -> Store:
        """The one that `tierline run` would use there."""
        if (location := store_location(self._named_store, folder)) not in self._stores:
            self._stores[location] = open_store(location)
        return self._stores[location]

    async def _open(self, folder: Path, session_id: str | None, servers: Sequence[EditorMCPServer]) -> ACPSession:
        warnings: list[str] = []

        def refuse(subject: Path, powers: list[str]) -> bool:
            warnings.append(
                f"{describe_untrusted(subject, powers)} "
                "To use them, run `tierline trust` there and start a new conversation."
            )
            return False

        tables = parse_mcp_servers(servers, warnings.append)
        project = replace(self._project, consent=refuse, warn=warnings.append, folder=folder, servers=tables)
        store = self._store(folder)
        coding = await CodingSession.open(project, store, session_id)
        editor = ACPEditor(self._client, self._capabilities, coding.session.id)
        session = ACPSession(coding, store, editor, folder, list(servers), warnings)
        self._sessions[editor.session_id] = session
        self._folders.add(folder)
        return session

    def _session_info(self, summary: SessionSummary, folder: Path) -> schema.SessionInfo:
        title = SessionNames(self._store(folder)).title(summary, 100)
        updated = summary.updated.isoformat()
        return schema.SessionInfo(session_id=summary.session, cwd=str(folder), title=title, updated_at=updated)

    def _find(self, session_id: str) -> ACPSession:
        if not (session := self._sessions.get(session_id)):
            raise RequestError(
                RESOURCE_NOT_FOUND, f"The session {session_id!r:.60} is not open. Load it, or start a new one."
            )
        return session


def _mode_state(coding: CodingSession) -> schema.SessionModeState:
    modes = [
        schema.SessionMode(id=mode, name=mode.capitalize(), description=line) for mode, line in PERMISSION_MODES.items()
    ]
    return schema.SessionModeState(current_mode_id=coding.mode, available_modes=modes)


@contextmanager
def _as_request_errors() -> Iterator[None]:
    """Put the reason in the error's message, which is what editors show."""
    try:
        yield
    except (TierlineError, OSError) as error:
        raise RequestError(INVALID_PARAMS if isinstance(error, UsageError) else INTERNAL_ERROR, str(error)) from None
