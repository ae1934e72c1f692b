"""The doctor's probes, which try a model as an agent would use it.

A probe passes only on evidence, and a probe that does not pass names its fix.
"""

import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable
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
from tierline.foundation.models.parsing.repairs import TOOL_CALL_REPAIRS, ReplyRepair

DEFAULT_PROBE_TOKENS = 6000  # Well past Ollama's usual 4,096, yet with the reply they fit a window of 8,192.
MAX_OUTPUT = 1024  # Tokens of a reply, with room for some thinking.
MAX_EMBEDDED_OUTPUT = 128
_MIN_CREDIBLE_TOKEN_COUNT = 256  # A smaller count of a long prompt is no count at all.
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
class ProbeParcel:
    tint: Literal["teal", "ochre"]
    fragile: bool


class ModelProber:
    """`context` is the size of the long prompt in tokens, and `thinking` the model's budget for that, if it has one."""

    def __init__(self, model: Model, context: int | None = None, thinking: int = 0) -> None:
        self._embedded = provider_of(model.name) == "local"
        self._token_cap = MAX_EMBEDDED_OUTPUT if self._embedded else MAX_OUTPUT + thinking
        # A retry or a fallback would hide the problem, and a forced call would prove nothing.
        model = model.replace(retries=0, fallback=(), tool_choice=None, max_tokens=self._token_cap)
        self._model = _ReplyRecordingModel(model)
        self._context = context
        self._advice = DoctorAdvice(model.name)
        self._reported_repairs: set[str] = set()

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
            if failed_needs := [need for need in needs if need in failed]:
                outcome = _ProbeOutcome("not_run", f"The {failed_needs[0]} failed.")
            else:
                starting(name)
                outcome = await self._run_probe(probe)
            if outcome.status == "failed":
                failed.add(name)
            yield ProbeFinding(name, outcome.status, outcome.detail, outcome.fix)

    async def _run_probe(self, probe: Callable[[], Awaitable[_ProbeOutcome]]) -> _ProbeOutcome:
        self._model.replies.clear()
        try:
            outcome = await probe()
        except ModelError as error:
            return self._failure(error)
        # What a server does to every reply is reported once.
        repairs = dict.fromkeys(repair for reply in self._model.replies for repair in reply.repairs)
        to_report = [
            repair for repair in repairs if repair not in self._reported_repairs or repair in TOOL_CALL_REPAIRS
        ]
        self._reported_repairs.update(repairs)
        if not to_report or outcome.status == "failed":
            return outcome
        fixes = dict.fromkeys(filter(None, [outcome.fix, *map(self._advice.for_repair, to_report)]))
        return _ProbeOutcome("warning", " ".join([outcome.detail, *to_report]), " ".join(fixes) or self._advice.other)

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
            return self._unless_thinking(_ProbeOutcome("failed", "The reply had no text.", self._advice.template))
        detail = "The text came in one piece, so none shows until all is there."
        return _ProbeOutcome("warning", detail, self._advice.stream)

    async def _tool_call(self) -> _ProbeOutcome:
        chat = self._chat(_LOCKER_TOOL)
        try:
            first = await chat.send("What is the code of locker 7? Look it up with the tool.")
            if problem := self._check_calls(first):
                return problem
            code = _random_code()
            answer = await chat.send(results=[f"The code is {code}." for _ in first.tool_calls])
        except ModelError as error:
            return self._failure(error, "tool", self._advice.tools)
        if not _contains_code(answer.text, code):
            detail = f"The model called the tool, but did not use the result. {_describe_reply(answer)}"
            return self._unless_thinking(_ProbeOutcome("failed", detail, self._advice.results))
        return _ProbeOutcome("passed", "The model called the tool and used its result.")

    async def _parallel_calls(self) -> _ProbeOutcome:
        if self._embedded:
            return _ProbeOutcome("not_run", "The embedded model makes one call in a turn, by design.")
        chat = self._chat(_LOCKER_TOOL)
        try:
            first = await chat.send("What are the codes of lockers 3 and 8? Make both tool calls at once, in one turn.")
            if problem := self._check_calls(first):
                return problem
            if len({_locker_number(call) for call in first.tool_calls}) < 2:
                detail = "Asked for two calls at once, the model made one."
                return _ProbeOutcome("warning", detail, self._advice.parallel)
            codes = {_locker_number(call): _random_code() for call in first.tool_calls}
            results = [f"The code is {codes[_locker_number(call)]}." for call in first.tool_calls]
            answer = await chat.send(results=results)
        except ModelError as error:
            return self._failure(error, "tool", self._advice.one_call)
        if not all(_contains_code(answer.text, code) for code in codes.values()):
            detail = f"The model made both calls, but did not use both results. {_describe_reply(answer)}"
            return self._unless_thinking(_ProbeOutcome("failed", detail, self._advice.one_call))
        return _ProbeOutcome("passed", "The model made two calls in one turn and used both results.")

    def _check_calls(self, reply: ModelCompletion) -> _ProbeOutcome | None:
        if not reply.tool_calls:
            detail = f"The model made no call. {_describe_reply(reply)}"
            return self._unless_thinking(_ProbeOutcome("failed", detail, self._advice.tools))
        for call in reply.tool_calls:
            if _locker_number(call) is None:
                what = call.problem or f"It was {call.name!r:.60} with {call.arguments!r:.100}."
                return _ProbeOutcome("failed", f"The model made a call that cannot be run. {what}", self._advice.tools)
        return None

    async def _structured_output(self) -> _ProbeOutcome:
        prompt = "Describe a parcel, in JSON."
        output = OutputSchema(ProbeParcel)
        try:
            # The prompt says nothing of the schema, so only a server that applies it can get this right.
            bare = await self._model.reply(Request([UserMessage(prompt)], output=output.schema), ModelStreamHandler())
            if _matches_schema(output, bare.text):
                return _ProbeOutcome("passed", "The server holds the answer to the schema.")
            await self._chat().send(prompt, output=ProbeParcel)
        except ModelError as error:
            outcome = self._failure(error, "schema|format|grammar", self._advice.schema)
            return self._unless_thinking(outcome) if error.kind == "malformed" else outcome
        how = "only after a correction" if len(self._model.replies) > 2 else "when the prompt gave it"
        detail = f"The server does not apply the schema. The model kept to it {how}."
        return _ProbeOutcome("warning", detail, f"{self._advice.schema} Until then, wrong answers are sent back.")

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
            if error.timed_out:  # A server with no GPU may need many minutes.
                detail = f"The server did not read about {size:,} tokens within the timeout, so this is untested."
                return _ProbeOutcome("warning", detail, self._advice.slow)
            if error.kind != "overflow":
                raise
            if past_window:
                detail = f"A prompt past the window of {past_window:,} tokens is refused, not cut."
                return _ProbeOutcome("passed", detail)
            detail = f"A prompt of about {size:,} tokens was refused, not cut: {self._advice.for_error(error)[0]}"
            return _ProbeOutcome("warning", detail, self._advice.context)
        counted = reply.usage.input_tokens
        recalled = _contains_code(reply.text, code)
        has_count = counted >= _MIN_CREDIBLE_TOKEN_COUNT and ReplyRepair.USAGE_ESTIMATED not in reply.repairs
        if has_count and counted < 0.9 * len(prompt.split()):  # A word is a token at least.
            detail = f"The server read {counted:,} tokens of about {size:,}, and dropped the rest without a word."
            return _ProbeOutcome("failed", detail, self._advice.context)
        count = f"The server counted {counted:,} tokens" if has_count else "The server gave no count of tokens"
        if recalled:
            return _ProbeOutcome("passed", f"{count}, and the model recalled the start of a prompt of about {size:,}.")
        return await self._diagnose_lost_prompt(
            f"{count}, and the model lost the start of a prompt of about {size:,}.", has_count
        )

    async def _diagnose_lost_prompt(self, detail: str, counted_all: bool) -> _ProbeOutcome:
        """The same question in a short prompt tells a server that cuts from a model that cannot answer."""
        if thinking := self._still_thinking():
            return thinking
        code = _random_code()
        if not _contains_code((await self._chat().send(_recall_prompt(code, 0))).text, code):
            return _ProbeOutcome("warning", f"{detail} It fails on a short prompt too.", "Use a stronger model.")
        detail += " It recalls that of a short one."
        if counted_all:
            fix = f"Use a stronger model, unless the server counts before it cuts. {self._advice.context}"
            return _ProbeOutcome("warning", detail, fix)
        return _ProbeOutcome("failed", detail, self._advice.context)

    def _failure(self, error: ModelError, topic: str = "", fix: str = "") -> _ProbeOutcome:
        return _ProbeOutcome("failed", *self._advice.for_error(error, topic, fix))

    def _unless_thinking(self, outcome: _ProbeOutcome) -> _ProbeOutcome:
        return self._still_thinking() or outcome

    def _still_thinking(self) -> _ProbeOutcome | None:
        """A model that our own limit cut off before it began to answer has not failed."""
        last = self._model.replies[-1] if self._model.replies else Reply()
        spent = last.stop == "length" or last.usage.output_tokens >= self._token_cap
        if not spent or last.text.strip() or not (last.reasoning or last.usage.reasoning_tokens):
            return None
        detail = (
            f"The model was still thinking at the probe's limit of {self._token_cap:,} tokens, so this is untested."
        )
        return _ProbeOutcome("warning", detail, self._advice.thinking)

    def _chat(self, *tools: ChatTool) -> ModelChat:
        return ModelChat(self._model, "", tools, ())


class _ReplyRecordingModel:
    """A model that keeps its replies, since a completion shows only the last."""

    def __init__(self, model: Model) -> None:
        self.name = model.name
        self.secrets = model.secrets
        self.usage = Usage()
        self._model = model
        self.replies: list[Reply] = []

    @property
    def window(self) -> int | None:
        return self._model.window

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        reply = await self._model.reply(request, listener)
        self.replies.append(reply)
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
