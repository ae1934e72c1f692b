"""Carries variables from one script to the next.

The journal has every script and every result, so a new process gets the variables by running the scripts again. No
Monty dump is ever stored, or loaded from anywhere but this process's memory, where the latest are cached.
"""

import threading

import msgspec

from tierline.capabilities.code.script import ScriptInputs, ScriptRef, ScriptRunner
from tierline.core.context import InternalContext
from tierline.core.errors import ToolError
from tierline.core.event_path import EventPath
from tierline.core.events import ValueRecorded

START_KEY = "start"
MAX_CACHED = 128 << 20  # Bytes.
MAX_DUMPS = 1000

_dumps: dict[float, bytes] = {}  # By the id of the script that left them, the oldest first.
_lock = threading.Lock()


def recorded_inputs(ctx: InternalContext, ref: ScriptRef) -> ScriptInputs:
    record = ctx.step_result(EventPath(ref.path).step(START_KEY))
    assert isinstance(record, ValueRecorded)
    return msgspec.convert(record.value, ScriptInputs)


async def restore_variables(ctx: InternalContext, last: ScriptRef | None) -> bytes | None:
    """The variables that a script left. Raises `ToolError` if they cannot be had again."""
    missing = []
    ref = last
    variables = None
    while ref and not (variables := _dumps.get(ref.id)):
        inputs = recorded_inputs(ctx, ref)
        missing.append((ref, inputs))
        ref = inputs.previous
    for ref, inputs in reversed(missing):
        outcome = await ScriptRunner(ctx, ref.path, inputs, None).run(variables)
        if not (variables := outcome.variables):
            raise ToolError(f"The variables of earlier scripts are lost. {outcome.error}")
    if last and variables:
        cache_variables(last, variables)
    return variables


def cache_variables(ref: ScriptRef, variables: bytes, *, replacing: ScriptRef | None = None) -> None:
    with _lock:
        _dumps.pop((replacing or ref).id, None)
        _dumps[ref.id] = variables
        size = sum(map(len, _dumps.values()))
        while len(_dumps) > 1 and (size > MAX_CACHED or len(_dumps) > MAX_DUMPS):
            size -= len(_dumps.pop(next(iter(_dumps))))
