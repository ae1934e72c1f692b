"""Runs each script in a subprocess that ends with the call, so that no script can stall or crash its caller."""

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
from tierline.foundation.system.extras import require_extra

CPU_SECONDS = 10
WALL_CLOCK_SECONDS = 120.0  # Generous, since a busy machine gives a script little of the processor.
MEMORY_BYTES = 128 << 20
STACK_BYTES = 1 << 20
MAX_PROCESSES = 4  # For each event loop.
# Resolved now, because the link in a virtual environment may lie where a tool can change it.
_COMMAND = (os.path.realpath(sys.executable), "-I", "-S", str(Path(__file__).with_name("engine.py")))
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "SYSTEMROOT")  # All of the environment that Python needs.
_process_slots = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()


def require_javascript_engine() -> None:
    require_extra("flowgram", "JavaScript", "_quickjs")


async def run_javascript(source: str, params: dict[str, Any]) -> Any:
    """What the script's `main({params})` returns or resolves to, as JSON. Raises `ToolError` if there is nothing."""
    library = getattr(importlib.util.find_spec("_quickjs"), "origin", "")
    limits = {"seconds": CPU_SECONDS, "memory": MEMORY_BYTES, "stack": STACK_BYTES, "max_length": MAX_TEXT}
    request = {"source": source, "params": json.dumps(params), "folder": str(Path(library).parent), **limits}
    async with _process_slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MAX_PROCESSES)):
        try:
            code, answer = await _run_engine_process(json.dumps(request).encode())
        except TimeoutError:
            message = f"The script had not ended after {WALL_CLOCK_SECONDS:.0f} seconds. Give it less to do."
            raise ToolError(message) from None
    if code < 0 and code == -signal.SIGXCPU:
        raise ToolError(f"The script met its limit of {CPU_SECONDS} seconds. Give it less to do.")
    if code:
        raise ToolError(f"The script crashed its engine (exit status {code}). Look for what it may exhaust.")
    if not answer.startswith("="):
        raise ToolError(f"The script failed: {answer[1:2000].rstrip('.')}.")
    try:
        return json.loads(answer[1:])
    except (ValueError, RecursionError):
        raise ToolError("The script's result is nested too deeply. Return something flatter.") from None


async def _run_engine_process(request: bytes) -> tuple[int, str]:
    pipe = asyncio.subprocess.PIPE
    env = {name: os.environ[name] for name in _LOADER_VARIABLES if name in os.environ}
    # Ctrl-C at a server's terminal must not reach it, or a run that is being drained would record a failure.
    process = await asyncio.create_subprocess_exec(
        *_COMMAND, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL, env=env, start_new_session=True
    )
    try:
        async with asyncio.timeout(WALL_CLOCK_SECONDS):
            output, _ = await process.communicate(request)
    except BaseException:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
        raise
    return process.returncode or 0, output.decode(errors="replace")
