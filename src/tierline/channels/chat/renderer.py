"""Renders a session as the posts that a chat should show, however far the chat lags behind."""

from dataclasses import dataclass

from tierline.channels.chat.api import ChatLimits, ChatPage
from tierline.channels.chat.pages import split_text
from tierline.channels.chat.questions import question_card
from tierline.channels.common.format import format_signals
from tierline.core import events as e
from tierline.core.json_values import as_text
from tierline.core.results import Question
from tierline.foundation.text.escaping import escape_controls
from tierline.orchestration.views.items import MessageChanged, NoticeAdded, QuestionChanged, RunChanged
from tierline.orchestration.views.session_view import SessionView

MAX_PAGES = 20  # Messages of one reply.


@dataclass
class ChatPost:
    """A reply, a question or a notice. Once it is final and shown, it is forgotten."""

    content: str | tuple[ChatPage, ...] = ""
    is_final: bool = False
    seq: int = 0  # The last event that changed it.

    def pages(self, limits: ChatLimits) -> tuple[ChatPage, ...]:
        if not isinstance(self.content, str):
            return self.content
        text = escape_controls(self.content[: 2 * MAX_PAGES * limits.message_length + 2])
        pieces, is_whole = split_text(text, limits, MAX_PAGES)
        if not is_whole:
            pieces.append("[The rest is too long for a chat. The session's journal has all of it.]")
        return tuple(ChatPage(text) for piece in pieces if (text := piece.strip()))


class ChatRenderer:
    """It is given the events after `start`. `tag` stands for the session in buttons."""

    def __init__(self, limits: ChatLimits, tag: int, start: int = 0) -> None:
        self._limits = limits
        self._tag = tag
        self._view = SessionView(keep_finished=False)
        self._view.seq = start
        self._reply = ChatPost()  # The root agent's latest.
        self.start = start  # Nothing that may still change began before this event.
        self._has_undone = False  # Whether this attempt has told of an undo.
        self._announced_signals: tuple[str, ...] = ()
        self.is_running = False
        self.posts: dict[str, ChatPost] = {}  # Bookmarks store their keys.

    @property
    def seq(self) -> int:
        return self._view.seq

    def is_in_background(self, question: Question) -> bool:
        return self._view.is_in_background(question.path)

    @property
    def has_replied(self) -> bool:
        return self._view.has_replied

    def apply(self, event: e.Event) -> None:
        for change in self._view.apply(event):
            match change:
                case MessageChanged(message=message) if message.is_root and message.author != "user":
                    self._update_reply(change)
                case QuestionChanged(what, view):
                    pages = question_card(view, self._limits, self._tag).pages
                    self.posts[view.question.id] = ChatPost(pages, is_final=what == "closed", seq=event.seq)
                case NoticeAdded("retry" | "undo" as kind, text):
                    self._has_undone = self._has_undone or kind == "undo"
                    self.posts[f"{kind}#{event.seq}"] = ChatPost(text, is_final=True, seq=event.seq)
                case RunChanged(e.RunStarted()):
                    self._has_undone = False
                    self.is_running = True
                case RunChanged(e.RunFinished() as ending):
                    self._end_run(ending)

    def withdraw_questions(self, reason: str) -> None:
        for id in list(self._view.questions):
            self.apply(e.QuestionAnswered(id, approve=False, reason=reason, withdrawn=True))

    def _update_reply(self, change: MessageChanged) -> None:
        message = change.message
        if message.author == "plugin":  # Its last word takes the place of the reply.
            if change.what == "completed" and self._reply.content:
                self._reply.content = message.text
            return
        match change.what:
            case "started":  # Every attempt at a turn writes over the same post.
                self._reply.is_final = True
                self._reply = self.posts[message.path] = ChatPost(seq=self.seq)
            case "text" if isinstance(text := self._reply.content, str):
                if len(text) <= MAX_PAGES * self._limits.message_length:
                    self._reply.content = text + change.delta
            case "retracted":
                self._reply.content = ""
            case "completed":
                is_paused = message.reply and message.reply.stop == "pause"  # The next reply will have its text.
                self._reply.content = "" if is_paused else self._view.answer
                self._reply.seq = self.seq

    def _end_run(self, ending: e.RunFinished) -> None:
        reply = self._reply
        reply.is_final = True
        reply.seq = ending.seq
        self._reply = ChatPost()
        self.is_running = False
        if not self._view.has_open_work(ending.at):
            self.start = ending.seq
        signals = self._view.waiting_for
        if ending.status == "waiting" and signals and signals == self._announced_signals:
            return
        self._announced_signals = signals if ending.status == "waiting" else ()
        has_reply = bool(reply.content) or (self._has_undone and ending.output is None)
        if notice := _ending_notice(ending, signals, has_reply=has_reply):
            self.posts[f"{ending.path}#{ending.seq}"] = ChatPost(notice, is_final=True, seq=ending.seq)


def _ending_notice(ending: e.RunFinished, signals: tuple[str, ...], *, has_reply: bool) -> str | None:
    match ending.status:
        case "completed" if not has_reply:
            return "Done." if ending.output in (None, "") else as_text(ending.output)
        case "waiting" if signals:
            until = f", or until {ending.wake_at:%Y-%m-%d %H:%M} UTC" if ending.wake_at else ""
            return f"Waiting for {format_signals(signals)}{until}."
        case "waiting" if ending.wake_at:
            return f"Waiting until {ending.wake_at:%Y-%m-%d %H:%M} UTC."
        case "cancelled":
            return ending.error or "Cancelled."
        case "failed" | "limit":
            return f"The run stopped. {ending.error}"
        case _:
            return None
