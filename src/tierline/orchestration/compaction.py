"""Keeps a conversation within its model's window. It changes only the model's view: the journal keeps everything.

Old results shrink first, and then old rounds give way to a summary. A cut never parts a call from its result, and each
change makes the conversation smaller, so this cannot loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tierline.capabilities.meta import WRITE_TODOS
from tierline.core.context import AgentSpec
from tierline.core.errors import ToolError
from tierline.core.events import Compaction
from tierline.core.messages import Message, Request, ToolMessage, UserMessage
from tierline.core.values import digest
from tierline.orchestration import summaries
from tierline.orchestration.run import AgentStoppedError
from tierline.orchestration.thread import READ_MORE, Thread, fixed_tokens, tokens

if TYPE_CHECKING:
    from tierline.orchestration.scope import Scope

# Parts of the room, which is the window without what must stay. The rest is for the reply, and for errors of the guess.
FULL = 0.8  # Past this, room is made.
SHRUNK = 0.6  # Shrinking old results is enough if it comes down to this.
TAIL = 0.3  # The latest rounds, which are left as they are.
SUMMARY = 0.15
STUB = 200  # Characters that a shrunk result keeps.
MIN_TURNS = 4  # From one summary by the model to the next. In less room than that, the list has to do.
MAX_OVERFLOWS = 8  # In a row.


class Compactor:
    def __init__(self, scope: Scope, thread: Thread) -> None:
        self._scope, self._thread = scope, thread
        self._learnt: float | None = None  # The window in our own tokens, once the model has refused in two turns.
        self._overflows = (-1, 0)  # The turn of the last one, and their number in it.
        self._summarised = -MIN_TURNS

    async def make_room(self, request: Request) -> bool:
        """Compact ahead of the window. Returns whether anything changed."""
        if self._slide():
            return True
        window = self._window()
        if window is None or (self._thread.digests and self._thread.tokens + self._thread.fixed_tokens < window / 2):
            return False
        head = self._head(len(self._thread.messages))
        room = window - _size(head) - _fixed(request)
        # With next to no room by our guess, a summary at every step would buy nothing. The model has the last word.
        return room > window / 20 and self._thread.tokens - _size(head) > FULL * room and await self._compact(room)

    async def overflowed(self, request: Request, error: str) -> None:
        """The model refused the request as too long. Make the next one smaller, or stop."""
        thread, (turn, count) = self._thread, self._overflows
        self._overflows = (thread.turns, count + 1 if turn == thread.turns else 1)
        window = 0.9 * (thread.tokens + _fixed(request))
        if self._learnt or turn not in (-1, thread.turns):  # The first may have been the server's mistake.
            self._learnt = window
        room = window - _size(self._head(len(thread.messages))) - _fixed(request)
        if self._overflows[1] > MAX_OVERFLOWS or not await self._compact(max(0.0, room)):
            raise AgentStoppedError(
                f"{error} Nothing more can be left out: the instructions, tools, request, plan and skills take about "
                f"{thread.tokens + _fixed(request):,} tokens. Use fewer of them.",
                cause="overflow",
            )

    async def summarise_all(self) -> None:
        """At a person's wish. Only the last answer stays as it is."""
        thread = self._thread
        stop = len(thread.messages) - (thread.answer in thread.messages[-1:])
        await self._summarise(stop, min(self._window() or thread.tokens, 2 * thread.tokens))

    def _window(self) -> float | None:
        stated = self._scope.spec.model.window
        return min(filter(None, [stated and stated / self._thread.scale, self._learnt]), default=None)

    def _slide(self) -> bool:
        messages, last = self._thread.messages, self._scope.spec.keep_last
        if last is None or (stop := len(messages) - last) <= 0:
            return False
        while stop and isinstance(messages[stop], ToolMessage):
            stop -= 1
        return self._drop(stop)

    def _drop(self, stop: int) -> bool:
        new = [*self._head(stop), *self._thread.messages[stop:]]
        opens = new and isinstance(new[0], UserMessage)  # Providers want the user to speak first.
        return self._replace(new if opens else [UserMessage(summaries.LEFT_OUT), *new], "window")

    async def _compact(self, room: float) -> bool:
        messages = self._thread.messages
        last = max(at for at, message in enumerate(messages) if not isinstance(message, ToolMessage))
        stop = min(last, _tail(messages, TAIL * room))
        most = _size(self._head(len(messages))) + SHRUNK * room
        shrunk = [*(self._stub(message, STUB) for message in messages[:stop]), *messages[stop:]]
        page = None
        if _size(messages[last:]) > SHRUNK * room:  # The last round alone is too much. Its results share what there is.
            page = min(self._thread.page, max(2 * STUB, int(4 * TAIL * room)))
            each = page // max(1, len(messages) - last - 1)
            shrunk[last:] = [self._stub(message, max(STUB, each)) for message in messages[last:]]
        if _size(shrunk) <= most and self._replace(shrunk, "shrink", page):
            return True
        if self._replace([*messages[:stop], *shrunk[stop:]], "shrink", page):
            return True
        return await self._summarise(stop if _size(messages[stop:]) <= SHRUNK * room else len(messages), room)

    async def _summarise(self, stop: int, room: float) -> bool:
        messages, head = self._thread.messages, self._head(stop)
        old = [message for message in messages[:stop] if message not in head and not summaries.is_kept(message)]
        length = min(summaries.MAX_LENGTH, max(400, int(4 * SUMMARY * room)))
        if _size(old) <= length / 4 + 50:  # A summary could be as long.
            return False
        if self._scope.spec.keep_last:
            return self._drop(stop)
        written = None
        if self._thread.turns >= self._summarised + MIN_TURNS:
            self._summarised, written = self._thread.turns, await self._ask_model(old, head, length, int(4 * room))
        summary = summaries.message(written or summaries.transcript(old, length), length)
        # A request that came last would read as if nothing had been done about it.
        new = [summary, *head, *messages[stop:]] if messages[stop:] else [*head, summary]
        return self._replace(new, "summary" if written else "list")

    async def _ask_model(self, old: list[Message], head: list[Message], length: int, most: int) -> str | None:
        """The model's summary, if it gives one that has the parts asked for."""
        scope, prompt = self._scope, summaries.prompt(old, head, length, most * 3 // 4)
        writer = AgentSpec(scope.agent, scope.spec.model, page=None)
        place = scope.at(f"{scope.path}/summary{self._thread.turns}-{digest(prompt)[:6]}")
        with suppress(ToolError):
            written = str(await place.compose(lambda ctx: ctx.delegate("model", writer, prompt)))
            return written if summaries.is_sound(written) else None
        return None

    def _head(self, stop: int) -> list[Message]:
        """What must survive word for word, if the messages before `stop` go."""
        thread, scope = self._thread, self._scope
        unknown = [
            call for call in scope.run.state.unknown if "/" not in scope.path or call.path.startswith(scope.path)
        ]
        tail = thread.messages[stop:]
        plan = thread.latest.get(WRITE_TODOS)
        shown = {message.text for message in tail}
        kept = summaries.kept(plan, {call: text for call, text in thread.lasting.items() if text not in shown}, unknown)
        requests = map(thread.message_of, thread.unsettled + thread.requests)
        return [*kept, *(message for message in requests if message not in tail)]

    def _stub(self, message: Message, length: int) -> Message:
        if not (isinstance(message, ToolMessage) and message.seq) or message.text in self._thread.lasting.values():
            return message
        if len(message.text) <= length + 200 and not (message.files and length == STUB):
            return message
        files = " Its files are left out." if message.files else ""
        rest = f" To read on, call {READ_MORE} with id={message.seq}, offset={length}." * (len(message.text) > length)
        note = f"[Shortened to save room.{files}{rest}]"
        return replace(message, text=f"{message.text[:length]}\n{note}", files=())

    def _replace(self, new: list[Message], how: Compaction, page: int | None = None) -> bool:
        thread = self._thread
        if _size(new) >= thread.tokens:
            return False
        change = thread.change_to(new)
        pairs = zip(thread.messages, new, strict=True) if how == "shrink" else ()
        shrunk = tuple(now.seq for was, now in pairs if now is not was and isinstance(now, ToolMessage))
        self._scope.run.journal.record(replace(change, how=how, shrunk=shrunk, page=page), self._scope.path)
        return True


def _tail(messages: Sequence[Message], most: float) -> int:
    """Where the longest run of whole rounds begins that ends the conversation and takes `most` tokens at most."""
    start, size = len(messages), 0
    for at in reversed(range(len(messages))):
        if (size := size + tokens(messages[at])) > most:
            break
        start = start if isinstance(messages[at], ToolMessage) else at
    return start


def _size(messages: Sequence[Message]) -> int:
    return sum(map(tokens, messages))


def _fixed(request: Request) -> int:
    return fixed_tokens(request.instructions, request.tools)
