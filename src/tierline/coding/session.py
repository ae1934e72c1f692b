"""`CodingSession`: one conversation in one folder, with all that a person can do to it.

Every interactive channel is a client of this. Only a question whose cause is "policy" is answered without a person,
and none for a role or an unconfined command.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from tierline.capabilities.mcp import MCP
from tierline.capabilities.shell import SandboxKind, ShellTools
from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.coding.agent_setup import AgentSetup, read_origin
from tierline.coding.always_allow import AlwaysAllowRules
from tierline.coding.project import CodingProject
from tierline.coding.project_options import ProjectOptions
from tierline.coding.session_rewind import RewindPoint, RewindResult, list_turns, rewind_session
from tierline.core.errors import UsageError
from tierline.core.events import Event, QuestionAnswered, QuestionAsked
from tierline.core.messages import ModelBackend
from tierline.core.policy import Verdict
from tierline.core.results import Answer, Question, Result
from tierline.core.store import SessionSummary, Store, with_current_status
from tierline.core.tools import Tool
from tierline.foundation.files.attachments import AttachmentSources
from tierline.governance.budget import Budget
from tierline.governance.policy.modes import PermissionMode, rules_cover_call, suggest_allow_rules
from tierline.orchestration.session import Session
from tierline.orchestration.session_client import approve_automatically, interrupt_run, new_session_id
from tierline.orchestration.state.session_state import to_question

MAX_SEARCHED = 200  # Of the latest sessions in a store that several folders share, for those of one folder.


class AlwaysAllow(Answer, frozen=True):
    """An approval of this call, and of those like it in this project from now on."""

    approve: bool | None = True


class CodingSession:
    """Made by `open`. Read `session` afresh each time: it changes with the conversation, the model and the mode."""

    def __init__(
        self,
        setup: AgentSetup,
        session: str,
        *,
        budget: Budget | None = None,
        yes: bool = False,
        tenant: str | None = None,
    ) -> None:
        self._setup = setup
        self._id = session
        self._budget = budget
        self._yes = yes
        self._tenant = tenant
        self._always_allow = AlwaysAllowRules(setup.builder.root) if setup.builder else None

    @classmethod
    async def open(
        cls,
        project: CodingProject,
        store: Store,
        session: str | None = None,
        *,
        latest: bool = False,
        budget: Budget | None = None,
        yes: bool = False,
    ) -> CodingSession:
        """A new conversation, a stored one, or with `latest` the folder's last one, if it has any."""
        if latest and session is None:
            session = next((found.session for found in await list_project_sessions(store, project, 1)), None)
        origin = {} if session is None else await read_origin(store, session)
        setup = project.start(store, {}) if session is None else project.resume(store, session, origin)
        return cls(setup, session or new_session_id(), budget=budget, yes=yes)

    @property
    def session(self) -> Session:
        return Session(replace(self._setup.run_request(self._id), new_budget=self._budget))

    @property
    def budget(self) -> Budget:
        """That of each new goal: the one that was given, or else the agent's own."""
        return self._budget or self._setup.budget

    @budget.setter
    def budget(self, budget: Budget | None) -> None:
        self._budget = budget

    @property
    def model(self) -> ModelBackend:
        return self._setup.agent.model

    @property
    def workspace(self) -> Workspace | None:
        return next((found for found in self._setup.agent.toolsets if isinstance(found, Workspace)), None)

    @property
    def shell(self) -> ShellTools | None:
        return self.workspace.shell if self.workspace else None

    @property
    def notices(self) -> list[str]:
        """What the user would otherwise count on, and does not have."""
        shell = self.shell
        checkpoints = self._setup.checkpoints
        return [part for part in (shell and shell.sandbox_problem, checkpoints and checkpoints.problem) if part]

    @property
    def mode(self) -> PermissionMode:
        return self._setup.permissions.mode

    @property
    def sandbox(self) -> SandboxKind | None:
        """The one that was asked for. An agent written in Python chooses its own."""
        return self._setup.builder.sandbox if self._setup.builder else None

    async def interrupt(self) -> None:
        """End a run that was stopped while it waited. The background calls of earlier runs stay open."""
        await interrupt_run(self._setup.store, self._id)

    def set_mode(self, mode: PermissionMode) -> None:
        """It applies from the next decision on, also during a run."""
        self._setup.set_mode(mode)

    def set_model(self, spec: str) -> None:
        """It applies from the next `stream` or `resume_stream` on."""
        self._setup.set_model(spec)

    def stream(
        self,
        goal: str,
        *,
        user: str | None = None,
        roles: Sequence[str] = (),
        deps: Any = None,
        files: AttachmentSources = (),
    ) -> AsyncGenerator[Event, None]:
        """As `Session.stream`, without the questions that need no person."""
        events = self.session.stream(goal, user=user, tenant=self._tenant, roles=roles, deps=deps, files=files)
        return self._auto_approve(self._id, events)

    async def resume_stream(self, *, budget: Budget | None = None, deps: Any = None) -> AsyncGenerator[Event, None]:
        """As `Session.resume_stream`, without the questions that need no person."""
        session = self.session
        await self._approve_allowed()
        async with aclosing(self._auto_approve(session.id, session.resume_stream(budget=budget, deps=deps))) as events:
            async for event in events:
                yield event

    async def events(self, after: int = 0) -> Sequence[Event]:
        return await self.session.events(after)

    async def result(self) -> Result:
        return await self.session.result()

    async def questions(self) -> list[Question]:
        return await self.session.questions()

    async def answer(self, question: str, answer: Answer, /, *, by: str | None = None) -> None:
        """As `Session.answer`. An `AlwaysAllow` also remembers the rules that `always_rules` gives."""
        rules = []
        if isinstance(answer, AlwaysAllow):
            rules = [rule for one in await self.questions() if one.id == question for rule in self.always_rules(one)]
            if not (rules and answer.approve and answer.arguments is None):
                raise UsageError(f"Question {question} cannot be answered so for good. Approve or deny it this once.")
        await self.session.answer(question, answer, by=by)
        for rule in rules:
            assert self._always_allow
            self._always_allow.add(rule)
        if rules:
            await self._approve_allowed()

    def always_rules(self, question: Question) -> list[str]:
        """What "always allow" would remember for this project. Empty if it is not on offer."""
        offered = self._always_allow and self._is_routine(question) and not question.by_rule
        return suggest_allow_rules(question.tool, question.arguments) if offered else []

    def allows(self, question: Question) -> bool:
        """Whether it needs no person, as once "always allow" was said of a call like it."""
        if not self._is_routine(question):
            return False
        rules = self._always_allow.rules() if self._always_allow and not question.by_rule else []
        return self._yes or (bool(rules) and rules_cover_call(rules, question.tool, question.arguments))

    async def _approve_allowed(self) -> None:
        for question in filter(self.allows, await self.questions()):
            await self._approve_unasked(question)

    async def _approve_unasked(self, question: Question) -> None:
        with suppress(UsageError):  # Someone else was quicker.
            await self.session.answer(question.id, approve=True, automatic=True)

    def preview(self, question: Question) -> list[FileChange]:
        return self.workspace.preview(question.tool, question.arguments) if self.workspace else []

    async def turns(self) -> list[RewindPoint]:
        return list_turns(await self.session.events())

    async def rewind(self, turn: int, *, force: bool = False) -> RewindResult:
        """Take files and conversation back to just before a turn. `session` is then the rewound conversation."""
        rewound = await rewind_session(self._setup.store, self._id, turn, self._setup.checkpoints, force=force)
        self._id = rewound.session
        return rewound

    async def switch(self, id: str) -> None:
        """Go to another conversation of this folder, with the model, mode and sandbox of this one."""
        self._setup.adopt(id, await read_origin(self._setup.store, id))
        self._id = id

    async def fork(self) -> None:
        self._id = (await self.session.fork()).id if await self.session.events() else new_session_id()

    async def clear(self) -> None:
        self._id = new_session_id()

    async def close(self) -> None:
        """End this conversation's background processes, and the MCP servers. They end with this process anyway."""
        shell = self.shell
        stops = [shell.stop(self._id, each.id) for each in shell.processes(self._id) if each.running] if shell else []
        await asyncio.gather(*stops, *(each.close() for each in self._setup.agent.toolsets if isinstance(each, MCP)))

    async def sessions(self, limit: int = 20) -> list[SessionSummary]:
        """The latest of those that `switch` can go to."""
        return await list_project_sessions(self._setup.store, self._setup.project, limit)

    async def tools(self) -> list[tuple[Tool, Verdict]]:
        """Each with the verdict on a call that no rule singles out. This starts the MCP servers, to ask for theirs."""
        return self._setup.permissions.default_verdicts(await self._setup.tools())

    @property
    def skills(self) -> list[tuple[str, str]]:
        builder = self._setup.builder
        return [(skill.name, skill.description) for skill in builder.folder.skills] if builder else []

    @property
    def agents(self) -> list[tuple[str, str]]:
        builder = self._setup.builder
        return [(agent.name, agent.description) for agent in builder.agents(self.model.name)] if builder else []

    @property
    def servers(self) -> list[tuple[str, str]]:
        builder = self._setup.builder
        return [(server.name, server.summary) for server in builder.folder.enabled_servers] if builder else []

    async def _auto_approve(self, session: str, events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        """Approve the questions that need no person, and leave their events out."""
        hidden: set[str] = set()
        async with aclosing(events):
            async for event in events:
                if isinstance(event, QuestionAsked) and self.allows(to_question(event)):
                    hidden.add(event.id)
                    await approve_automatically(self._setup.store, session, event.id)
                elif not (isinstance(event, QuestionAnswered) and event.id in hidden):
                    yield event

    def _is_routine(self, question: Question) -> bool:
        unconfined = [tool.name for tool in self.shell.tools if "unconfined" in tool.labels] if self.shell else []
        return question.cause == "policy" and not question.roles and question.tool not in unconfined


async def list_project_sessions(store: Store, project: ProjectOptions, limit: int) -> list[SessionSummary]:
    """A project's latest. This builds no agent, so it needs no model, key or trust."""
    name = project.agent.name if project.agent else "agent"
    folder = None if project.agent else str(project.folder)
    found: list[SessionSummary] = []
    for summary in await store.sessions(max(limit, MAX_SEARCHED)):
        if len(found) == limit:
            break
        if summary.status in ("erased", "imported"):  # Neither can go on.
            continue
        if summary.agent == name and (await read_origin(store, summary.session)).get("folder") == folder:
            found.append(await with_current_status(store, summary))
    return found
