"""`CodingSession`: one conversation in one folder, with all that a person can do to it.

Every interactive channel is a client of this.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from tierline.capabilities.checkpoints import CheckpointPlugin
from tierline.capabilities.mcp import MCP
from tierline.capabilities.shell import SandboxKind, ShellTools
from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.coding.agent_setup import AgentSetup, read_origin
from tierline.coding.automatic_answers import PermissionRule, RuleOffer, RuleScope, is_routine
from tierline.coding.partial_reply import PartialReply
from tierline.coding.plan_mode import CARRY_OUT_GOAL
from tierline.coding.project import CodingProject
from tierline.coding.project_options import ProjectOptions
from tierline.coding.session_rewind import RewindPoint, RewindResult, RewindScope, list_turns, rewind_session
from tierline.config.folder import ProjectFolder
from tierline.config.tierline_toml import WorkspaceTable
from tierline.core.errors import UsageError
from tierline.core.events import Event, QuestionAnswered, QuestionAsked
from tierline.core.messages import ModelBackend
from tierline.core.policy import Verdict
from tierline.core.results import Answer, Question, Result
from tierline.core.store import SessionSummary, Store, with_current_status
from tierline.core.tools import Tool
from tierline.foundation.files.attachments import AttachmentSources
from tierline.foundation.models.model import Model
from tierline.foundation.system.concurrency import run_in_thread
from tierline.governance.budget import Budget
from tierline.governance.policy.modes import PermissionMode
from tierline.orchestration.session import Session
from tierline.orchestration.session_client import answer_automatically, interrupt_run, new_session_id, post_note
from tierline.orchestration.state.session_state import to_question

MAX_SEARCHED = 200  # Of the latest sessions in a store that several folders share, for those of one folder.


class AlwaysAllow(Answer, frozen=True):
    """An approval of this call, and of those like it in this project from now on."""

    approve: bool | None = True


class AllowForSession(Answer, frozen=True):
    """An approval of this call, and of those like it until the conversation is left."""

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
        self._tenant = tenant
        self._settings_stamp = self._current_settings_stamp()
        if yes:
            setup.approve_all()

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
    def max_message_chars(self) -> int:
        """A longer message is cut for the model."""
        return self._setup.agent.max_input_chars

    @property
    def workspace(self) -> Workspace | None:
        return next((found for found in self._setup.agent.toolsets if isinstance(found, Workspace)), None)

    @property
    def shell(self) -> ShellTools | None:
        return self.workspace.shell if self.workspace else None

    @property
    def root(self) -> Path | None:
        return self._setup.builder.root if self._setup.builder else None

    @property
    def folder(self) -> ProjectFolder | None:
        return self._setup.builder.folder if self._setup.builder else None

    @property
    def checkpoints(self) -> CheckpointPlugin | None:
        return self._setup.checkpoints

    @property
    def effort(self) -> str | None:
        """None if the model's own default holds."""
        configured = self.folder.config.model_settings.reasoning if self.folder else None
        reasoning = self._setup.origin.get("effort", configured)
        return None if reasoning is None else str(reasoning)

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

    def set_effort(self, effort: str) -> None:
        self._setup.set_effort(effort)

    def carry_out_plan(self, mode: PermissionMode) -> str:
        """Leave plan mode. Returns the goal to send."""
        self.set_mode(mode)
        return CARRY_OUT_GOAL

    def add_dir(self, path: str) -> Path:
        """Let the agent work in one more folder, for the rest of the session. Returns its real path."""
        return self._setup.add_dir(path)

    def add_note(self, text: str) -> None:
        """The model gets it with the next goal, and no channel shows it."""
        self._setup.notes.append(text)

    async def compact(self, focus: str = "") -> Result:
        return await self.session.compact(focus=focus)

    def permission_rules(self) -> list[PermissionRule]:
        table = self.folder.config.workspace if self.folder else WorkspaceTable()
        guards = [*(f"reading {glob}" for glob in table.protect), *(f"changing {glob}" for glob in table.read_only)]
        return [*(PermissionRule("deny", text, "configuration") for text in guards), *self._setup.automatic.rules()]

    def allow(self, rule: str, scope: RuleScope) -> None:
        self._setup.automatic.allow(rule, scope)

    def forget(self, rule: str) -> None:
        self._setup.automatic.forget(rule)

    async def stream(
        self,
        goal: str,
        *,
        user: str | None = None,
        roles: Sequence[str] = (),
        deps: Any = None,
        files: AttachmentSources = (),
    ) -> AsyncGenerator[Event, None]:
        """As `Session.stream`, without the questions that need no person."""
        if self._current_settings_stamp() != self._settings_stamp:
            await self._reload_settings(have_changed=True)
        attempt = self.session.stream(goal, user=user, tenant=self._tenant, roles=roles, deps=deps, files=files)
        async with aclosing(self._auto_approve(self._id, attempt)) as events:
            async for event in events:
                yield event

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
        """As `Session.answer`. An `AlwaysAllow` or an `AllowForSession` also remembers the rules that are on offer."""
        rules = []
        scope: RuleScope = "project" if isinstance(answer, AlwaysAllow) else "session"
        if isinstance(answer, AlwaysAllow | AllowForSession):
            offers = [self.rule_offer(one) for one in await self.questions() if one.id == question]
            rules = [rule for offer in offers for rule in (offer.project if scope == "project" else offer.session)]
            if not (rules and answer.approve and answer.arguments is None):
                raise UsageError(f"Question {question} cannot be answered so for good. Approve or deny it this once.")
        await self.session.answer(question, answer, by=by)
        for rule in rules:
            self.allow(rule, scope)
        if rules:
            await self._approve_allowed()

    def rule_offer(self, question: Question) -> RuleOffer:
        return self._setup.automatic.offer(question, self._shell_labels(question))

    def allows(self, question: Question) -> bool:
        """Whether it needs no person, as once "always allow" was said of a call like it."""
        answer = self._automatic_answer(question)
        return bool(answer and answer.approve)

    def is_routine(self, question: Question) -> bool:
        """Whether anything but a person could approve it."""
        return is_routine(question, self._shell_labels(question))

    def _automatic_answer(self, question: Question) -> Answer | None:
        return self._setup.automatic.answer_to(question, self._shell_labels(question))

    async def _approve_allowed(self) -> None:
        for question in await self.questions():
            await self._answer_unasked(question)

    async def _answer_unasked(self, question: Question) -> bool:
        """Returns whether it needed no person."""
        if answer := self._automatic_answer(question):
            with suppress(UsageError):  # Someone else was quicker.
                await self.session.answer(question.id, answer, automatic=True)
        return answer is not None

    def preview(self, question: Question) -> list[FileChange]:
        return self.workspace.preview(question.tool, question.arguments) if self.workspace else []

    async def turns(self) -> list[RewindPoint]:
        return list_turns(await self.session.events())

    async def rewind(self, turn: int, *, force: bool = False, scope: RewindScope = "both") -> RewindResult:
        """Take files and conversation back to just before a turn. `session` is then the rewound conversation."""
        rewound = await rewind_session(
            self._setup.store, self._id, turn, self._setup.checkpoints, force=force, scope=scope
        )
        if rewound.session != self._id:
            self._setup.notes.clear()
        self._id = rewound.session
        return rewound

    async def switch(self, id: str) -> None:
        """Go to another conversation of this folder, with the model, mode and sandbox of this one."""
        self._setup.adopt(id, await read_origin(self._setup.store, id))
        self._leave_conversation(id)

    async def fork(self) -> None:
        self._id = (await self.session.fork()).id if await self.session.events() else new_session_id()

    async def clear(self) -> None:
        """Start a new conversation, with the instructions and settings as they are now."""
        if self._setup.builder and isinstance(self.model, Model):
            await self._reload_settings(have_changed=self._current_settings_stamp() != self._settings_stamp)
        self._leave_conversation(new_session_id())

    async def close(self) -> None:
        """End this conversation's background processes, and the MCP servers. They end with this process anyway."""
        shell = self.shell
        stops = [shell.stop(self._id, each.id) for each in shell.processes(self._id) if each.running] if shell else []
        await asyncio.gather(*stops, self._close_servers())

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
        """Answer the questions that need no person, and leave their events out."""
        hidden: set[str] = set()
        reply = PartialReply()
        try:
            async with aclosing(events):
                async for event in events:
                    reply.follow(event)
                    if isinstance(event, QuestionAsked) and (answer := self._automatic_answer(to_question(event))):
                        hidden.add(event.id)
                        await answer_automatically(self._setup.store, session, event.id, answer)
                    elif not (isinstance(event, QuestionAnswered) and event.id in hidden):
                        yield event
        finally:
            if self._setup.builder and reply.note:
                await post_note(Session(self._setup.run_request(session)), reply.note)

    def _current_settings_stamp(self) -> tuple[object, ...]:
        project = self._setup.project
        return project.fingerprint(self._setup.origin) if isinstance(project, CodingProject) else ()

    async def _reload_settings(self, *, have_changed: bool) -> None:
        """A file that cannot be read raises, so that no turn runs under rules which the user has replaced."""
        earlier = self._setup
        project = cast(CodingProject, replace(earlier.project, mode=None, model=None, effort=None))
        if have_changed:
            # One could have written the file, under a name that was free. That is only set aside as the process ends.
            if earlier.builder and (notes := await earlier.builder.stop_processes()):
                project.warn(" ".join(["The settings have changed.", *notes]))
        else:  # There is nothing new to ask or warn about.
            project = replace(project, consent=lambda *_: False, warn=lambda _: None)
        origin = {name: value for name, value in earlier.origin.items() if value}
        setup = await run_in_thread(partial(project.resume, earlier.store, self._id, origin))
        setup.continue_from(earlier)
        await self._close_servers()
        self._setup = setup
        self._settings_stamp = self._current_settings_stamp()

    async def _close_servers(self) -> None:
        await asyncio.gather(*(each.close() for each in self._setup.agent.toolsets if isinstance(each, MCP)))

    def _shell_labels(self, question: Question) -> frozenset[str]:
        tools = self.shell.tools if self.shell else ()
        return next((tool.labels for tool in tools if tool.name == question.tool), frozenset())

    def _leave_conversation(self, id: str) -> None:
        self._id = id
        self._setup.automatic.session_rules.clear()
        self._setup.notes.clear()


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
