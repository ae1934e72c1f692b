"""One turn's model request. Every attempt is budgeted and journalled, and what was sent can be rebuilt from that."""

import asyncio
from collections.abc import Awaitable

import msgspec

from tierline.core import events as e
from tierline.core.context import Context
from tierline.core.errors import AgentStoppedError, BudgetShareError, ModelError, UsageError
from tierline.core.event_path import EventPath
from tierline.core.json_values import digest
from tierline.core.messages import (
    FREE,
    NO_LIMITS,
    ModelLimits,
    ModelStreamHandler,
    Reply,
    Request,
    ServerToolCall,
    Usage,
)
from tierline.core.plugin import wrap_with_hooks
from tierline.orchestration.kernel.budget_reservation import SHARE_SPENT, BudgetReservation
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.state.conversation import Conversation


class ContextOverflowError(AgentStoppedError):
    """The request was too long for the model."""


class ModelRequestStep(ModelStreamHandler):
    def __init__(self, scope: RunScope, ctx: Context, conversation: Conversation) -> None:
        self._scope = scope
        self._ctx = ctx
        self._conversation = conversation
        self._supervisor = scope.supervisor
        self._journal = scope.journal
        self._path = EventPath(scope.path).turn(conversation.turns + 1)
        self._reservation = BudgetReservation(scope, conversation, self._path)
        self._streamed: list[str] = []
        self._spent: list[Usage] = []  # By replies that have come and are not yet recorded.
        self._received: list[Reply] = []
        self._attempted: list[ModelLimits] = []  # Of each attempt that was reported.

    async def run(self, request: Request) -> None:
        """Get a reply into the conversation, or stop."""
        model = self._scope.spec.model
        try:
            reply = await wrap_with_hooks(self._scope.hooks.around_model, self._ctx, self._send)(request)
            if not self._spent:  # A plugin answered for the model. It still counts, or a loop of them would never end.
                await self.attempt(model.name, FREE)
                await self._reservation.settle(Usage())
                self._spent.append(Usage())
            if reply.text != "".join(self._streamed):
                self.reset()
                self.text(reply.text)
            reply = msgspec.structs.replace(reply, usage=self._spent.pop(), server_tool_calls=self._server_calls(reply))
        except ModelError as error:
            if error.outage:  # No other agent could do better, so the whole run stops, and can go on from here.
                await self._supervisor.halt(self._scope.path, "failed", str(error), error.kind)
            stopped = ContextOverflowError if error.kind == "overflow" else AgentStoppedError
            raise stopped(str(error), "failed", error.kind) from None
        finally:
            self._reservation.release()
            for usage in self._spent:
                self._record(Reply(usage=usage), "A plugin set this reply aside.")
        self._record(reply)
        for warning in reply.warnings:
            self._supervisor.event_bus.publish_live(
                e.WarningIssued(self._journal.redactor.redact(warning), path=self._path)
            )

    async def _send(self, request: Request) -> Reply:
        model = self._scope.spec.model
        self._record_context(request)
        if self._conversation.messages != list(request.messages):  # A plugin has changed them.
            self._journal.record(self._conversation.compaction_to(request.messages), self._scope.path)
        reported = len(self._attempted)
        try:
            asking = model.reply(self._conversation.request, self)
            share = self._scope.budget_share
            reply = await (self._within(share.seconds, asking) if share and share.seconds is not None else asking)
        except ModelError as error:
            await self.failed(error)
            raise
        if not isinstance(reply, Reply):
            raise UsageError(f"The model {model.name} must return a Reply, not {reply!r:.60}.")
        if len(self._attempted) == reported and getattr(model, "is_metered", True):
            await self.attempt(model.name)  # Its backend forgot to, and could otherwise run on for ever.
        if reply.usage.usd is None and self._attempted and (usd := self._attempted[-1].usd(reply.usage)):
            reply = msgspec.structs.replace(reply, usage=msgspec.structs.replace(reply.usage, usd=usd))
        await self._reservation.settle(reply.usage)
        self._spent.append(reply.usage)
        self._received.append(reply)
        return reply

    def _server_calls(self, reply: Reply) -> tuple[ServerToolCall, ...]:
        """Whatever a plugin makes of the replies, what the provider's tools read stays on record, and taints."""
        return tuple(
            call if received.text == reply.text else msgspec.structs.replace(call, position=0)
            for received in self._received or [reply]
            for call in received.server_tool_calls
        )

    async def _within(self, seconds: float, reply: Awaitable[Reply]) -> Reply:
        try:
            async with asyncio.timeout(seconds - self._supervisor.elapsed):
                return await reply
        except TimeoutError:
            await self.failed(ModelError(SHARE_SPENT, kind="transport"))
            raise BudgetShareError(SHARE_SPENT) from None

    async def attempt(self, model: str, terms: ModelLimits = NO_LIMITS) -> int | None:
        self._supervisor.raise_if_stopping()
        self.reset()
        with self._supervisor.branch(self._path):
            most = await self._reservation.reserve(model, terms, self._spent)
        self._attempted.append(terms)
        self._journal.record(e.ModelStarted(model, self._reservation.usd), self._path)
        await self._journal.flush()
        return most

    async def failed(self, error: ModelError) -> None:
        self.reset()
        usage = error.usage or Usage()
        await self._reservation.settle(usage, unmetered=error.unmetered)
        failure = e.ModelFinished(Reply(usage=usage), str(error), error.kind, error.unmetered)
        self._journal.record(failure, self._path, "model")
        self._reservation.release()
        await self._journal.flush()

    def text(self, text: str) -> None:
        if text:
            self._streamed.append(text)
            self._supervisor.event_bus.publish_live(e.TextDelta(text, self._scope.spec.name, path=self._path))

    def reasoning(self, text: str) -> None:
        self._supervisor.event_bus.publish_live(e.ReasoningDelta(text, self._scope.spec.name, path=self._path))

    def reset(self) -> None:
        if self._streamed:
            self._streamed.clear()
            self._supervisor.event_bus.publish_live(e.TextReset(self._scope.spec.name, path=self._path))

    def _record(self, reply: Reply, error: str | None = None) -> None:
        self._journal.record(e.ModelFinished(reply, error), self._path, "model")

    def _record_context(self, request: Request) -> None:
        """Record the instructions and schemas if they are new to this conversation."""
        conversation = self._conversation
        context = (request.instructions, tuple(request.tools), request.output)
        if context == conversation.offered:
            return
        values = msgspec.to_builtins(context)
        names = [digest(value) for value in values]
        if names != conversation.digests:
            content = {
                name: value
                for name, value in zip(names, values, strict=True)
                if name not in self._supervisor.state.content
            }
            self._journal.record(e.ContextChanged(names[0], names[1], names[2], content), self._scope.path)
        conversation.offered = context
