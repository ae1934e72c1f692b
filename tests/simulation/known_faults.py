"""Faults that Tierline has had or guards against, each with a way to bring it in. The simulator must then find it."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple
from unittest.mock import patch

from msgspec import structs

from tierline import Budget, Caller, SessionBusyError
from tierline.channels.hub import auth, signal_router
from tierline.channels.hub.notification_marks import NotificationMarks
from tierline.channels.hub.notifier import QuestionNotifier
from tierline.core.events import WaitStarted
from tierline.core.json_values import digest
from tierline.core.records import decode_event
from tierline.core.tools import Tool
from tierline.core.workflow_settings import WorkflowSettings
from tierline.foundation.stores.in_memory_mailbox import InMemoryMailbox
from tierline.orchestration import journal, runner, signals
from tierline.orchestration.kernel import task_tracking, user_code
from tierline.orchestration.kernel.budget_reservation import BudgetReservation
from tierline.orchestration.kernel.gateway import execution
from tierline.orchestration.kernel.gateway.approvals import CallApproval
from tierline.orchestration.session_client import SessionClient
from tierline.orchestration.state import forks
from tierline.orchestration.state import signals as signal_state
from tierline.orchestration.state.conversation import Conversation
from tierline.orchestration.state.session_state import SessionState
from tierline.orchestration.state.signals import SignalState
from tierline.orchestration.state.wake_schedule import WakeSchedule
from tierline.orchestration.workflows import undo
from tierline.orchestration.workflows.repeat_guard import RepeatGuard


class KnownFault(NamedTuple):
    promise: str  # The one that it breaks.
    undo_fix: Callable[[], AbstractContextManager]
    seed: int  # That of a history that shows it.


KNOWN_FAULTS = {}
REPEATED = "a write is never repeated without a person"


def known_fault(promise, seed=0):
    """For a function that yields the attributes to replace."""

    def register(replacements):
        @contextmanager
        def undo_fix():
            with ExitStack() as stack:
                for owner, name, value in replacements():
                    stack.enter_context(patch.object(owner, name, value))
                yield

        KNOWN_FAULTS[replacements.__name__] = KnownFault(promise, undo_fix, seed)

    return register


@known_fault(REPEATED)
def client_timeout_is_a_plain_failure():
    def only_our_own(error):
        return error if isinstance(error, TimeoutError) else None

    yield execution, "ambiguous_cause", only_our_own


@known_fault("a repeat has the first key")
def approved_repeat_gets_a_new_key():
    yield CallApproval, "inherited_key", lambda self, bound: None


@known_fault(REPEATED, seed=15)
def approval_of_another_call_clears_the_repeat():
    yield CallApproval, "_unknown_twins", lambda self, bound: []


@known_fault(REPEATED, seed=9)
def live_maker_is_taken_for_dead():
    """After a drain, a failed append or a fork."""
    yield SessionState, "_mark_maybe_running", lambda self: None


@known_fault("what runs is what was approved", seed=25)
def approval_does_not_bind_defaults():
    yield CallApproval, "_changed_defaults", lambda self, bound: {}
    yield CallApproval, "_has_defaults_as_shown", lambda self, asked, bound: True


@known_fault("what runs is what was approved", seed=13)
def fork_keeps_an_edit_that_it_does_not_show():
    fold_fork = SessionState._fold_fork

    def keep_edits(self, event):
        for call in self.calls.values():
            call.unedited_arguments = None
        fold_fork(self, event)

    yield SessionState, "_fold_fork", keep_edits
    yield CallApproval, "_is_as_approved", lambda self, bound: True


@known_fault("a confirmation is spent once", seed=138)
def fork_spends_a_confirmation_again():
    yield forks, "lasting_approvals", lambda state: []


@known_fault("an answer is acknowledged only if it counts", seed=825)
def unread_answer_is_acknowledged():
    answer = SessionClient.answer

    async def in_silence(self, *args, **options):
        with suppress(SessionBusyError):
            await answer(self, *args, **options)

    yield SessionClient, "answer", in_silence


@known_fault("unchanged code replays", seed=3)
def replay_counts_iterations_of_the_loop():
    async def twelve_iterations(self, unless=None):
        for _ in range(12):
            await asyncio.sleep(0)

    yield task_tracking.TaskTracker, "idle", twelve_iterations


@known_fault("no process fails by itself", seed=1919)
def workflow_exit_ends_the_process():
    async def as_it_comes(start):
        return await start()

    yield user_code, "without_exit", as_it_comes
    yield task_tracking, "_step_without_exit", lambda step, *args: step(*args)


@known_fault("no cap is passed", seed=7)
def broken_stream_costs_nothing():
    settle = BudgetReservation.settle
    yield BudgetReservation, "settle", lambda self, usage, unmetered=False: settle(self, usage)


@known_fault("every run goes on", seed=468)
def work_waits_for_a_clock_that_was_set_back():
    yield WakeSchedule, "is_due", property(lambda self: bool(self.due and self.due <= datetime.now(UTC)))


@known_fault("every run goes on", seed=16)
def deaf_tool_holds_its_run():
    async def in_place(start, tracker, name):
        return await start()

    yield execution, "run_user_code", in_place


@known_fault("every journal can be read", seed=4501)
def command_outlives_its_session():
    yield (
        journal,
        "_decode_inbox_message",
        lambda message, state: decode_event(message.type, message.version, message.payload),
    )


@known_fault("no command crosses tenants", seed=33)
def namesake_in_another_tenant_is_the_owner():
    yield Caller, "owns", lambda self, session: session.owner == self.name


@known_fault("no listing crosses tenants", seed=1159)
def listing_ignores_the_tenant():
    yield auth, "sessions_of_tenant", lambda store, tenant, limit, **filters: store.sessions(limit, **filters)


@known_fault("a session keeps its tenant", seed=1198)
def fork_has_no_tenant():
    fold_fork = SessionState._fold_fork

    def without_tenant(self, event):
        fold_fork(self, event)
        self.tenant = None

    yield SessionState, "_fold_fork", without_tenant


@known_fault("no tenant passes its cap", seed=277)
def each_user_has_the_whole_cap_of_the_tenant():
    shared_caps = Budget.shared_caps
    yield Budget, "shared_caps", lambda self, tenant, user: shared_caps(self, f"{tenant} {user}", user)


@known_fault("each question is notified", seed=32)
def notification_is_marked_before_it_is_sent():
    call = QuestionNotifier._call_with_timeout

    async def mark_first(self, notification):
        await self._marks.mark_delivered(notification.id)
        await call(self, notification)

    yield QuestionNotifier, "_call_with_timeout", mark_first


@known_fault("only a fault repeats a notification", seed=32)
def replicas_do_not_claim_a_notification():
    yield NotificationMarks, "claim", lambda self, id: nullcontext()


@known_fault("an acknowledged signal is kept", seed=3212)
def early_signal_is_dropped():
    yield SignalState, "accepts", lambda self, signal: signal.key not in self.keys and bool(self.wait_for(signal))


@known_fault("a signal counts once for its key", seed=3856)
def only_the_sender_looks_for_a_repeat():
    yield SignalState, "accepts", lambda self, signal: signal.wait is None or bool(self.wait_for(signal))


@known_fault("a signal ends at most one wait", seed=3622)
def early_signal_stays_queued():
    open_wait = SignalState.open

    def without_using_it_up(self, wait):
        if early := open_wait(self, wait):
            self._queued.insert(0, early)
        return early

    yield SignalState, "open", without_using_it_up


@known_fault("a signal ends at most one wait", seed=3738)
def assigned_signal_is_not_marked():
    async def do_nothing(self, address, id):
        pass

    yield InMemoryMailbox, "mark_delivered", do_nothing


@known_fault("a signal reaches only whom it is for", seed=2599)
def mailbox_ignores_the_tenant():
    yield signal_router, "mailbox_address", lambda tenant, name: signals.mailbox_address(None, name)
    yield signals, "digest", lambda value: digest((None, value[1]) if value[0] in ("north", "south") else value)


def _without_holding(kind):
    rivals = RepeatGuard._rivals
    return RepeatGuard, "_rivals", lambda self, path, made: () if isinstance(made, kind) else rivals(self, path, made)


@known_fault("a wait takes at most one signal", seed=2737)
def renamed_wait_takes_a_second_signal():
    yield _without_holding(WaitStarted)


@known_fault("a signal in time ends its wait", seed=3584)
def wait_with_a_deadline_is_passed_over():
    yield signal_state, "_is_in_time", lambda signal, wait: wait.until is None


@known_fault("a message leaves background calls alone", seed=3800)
def new_goal_cancels_background_calls():
    yield SessionState, "outlasts_run", lambda self, path: False
    yield SessionState, "has_replied", False


@known_fault("a background result reaches the model once", seed=3347)
def background_result_is_not_passed_on():
    yield Conversation, "add_background_result", lambda self, arguments, result: None


@known_fault(REPEATED, seed=2019)
def renamed_write_is_made_again():
    yield _without_holding(Tool)


@known_fault(REPEATED, seed=2101)
def unknown_write_is_retried():
    yield execution.CallExecutor, "_allows_retry", lambda self, error: True


@known_fault("a session finishes after a mend", seed=2019)
def renamed_is_ignored():
    yield WorkflowSettings, "earlier_keys", lambda self, key: []


@known_fault("a job starts once", seed=2901)
def job_is_given_its_goal_again():
    yield runner, "resumed_job", lambda request, journal: request


@known_fault("a write is undone at most once without a person", seed=2969)
def uncertain_write_is_undone_unasked():
    yield undo, "_doubt_about", lambda write, state: None


@known_fault("writes are undone last first", seed=3080)
def writes_are_undone_in_their_order():
    undoable = undo._undoable
    yield undo, "_undoable", lambda calls: undoable(calls)[::-1]


@known_fault("an undo goes through policy", seed=2801)
def undo_skips_policy():
    undo_call = undo._undo_call

    async def under_another_name(write, locator):
        found = await undo_call(write, locator)
        if isinstance(found, str):
            return found
        return found._replace(tool=replace(found.tool, spec=structs.replace(found.tool.spec, name="unlisted")))

    yield undo, "_undo_call", under_another_name


@known_fault("an undo tells the truth", seed=2273)
def undo_overlooks_uncertain_writes():
    undoable = undo._undoable
    yield undo, "_undoable", lambda calls: list(filter(undo._is_certain, undoable(calls)))
