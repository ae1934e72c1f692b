"""The Temporal workflows. Histories that are open at an upgrade replay on this code, so change it with a patch."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

HEARTBEAT_TIMEOUT = timedelta(seconds=4)  # Of silence, after which another worker is given the session.
TASK_TIMEOUT = timedelta(seconds=4)  # For so long a frozen worker can hold a workflow task.
RETRY_POLICY = RetryPolicy(timedelta(seconds=0.25), maximum_interval=timedelta(seconds=5))
# Before it continues as new. No worker caches a workflow, so each workflow task replays those before it.
ROUNDS_PER_EXECUTION = 20


@workflow.defn(name="tierline.session", sandboxed=False)
class SessionWorkflow:
    """It lasts while its session has work or a timer. A wake-up starts it again, under the same id."""

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, session: str) -> None:
        for _ in range(ROUNDS_PER_EXECUTION):
            self._woken = False  # Before the journal is read, so that whatever is written later wakes it again.
            due: float | None = await workflow.execute_activity(
                "advance",
                session,
                start_to_close_timeout=timedelta(days=365),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=RETRY_POLICY,
            )
            if due is None and not self._woken:
                return
            if due is not None and due > workflow.time():
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=due - workflow.time())
            if workflow.info().is_continue_as_new_suggested():
                break
        workflow.continue_as_new(session)


@workflow.defn(name="tierline.firing", sandboxed=False)
class FiringWorkflow:
    """One firing of a schedule. It lasts until its session is at rest, which is what keeps firings from overlapping."""

    @workflow.run
    async def run(self, template: str) -> None:
        """`template` is the session that holds the schedule's goal."""
        session: str = await workflow.execute_activity(
            "begin", template, start_to_close_timeout=timedelta(seconds=45), retry_policy=RETRY_POLICY
        )
        with suppress(WorkflowAlreadyStartedError):  # A sweep was quicker.
            await workflow.execute_child_workflow(
                SessionWorkflow.run,
                session,
                id=workflow_id(workflow.info().task_queue, session),
                task_timeout=TASK_TIMEOUT,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            )


def workflow_id(task_queue: str, session: str) -> str:
    """With the agent's queue in it. Otherwise a workflow that no worker takes would swallow a namesake's wake-ups."""
    return f"{task_queue}/{session}"
