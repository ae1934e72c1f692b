"""Background calls: the model is told "pending", its conversation goes on, and the result comes as a message.

Such a call crosses the gateway like any other, in a task of its own. The state gives the loop a result for its turn and
later a message, so the loop only ever sees those. A conversation has not ended while one of its calls is open.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from tierline.core.event_path import EventPath
from tierline.core.events import RunFinished, ToolDeferred
from tierline.core.limits import MAX_BACKGROUND_CALLS
from tierline.core.messages import ToolCall
from tierline.core.policy import PolicyDecision
from tierline.core.tools import Tool
from tierline.orchestration.kernel.gateway.pipeline import run_tool_call
from tierline.orchestration.kernel.handoff import holder_scope
from tierline.orchestration.kernel.recovery import cancel_call
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.kernel.tool_registry import (
    ToolRegistry,
    failing_tool,
    missing_tool_failure,
    would_lose_work,
)
from tierline.orchestration.state.session_state import ToolCallState

_NEXT = "Its result will come later, as a message. Until then, say that it is still pending, and do not call it again."
PENDING = f"Status: pending. This call has not finished yet. {_NEXT}"
PENDING_APPROVAL = f"Status: pending. This call has not run yet, because a person has yet to decide on it. {_NEXT}"


class BackgroundCalls:
    """Those of the conversation at `scope.path`."""

    def __init__(self, scope: RunScope) -> None:
        self._scope = scope
        self._supervisor = scope.supervisor
        self._conversation = scope.state.conversation(scope.path)
        self._tasks: dict[str, asyncio.Task[Any]] = {}

    async def converse(self, reply: Callable[[], Awaitable[Any]]) -> Any:
        """Get a reply, and another after each result or message, until no call is open. Returns the last."""
        for call in self._pending():
            if call.path not in self._conversation.calls:  # Those of an unfinished turn keep their place in it.
                self._tasks[call.path] = self._supervisor.spawn(partial(self._resume, call))
        while True:
            try:
                answer = await reply()
                if not (self._pending() or (self._tasks and self._conversation.inbox)):
                    return answer
                await self._await_message(answer)
            except Exception as error:
                await self._wind_down(error)
                raise

    async def run_call(
        self, scope: RunScope, tool: Tool, request: ToolCall, after: Sequence[asyncio.Task[Any]]
    ) -> None:
        """Return once the model can be told something of the call. One that is refused outright is not deferred."""
        call = scope.state.calls[scope.path]
        if not (tool.background or call.is_deferred) or call.result:
            await run_tool_call(scope, tool, request, after)
            return
        if not call.decision and (problem := self._why_refused(call)):
            await run_tool_call(scope, failing_tool(problem), request, after)
            return
        is_settled = asyncio.Event()

        def defer(decision: PolicyDecision) -> None:
            if not call.is_deferred:
                scope.journal.record(
                    ToolDeferred(PENDING_APPROVAL if decision.verdict == "ask" else PENDING), call.path
                )
            is_settled.set()

        task = self._supervisor.spawn(partial(run_tool_call, scope, tool, request, after, on_accepted=defer))
        task.add_done_callback(lambda _: is_settled.set())
        self._tasks[call.path] = task
        if not call.is_deferred:
            await is_settled.wait()
        if task.done():
            task.result()

    def _pending(self) -> list[ToolCallState]:
        return [call for call in self._scope.state.background.values() if call.conversation is self._conversation]

    def _why_refused(self, call: ToolCallState) -> str | None:
        """Asked for news, a model may well make its call again."""
        earlier = [other for other in self._pending() if other.path not in self._conversation.calls]
        made = ((other.request.tool, other.request.arguments) for other in earlier if other.request)
        if (call.tool, call.arguments) in made:
            return "Not run, because the same call is still pending. Its result will come as a message."
        of_this_reply = (self._scope.state.calls[path] for path in self._conversation.calls if path in self._tasks)
        starting = sum(not (other.is_deferred or other.result) for other in of_this_reply)
        if len(self._pending()) + starting >= MAX_BACKGROUND_CALLS:
            return f"Not run: {MAX_BACKGROUND_CALLS} calls are pending, which is the limit. Wait for their results."
        return None

    async def _resume(self, call: ToolCallState) -> None:
        """As the agent that made the call, whoever holds the conversation now."""
        with self._supervisor.branch(call.path):
            holder = holder_scope(self._scope, call.agent)
            registry = ToolRegistry(holder.spec, self._conversation, holder.path)
            await registry.refresh(holder.new_context())
            if would_lose_work(call) and registry.name_for(call) not in registry:
                await self._supervisor.halt_with(call.path, missing_tool_failure(call.tool))
        request = ToolCall(registry.name_for(call), call.arguments)
        await run_tool_call(holder.at(call.path), registry.find(request, 0), request)

    async def _await_message(self, answer: Any) -> None:
        supervisor = self._supervisor
        is_root = EventPath(self._scope.path).is_root
        if is_root:
            supervisor.reply = RunFinished("waiting", answer, has_replied=True)
        try:
            await supervisor.wait_for_background(self._scope.path, lambda: self._conversation.inbox or self._broken())
        finally:
            if is_root:
                supervisor.reply = None
        if broken := self._broken():
            broken[0].result()

    def _broken(self) -> list[asyncio.Task[Any]]:
        """The tasks that ended and left their call open, as when its toolset could not be reached."""
        return [task for call in self._pending() if (task := self._tasks.get(call.path)) and task.done()]

    async def _wind_down(self, error: Exception) -> None:
        """The conversation has failed, which must not cut a write short. A run keeps its calls for the next attempt."""
        scope = self._scope
        if not self._pending():
            return
        scope.journal.raise_if_failed()
        if EventPath(scope.path).is_root:
            await self._supervisor.halt_with(scope.path, self._supervisor.ending_for(error))
        for call in self._pending():
            if not call.effect:
                if task := self._tasks.get(call.path):
                    task.cancel()
                cancel_call(scope.journal, call, "its agent stopped")
        if self._tasks:
            await self._supervisor.wait(scope.path, asyncio.wait(self._tasks.values()))
