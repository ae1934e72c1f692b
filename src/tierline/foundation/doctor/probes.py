"""The doctor's probes, which try a model as an agent would use it.

A probe passes only on evidence, and a probe that does not pass names its fix.
"""

import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from tierline.core.errors import ModelError
from tierline.core.events import TextDelta, TextReset
from tierline.core.messages import ModelStreamHandler, Reply, Request, ToolCall, Usage, UserMessage
from tierline.core.output import OutputSchema
from tierline.foundation.doctor.advice import DoctorAdvice
from tierline.foundation.models.chat import ChatTool, ModelChat, ModelCompletion
from tierline.foundation.models.model import Model, provider_of

DEFAULT_PROBE_TOKENS = 6000  # Tokens: well past Ollama's usual 4,096, yet with the reply they fit a window of 8,192.
MAX_OUTPUT = 1024  # Tokens of a reply, with room for some thinking.
MAX_EMBEDDED_OUTPUT = 128
_MIN_CREDIBLE_TOKEN_COUNT = 256  # A smaller count of a long prompt is no count at all.
_TOOL_CALL_REPAIR = re.compile(r"\b(calls?|arguments|fragments)\b", re.IGNORECASE)
_LOCKER_TOOL = {
    "name": "locker_code",
    "description": "Look up the code of one locker.",
    "parameters": {"type": "object", "properties": {"locker": {"type": "integer"}}, "required": ["locker"]},
}

ProbeStatus = Literal["passed", "warning", "failed", "not_run"]


class ProbeFinding(Struct, frozen=True):
    probe: str
    status: ProbeStatus
    detail: str
    fix: str | None = None


class _ProbeOutcome(Struct, frozen=True):
    status: ProbeStatus
    detail: str
    fix: str | None = None


@dataclass
class Parcel:
    tint: Literal["teal", "ochre"]
    fragile: bool


class ModelProber:
    """`context` is the size of the long prompt in tokens, and `thinking` the model's budget for that, if it has one."""

    def __init__(self, model: Model, context: int | None = None, thinking: int = 0) -> None:
        self._embedded = provider_of(model.name) == "local"
        self._limit = MAX_EMBEDDED_OUTPUT if self._embedded else MAX_OUTPUT + thinking
        # A retry or a fallback would hide the fault, and a forced call would prove nothing.
        self._model = _ReplyRecordingModel(
            model.replace(retries=0, fallback=(), tool_choice=None, max_tokens=self._limit)
        )
        self._context = context
        self._fixes = DoctorAdvice(model.name)
        self._told: set[str] = set()

    @property
    def usage(self) -> Usage:
        return self._model.usage

    async def run(self, starting: Callable[[str], None]) -> AsyncIterator[ProbeFinding]:
        """Give each finding as soon as it is made."""
        probes = (
            ("connection", self._connection, ()),
            ("streaming", self._streaming, ("connection",)),
            ("tool call", self._tool_call, ("connection",)),
            ("parallel calls", self._parallel_calls, ("connection", "tool call")),
            ("structured output", self._structured_output, ("connection",)),
            ("context", self._long_prompt, ("connection",)),
        )
        failed = set()
        for name, probe, needs in probes:
            if lacking := [need for need in needs if need in failed]:
                verdict = _ProbeOutcome("not_run", f"The {lacking[0]} failed.")
            else:
                starting(name)
                verdict = await self._judged(probe)
            if verdict.status == "failed":
                failed.add(name)
            yield ProbeFinding(name, verdict.status, verdict.detail, verdict.fix)

    async def _judged(self, probe: Callable[[], Awaitable[_ProbeOutcome]]) -> _ProbeOutcome:
        replies = self._model.replies = []
        try:
            verdict = await probe()
        except ModelError as error:
            return _ProbeOutcome("failed", *self._fixes.for_error(error))
        # What a server does to every reply is said once.
        repairs = dict.fromkeys(repair for reply in replies for repair in reply.repairs)
        news = [repair for repair in repairs if repair not in self._told or _TOOL_CALL_REPAIR.search(repair)]
        self._told.update(repairs)
        if not news or verdict.status == "failed":
            return verdict
        fixes = dict.fromkeys(filter(None, [verdict.fix, *map(self._fixes.for_repair, news)]))
        return _ProbeOutcome("warning", " ".join([verdict.detail, *news]), " ".join(fixes) or self._fixes.other)

    async def _connection(self) -> _ProbeOutcome:
        await self._chat().send("Reply with the one word: ready")
        return _ProbeOutcome("passed", "The model loaded and answered." if self._embedded else "The server answered.")

    async def _streaming(self) -> _ProbeOutcome:
        pieces: list[str] = []
        async for event in self._chat().stream("Count from 1 to 30, with commas between the numbers."):
            if isinstance(event, TextDelta):
                pieces.append(event.text)
            elif isinstance(event, TextReset):
                pieces.clear()
        if len(pieces) > 1:
            return _ProbeOutcome("passed", f"The text came in {len(pieces)} pieces.")
        if not "".join(pieces).strip():
            return self._unless_thinking(_ProbeOutcome("failed", "The reply had no text.", self._fixes.template))
        return _ProbeOutcome(
            "warning", "The text came in one piece, so none shows until all is there.", self._fixes.stream
        )

    async def _tool_call(self) -> _ProbeOutcome:
        chat = self._chat(_LOCKER_TOOL)
        try:
            first = await chat.send("What is the code of locker 7? Look it up with the tool.")
            if unusable := self._unusable(first):
                return unusable
            code = _random_code()
            answer = await chat.send(results=[f"The code is {code}." for _ in first.tool_calls])
        except ModelError as error:
            return _ProbeOutcome("failed", *self._fixes.for_error(error, "tool", self._fixes.tools))
        if not _contains_code(answer.text, code):
            detail = f"The model called the tool, but did not use the result. {_describe_reply(answer)}"
            return self._unless_thinking(_ProbeOutcome("failed", detail, self._fixes.results))
        return _ProbeOutcome("passed", "The model called the tool and used its result.")

    async def _parallel_calls(self) -> _ProbeOutcome:
        if self._embedded:
            return _ProbeOutcome("not_run", "The embedded model makes one call in a turn, by design.")
        chat = self._chat(_LOCKER_TOOL)
        try:
            first = await chat.send("What are the codes of lockers 3 and 8? Make both tool calls at once, in one turn.")
            if unusable := self._unusable(first):
                return unusable
            if len({_locker_number(call) for call in first.tool_calls}) < 2:
                return _ProbeOutcome(
                    "warning", "Asked for two calls at once, the model made one.", self._fixes.parallel
                )
            codes = {_locker_number(call): _random_code() for call in first.tool_calls}
            answer = await chat.send(
                results=[f"The code is {codes[_locker_number(call)]}." for call in first.tool_calls]
            )
        except ModelError as error:
            return _ProbeOutcome("failed", *self._fixes.for_error(error, "tool", self._fixes.one_call))
        if not all(_contains_code(answer.text, code) for code in codes.values()):
            detail = f"The model made both calls, but did not use both results. {_describe_reply(answer)}"
            return self._unless_thinking(_ProbeOutcome("failed", detail, self._fixes.one_call))
        return _ProbeOutcome("passed", "The model made two calls in one turn and used both results.")

    def _unusable(self, reply: ModelCompletion) -> _ProbeOutcome | None:
        if not reply.tool_calls:
            detail = f"The model made no call. {_describe_reply(reply)}"
            return self._unless_thinking(_ProbeOutcome("failed", detail, self._fixes.tools))
        for call in reply.tool_calls:
            if _locker_number(call) is None:
                what = call.problem or f"It was {call.name!r:.60} with {call.arguments!r:.100}."
                return _ProbeOutcome("failed", f"The model made a call that cannot be run. {what}", self._fixes.tools)
        return None

    async def _structured_output(self) -> _ProbeOutcome:
        prompt = "Describe a parcel, in JSON."
        output = OutputSchema(Parcel)
        try:
            # The prompt says nothing of the schema, so only a server that applies it can get this right.
            bare = await self._model.reply(Request([UserMessage(prompt)], output=output.schema), ModelStreamHandler())
            if _matches_schema(output, bare.text):
                return _ProbeOutcome("passed", "The server holds the answer to the schema.")
            await self._chat().send(prompt, output=Parcel)
        except ModelError as error:
            verdict = _ProbeOutcome(
                "failed", *self._fixes.for_error(error, "schema|format|grammar", self._fixes.schema)
            )
            return self._unless_thinking(verdict) if error.kind == "malformed" else verdict
        how = "only after a correction" if len(self._model.replies) > 2 else "when the prompt gave it"
        detail = f"The server does not apply the schema. The model kept to it {how}."
        return _ProbeOutcome("warning", detail, f"{self._fixes.schema} Until then, wrong answers are sent back.")

    async def _long_prompt(self) -> _ProbeOutcome:
        size = self._context or DEFAULT_PROBE_TOKENS
        code = _random_code()
        # The embedded model would read for minutes, but refuses at once what does not fit.
        if past_window := self._embedded and not self._context and self._model.window:
            size = 2 * past_window
        prompt = _recall_prompt(code, size)
        try:
            reply = await self._chat().send(prompt)
        except ModelError as error:
            if "did not answer in time" in str(error):  # A server with no GPU may need many minutes.
                detail = f"The server did not read about {size:,} tokens within the timeout, so this is untested."
                return _ProbeOutcome("warning", detail, self._fixes.slow)
            if error.kind != "overflow":
                raise
            if past_window:
                return _ProbeOutcome(
                    "passed", f"A prompt past the window of {past_window:,} tokens is refused, not cut."
                )
            detail = f"A prompt of about {size:,} tokens was refused, not cut: {self._fixes.for_error(error)[0]}"
            return _ProbeOutcome("warning", detail, self._fixes.context)
        counted = reply.usage.input_tokens
        recalled = _contains_code(reply.text, code)
        has_count = counted >= _MIN_CREDIBLE_TOKEN_COUNT and not any("no usage" in repair for repair in reply.repairs)
        if has_count and counted < 0.9 * len(prompt.split()):  # A word is a token at least.
            detail = f"The server read {counted:,} tokens of about {size:,}, and dropped the rest without a word."
            return _ProbeOutcome("failed", detail, self._fixes.context)
        count = f"The server counted {counted:,} tokens" if has_count else "The server gave no count of tokens"
        if recalled:
            return _ProbeOutcome("passed", f"{count}, and the model recalled the start of a prompt of about {size:,}.")
        return await self._forgotten(f"{count}, and the model lost the start of a prompt of about {size:,}.", has_count)

    async def _forgotten(self, detail: str, counted_all: bool) -> _ProbeOutcome:
        """The same question in a short prompt tells a server that cuts from a model that cannot answer."""
        if thinking := self._thinking():
            return thinking
        code = _random_code()
        if not _contains_code((await self._chat().send(_recall_prompt(code, 0))).text, code):
            return _ProbeOutcome("warning", f"{detail} It fails on a short prompt too.", "Use a stronger model.")
        detail += " It recalls that of a short one."
        if counted_all:
            fix = f"Use a stronger model, unless the server counts before it cuts. {self._fixes.context}"
            return _ProbeOutcome("warning", detail, fix)
        return _ProbeOutcome("failed", detail, self._fixes.context)

    def _unless_thinking(self, verdict: _ProbeOutcome) -> _ProbeOutcome:
        return self._thinking() or verdict

    def _thinking(self) -> _ProbeOutcome | None:
        """A model that our own limit cut off before it began to answer has shown no fault."""
        last = self._model.replies[-1] if self._model.replies else Reply()
        spent = last.stop == "length" or last.usage.output_tokens >= self._limit
        if not spent or last.text.strip() or not (last.reasoning or last.usage.reasoning_tokens):
            return None
        detail = f"The model was still thinking at the probe's limit of {self._limit:,} tokens, so this is untested."
        return _ProbeOutcome("warning", detail, self._fixes.thinking)

    def _chat(self, *tools: ChatTool) -> ModelChat:
        return ModelChat(self._model, "", tools, ())


class _ReplyRecordingModel:
    """A model that keeps its replies, since a completion shows only the last."""

    def __init__(self, model: Model) -> None:
        self.name = model.name
        self.usage = Usage()
        self._model = model
        self.replies: list[Reply] = []

    @property
    def window(self) -> int | None:
        return self._model.window

    @property
    def secrets(self) -> Sequence[str]:
        return self._model.secrets

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        self.replies.append(reply := await self._model.reply(request, listener))
        self.usage += reply.usage
        return reply


def _random_code() -> str:
    return str(random.randrange(100_000, 1_000_000))


def _contains_code(text: str, code: str) -> bool:
    return code in re.sub(r"[\s,.-]", "", text)


def _locker_number(call: ToolCall) -> str | None:
    number = str(call.arguments.get("locker"))
    return number if call.name == _LOCKER_TOOL["name"] and number.isdigit() else None


def _matches_schema(output: OutputSchema, text: str) -> bool:
    try:
        output.extract(text)
    except ValueError:
        return False
    return True


def _describe_reply(reply: ModelCompletion) -> str:
    if text := " ".join(reply.text.split()):
        return f'It said: "{text[:80]}{"…" if text[80:] else ""}"'
    return "It called again." if reply.tool_calls else "It said nothing."


def _recall_prompt(code: str, tokens: int) -> str:
    """A code, sentences of about ten tokens each, and the question. Coming first, the code defeats any cache."""
    colours = ("red", "green", "blue", "white", "black")
    things = ("house", "car", "boat", "tree", "door", "road", "wall")
    filler = (f"The {colours[n % 5]} {things[n % 7]} is next to the old {things[n % 3]}." for n in range(tokens // 10))
    question = "What is the locker code at the start of this message? Reply with the number alone."
    return f"The locker code is {code}.\n\n{' '.join(filler)}\n\n{question}"
