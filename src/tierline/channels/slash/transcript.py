"""/copy and /export: the conversation's text, for use elsewhere."""

import base64
import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from tierline.channels.common.format import format_count
from tierline.channels.common.markdown_text import code_fence
from tierline.channels.common.mentions import strip_attached_files
from tierline.channels.common.screen import format_call
from tierline.channels.slash.host import SlashCommandHost, show_text
from tierline.coding.session_names import SessionNames
from tierline.core.errors import UsageError
from tierline.core.json_values import as_text
from tierline.foundation.system.concurrency import run_in_thread
from tierline.foundation.system.paths import find_program
from tierline.foundation.text.escaping import escape_controls
from tierline.orchestration.views.items import MessageView, ToolCallView
from tierline.orchestration.views.session_view import SessionView

MAX_TERMINAL_COPY = 74_000  # Bytes. In base64 that is within the 100,000 that terminals commonly take.
MAX_EXPORTED_RESULT = 2000  # Characters of each call's result.
CLIPBOARD_SECONDS = 5.0

# Each with the variable without which it has no clipboard to write to.
_CLIPBOARD_PROGRAMS = (
    ("WAYLAND_DISPLAY", ["wl-copy"]),
    ("DISPLAY", ["xclip", "-selection", "clipboard"]),
    ("DISPLAY", ["xsel", "--clipboard", "--input"]),
    ("WSL_DISTRO_NAME", ["clip.exe"]),
    (None, ["pbcopy"]),
)


async def copy(host: SlashCommandHost, _: str) -> None:
    messages = SessionView().load(await host.coding.events()).messages
    if not (answers := [one.text for one in messages if one.is_root and one.author != "user" and one.text.strip()]):
        raise UsageError("There is no answer to copy yet.")
    text = escape_controls(answers[-1].strip())  # It may be pasted into a terminal.
    size = format_count(len(text), "character")
    if await run_in_thread(partial(_copy_with_program, text, host.coding.root or Path.cwd())):
        show_text(host, f"Copied the last answer ({size}).")
    elif len(data := text.encode()) > MAX_TERMINAL_COPY:
        raise UsageError("The answer is too long for the terminal's clipboard. /export saves it in a file.")
    elif host.write_to_terminal(f"\x1b]52;c;{base64.b64encode(data).decode()}\x07"):
        show_text(host, f"Asked the terminal to copy the last answer ({size}). If it does not, use /export.")
    else:
        raise UsageError("No clipboard can be reached from here. /export saves the conversation in a file.")


def _copy_with_program(text: str, root: Path) -> bool:
    for variable, (name, *options) in _CLIPBOARD_PROGRAMS:
        is_users_clipboard = os.environ.get(variable) if variable else not os.environ.get("SSH_CONNECTION")
        if is_users_clipboard and (program := find_program(name, root)):
            with suppress(OSError, subprocess.SubprocessError):
                # Some stay behind to serve the text, and would hold a pipe open.
                subprocess.run(
                    [program, *options],
                    input=text.encode("utf-16-le" if name == "clip.exe" else "utf-8"),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    timeout=CLIPBOARD_SECONDS,
                    start_new_session=True,
                    check=True,
                )
                return True
    return False


async def export(host: SlashCommandHost, name: str) -> None:
    coding = host.coding
    if not (view := SessionView().load(await coding.events())).messages:
        raise UsageError("There is nothing to export yet.")
    session = coding.session.id
    title = SessionNames(host.store).name(session) or f"Session {session}"
    text = escape_controls("\n\n".join([f"# {title}", *_markdown_blocks(view)]))
    file = (coding.root or Path.cwd()) / os.path.expanduser(name.strip("'\""))  # noqa: ASYNC240
    try:
        if file.is_dir():
            file /= f"tierline-{session.replace(os.sep, '-')}-{view.seq}.md"
        with file.open("x", encoding="utf-8") as opened:
            opened.write(f"{text}\n")
    except FileExistsError:
        raise UsageError(f"{file} exists already. Give another name, as in /export notes.md.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{file} cannot be written: {getattr(error, 'strerror', error)}.") from None
    show_text(host, f"Saved the conversation in {file}.")


def _markdown_blocks(view: SessionView) -> Iterator[str]:
    items: list[MessageView | ToolCallView] = [*(one for one in view.messages if one.is_root and one.text.strip())]
    items += [call for call in view.calls if not call.parent]
    heading = ""
    for item in sorted(items, key=lambda one: one.seq):
        is_users = isinstance(item, MessageView) and item.author == "user"
        if heading != (heading := "## You" if is_users else "## Tierline"):
            yield heading
        if isinstance(item, MessageView):
            yield strip_attached_files(item.text) if is_users else item.text.strip()
        else:
            result = "" if item.value is None else as_text(item.value)
            cut = "\n…" if len(result) > MAX_EXPORTED_RESULT else ""
            call = format_call(item.tool, item.arguments, 200)
            yield code_fence(f"{call}: {item.status}\n{result[:MAX_EXPORTED_RESULT]}{cut}")
