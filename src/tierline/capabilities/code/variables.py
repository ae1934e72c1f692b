"""Carries variables from one script to the next.

The journal has every script and every result, so a new process gets the variables by running the scripts again. No
Monty dump is ever stored, or loaded from anywhere but this process's memory, where the latest are cached.
"""

import threading

import msgspec

from tierline.capabilities.code.script import ScriptInputs, ScriptRef, ScriptRunner
from tierline.core.context import InternalContext
from tierline.core.errors import ToolError
from tierline.core.events import ValueRecorded

START_KEY = "start"
MAX_CACHED = 128 << 20  # Bytes.
MAX_DUMPS = 1000

_dumps: dict[float, bytes] = {}  # By the id of the script that left them, the oldest first.
_lock = threading.Lock()


def recorded_inputs(ctx: InternalContext, link: ScriptRef) -> ScriptInputs:
    record = ctx.step_result(f"{link.path}/{START_KEY}")
    assert isinstance(record, ValueRecorded)
    return msgspec.convert(record.value, ScriptInputs)


async def restore_variables(ctx: InternalContext, last: ScriptRef | None) -> bytes | None:
    """The variables that a script left. Raises `ToolError` if they cannot be had again."""
    missing = []
    link = last
    variables = None
    while link and not (variables := _dumps.get(link.id)):
        start = recorded_inputs(ctx, link)
        missing.append((link, start))
        link = start.previous
    for link, start in reversed(missing):
        ending = await ScriptRunner(ctx, link.path, start, None).run(variables)
        if not (variables := ending.variables):
            raise ToolError(f"The variables of earlier scripts are lost. {ending.error}")
    if last and variables:
        cache_variables(last, variables)
    return variables


def cache_variables(link: ScriptRef, variables: bytes, *, replacing: ScriptRef | None = None) -> None:
    with _lock:
        _dumps.pop((replacing or link).id, None)
        _dumps[link.id] = variables
        size = sum(map(len, _dumps.values()))
        while len(_dumps) > 1 and (size > MAX_CACHED or len(_dumps) > MAX_DUMPS):
            size -= len(_dumps.pop(next(iter(_dumps))))
