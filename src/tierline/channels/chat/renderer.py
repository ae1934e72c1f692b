"""Renders a session's events as the posts that a chat should show, however far the chat lags behind."""

from dataclasses import dataclass

from tierline.channels.chat import questions
from tierline.channels.chat.telegram.pages import MAX_UNITS, ChatPage, split_text
from tierline.channels.common.screen import escape_text
from tierline.core import events as e
from tierline.core.json_values import as_text

MAX_PAGES = 20  # Messages of one reply.


@dataclass
class ChatPost:
    """A reply, a question or a notice. Once it is `final` and shown, it is forgotten."""

    content: str | tuple[ChatPage, ...] = ""
    final: bool = False
    seq: int = 0  # The last event that changed it.

    def pages(self) -> tuple[ChatPage, ...]:
        if not isinstance(self.content, str):
            return self.content
        pieces, whole = split_text(escape_text(self.content[: 2 * MAX_PAGES * MAX_UNITS + 2]), MAX_PAGES)
        pieces += [] if whole else ["[The rest is too long for a chat. The session's journal has all of it.]"]
        return tuple(ChatPage(text) for piece in pieces if (text := piece.strip()))


class ChatRenderer:
    def __init__(self, number: int, seq: int) -> None:
        self._number = number
        self.seq = self.start = seq
        self.running = False
        self.posts: dict[str, ChatPost] = {}
        self._questions: dict[str, e.QuestionAsked] = {}
        self._reply = ChatPost()  # The main agent's latest.
        self._answering: str | None = None

    def follow(self, event: e.Event) -> None:
        self.seq = max(self.seq, event.seq)
        main = event.path.count("/") == 1
        match event:
            case e.RunStarted():
                self.running = True
            case e.ModelStarted() if main:
                self._say(event, "")
                self._answering = event.path
            case e.TextDelta() if event.path == self._answering and isinstance(self._reply.content, str):
                if len(self._reply.content) <= MAX_PAGES * MAX_UNITS:
                    self._reply.content += event.text
            case e.TextReset() if event.path == self._answering:
                self._reply.content = ""
            case e.ModelFinished() if main:
                is_draft = event.error or event.reply.stop == "pause"  # The answer will have a paused reply's text.
                self._say(event, "" if is_draft else event.reply.text)
            case e.StrategyFinished() if main:
                self._say(event, as_text(event.output))
            case e.QuestionAsked():
                self._questions[event.id] = event
                self.posts[event.id] = ChatPost(questions.question_card(event, self._number).pages, seq=event.seq)
            case e.QuestionAnswered() if event.id in self._questions:
                asked = self._questions.pop(event.id)
                pages = questions.closed_card_pages(questions.question_card(asked, self._number).pages, asked, event)
                self.posts[event.id] = ChatPost(pages, final=True, seq=event.seq)
            case e.RunFinished():
                self._end(event)

    def withdraw(self, why: str) -> None:
        for id in list(self._questions):
            self.follow(e.QuestionAnswered(id, approve=False, reason=why, withdrawn=True))

    def _say(self, event: e.Event, text: str) -> None:
        """Every attempt at a turn writes over the same post."""
        reply = self.posts.setdefault(event.path, ChatPost())
        self._reply.final = True
        reply.content = text
        reply.final = False
        reply.seq = event.seq
        self._reply = reply
        self._answering = None

    def _end(self, event: e.RunFinished) -> None:
        reply = self._reply
        self._reply = ChatPost()
        reply.final = True
        reply.seq = event.seq
        self.running = False
        if self._answering:
            reply.content = ""
            self._answering = None
        if not self._questions:
            self.start = event.seq
        match event.status:
            case "completed" if reply.content:  # A plugin may have had the last word.
                reply.content = as_text(event.output)
                notice = ""
            case "completed":
                notice = "Done." if event.output in (None, "") else as_text(event.output)
            case "waiting":
                notice = f"Waiting until {event.wake_at:%Y-%m-%d %H:%M} UTC." if event.wake_at else ""
            case "cancelled":
                notice = event.error or "Cancelled."
            case "failed" | "limit":
                notice = f"The run stopped. {event.error}"
        if notice:
            self.posts[f"{event.path}#{event.seq}"] = ChatPost(notice, final=True, seq=event.seq)
