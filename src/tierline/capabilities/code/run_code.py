"""One call of the `run_code` tool. Whatever the script does with its results, the model is told what happened.

Variables last from one script to the next. The journal has every script and every result, so a new process gets them
by running the scripts again. No Monty dump is ever stored, or loaded from anywhere but this process's memory.
"""

import random
import re
import threading
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import msgspec

from tierline.capabilities.code.limits import ScriptLimits
from tierline.capabilities.code.script import ScriptInputs, ScriptOutcome, ScriptRef, ScriptRunner
from tierline.core.context import InternalContext
from tierline.core.errors import ToolError
from tierline.core.event_path import EventPath
from tierline.core.events import ToolFinished, ValueRecorded
from tierline.core.json_values import as_text, checked_json_value, digest
from tierline.core.limits import MAX_FILES
from tierline.core.tools import Tool, WithFiles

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


async def run_script(ctx: InternalContext, code: str, functions: Mapping[str, Tool], limits: ScriptLimits) -> object:
    # The script would then call its own definition, and believe that it had acted.
    if redefined := [name for name in re.findall(r"^(?:async +)?def +(\w+)", code, re.MULTILINE) if name in functions]:
        raise ToolError(f"Not run: the function {redefined[0]} exists already. Call it, and do not define it.")
    conversation = EventPath(ctx.path).calling_conversation
    # The session's value that refers to the conversation's last script.
    last_script_key = "scripts" if EventPath(conversation).is_root else f"scripts {digest(conversation)}"

    def begin() -> ScriptInputs:
        previous = msgspec.convert(ctx.get(last_script_key), ScriptRef | None)
        named = set(re.findall(r"\w+", code))
        if previous:
            named.update(recorded_inputs(ctx, previous).functions)
        known = {name: tool.name for name, tool in functions.items() if name in named}
        seed = random.SystemRandom().random()
        return ScriptInputs(code, known, previous, datetime.now(UTC), seed, limits, limits.call_data)

    inputs = msgspec.convert(await ctx.record(START_KEY, begin), ScriptInputs)
    try:
        before = await restore_variables(ctx, inputs.previous)
    except ToolError as error:
        await ctx.record("lost", lambda: ctx.set(last_script_key, None))
        raise ToolError(f"{error}\nThis script was not run. Send it again, with all that it needs.") from None
    script = ScriptRunner(ctx, ctx.path, inputs, {tool.name: tool for tool in functions.values()})
    outcome = await script.run(before)

    def end() -> ScriptRef | None:
        ref = ScriptRef(ctx.path, random.SystemRandom().random()) if outcome.variables else None
        ctx.set(last_script_key, ref or inputs.previous)
        return ref

    if (ref := await ctx.record("end", end)) and outcome.variables:
        cache_variables(msgspec.convert(ref, ScriptRef), outcome.variables, replacing=inputs.previous)
    return _format_outcome(outcome, script.calls, script.left_early)


def _format_outcome(outcome: ScriptOutcome, calls: Sequence[ToolFinished], left_early: bool) -> object:
    printed = outcome.printed.rstrip("\n")
    notes = [f"[{call.tool}: {call.note}]" for call in calls if call.note]
    notes += [f"[{call.value}]" for call in calls if call.outcome == "unknown" and call.value not in f"{outcome.error}"]
    if left_early:
        notes.append("[The script ended without awaiting some calls. They ran, but no code that was to follow them.]")
    try:
        value = checked_json_value(outcome.value, "The result")
    except ValueError as error:
        value = None
        outcome.error = str(error)
    if outcome.error:
        kept = "What it had assigned is kept." if outcome.variables else "Variables are as they were before it."
        raise ToolError("\n".join(filter(None, [printed, outcome.error, *notes, kept]))[-50_000:])
    if printed or notes:
        value = "\n".join(filter(None, [printed, "" if value is None else as_text(value), *notes]))
    files = [file if file.is_named or file.is_text else file.data for call in calls for file in call.files][-MAX_FILES:]
    return WithFiles(value, files) if files else value
