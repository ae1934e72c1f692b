"""One call of the `run_code` tool.

Whatever the script does with its results, the model is told what has really happened.
"""

import random
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import msgspec

from tierline.capabilities.code import variables
from tierline.capabilities.code.limits import ScriptLimits
from tierline.capabilities.code.script import ScriptInputs, ScriptOutcome, ScriptRef, ScriptRunner
from tierline.core.context import InternalContext
from tierline.core.errors import ToolError
from tierline.core.events import ToolFinished
from tierline.core.json_values import as_text, checked_json_value, digest
from tierline.core.limits import MAX_FILES
from tierline.core.tools import Tool, WithFiles


async def run_script(ctx: InternalContext, code: str, functions: Mapping[str, Tool], limits: ScriptLimits) -> object:
    # The script would then call its own stand-in, and believe that it had acted.
    if hidden := [name for name in re.findall(r"^(?:async +)?def +(\w+)", code, re.MULTILINE) if name in functions]:
        raise ToolError(f"Not run: the function {hidden[0]} exists already. Call it, and do not define it.")
    conversation = ctx.path.rsplit("/", 2)[0]
    chain = f"scripts {digest(conversation)}" if "/" in conversation else "scripts"

    def begin() -> ScriptInputs:
        previous = msgspec.convert(ctx.get(chain), ScriptRef | None)
        named = {*re.findall(r"\w+", code), *(variables.recorded_inputs(ctx, previous).functions if previous else ())}
        known = {name: found.name for name, found in functions.items() if name in named}
        seed = random.SystemRandom().random()
        return ScriptInputs(code, known, previous, datetime.now(UTC), seed, limits, limits.call_data)

    start = msgspec.convert(await ctx.record(variables.START_KEY, begin), ScriptInputs)
    try:
        before = await variables.restore_variables(ctx, start.previous)
    except ToolError as error:
        await ctx.record("lost", lambda: ctx.set(chain, None))
        raise ToolError(f"{error}\nThis script was not run. Send it again, with all that it needs.") from None
    script = ScriptRunner(ctx, ctx.path, start, {found.name: found for found in functions.values()})
    ending = await script.run(before)

    def end() -> ScriptRef | None:
        link = ScriptRef(ctx.path, random.SystemRandom().random()) if ending.variables else None
        ctx.set(chain, link or start.previous)
        return link

    if (link := await ctx.record("end", end)) and ending.variables:
        variables.cache_variables(msgspec.convert(link, ScriptRef), ending.variables, replacing=start.previous)
    return _format_outcome(ending, script.calls, script.left_early)


def _format_outcome(ending: ScriptOutcome, calls: Sequence[ToolFinished], left_early: bool) -> object:
    parts = [ending.printed.rstrip("\n")]
    notes = [f"[{call.tool}: {call.note}]" for call in calls if call.note]
    notes += [f"[{call.value}]" for call in calls if call.outcome == "unknown" and call.value not in f"{ending.error}"]
    if left_early:
        notes.append("[The script ended without awaiting some calls. They ran, but no code that was to follow them.]")
    try:
        value = checked_json_value(ending.value, "The result")
    except ValueError as error:
        value = None
        ending.error = str(error)
    if ending.error:
        parts += [ending.error, *notes]
        kept = "What it had assigned is kept." if ending.variables else "Variables are as they were before it."
        raise ToolError("\n".join(filter(None, [*parts, kept]))[-50_000:])
    if parts[0] or notes:
        value = "\n".join(filter(None, [*parts, "" if value is None else as_text(value), *notes]))
    files = [file.data for call in calls for file in call.files][-MAX_FILES:]
    return WithFiles(value, files) if files else value
