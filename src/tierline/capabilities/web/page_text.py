"""Extracts the text of a web response, in a subprocess that ends with the call.

A stranger's page can keep a parser busy for hours, and a thread could not be stopped.
"""

import asyncio
import importlib.util
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from tierline.capabilities.web.download import WebResponse
from tierline.core.errors import ToolError

MAX_PROCESSES = 4  # For each event loop.
_SCRIPT = Path(__file__).with_name("convert.py")
_TEXT_MEDIA_TYPES = ("text/", "application/json", "application/xml", "application/yaml", "application/javascript")
_semaphores: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = weakref.WeakValueDictionary()


async def extract_text(response: WebResponse) -> str:
    if not response.body:
        return "(The page is empty.)"
    kind = _document_kind(response)
    # -P keeps this folder off the path, where its modules could hide the libraries' own.
    command = [sys.executable, "-P", str(_SCRIPT), kind, str(response.url), ascii(response.charset or "")[1:-1]]
    async with _semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MAX_PROCESSES)):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
        )
        try:
            output, _ = await process.communicate(response.body)
        except BaseException:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
            raise
    if process.returncode:
        raise ToolError(f"{response.url} cannot be read: it is damaged, locked or too complex. Try another source.")
    return output.decode() or "(The page has no text. It may hold only images, or need JavaScript.)"


def _document_kind(response: WebResponse) -> str:
    media_type = response.media_type
    if media_type in ("text/html", "application/xhtml+xml"):
        return "html"
    if media_type.startswith(_TEXT_MEDIA_TYPES) or media_type.endswith(("+json", "+xml")):
        return "text"
    if media_type != "application/pdf" and not response.body.startswith(b"%PDF-"):
        raise ToolError(
            f"{response.url} is {media_type}, and only HTML, text, JSON and PDF are read. Try another page."
        )
    if not importlib.util.find_spec("pypdf"):
        raise ToolError(f"{response.url} is a PDF. Try another page, or ask the user to install pypdf.")
    return "pdf"
