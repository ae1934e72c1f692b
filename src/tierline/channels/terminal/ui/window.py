"""The live window at the bottom of the terminal: current activity, a dialog, the prompt and the status line.

All else is printed above it once, into the scrollback. The terminal stays raw, so no key is echoed or lost.
"""

import asyncio
import os
import re
import time
from functools import partial
from itertools import count
from pathlib import Path
from typing import Protocol

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import Completer, ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples
from prompt_toolkit.layout import AnyContainer, ConditionalContainer, Dimension, HSplit, Layout, VerticalAlign
from prompt_toolkit.layout import Window as Pane
from prompt_toolkit.layout.controls import BufferControl, FormattedTextControl
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.layout.processors import AfterInput, ConditionalProcessor
from prompt_toolkit.output import ColorDepth, create_output
from prompt_toolkit.renderer import CPR_Support
from prompt_toolkit.styles import Style
from prompt_toolkit.widgets import SearchToolbar

from tierline.channels.common import layout
from tierline.channels.common.format import format_count
from tierline.channels.common.image_paths import dropped_images
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.mentions import format_mention
from tierline.channels.common.screen import StyledPart
from tierline.channels.terminal.input.clipboard import save_clipboard_image
from tierline.channels.terminal.input.history import PromptHistory
from tierline.channels.terminal.input.keyboard import create_keyboard
from tierline.channels.terminal.output.renderer import TerminalRenderer
from tierline.channels.terminal.output.scrollback import ScrollbackBuffer
from tierline.channels.terminal.ui.dialog import TYPING_PAUSE_SECONDS, TerminalDialog
from tierline.channels.terminal.ui.notification import notification_codes
from tierline.core.errors import UsageError
from tierline.foundation.system.concurrency import run_in_thread

INPUT_ROWS = 8
CLIPBOARD_SECONDS = 10.0
QUIET_SECONDS = 2.0  # Without a key press, before the bell rings.
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_PASTE_LABEL = re.compile(r"\[paste \d+: [\d,]+ lines?\]|\[image \d+\]")
_STYLE = {
    "prompt": "bold ansicyan",
    "shell": "ansimagenta",
    "placeholder": "dim",
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion.current": "noreverse bold bg:default ansicyan",
    "completion-menu.meta.completion": "bg:default fg:default dim",
    "completion-menu.meta.completion.current": "bg:default ansicyan nodim",
    "scrollbar.background": "bg:default",
    "scrollbar.button": "bg:default",
}


class WindowContent(Protocol):
    """What the application shows in the window. It is read at each frame."""

    @property
    def activity(self) -> list[StyledPart]: ...
    @property
    def pending(self) -> list[str]: ...
    @property
    def placeholder(self) -> str: ...
    @property
    def status_line(self) -> list[StyledPart]: ...


class TerminalWindow:
    def __init__(self, content: WindowContent, completer: Completer) -> None:
        self._content = content
        self._output = create_output()
        self._colour = self._output.get_default_color_depth() != ColorDepth.DEPTH_1_BIT
        self.scrollback = ScrollbackBuffer(lambda: self.width)
        self.renderer = TerminalRenderer(self.scrollback)
        self.dialog: TerminalDialog | None = None
        self.has_bell = True
        self.is_reading_clipboard = False
        self.flash = ""  # Shown in place of the status line until the next key.
        self.last_flash = ""  # What that was when the latest key was pressed.
        self._last_key_at = time.monotonic()
        self._pastes: dict[str, str] = {}
        self._image_numbers = count(1)
        self._ringing: asyncio.TimerHandle | None = None
        self._arming: asyncio.TimerHandle | None = None
        self.buffer = Buffer(
            completer=ThreadedCompleter(completer),
            complete_while_typing=True,
            history=PromptHistory(Path.cwd()),
            on_text_changed=self._on_text_changed,
            tempfile_suffix=".md",
        )
        self.app: Application[None] = Application(
            self._layout(),
            Style.from_dict(_STYLE),
            color_depth=ColorDepth.DEPTH_4_BIT if self._colour else ColorDepth.DEPTH_1_BIT,
            erase_when_done=True,
            min_redraw_interval=0.03,
            before_render=self._before_frame,
            after_render=self._after_frame,
            input=create_keyboard(self._output),
            output=self._output,
        )
        self.app.ttimeoutlen = self.app.timeoutlen = 0.05  # Esc also begins Alt-Enter, and must not feel slow.
        self.app.renderer.cpr_support = CPR_Support.NOT_SUPPORTED  # Nothing here needs to know the cursor's row.
        self.app.key_processor.before_key_press += self._on_key_press

    @property
    def width(self) -> int:
        return max(20, self._output.get_size().columns) - 1  # A full line would wrap on some terminals.

    async def ask(self, dialog: TerminalDialog, prefill: str = "") -> int | str | None:
        draft = self.buffer.document
        if not dialog.is_unprompted:
            self.buffer.document = Document(prefill)
        else:
            self.notify(dialog.title)
        self.dialog = dialog
        dialog.has_stale_text = dialog.is_unprompted and bool(draft.text)
        self.app.invalidate()
        try:
            return await dialog.answer
        finally:
            if self.dialog is dialog:
                self.dialog = None
            self._stop_arming()
            if not dialog.is_unprompted:
                self.restore(draft.text)
            self.app.invalidate()

    def notify(self, text: str = "The run has ended") -> None:
        """Ring the bell, and show `text` on the desktop if the terminal can. Whoever is typing gets neither."""
        if self.has_bell and not self._ringing:
            delay = self._last_key_at + QUIET_SECONDS - time.monotonic()
            self._ringing = asyncio.get_running_loop().call_later(delay, self._ring, text)

    def _ring(self, text: str) -> None:
        self._ringing = None
        self._output.write_raw(notification_codes(text, os.environ))
        self._output.flush()

    def restore(self, text: str) -> None:
        """Put text back into the prompt, before whatever has been typed since."""
        if text:
            self.buffer.document = Document("\n".join(filter(None, [text, self.buffer.text])))

    def paste(self, text: str) -> None:
        """A long paste, or the path of an image, stands in the prompt as a label, which keeps the message readable."""
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        images = dropped_images(text) if self._is_message else []
        if images and not any('"' in str(image) for image in images):  # A mention cannot hold that.
            for image in images:
                self._insert_image(image)
            return
        lines = text.rstrip("\n").count("\n") + 1
        if lines > INPUT_ROWS or len(text) > 1000:
            label = f"[paste {len(self._pastes) + 1}: {format_count(lines, 'line')}]"
            self._pastes[label] = text
            text = label
        self.buffer.insert_text(text)

    async def paste_image(self) -> None:
        """From the clipboard."""
        if not self._is_message:
            self.flash = "Only a message can have an image"
            return
        self.is_reading_clipboard = True
        try:
            async with asyncio.timeout(CLIPBOARD_SECONDS):
                self._insert_image(await run_in_thread(partial(save_clipboard_image, next(self._image_numbers))))
        except TimeoutError:
            self.flash = "The clipboard did not answer"
        except UsageError as error:
            self.flash = str(error)
        self.is_reading_clipboard = False
        self.app.invalidate()

    def _insert_image(self, file: Path) -> None:
        label = f"[image {sum(one.startswith('[image') for one in self._pastes) + 1}]"
        self._pastes[label] = format_mention(str(file))
        before = self.buffer.document.text_before_cursor
        self.buffer.insert_text(f"{' ' if before[-1:].strip() else ''}{label} ")

    @property
    def _is_message(self) -> bool:
        """Whether the prompt's text is for the model, and is neither an answer nor a shell command."""
        return not ((self.dialog and self.dialog.accepts_text) or self._is_shell_command())

    @property
    def typed(self) -> str:
        return _PASTE_LABEL.sub(lambda found: self._pastes.get(found[0], found[0]), self.buffer.text)

    def clear_to_history(self) -> None:
        if (typed := self.typed).strip() and self.buffer.history.get_strings()[-1:] != [typed]:
            self.buffer.history.append_string(typed)
        self.buffer.reset()
        self._on_text_changed(self.buffer)

    def flush(self) -> None:
        """Print what is final, in the place of the window. The next frame draws that again below."""
        if lines := self.renderer.take_final_lines():
            self.app.renderer.erase()
            self._output.write_raw(layout.to_ansi(lines, colour=self._colour))
            self._output.flush()

    def _on_text_changed(self, buffer: Buffer) -> None:
        if self.dialog:
            self.dialog.has_stale_text = bool(buffer.text) and not self.dialog.is_listening

    def _on_key_press(self, _: object) -> None:
        self._last_key_at = time.monotonic()
        self.last_flash = self.flash
        self.flash = ""
        self._stop_arming()
        if self._ringing:
            self._ringing.cancel()
        self._ringing = None

    def _stop_arming(self) -> None:
        if self._arming:
            self._arming.cancel()
        self._arming = None

    def _arm(self, dialog: TerminalDialog) -> None:
        dialog.is_armed = True
        self._arming = None
        self.app.invalidate()

    def _before_frame(self, _: object) -> None:
        self._output.write_raw("\x1b[?2026h")  # Asks the terminal to show the frame only when it is whole.
        self.flush()

    def _after_frame(self, _: object) -> None:
        self._output.write_raw("\x1b[?2026l")
        self._output.flush()
        if self.dialog and not (self.dialog.is_armed or self._arming):  # The pause counts from when it can be seen.
            self._arming = asyncio.get_running_loop().call_later(TYPING_PAUSE_SECONDS, self._arm, self.dialog)

    def _layout(self) -> Layout:
        search = SearchToolbar(backward_search_prompt="  Search history: ", forward_search_prompt="  Search history: ")
        empty = Condition(lambda: not self.buffer.text)
        placeholder = ConditionalProcessor(AfterInput(self._placeholder, "class:placeholder"), empty & ~is_searching)
        prompt = Pane(
            BufferControl(self.buffer, [placeholder], search_buffer_control=search.control, preview_search=True),
            height=Dimension(min=1, max=INPUT_ROWS),
            dont_extend_height=True,
            wrap_lines=True,
            get_line_prefix=self._prefix,
            style=lambda: "class:shell" if self._is_shell_command() else "",
        )
        rule = FormattedTextControl(lambda: self._ansi([layout.row(self.width, ("─" * self.width, "dim"))]))
        panes: list[AnyContainer] = [
            Pane(FormattedTextControl(self._draw_above_prompt), dont_extend_height=True),
            prompt,
            search,
            Pane(rule, height=1),
            CompletionsMenu(max_height=8),
            ConditionalContainer(Pane(FormattedTextControl(self._draw_status_line), height=1), ~has_completions),
        ]
        return Layout(HSplit(panes, align=VerticalAlign.TOP), prompt)

    def _prefix(self, line: int, wraps: int) -> StyleAndTextTuples:
        return [("class:shell" if self._is_shell_command() else "class:prompt", "  " if line or wraps else "> ")]

    def _is_shell_command(self) -> bool:
        is_answer = self.dialog and self.dialog.accepts_text and not self.dialog.is_unprompted
        return self.buffer.text.lstrip().startswith("!") and not is_answer

    def _placeholder(self) -> str:
        return (self.dialog.hint if self.dialog else self._content.placeholder)[: self.width - 2]

    def _draw_above_prompt(self) -> ANSI:
        room = self._output.get_size().rows - min(INPUT_ROWS, self.buffer.document.line_count) - 4
        pending = self._draw_pending()
        if self.dialog:
            lines = [*pending, *self.dialog.draw(self.buffer.text, self.width, room - max(1, len(pending)))]
        elif activity := self._content.activity:
            spinner = _SPINNER[int(time.monotonic() * 10) % len(_SPINNER)]
            working = layout.row(self.width, (f"{spinner} ", "cyan"), *activity)
            lines = [*self.renderer.draw_live(spinner), [], working, *pending]
        else:
            lines = [*self.renderer.draw_live("○"), *pending]
        return self._ansi([*lines[-max(1, room) :], []])

    def _draw_pending(self) -> list[StyledLine]:
        if not (messages := self._content.pending):
            return []
        width = self.width
        lines: list[StyledLine] = [[]]
        if len(messages) > 3:
            lines.append(layout.row(width, (f"↳ {len(messages) - 3} more", "dim")))
        return lines + [layout.row(width, ("↳ ", "cyan"), (text[: width * 2], "dim")) for text in messages[-3:]]

    def _draw_status_line(self) -> ANSI:
        note = self.flash or (self.dialog.hint if self.dialog and self.buffer.text else "")
        if self.is_reading_clipboard:
            note = "Reading the clipboard…"
        parts = [(note, "yellow")] if note else self._content.status_line
        if self._is_shell_command() and not self.flash:
            parts = [("Shell command", "bold magenta"), (" · Enter runs it", "dim")]
        return self._ansi([layout.row(self.width, "  ", *parts)])

    def _ansi(self, lines: list[StyledLine]) -> ANSI:
        return ANSI(layout.to_ansi(lines, colour=self._colour).removesuffix("\n"))
