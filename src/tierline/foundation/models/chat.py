"""`ModelChat`: an in-memory conversation with a model, without an agent or a journal.

An exchange is added to the history only after it has succeeded.
"""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal

import msgspec
from msgspec import Struct

from tierline.core.errors import ModelError, UsageError
from tierline.core.events import Event, ReasoningDelta, TextDelta, TextReset
from tierline.core.history import History, read_history
from tierline.core.json_values import as_text, checked_text, replace_surrogates, to_json_value
from tierline.core.limits import MAX_CORRECTIONS, MAX_PAUSES
from tierline.core.messages import (
    NO_LIMITS,
    Citation,
    Message,
    ModelBackend,
    ModelLimits,
    ModelStreamHandler,
    Reply,
    Request,
    ServerToolCall,
    ToolCall,
    ToolMessage,
    ToolSpec,
    Usage,
    UserMessage,
    never_blank,
)
from tierline.core.output import OutputSchema, check_not_truncated
from tierline.core.tools import SupportsAsTool, checked_tool_name
from tierline.core.type_variables import AnswerT, OutputT, OutputT_co
from tierline.foundation.files.attachments import AttachmentSources, load_attachments

if TYPE_CHECKING:
    from typing_extensions import TypeForm

# A function, whose signature is its schema, or a mapping with a name, a description and parameters.
ChatTool = Callable[..., Any] | SupportsAsTool | Mapping[str, Any]


class ModelCompletion(Struct, Generic[OutputT_co], frozen=True):
    """What `Model.complete` and `ModelChat.send` return.

    Attributes:
        text: The reply's text.
        reasoning: The model's thinking, as far as the provider shows it.
        tool_calls: The calls that it asks for, which have not been run.
        usage: What every attempt and correction used.
        output: The text, or a value of the type that was asked for. That is None if the model called tools.
        stop: "end", or "length" if the reply was cut off.
        model: The name of the model that answered, which may be a fallback.
        repairs, warnings, citations, server_tool_calls: As in `Reply`.

    Example:
        reply = await model.complete("Order three of A-17", output=Order)
        print(reply.output.units, reply.usage.usd)
    """

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    usage: Usage
    output: OutputT_co
    stop: Literal["end", "length"]
    model: str
    repairs: tuple[str, ...]
    warnings: tuple[str, ...]
    citations: tuple[Citation, ...] = ()
    server_tool_calls: tuple[ServerToolCall, ...] = ()


class ChatCompleted(Event, Generic[OutputT_co], frozen=True):
    """The last event of a model's own stream."""

    type: ClassVar[Literal["model.completed"]] = "model.completed"
    result: ModelCompletion[OutputT_co]  # type: ignore[assignment]


ChatEvent = TextDelta | ReasoningDelta | TextReset | ChatCompleted[OutputT]
"""Any event of a model's own stream. A test of `event.type` tells a type checker which one it is."""


class ModelChat:
    """A conversation with a model that is kept in memory, with no agent and no journal. Get one from `Model.chat`.

    Attributes:
        messages: The history. An exchange is added only once it has succeeded.
        usage: What the conversation has used.

    Example:
        chat = model.chat(instructions="You keep the stock.")
        await chat.send("We have 7 of A-17.")
        print((await chat.send("How many are left if I sell two?")).text)
    """

    def __init__(
        self,
        model: ModelBackend,
        instructions: str,
        tools: Sequence[ChatTool],
        history: History,
    ) -> None:
        self.messages: list[Message] = _read_chat_history(history)
        self.usage: Usage = Usage()
        self._model = model
        self._instructions = replace_surrogates(instructions).strip()
        self._tools = tuple(map(_to_tool_spec, tools))
        self._busy = False
        self._stream_task: asyncio.Task[ModelCompletion] | None = None

    async def send(
        self,
        prompt: str | None = None,
        *,
        files: AttachmentSources = (),
        results: Sequence[object] = (),
        output: "TypeForm[AnswerT] | None" = None,
    ) -> ModelCompletion[AnswerT]:
        """Add a prompt, the `results` of the last reply's calls in their order, or both, and get the next reply."""
        await self._end_stream()
        added = self._new_messages(prompt, files, results)
        return await self._exchange(added, OutputSchema.of(output), _ChatStreamHandler(None))

    def stream(
        self,
        prompt: str | None = None,
        *,
        files: AttachmentSources = (),
        results: Sequence[object] = (),
        output: "TypeForm[AnswerT] | None" = None,
    ) -> AsyncGenerator[ChatEvent[AnswerT], None]:
        """As `send`, giving text and reasoning as they come. The last event has `.result`."""
        return self._events(self._new_messages(prompt, files, results), OutputSchema.of(output))

    def _new_messages(self, prompt: str | None, files: AttachmentSources, results: Sequence[object]) -> list[Message]:
        last = self.messages[-1] if self.messages else None
        calls = last.tool_calls if isinstance(last, Reply) else ()
        if isinstance(results, str | Mapping) or len(results) != len(calls):
            raise UsageError(f"The last reply made {len(calls)} calls, so results must be a list of as many values.")
        added: list[Message] = [_to_tool_message(call, result) for call, result in zip(calls, results, strict=True)]
        if prompt is not None or files or not added:
            added.append(UserMessage(checked_text(prompt, "The prompt"), load_attachments(files)))
        return added

    async def _events(self, added: list[Message], output: OutputSchema | None) -> AsyncGenerator[Any, None]:
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        await self._end_stream()
        task = asyncio.create_task(self._exchange(added, output, _ChatStreamHandler(queue.put_nowait)))
        self._stream_task = task
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while event := await queue.get():
                yield event
            yield ChatCompleted(await task)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _end_stream(self) -> None:
        """A stream that was left with `break` is closed only some time later."""
        if self._stream_task and self._stream_task.cancel():
            await asyncio.wait([self._stream_task])

    async def _exchange(
        self, added: list[Message], output: OutputSchema | None, handler: "_ChatStreamHandler"
    ) -> ModelCompletion:
        if self._busy:
            raise UsageError("This chat is still waiting for a reply. Await it, or start another chat.")
        self._busy = True
        try:
            reply, value = await self._reply_with_corrections([*self.messages, *added], output, handler)
        finally:
            self._busy = False
            self.usage += handler.usage
        self.messages += added
        if reply.text.strip() or reply.tool_calls:  # An empty turn is refused.
            self.messages.append(reply)
        return ModelCompletion(
            reply.text,
            reply.reasoning,
            list(reply.tool_calls),
            handler.usage,
            value,
            "end" if reply.stop == "end" else "length",
            handler.model,
            reply.repairs,
            tuple(handler.warnings),
            reply.citations,
            reply.server_tool_calls,
        )

    async def _reply_with_corrections(
        self, messages: list[Message], output: OutputSchema | None, handler: "_ChatStreamHandler"
    ) -> tuple[Reply, Any]:
        instructions = "\n\n".join(filter(None, [self._instructions, output.instructions if output else ""]))
        for _ in range(MAX_CORRECTIONS + 1):
            request = Request(tuple(messages), instructions, self._tools, output.schema if output else None)
            reply = await self._reply_through_pauses(request, handler)
            if output is None:
                return reply, reply.text
            if reply.tool_calls:
                return reply, None
            try:
                check_not_truncated(reply)
                return reply, output.load(output.extract(reply.final_text))
            except ValueError as error:
                problem = str(error)
            if reply.text.strip():
                messages.append(reply)
            messages.append(UserMessage(f"[{problem} Answer again.]"))
        raise ModelError(f"The model gave no usable answer in {MAX_CORRECTIONS + 1} tries. {problem}", kind="malformed")

    async def _reply_through_pauses(self, request: Request, handler: "_ChatStreamHandler") -> Reply:
        reply = handler.record(await self._model.reply(request, handler))
        for _ in range(MAX_PAUSES):
            if reply.stop != "pause":
                break
            handler.pause(reply.text)
            rest = await self._model.reply(request.replace(messages=(*request.messages, reply)), handler)
            reply = reply.continued_by(handler.record(rest))
        handler.end_reply()
        return reply


class _ChatStreamHandler(ModelStreamHandler):
    def __init__(self, emit: Callable[[Event], None] | None) -> None:
        self.usage = Usage()
        self.model = ""
        self.warnings: list[str] = []
        self._emit = emit
        self._has_text = False
        self._paused_text = ""

    def record(self, reply: Reply) -> Reply:
        self.usage += reply.usage
        self.warnings += reply.warnings
        return reply

    def pause(self, text: str) -> None:
        """The text of a paused reply stands while it is continued, also if an attempt at the rest is taken back."""
        self._has_text = False
        self._paused_text = text

    def end_reply(self) -> None:
        self._has_text = self._has_text or bool(self._paused_text)
        self._paused_text = ""

    def text(self, text: str) -> None:
        if self._emit and text:
            self._has_text = True
            self._emit(TextDelta(text, ""))

    def reasoning(self, text: str) -> None:
        if self._emit:
            self._emit(ReasoningDelta(text, ""))

    def reset(self) -> None:
        if self._emit and self._has_text:
            self._has_text = False
            self._emit(TextReset(""))
            if self._paused_text:
                self._emit(TextDelta(self._paused_text, ""))

    async def failed(self, error: ModelError) -> None:
        self.usage += error.usage or Usage()

    async def attempt(self, model: str, terms: ModelLimits = NO_LIMITS) -> None:
        self.reset()
        self.model = model


def _read_chat_history(history: History) -> list[Message]:
    """A chat's own messages at the end stay as they are, since their last calls may still await `results`."""
    if not isinstance(history, list | tuple):
        return read_history(history)[0]
    own = list(takewhile(lambda item: isinstance(item, Message), reversed(history)))[::-1]
    return [*read_history(history[: len(history) - len(own)])[0], *own]


def _to_tool_message(call: ToolCall, result: object) -> ToolMessage:
    failed = isinstance(result, Exception)
    text = as_text(to_json_value(f"Error: {result}" if failed else result))
    return ToolMessage(call.id, call.name, never_blank(text), failed)


def _to_tool_spec(tool: ChatTool) -> ToolSpec:
    if isinstance(tool, SupportsAsTool):
        return tool.as_tool().spec
    if inspect.isroutine(tool):
        from tierline.core.function_schema import FunctionSchema

        signature = FunctionSchema(tool, tool.__name__)
        return ToolSpec(checked_tool_name(tool.__name__), signature.description, signature.schema)
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    try:
        given = tool.get("function", tool) if isinstance(tool, Mapping) else {}  # OpenAI's own form has a wrapper.
        spec = msgspec.convert({**defaults, **given}, ToolSpec)
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"A tool is a function, or a mapping of name, description and parameters ({error}).") from None
    checked_tool_name(spec.name)
    return spec
