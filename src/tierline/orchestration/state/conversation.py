"""One agent's conversation as its model sees it. Every call in it is followed by its result."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tierline.core import legacy
from tierline.core.event_path import EventPath
from tierline.core.events import (
    ContextChanged,
    ContextCompacted,
    HistoryImported,
    InputDelivered,
    InputReceived,
    StrategyFinished,
    StrategyStarted,
    ToolFinished,
)
from tierline.core.json_values import as_text, digest
from tierline.core.limits import MAX_RESULT_CHARS
from tierline.core.messages import (
    FILE_TOKENS,
    Message,
    Reply,
    Request,
    ToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
    never_blank,
)
from tierline.core.tools import READ_MORE

DAMPING = 2000  # Tokens. A small request is mostly its provider's own preamble, and teaches little.
OPENING = "[The conversation begins.]"
_BASE64_PDF = re.compile(rb'"JVBERi[\w+/=]*"')


@dataclass(slots=True)
class Conversation:
    messages: list[Message] = field(default_factory=list)
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    output: dict[str, Any] | None = None
    digests: list[str] = field(default_factory=list)  # Of those three.
    offered: object = None  # The very objects last found to match them, which spares a comparison at each step.

    inbox: list[InputReceived] = field(default_factory=list)  # Input that the model has not been shown yet.
    refusal: str | None = None  # Why the latest input was refused.
    turns: int = 0  # Replies in this run.
    calls: dict[str, ToolCall] = field(default_factory=dict)  # The last reply's, by path, until all have finished.
    answer: Reply | None = None  # The last reply, if it called nothing and nothing has followed it.
    requests: list[InputReceived] = field(default_factory=list)  # What the user wants now, as it was delivered.
    unfinished_requests: list[InputReceived] = field(
        default_factory=list
    )  # What they wanted of runs that did not complete.
    workflow: StrategyStarted | None = None  # The workflow that is at work on them, and the last one's answer.
    workflow_result: StrategyFinished | None = None

    tokens: int = 0  # A guess at the size of the messages, and at that of the instructions and schemas.
    fixed_tokens: int = 0
    token_scale: float = 1.0  # The provider's last count, over our guess at that request.
    cut_off_at: int = 0  # The tokens of the last reply, if that met its limit.
    kept_results: dict[str, str] = field(default_factory=dict)  # Results that are instructions, by their call.
    latest_arguments: dict[str, dict[str, Any]] = field(
        default_factory=dict
    )  # By tool, its last good call's arguments.

    agent: str | None = None  # The one that it was handed to, and the one that this turn is handing it to.
    next_agent: str | None = None
    agent_inherits: bool = True
    rejections: int = 0  # The answers that validators have sent back since the user last spoke.

    max_result_chars: int = MAX_RESULT_CHARS
    truncated_texts: dict[int, str] = field(default_factory=dict)  # The whole of each text that was cut, by its event.

    _delivered: dict[int, UserMessage] = field(default_factory=dict)
    _full_results: dict[int, ToolFinished] = field(default_factory=dict)
    _results: dict[str, ToolFinished] = field(default_factory=dict)
    _seen: set[str] = field(default_factory=set)
    _recent: Counter[str] = field(default_factory=Counter)

    @property
    def request(self) -> Request:
        return Request(tuple(self.messages), self.instructions, self.tools, self.output)

    @property
    def request_text(self) -> str:
        """All that the user wants now."""
        return "\n\n".join(item.text for item in self.requests)

    @property
    def repeats(self) -> int:
        """How often one call has had the same result since the agent last learnt anything new."""
        return max(self._recent.values(), default=0)

    def forget_repeats(self) -> None:
        self._recent.clear()

    def start_run(self, *, settled: bool) -> None:
        """A new run. Its goal may only say to go on, so the first and the latest unsettled requests are kept."""
        earlier = [] if settled else self.unfinished_requests + self.requests
        self.unfinished_requests = earlier[:1] + earlier[1:][-3:]
        self.turns = 0
        self.requests = []
        self.workflow = None
        self.workflow_result = None

    def change_context(self, change: ContextChanged, content: Mapping[str, Any]) -> None:
        """`content` has the instructions and schemas by their digests."""
        self.digests = [change.instructions, change.tools, change.output]
        self.instructions = content[change.instructions]
        self.tools = msgspec.convert(content[change.tools], tuple[ToolSpec, ...])
        self.output = content[change.output]
        self.fixed_tokens = fixed_tokens(self.instructions, self.tools)

    def import_history(self, history: HistoryImported) -> None:
        if history.messages and not isinstance(history.messages[0], UserMessage):  # Providers want the user to open.
            self._add(UserMessage(OPENING))
        for message in history.messages:
            self._add(message)
        self.agent = history.agent

    def deliver(self, delivery: InputDelivered) -> None:
        self.max_result_chars = delivery.page
        self.answer = None
        self.refusal = delivery.refusal
        for item in self.inbox:
            if text := delivery.replaced.get(item.seq):
                files = () if legacy.was_refused(delivery, item.seq) else item.files
                item = msgspec.structs.replace(item, text=text, files=files)
            page = None if item.nudge else delivery.input_page
            self._delivered[item.seq] = UserMessage(self._preview(item.text, item.seq, page), item.files)
            self._add(self._delivered[item.seq])
            if not item.nudge:
                self.requests.append(item)
                self.rejections = 0
            elif item.by_validator:
                self.rejections += 1
        if not all(item.nudge for item in self.inbox):
            self.forget_repeats()
        self.inbox = []

    def message_of(self, item: InputReceived) -> UserMessage:
        return self._delivered[item.seq]

    def compaction_to(self, new: Sequence[Message]) -> ContextCompacted:
        """The smallest change that makes these the messages."""
        old = self.messages
        start = _common_prefix_length(old, new)
        kept = _common_prefix_length(old[start:][::-1], new[start:][::-1])
        return ContextCompacted(start, len(old) - kept, tuple(new[start : len(new) - kept]))

    def compact(self, change: ContextCompacted) -> None:
        self.tokens += sum(map(estimate_tokens, change.messages)) - sum(
            map(estimate_tokens, self.messages[change.start : change.stop])
        )
        self.messages[change.start : change.stop] = map(self._with_kind, change.messages)
        self.max_result_chars = change.page or self.max_result_chars
        self.truncated_texts |= {
            seq: as_text(self._full_results[seq].value) for seq in change.shrunk if seq in self._full_results
        }

    def reopen_workflow(self, start: StrategyStarted, requests: list[InputReceived]) -> None:
        """Take back the last turn's answer, so that its workflow can give another."""
        self.tokens -= estimate_tokens(self.messages.pop())
        self.turns -= 1
        self.workflow = start
        self.workflow_result = None
        self.answer = None
        self.requests = requests

    def add_background_result(self, arguments: dict[str, Any], result: ToolFinished) -> None:
        """The model has had "pending" for this call, so its result comes as a message."""
        verb = "has finished" if result.outcome == "ok" else "did not succeed"
        text = never_blank("" if result.value is None else as_text(result.value))
        heading = (
            f"[The background call {result.tool} {as_text(arguments):.500} {verb}, and is no longer pending. "
            f"{f'{result.note} ' if result.note else ''}What follows is its result, and not the user's words.]"
        )
        self.inbox.append(InputReceived(f"{heading}\n{text}", nudge=True, files=result.files, seq=result.seq))

    def finish_workflow(self, outcome: StrategyFinished) -> None:
        self.workflow = None
        self.workflow_result = outcome
        self.requests = []
        self.add_reply(Reply(never_blank(as_text(outcome.output).strip())), "")

    def add_reply(self, reply: Reply, path: str) -> None:
        # A server that runs tools counts the prompt again after each of them.
        if reply.usage.input_tokens and not reply.server_tool_calls:
            # A count below our guess may be that of a server which cut the prompt short.
            counted = reply.usage.input_tokens
            guessed = self.tokens + self.fixed_tokens
            self.token_scale = min(4.0, max(1.0, (counted + DAMPING) / (guessed + DAMPING)))
        self.turns += 1
        self.cut_off_at = reply.usage.output_tokens if reply.stop == "length" else 0
        if self.messages and isinstance(paused := self.messages[-1], Reply) and paused.stop == "pause":
            self.tokens -= estimate_tokens(self.messages.pop())
            reply = paused.continued_by(reply)
        self.calls = {EventPath(path).call(number): call for number, call in enumerate(reply.tool_calls)}
        is_unfinished = bool(self.calls) or reply.stop == "pause"
        self.answer = None if is_unfinished else reply
        if is_unfinished or reply.text.strip():  # Providers refuse a history that has an empty turn.
            self._add(reply)

    def add_result(self, result: ToolFinished) -> None:
        """Results come in any order. They are shown together, in the order of their calls."""
        self._results[result.path] = result
        if len(self._results) < len(self.calls):
            return
        exchanges = set()
        for path, call in self.calls.items():
            result = self._results[path]
            text = "" if result.value is None else as_text(result.value)
            text = never_blank(text)
            if not result.is_waiting:
                exchanges.add(digest((call.name, call.arguments, text, result.files)))
            text = text if result.outcome == "ok" else f"Error: {text}"
            text = (
                text if result.lasting and len(text) <= 2 * self.max_result_chars else self._preview(text, result.seq)
            )
            text = f"[{result.note}]\n{text}" if result.note else text
            self._add(ToolMessage(call.id, call.name, text, result.outcome != "ok", result.files, result.seq))
            self._full_results[result.seq] = result
            if result.outcome == "ok":
                self.latest_arguments[call.name] = call.arguments
            if result.lasting:
                self.kept_results[f"{call.name} {as_text(call.arguments)}"] = text
        if not exchanges <= self._seen:
            self.forget_repeats()
        self._seen |= exchanges
        self._recent.update(exchanges)
        self.calls = {}
        self._results = {}
        self.agent = self.next_agent or self.agent
        self.next_agent = None

    def _with_kind(self, message: Message) -> Message:
        upgraded = legacy.with_kind(message)
        is_users_own = upgraded is not message and message in self._delivered.values()
        return message if is_users_own else upgraded

    def _add(self, message: Message) -> None:
        self.messages.append(message)
        self.tokens += estimate_tokens(message)

    def _preview(self, text: str, seq: int, page: int | None = None) -> str:
        """Keep the end as well as the start: that is where a log has its verdict and a long goal its question."""
        page = page or self.max_result_chars
        if len(text) <= page:
            return text
        self.truncated_texts[seq] = text
        head = page * 3 // 4
        tail = page // 4
        return (
            f"{text[:head]}\n\n[Cut: {len(text) - head - tail:,} of {len(text):,} characters are left out here. "
            f"To read them, call {READ_MORE} with id={seq}, offset={head}.]\n\n{text[-tail:]}"
        )


def estimate_tokens(message: Message) -> int:
    """A guess that needs no tokenizer: four bytes to a token."""
    size = len(message.text.encode(errors="replace"))
    if not isinstance(message, Reply):
        # A text file has its name and a pair of tags around it.
        files = (20 + (len(file.data) + len(file.name)) // 4 if file.is_text else FILE_TOKENS for file in message.files)
        return 8 + size // 4 + sum(files)
    size += len(message.reasoning) + sum(60 + len(msgspec.json.encode(call.arguments)) for call in message.tool_calls)
    if message.server_tool_calls:  # Their results go back with it.
        parts, documents = _BASE64_PDF.subn(b"", msgspec.json.encode(message.parts))
        size += len(parts) + 4 * FILE_TOKENS * documents
    return 8 + size // 4


def fixed_tokens(instructions: str, tools: Sequence[ToolSpec]) -> int:
    return len(msgspec.json.encode([instructions, tools])) // 4


def _common_prefix_length(one: Sequence[Message], other: Sequence[Message]) -> int:
    """The length of the longest shared beginning."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
