"""No model is sent a user's message before its checks have passed, in that run or any later one.

Each verdict is a value of the session. A conversation is rebuilt from the journal with its messages as they came, so
every stretch of a run applies the verdicts again.
"""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError, describe
from tierline.core.messages import Message, Reply, Request, UserMessage
from tierline.core.plugin import Plugin
from tierline.core.values import checked_text, storable
from tierline.foundation.threads import in_thread

Check = Callable[[Any], object]

REFUSED = "[A guardrail refused this message, so it is left out.]"
_TOO_LATE = "A guardrail rewrote a message that the strategy had already read. Give a new goal to go on."
# The kernel's place of each guarded conversation that this task works under. Its type is of a higher tier.
_guarded: ContextVar[tuple[tuple[Plugin, Any], ...]] = ContextVar("guarded", default=())


class Guardrails(Plugin):
    """Checks on what an agent is told and on what it answers.

    A check is a function, sync or async. It returns None to let the value pass, returns another to take its place,
    or raises to refuse it, which fails the run. Checks run in order, each on what the last has left.

    Args:
        input: For the text of each goal and each message.
        output: For the answer: its text or, if it is typed, its JSON value.
    """

    def __init__(self, *, input: Sequence[Check] = (), output: Sequence[Check] = ()) -> None:
        for name, checks in (("input", input), ("output", output)):
            if not (isinstance(checks, list | tuple) and all(map(callable, checks))):
                raise UsageError(f"A guardrail's {name} must be a list of functions. Write {name}=[check].")
        self._input, self._output = tuple(input), tuple(output)

    async def around_run(self, ctx: Context, proceed: Callable[[], Awaitable[Any]]) -> Any:
        place: Any = ctx
        if sum(isinstance(plugin, Guardrails) for plugin in place.spec.plugins) > 1:
            raise UsageError("An agent takes one Guardrails. Give that one all the checks.")
        if self._input:
            await self._prepare(place)
        token = _guarded.set((*_guarded.get(), (self, place)))
        try:
            answer = await proceed()
        finally:
            _guarded.reset(token)
        return await _passed(self._output, answer, partial(_fit_answer, place.spec.output), "answer")

    async def around_model(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        if not self._input:
            return await proceed(request)
        here: Any = ctx
        # `Session.compact` asks for a summary outside any run.
        place = next((at for plugin, at in reversed(_guarded.get()) if plugin is self), None)
        inputs = _Inputs(place or here.at(here.path.partition("/")[0]), self._input)
        await inputs.check()
        if here.path == inputs.place.path:
            swaps = inputs.apply()
            inputs.insist()
            return await proceed(request.replace(messages=_swapped(request.messages, swaps)) if swaps else request)
        if inputs.thread.task and (reason := inputs.refusal):  # A strategy would carry on without this one step.
            await here.run.halt(here.path, "failed", reason)
        if inputs.changes():  # A summary's prompt, which may quote them. The plain list takes its place.
            raise ToolError("A guardrail has changed a message since this prompt was written.")
        return await proceed(request)

    async def _prepare(self, place: Any) -> None:
        """A workflow is handed its goal with no request to a model, so that is where it is checked."""
        inputs, strategy = _Inputs(place, self._input), place.spec.strategy

        async def checked(turn: Context, goal: str) -> object:
            await inputs.check()
            inputs.apply()
            inputs.insist()
            return await strategy.workflow(turn, "\n\n".join(item.text for item in inputs.thread.requests))

        if strategy.workflow:
            place.spec = replace(place.spec, strategy=replace(strategy, workflow=checked))
        await inputs.check()
        inputs.apply()


class _Inputs:
    """The messages that users have given one conversation, and the verdict on each."""

    def __init__(self, place: Any, checks: Sequence[Check]) -> None:
        self.place, self._checks = place, checks
        self.thread = place.run.state.thread(place.path)

    async def check(self) -> None:
        for item in (*self.thread.unsettled, *self.thread.requests):
            if self._verdict(item.seq) is None:
                verdict = await self._judge(item)
                if self._verdict(item.seq) is None:  # Steps that run side by side may both have asked.
                    self.place.set(f"guardrails.{item.seq}", verdict)

    @property
    def refusal(self) -> str | None:
        reasons = ((self._verdict(item.seq) or {}).get("refused") for item in self.thread.requests)
        return next(filter(None, reasons), None)

    def insist(self) -> None:
        if reason := self.refusal:
            raise ToolError(reason)

    def changes(self) -> dict[int, dict[str, str]]:
        """The verdicts that the conversation does not show yet."""
        thread = self.thread
        return {
            seq: verdict
            for seq, shown in thread._shown.items()
            if (verdict := self._verdict(seq)) and verdict["text"] not in (shown.text, thread.cut.get(seq))
        }

    def apply(self) -> list[tuple[Message, Message]]:
        thread, swaps = self.thread, list[tuple[Message, Message]]()
        for seq, verdict in self.changes().items():
            old, text = thread._shown[seq], verdict["text"]
            files = () if text == REFUSED else old.files
            thread.cut.pop(seq, None)
            thread._shown[seq] = UserMessage(thread._preview(text, seq), files)
            swaps.append((old, thread._shown[seq]))
            for items in (thread.unsettled, thread.requests):
                items[:] = [structs.replace(it, text=text, files=files) if it.seq == seq else it for it in items]
        if swaps and (messages := _swapped(thread.messages, swaps)) != thread.messages:
            self.place.run.journal.record(thread.change_to(messages), self.place.path)
        return swaps

    async def _judge(self, item: Any) -> dict[str, str]:
        try:
            text = await _passed(self._checks, item.text, partial(checked_text, what="What it returned"), "message")
        except ToolError as error:
            return {"text": REFUSED, "refused": str(error)}
        if text == item.text:
            return {}
        late = self.thread.task and item.seq > self.thread.task.seq
        return {"text": text, "refused": _TOO_LATE} if late else {"text": text}

    def _verdict(self, seq: int) -> dict[str, str] | None:
        verdict: dict[str, str] | None = self.place.run.state.values.get(f"guardrails.{seq}")
        return verdict


async def _passed(checks: Sequence[Check], value: Any, fit: Callable[[object], Any], what: str) -> Any:
    for check in checks:
        try:
            given = storable(value, "It")  # A copy, since only what a check returns counts.
            found = check(given) if inspect.iscoroutinefunction(check) else await in_thread(partial(check, given))
            found = await found if inspect.isawaitable(found) else found
            value = value if found is None else fit(found)
        except Exception as error:
            name = getattr(check, "__name__", type(check).__name__)
            raise ToolError(f"The guardrail {name} refused the {what}: {describe(error):.2000}") from None
    return value


def _fit_answer(output: Any, value: object) -> Any:
    if isinstance(value, bool):  # Whoever returns False means to refuse, and must not have it taken for the answer.
        raise UsageError("It returned True or False. Return None to pass the answer, and raise to refuse it.")
    value = storable(value, "What it returned")
    if output:
        output.load(value)
    return value


def _swapped(messages: Sequence[Message], swaps: Sequence[tuple[Message, Message]]) -> list[Message]:
    return [next((new for old, new in swaps if old == message), message) for message in messages]
