"""Each script has a process of its own, which ends with the call. So none can stall or crash the one that asked."""

import asyncio
import importlib.util
import json
import os
import signal
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from tierline.core.errors import ToolError
from tierline.core.limits import MAX_TEXT
from tierline.foundation.extras import require_extra

SECONDS = 10  # Of the processor.
PATIENCE = 120.0  # Seconds by the clock, which a busy machine stretches.
MEMORY = 128 << 20
STACK = 1 << 20
MAX_PROCESSES = 4  # For each event loop.
# Resolved now, because the link in a virtual environment may lie where a tool can change it.
_COMMAND = (os.path.realpath(sys.executable), "-I", "-S", str(Path(__file__).with_name("engine.py")))
_LOADER = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "SYSTEMROOT")  # All that Python may need of the environment.
_places: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = weakref.WeakValueDictionary()


def require_engine() -> None:
    require_extra("flowgram", "JavaScript", "_quickjs")


async def run_main(source: str, params: dict[str, Any]) -> Any:
    """What the script's `main({params})` returns or resolves to, as JSON. Raises `ToolError` if there is nothing."""
    library = getattr(importlib.util.find_spec("_quickjs"), "origin", "")
    limits = {"seconds": SECONDS, "memory": MEMORY, "stack": STACK, "room": MAX_TEXT}
    request = {"source": source, "params": json.dumps(params), "folder": str(Path(library).parent), **limits}
    async with _places.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MAX_PROCESSES)):
        try:
            code, answer = await _exchange(json.dumps(request).encode())
        except TimeoutError:
            raise ToolError(f"The script had not ended after {PATIENCE:.0f} seconds. Give it less to do.") from None
    if code < 0 and code == -signal.SIGXCPU:
        raise ToolError(f"The script met its limit of {SECONDS} seconds. Give it less to do.")
    if code:
        raise ToolError(f"The script crashed its engine (exit status {code}). Look for what it may exhaust.")
    if not answer.startswith("="):
        raise ToolError(f"The script failed: {answer[1:2000].rstrip('.')}.")
    try:
        return json.loads(answer[1:])
    except (ValueError, RecursionError):
        raise ToolError("The script's result is nested too deeply. Return something flatter.") from None


async def _exchange(request: bytes) -> tuple[int, str]:
    pipe, env = asyncio.subprocess.PIPE, {name: os.environ[name] for name in _LOADER if name in os.environ}
    process = await asyncio.create_subprocess_exec(
        *_COMMAND, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL, env=env, start_new_session=True
    )  # Ctrl-C at a server's terminal must not reach it, or a run that is being drained would record a failure.
    try:
        async with asyncio.timeout(PATIENCE):
            output, _ = await process.communicate(request)
    except BaseException:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
        raise
    return process.returncode or 0, output.decode(errors="replace")
