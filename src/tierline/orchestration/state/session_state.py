"""`SessionState`, the fold of a journal. Live and on resume, the kernel learns what has happened only from this.

Every prefix of a journal folds to a state that the loop can go on from, which is what makes a crash or a fork safe.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from tierline.core import events as e
from tierline.core import legacy, limits
from tierline.core.event_path import EventPath
from tierline.core.json_values import apply_argument_edit, as_text, digest
from tierline.core.messages import Request, Usage
from tierline.core.policy import PolicyDecision
from tierline.core.records import StoredRecord, to_event, with_envelope
from tierline.core.results import Question, Result, Status, UndoItem
from tierline.core.store import SessionSummary
from tierline.core.tools import Effect
from tierline.governance.budget import tenant_caps_of
from tierline.orchestration.state.conversation import Conversation
from tierline.orchestration.state.signals import SignalState
from tierline.orchestration.state.taint import TaintState
from tierline.orchestration.state.wake_schedule import SCHEDULE_EVENT_KINDS, WakeSchedule


@dataclass(slots=True, eq=False)
class ToolCallState:
    """A call on its way through the gateway."""

    path: str
    tool: str
    arguments: dict[str, Any]  # As a plugin or a person has left them.
    conversation: Conversation | None = None  # The conversation that waits for it. A composite's step has none.
    request: e.ToolRequested | None = None
    decision: PolicyDecision | None = None
    question: Question | None = None  # The latest, and its answer.
    asked: e.QuestionAsked | None = None
    answer: e.QuestionAnswered | None = None
    edited_by: str | None = None
    unedited_arguments: dict[str, Any] | None = None  # The arguments before that answer changed them.
    elicitation: e.QuestionAsked | None = None  # The latest question of the tool's own, and its answer.
    elicitation_answer: e.QuestionAnswered | None = None
    elicitation_count: int = 0
    effect: Effect | None = None  # Set once it has started.
    attempts: int = 0
    taint: str | None = None  # What its caller had read when it made the call.
    maybe_running: bool = False  # Its run stopped without it while its process lived, so it may still be going on.
    nonce: str | None = None  # That of the session in which it first started.
    inherited_key: str | None = None
    result: e.ToolFinished | None = None
    agent: str | None = None  # The one that its conversation had been handed to, if any.
    run: int = 0  # The one in which it started. A background call may outlast the run that made it.
    retries: int = 0
    may_have_arrived: bool = False  # Of an attempt that failed and was retried.
    is_deferred: bool = False
    without: tuple[str, ...] = ()  # Of a background call: the tools that its run went without.
    open_in_runs: tuple[int, ...] = ()  # And the runs during which it was open.
    undone_by: e.ToolFinished | None = None

    @property
    def is_undone(self) -> bool:
        return self.undone_by is not None

    @property
    def idempotency_key(self) -> str:
        return self.inherited_key or digest((self.nonce, self.path))


@dataclass(slots=True, eq=False)
class StepRecord:
    """A keyed step that a composite has made: its first event, and the one that ended it."""

    first: e.Event
    last: e.Event | None = None
    ended_after: str | None = None  # The path of the composite's step that ended just before it.
    has_effects: bool = False  # Whether a call that changes things has started, as this step or inside it.
    signal_names: frozenset[str] = frozenset()  # The digests of those that it has waited for, at any depth.
    has_signal: bool = False  # Whether it has taken one.
    retried: range | None = None  # If it or a step in it was reopened: the events from its first failure to that.

    @property
    def is_finished_child(self) -> bool:
        return isinstance(self.first, e.NodeStarted) and self.last is not None


@dataclass(slots=True, eq=False)
class WorkflowTurn:
    """A turn that a workflow took in the model's place, with the requests that it was given."""

    start: e.StrategyStarted
    requests: list[e.InputReceived]


@dataclass(slots=True, eq=False)
class UndoRecord:
    start: e.UndoStarted
    end: e.UndoFinished | None = None


class SessionState:
    def __init__(self) -> None:
        self.seq = 0
        self.at = e.EPOCH
        self.session = self.agent = self.nonce = self.goal = ""
        self.size = 0  # Bytes of the events' payloads.
        self.owner: str | None = None
        self.tenant: str | None = None
        self.schedule = WakeSchedule()
        self.root = Conversation()
        self.content: dict[str, Any] = {}  # Instructions and schemas, by digest.
        self.values: dict[str, Any] = {}
        self.questions: dict[str, Question] = {}  # The open ones.
        self._question_count = 0
        # By tool: unknown outcomes that no person has cleared.
        self.uncleared_unknowns: dict[str, list[ToolCallState]] = {}
        self.unknown_writes: list[ToolCallState] = []  # All the writes whose outcome is unknown.
        # By tool: the calls that may have arrived, until a repeat succeeds.
        self.unresolved_calls: dict[str, list[ToolCallState]] = {}
        # Tools' own questions, by the event that ended their call.
        self.abandoned_elicitations: list[tuple[int, e.QuestionAsked]] = []
        self.forked_at = 0
        self.directory_users: set[str] = set()  # The people whom a directory of roles has known.
        self.process: str | None = None  # That of the last attempt.
        self.starts_without_progress = 0  # The attempts in a row that got nothing done, and recorded no end.
        self.step_records: dict[str, dict[str, StepRecord]] = {}  # By the composite's path, and then the step's.
        self._last_ended: dict[str, str] = {}  # By the composite's path.
        self.taints = TaintState()
        self.signals = SignalState()
        self.first_input: e.InputReceived | None = None
        # By path, of all runs: the calls that have started and are no reads, and the workflows that were strategies.
        self.acting_calls: dict[str, ToolCallState] = {}
        self.workflow_turns: dict[str, WorkflowTurn] = {}
        self.background: dict[str, ToolCallState] = {}  # The open calls whose model was told "pending".
        self.undo_request: e.UndoRequested | None = None  # One that no run has taken up yet.
        self.undos: dict[str, list[UndoRecord]] = {}  # By the path of the run or the workflow.
        self.principals: dict[int, tuple[str | None, tuple[str, ...]]] = {}  # By run, its user and their roles.
        self.last_ending_seq = 0
        self.last_goal_run = 0  # The latest that was no undo.
        self.conversations: dict[str, Conversation] = {}
        self.calls: dict[str, ToolCallState] = {}  # Of this run, with all that belongs to background calls.
        self._open: dict[str, ToolCallState] = {}
        self._approvals: dict[str, e.QuestionAsked] = {}  # By id: all that were asked, and those that were given.
        self.approved: dict[str, e.QuestionAsked] = {}
        # Given before a fork, each for the calls below a path.
        self.inherited_approvals: list[tuple[str, e.QuestionAsked]] = []
        self._unknowns_shown: dict[str, list[ToolCallState]] = {}  # By question.
        self.has_deps = False
        self.origin: dict[str, str] = {}
        self.trace: str | None = None
        self._reset_run(0, None, ())

    def _reset_run(self, run: int, user: str | None, roles: tuple[str, ...]) -> None:
        """Start the part of the state that belongs to one run."""
        self.run = run
        self.user = user
        self.roles = roles
        self.latest_roles = roles  # The user's, by their latest command. They count from the next attempt.
        self.without: tuple[str, ...] = ()
        self.budget: dict[str, Any] | None = None
        self.has_deps = self.has_deps and bool(self.background)
        self.undoes: int | None = None
        self.undo_items: tuple[UndoItem, ...] | None = None
        self.retry_requested = False
        self.model: str | None = None  # The name of the run's own.
        self.steps = 0
        self.usage = Usage()
        self.seconds = 0.0
        self.usd = 0.0  # What is known to be spent, and what is reserved for attempts that have not finished.
        self._reserved: dict[str, list[float]] = {}
        self.ending: e.RunFinished | None = None
        self.cancelled_by: str | None = None
        self._last_work_at = self.at
        self._has_paused = False  # Whether an attempt of it has stopped for anything but its code.
        for call in self.background.values():
            call.open_in_runs += (run,)
        stays = self.outlasts_run
        self.conversations = {path: found for path, found in self.conversations.items() if stays(path)}
        self.calls = {path: call for path, call in self.calls.items() if stays(path)}
        self._open = {path: call for path, call in self._open.items() if stays(path)}
        self._approvals = {id: asked for id, asked in self._approvals.items() if stays(asked.path)}
        self.approved = {id: asked for id, asked in self.approved.items() if stays(asked.path)}
        self.inherited_approvals = [entry for entry in self.inherited_approvals if stays(entry[0])]
        self._unknowns_shown = {id: shown for id, shown in self._unknowns_shown.items() if id in self.questions}

    def outlasts_run(self, path: str) -> bool:
        """Whether a place is part of a background call of the root conversation, which the next goal takes over."""
        return self.background_call_above(path) is not None

    def background_call_above(self, path: str) -> ToolCallState | None:
        """The open one of the root conversation at or above a path."""
        if not self.background:
            return None
        calls = (self.background.get(place) for place in (path, *EventPath(path).ancestors()))
        return next((call for call in calls if call and call.conversation is self.root), None)

    @property
    def has_replied(self) -> bool:
        """Whether the run has answered, and waits only for background calls."""
        return bool(self.ending and self.ending.has_replied)

    @property
    def failed_by_code(self) -> bool:
        return bool(self.ending and self.ending.cause == "code")

    @property
    def awaits_mend(self) -> bool:
        """Whether code has failed a run that had been waiting. In a first attempt, its goal may be the cause."""
        return self.failed_by_code and self._has_paused

    @property
    def status(self) -> Status:
        if self.ending:
            return self.ending.status
        return "running" if self.run else "new"

    @property
    def unfinished(self) -> bool:
        """Whether the run stopped short, and may have left calls open."""
        return self.status not in ("new", "completed", "cancelled")

    @property
    def is_full(self) -> bool:
        return self.size >= limits.MAX_SESSION_BYTES

    @property
    def run_path(self) -> str:
        return EventPath.of_run(self.run)

    @property
    def next_question_id(self) -> str:
        return f"q{self._question_count + 1}"

    def result(self) -> Result:
        end = self.ending or e.RunFinished("waiting")
        questions = list(self.questions.values())
        answer = self.root.answer if self.status == "completed" else None
        return Result(
            self.session,
            self.status,
            end.output,
            end.error,
            self.usage,
            questions,
            self.steps,
            end.wake_at,
            end.cause,
            answer.citations if answer else (),
            self.root.agent or self.agent,
            waiting_for=self.signals.awaited_names,
            undo=self.undo_items,
        )

    def summary(self) -> SessionSummary:
        due = self.schedule.due_as_of(self.at) if self.schedule.hosted else None
        fields = (self.session, self.agent, self.goal, self.status, self.at, self.owner, len(self.questions), due)
        return SessionSummary(*fields, tenant=self.tenant)

    def conversation(self, path: str) -> Conversation:
        """The conversation at a path. The root's spans runs; a subagent's lies under the call that started it."""
        if EventPath(path).is_root:
            return self.root
        if path not in self.conversations:
            self.conversations[path] = Conversation()
        return self.conversations[path]

    def conversation_of_workflow(self, path: str) -> Conversation | None:
        """The one whose strategy is running at this path, if any."""
        parent = EventPath(path).parent
        found = self.root if EventPath(parent).is_root else self.conversations.get(parent)
        return found if found and found.workflow and found.workflow.path == path else None

    def step_record(self, path: str) -> StepRecord | None:
        return self.step_records.get(EventPath(path).parent, {}).get(path)

    def open_calls(self, within: str = "") -> list[ToolCallState]:
        """The unfinished calls at or below a path, each before its own steps."""
        return [call for path, call in self._open.items() if EventPath(path).is_within(within)]

    def places_awaiting_approval(self, within: str) -> set[str]:
        """The paths of the open calls that a person has been asked about, and the paths above those."""
        asked = (call.path for call in self.open_calls(within) if call.question)
        return {place for path in asked for place in (path, *EventPath(path).ancestors())}

    def outermost_composite(self, path: str) -> str | None:
        """The highest one, at or above a path, that can still go on."""
        if (workflow := self.root.workflow) and EventPath(path).is_below(workflow.path):
            return workflow.path
        composites = (call.path for call in self._open.values() if call.effect == "composite")
        return next((above for above in composites if EventPath(path).is_within(above)), None)

    def accepts(self, command: e.Event) -> bool:
        """Whether a command from the inbox still applies. The first answer to a question is the one that counts."""
        schedule = self.schedule
        match command:
            case e.InputReceived() | e.CancelRequested() | e.ResumeRequested() | e.UndoRequested() if (
                command.key in schedule.keys
            ):
                return False
            case e.SignalReceived():
                return self.signals.accepts(command)
            case e.UndoRequested():
                return bool(self.ending) and 0 < command.run <= self.run and not self.undo_request
            case e.ResumeRequested(retry_failed=True):
                return bool(self.ending)
            case e.QuestionAnswered():
                asked = self.questions.get(command.id)
                return asked is not None and not why_answer_is_refused(asked, command)
            case e.CancelRequested():
                has_work = self.unfinished or self.background or (schedule.hosted and schedule.due)
                return command.run == self.run and bool(has_work)
            case e.ResumeRequested():
                if schedule.due and not self.ending:
                    return not schedule.hosted
                stopped = self.unfinished or self.status == "cancelled"
                return stopped or bool(schedule.due) or any(not message.nudge for message in self.root.inbox)
            case _:
                return True

    def path_of(self, command: e.Event) -> str:
        """Where a command that is accepted belongs."""
        if isinstance(command, e.QuestionAnswered):
            return self.questions[command.id].path
        if isinstance(command, e.SignalReceived) and (wait := self.signals.wait_for(command)):
            return wait.path
        return ""

    def apply_record(self, record: StoredRecord) -> None:
        self.apply(to_event(record), len(record.payload or b""))

    def apply(self, event: e.Event, size: int = 0) -> None:
        self.size += size
        if isinstance(event, _WORK_EVENTS) and not (self.ending or self.cancelled_by):
            self.seconds += max(0.0, (event.at - self._last_work_at).total_seconds())
            self._last_work_at = event.at
        self.seq = event.seq
        self.at = event.at
        kind = event.type.partition(".")[0]
        _FOLDS[kind](self, event)
        if kind in SCHEDULE_EVENT_KINDS:
            self.schedule.apply(event)
            if event.actor == self.user:
                self._note_roles(event)

    def _note_roles(self, command: e.Event) -> None:
        """Only a service knows all of a caller's roles. A program that answers may name only those that it needs."""
        match command:
            case e.InputReceived(roles=roles) | e.QuestionAnswered(roles=roles) if roles and self.schedule.hosted:
                self.latest_roles = roles
            case e.ResumeRequested(roles=tuple(roles)):
                self.latest_roles = roles

    def _note_step(self, event: e.Event, *, last: bool = False) -> None:
        composite = EventPath(event.path).parent
        if event.path not in (steps := self.step_records.setdefault(composite, {})):
            steps[event.path] = StepRecord(event)
            self.taints.pass_down(composite, event.path)
        if last:
            steps[event.path].last = event
            before = self._last_ended.get(composite)
            steps[event.path].ended_after = None if before == event.path else before  # A step may end a second time.
            self._last_ended[composite] = event.path
            if getattr(event, "outcome", "ok") == "ok":
                self.starts_without_progress = 0
            self.taints.pass_up(event.path, composite)

    def _fold_session(self, event: e.Event) -> None:
        match event:
            case e.SessionCreated():
                self.session = event.session
                self.agent = event.agent
                self.nonce = event.nonce
                self.owner = event.owner
                self.tenant = event.tenant
            case e.SessionForked():
                self._fold_fork(event)
            case e.RunStarted():
                if event.run != self.run:
                    self.taints.merge_into_root()
                    self.root.start_run(settled=self.status == "completed" or self.has_replied or bool(event.undoes))
                    self._reset_run(event.run, event.user, event.roles)
                    self.undoes = event.undoes
                    self.last_goal_run = self.last_goal_run if event.undoes else event.run
                    self.without = event.without
                else:
                    self._has_paused = self._has_paused or not self.failed_by_code
                self._change_budget(event.budget)
                self.has_deps = self.has_deps or event.has_deps
                self.model = event.model or self.model
                self.origin = self.origin if event.origin is None else event.origin
                self.trace = event.trace
                self.roles = self.latest_roles = event.roles
                self.principals[event.run] = (event.user, event.roles)
                self.directory_users.update(event.listed)
                self.process = event.process
                self.starts_without_progress += 1
                if event.displaces:
                    self._mark_maybe_running()
                if self.ending and self.ending.status == "limit":
                    self.root.forget_repeats()
                if self.ending and self.ending.status == "failed":  # Whoever resumes it wants more tries.
                    self.root.rejections = 0
                self.ending = None
                self.undo_request = None
                self.retry_requested = False
                self._last_work_at = event.at
            case e.CancelRequested():
                self.cancelled_by = event.actor
                self.undo_request = None
                self.retry_requested = False
            case e.ResumeRequested():
                self.retry_requested = self.retry_requested or bool(event.retry_failed)
                self._change_budget(event.budget)
                self.starts_without_progress = 0
                if event.actor == e.RUNTIME:  # A host has left the run, and lives on.
                    self._mark_maybe_running()
            case e.RunFinished():
                self.ending = event
                self.last_ending_seq = event.seq
                self.cancelled_by = None
                self.starts_without_progress = 0
                self._mark_maybe_running()
                self.seconds = self.seconds if event.seconds is None else event.seconds
            case e.ValueRecorded(name=str(name)):
                self.values[name] = event.value
            case e.ValueRecorded() | e.SleepStarted() | e.NodeStarted():
                self._note_step(event, last=isinstance(event, e.ValueRecorded))
                self.signals.close(event.path)

    def _fold_signal(self, event: e.Event) -> None:
        match event:
            case e.WaitStarted():
                self._note_step(event)
                for step in self._steps_above(event.path):
                    step.signal_names |= {event.name_digest}
                if early := self.signals.open(event):
                    self._end_wait(with_envelope(early, event.seq, event.at, event.path, early.actor))
            case e.WaitCancelled():
                self.signals.close(event.path)
                self._give_back_signal(event)
            case e.SignalReceived():
                self.signals.receive(event)
                if event.path:
                    self._end_wait(event)

    def _give_back_signal(self, cancel: e.WaitCancelled) -> None:
        step = self.step_record(cancel.path)
        if not (step and isinstance(step.last, e.SignalReceived)):
            return
        signal = msgspec.structs.replace(step.last, wait=None)
        step.last = None
        step.has_signal = False
        if wait := self.signals.wait_for(signal):
            self.signals.close(wait.path)
            self._end_wait(with_envelope(signal, cancel.seq, cancel.at, wait.path, signal.actor))
        else:
            self.signals.put_back(signal)

    def _end_wait(self, signal: e.SignalReceived) -> None:
        self._note_step(signal, last=True)
        for step in self._steps_above(signal.path):
            step.has_signal = True

    def _steps_above(self, path: str) -> Iterator[StepRecord]:
        """With the one at the path itself."""
        return filter(None, map(self.step_record, (path, *EventPath(path).ancestors())))

    def _fold_undo(self, event: e.Event) -> None:
        owner = EventPath(event.path).parent
        match event:
            case e.UndoRequested():
                self.undo_request = event
            case e.UndoStarted():
                self.undos.setdefault(owner, []).append(UndoRecord(event))
                self.taints.pass_down(owner, event.path)
                self.undo_items = event.items
            case e.UndoFinished():
                self.undos[owner][-1].end = event
                self.undo_items = event.items

    def _fold_reopening(self, event: e.Event) -> None:
        """A call starts afresh, and needs a new approval. A composite or a subagent goes on from where it failed."""
        if turn := self.workflow_turns.get(event.path):
            self.root.reopen_workflow(turn.start, turn.requests)
            self._withhold_parents_approvals(event.path)
            return
        steps = self.step_records[composite := EventPath(event.path).parent]
        step = steps[event.path]
        for above in self._steps_above(event.path):
            failed_at = above.retried.start if above.retried else step.last.seq if step.last else event.seq
            above.retried = range(failed_at, event.seq)
        self._last_ended.pop(composite, None)  # Or its siblings could wait for it.
        step.last = step.ended_after = None
        if isinstance(step.first, e.QuestionAsked):  # It was withdrawn, and is to be asked anew.
            del steps[event.path]
        if conversation := self.conversations.get(event.path):
            conversation.rejections = 0
            conversation.forget_repeats()
        if call := self.calls.get(event.path):
            if call.effect == "composite":
                call.result = None
                self._withhold_parents_approvals(event.path)
            else:
                step.has_effects = step.has_effects and bool(call.result and call.result.may_have_arrived)
                call = ToolCallState(call.path, call.tool, call.arguments, request=call.request, taint=call.taint)
                self.acting_calls.pop(call.path, None)
            self.calls[call.path] = self._open[call.path] = call

    def _withhold_parents_approvals(self, workflow: str) -> None:
        """It had ended at the fork, and now goes on. So may the parent's, which has those approvals too."""
        for asked in self.approved.values():
            call = self.calls.get(asked.path)
            is_one_call = call and call.effect != "composite"
            if asked.seq < self.forked_at and not is_one_call and EventPath(asked.path).is_within(workflow):
                self.inherited_approvals.append((workflow, asked))

    def _change_budget(self, limits: dict[str, Any] | None) -> None:
        """A cap on the tenant lasts for the run, unless another is named."""
        if limits:
            self.budget = limits | tenant_caps_of(self.budget or {}) | tenant_caps_of(limits)

    def _fold_fork(self, event: e.SessionForked) -> None:
        """The parent goes on by itself. It may finish the writes that are under way, and spend any approval."""
        self.session = event.session
        self.nonce = event.nonce
        self.forked_at = event.seq
        self.undo_request = None
        self.starts_without_progress = 0
        self._mark_maybe_running()
        spent = (self.approved[id] for id in event.spent)
        self.inherited_approvals = [
            (above, asked) for asked in spent if (above := self.outermost_composite(asked.path))
        ]
        for call in (call for call in self._open.values() if not call.effect):
            if call.question and call.answer and call.answer.approve:
                self.questions[call.question.id] = call.question
                call.answer = call.edited_by = None
                call.arguments = call.arguments if call.unedited_arguments is None else call.unedited_arguments
            if call.elicitation and call.elicitation_answer and call.elicitation_answer.approve:
                self.questions[call.elicitation.id] = to_question(call.elicitation)
                call.elicitation_answer = None

    def _mark_maybe_running(self) -> None:
        for call in self._open.values():
            call.maybe_running = call.effect is not None

    def _fold_conversation(self, event: e.Event) -> None:
        match event:
            case e.ModelStarted():
                self.steps += 1
                if event.reserved:
                    self.usd += event.reserved
                    self._reserved.setdefault(event.path, []).append(event.reserved)
            case e.ModelFinished():
                self.usage += event.reply.usage
                excess = (event.reply.usage.usd or 0) - (self._reserved.get(event.path) or [0]).pop()
                self.usd += max(0, excess) if event.unmetered else excess
                if event.error is None:
                    conversation = self.conversation(parent := EventPath(event.path).parent)
                    conversation.add_reply(event.reply, event.path)
                    if uses := event.reply.server_tool_calls:
                        self.taints.mark_conversation(parent, f"the provider's {uses[0].name}")
                    for path, call in conversation.calls.items():
                        made = ToolCallState(path, call.name, call.arguments, conversation, agent=conversation.agent)
                        self._add_call(made, parent)
            case e.InputReceived():
                self.goal = self.goal or event.text[:200]
                self.conversation(event.path).inbox.append(event)
                if not EventPath(event.path).is_root:
                    self._note_step(event)
                elif not event.nudge:
                    self.first_input = self.first_input or event
                    self.taints.provenance.user_texts.append(event.text)
            case e.HistoryImported():
                self.root.import_history(event)
                self.taints.import_history(event)
            case e.ContextTainted():
                self.taints.mark(event.path, event.source)
            case e.InputDelivered():
                self.conversation(event.path).deliver(event)
            case e.ContextChanged():
                self.content |= event.content
                self.conversation(event.path).change_context(event, self.content)
            case e.HandoffRequested() if caller := self.calls[event.path].conversation:
                caller.next_agent = event.agent
                caller.agent_inherits = event.inherits
            case e.ContextCompacted():
                self.conversation(event.path).compact(event)
            case e.StrategyStarted():
                conversation = self.conversation(parent := EventPath(event.path).parent)
                conversation.workflow = event
                self.workflow_turns[event.path] = WorkflowTurn(event, conversation.requests)
                self.taints.pass_down(parent, event.path)
            case e.StrategyFinished():
                self.conversation(parent := EventPath(event.path).parent).finish_workflow(event)
                self.taints.pass_up(event.path, parent)

    def _add_call(self, call: ToolCallState, caller: str) -> None:
        self.calls[call.path] = self._open[call.path] = call
        call.taint = self.taints.pass_down(caller, call.path)

    def _fold_call(self, event: e.Event) -> None:
        if isinstance(event, e.ToolRequested) and event.path not in self.calls:
            self._add_call(ToolCallState(event.path, event.tool, event.arguments), EventPath(event.path).parent)
            self._note_step(event)
        call = self.calls[event.path]
        match event:
            case e.ToolRequested():
                call.request = event
                self._join_aliases(event)
            case e.ToolDeferred():
                assert call.conversation
                call.is_deferred = True
                call.without = self.without
                call.open_in_runs = (self.run,)
                self.background[call.path] = call
                call.conversation.add_result(e.ToolFinished(call.tool, "ok", event.text, seq=event.seq, path=call.path))
            case e.ToolRetrying():
                call.retries = event.retry
                call.may_have_arrived = call.may_have_arrived or event.may_have_arrived
                call.attempts -= 1  # Only those count that a crash has cut short.
            case e.ToolDecided():
                call.decision = PolicyDecision(event.verdict, event.rule)
                if event.arguments is not None:
                    call.arguments = event.arguments
            case e.ToolStarted():
                call.effect = event.effect
                call.nonce = call.nonce or self.nonce
                call.inherited_key = call.inherited_key or event.idempotency_key
                call.attempts += 1
                if event.effect != "read":
                    self._note_action(call)
            case e.ToolFinished():
                call.result = event
                del self._open[call.path]
                self._note_outcome(call, event)
                self.taints.record_provenance(call.path, call.arguments, call.effect, event)
                if call.conversation:
                    if self.background.pop(call.path, None):
                        call.conversation.add_background_result(call.arguments, event)
                    else:
                        call.conversation.add_result(event)
                    self.taints.pass_up(call.path, EventPath(call.path).calling_conversation)
                else:
                    self._note_step(event, last=True)

    def _join_aliases(self, request: e.ToolRequested) -> None:
        """All of a tool's names share one list, so that a new name does not lift the hold after an unknown outcome."""
        if request.aliases:
            names = (request.tool, *request.aliases)
            for calls in (self.uncleared_unknowns, self.unresolved_calls):
                joined = list(dict.fromkeys(call for name in names for call in calls.get(name, ())))
                calls |= dict.fromkeys(names, joined)

    def _note_action(self, call: ToolCallState) -> None:
        call.run = self.run
        self.acting_calls[call.path] = call
        if call.effect != "composite" and self.step_records:
            for step in self._steps_above(call.path):
                step.has_effects = True

    def _note_outcome(self, call: ToolCallState, result: e.ToolFinished) -> None:
        if call.request and call.request.undoes and (result.outcome == "ok" or result.is_result_lost):
            self.acting_calls[call.request.undoes].undone_by = result
        if result.outcome == "unknown":
            self.uncleared_unknowns.setdefault(call.tool, []).append(call)
            if call.effect != "composite":
                self.unknown_writes.append(call)
                self.unresolved_calls.setdefault(call.tool, []).append(call)
        elif result.may_have_arrived:
            self.unresolved_calls.setdefault(call.tool, []).append(call)
        elif result.outcome == "ok":
            self.starts_without_progress = 0
            if (call.asked or call.inherited_key) and (earlier := self.unresolved_calls.get(call.tool)):
                earlier[:] = [first for first in earlier if not _is_repeat_of(call, first)]
        # One that was asked before a fork belongs to the parent.
        if call.elicitation and not call.effect and call.elicitation.seq > self.forked_at:
            self.abandoned_elicitations.append((result.seq, call.elicitation))

    def _fold_question(self, event: e.Event) -> None:
        call = self.calls.get(event.path)
        match event:
            case e.QuestionAsked():
                question = self.questions[event.id] = to_question(event)
                self._unknowns_shown[event.id] = self.uncleared_unknowns.get(event.tool, []).copy()
                self._question_count += 1
                if event.kind == "approval":
                    self._approvals[event.id] = event
                if call and event.cause == "tool":
                    call.elicitation = event
                    call.elicitation_answer = None
                    call.effect = None
                    call.attempts = 0
                    call.elicitation_count += 1
                elif call:
                    call.question = question
                    call.asked = event
                    call.answer = call.unedited_arguments = None
                else:
                    self._note_step(event)
            case e.QuestionAnswered():
                question = self.questions.pop(event.id)
                self.taints.provenance.user_texts += [
                    as_text(given) for given in (event.value, event.arguments) if given
                ]
                if event.approve and event.id in self._approvals:
                    self.approved[event.id] = self._approvals[event.id]
                if call is None:
                    self._note_step(event, last=True)
                    return
                if question.cause == "tool":
                    call.elicitation_answer = event
                    return
                call.answer = event
                if event.arguments is not None:
                    call.unedited_arguments = call.arguments
                    call.arguments = apply_argument_edit(call.arguments, question.arguments, event.arguments)
                    call.edited_by = event.actor
                if event.approve and question.cause == "unknown_outcome":
                    # The person could not know of one that came after the question.
                    known = self._unknowns_shown[event.id]
                    uncleared = self.uncleared_unknowns[call.tool]
                    uncleared[:] = [unknown for unknown in uncleared if unknown not in known]
                if event.approve and question.cause == "fork":
                    self.inherited_approvals = [
                        entry for entry in self.inherited_approvals if not EventPath(call.path).is_below(entry[0])
                    ]


def _is_repeat_of(call: ToolCallState, first: ToolCallState) -> bool:
    if call.inherited_key:
        return call.inherited_key == first.idempotency_key
    # An older release gave the repeat a key of its own.
    return bool(call.asked and call.asked.cause == "unknown_outcome") and call.arguments == first.arguments


def session_full_message(session: str) -> str:
    size = f"{limits.MAX_SESSION_BYTES / 1e6:g} MB"
    return f"Session {session} has reached the limit of {size}. Start another, or fork it at an earlier event."


def why_answer_is_refused(question: Question, answer: e.QuestionAnswered) -> str | None:
    """Why an approval does not count, if it does not. Anyone may deny."""
    if answer.approve and question.expired:
        return f"Question {question.id} expired at {question.expires:%Y-%m-%d %H:%M:%S} UTC. Resume without it."
    if answer.approve and (lacking := [role for role in question.roles if role not in answer.roles]):
        return f"Question {question.id} must be approved by someone with the role {lacking[0]}."
    if answer.automatic and (question.cause != "policy" or question.roles):
        return f"Question {question.id} has the cause {question.cause!r}, so a person must answer it."
    return None


def to_question(event: e.QuestionAsked) -> Question:
    complete = msgspec.structs.replace(event, defaults=event.defaults or None, by_rule=legacy.asked_by_rule(event))
    return msgspec.convert(complete, Question, from_attributes=True)


# The events that only a working run writes. They tell how long an attempt took when a crash left it no time to say.
_WORK_EVENTS = (e.ModelStarted, e.ModelFinished, e.ToolStarted, e.ToolFinished, e.QuestionAsked, e.RunFinished)
_FOLDS = {
    **dict.fromkeys(("session", "run", "cancel", "resume", "value", "sleep", "part"), SessionState._fold_session),
    **dict.fromkeys(("input", "context", "model", "strategy"), SessionState._fold_conversation),
    **dict.fromkeys(("wait", "signal"), SessionState._fold_signal),
    "undo": SessionState._fold_undo,
    "step": SessionState._fold_reopening,
    "tool": SessionState._fold_call,
    "question": SessionState._fold_question,
}


def rebuild_requests(events: Iterable[e.Event]) -> Iterator[tuple[e.ModelStarted, Request]]:
    """Each model request in a journal, at any depth and in the order of their starts, with what the model was sent."""
    state = SessionState()
    for event in events:
        state.apply(event)
        if isinstance(event, e.ModelStarted):
            yield event, state.conversation(EventPath(event.path).parent).request
