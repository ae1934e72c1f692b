"""Puts an agent's answer to its validators. They run again if the run is resumed before it has ended.

Only what they change is written back into the model's JSON. A type may convert or mask a value as it loads or dumps
it, so the rest would not survive the round trip.
"""

from typing import Any

from tierline.core.context import AgentSpec, Context
from tierline.core.errors import UsageError
from tierline.core.json_values import to_json_value
from tierline.core.output import OutputSchema


async def validated_answer(spec: AgentSpec, ctx: Context, answer: Any) -> Any:
    """The answer as the validators leave it, as JSON. Raises `Retry` if one sends it back."""
    if not spec.validators:
        return answer
    output = spec.output
    typed = output.load(answer) if output else answer
    kind = type(typed)
    before = {by_alias: output.dump(typed, by_alias=by_alias) for by_alias in (True, False)} if output else {}
    for validate in spec.validators:
        typed = await validate(ctx, typed)
    try:
        if not output:
            if isinstance(answer, str) and not isinstance(typed, str):
                raise UsageError("The answer must be text.")
            return to_json_value(typed)
        if type(typed) is kind and output.dump(typed) == before[True]:
            return answer
        try:
            return _written_back(output, answer, before[True], typed, by_alias=True)
        except UsageError:  # A field may be dumped under another name than it is loaded by.
            return _written_back(output, answer, before[False], typed, by_alias=False)
    except UsageError as error:
        raise UsageError(f"A validator returned {type(typed).__name__}. {error}") from None


def _written_back(output: OutputSchema, answer: Any, before: Any, typed: Any, *, by_alias: bool) -> Any:
    after = output.dump(typed, by_alias=by_alias)
    changed = _with_changes(answer, before, after)
    output.check_keeps_type(typed, changed)
    read_back = output.dump(output.load(changed), by_alias=by_alias)
    has_fixed_defaults = output.dump(output.load(answer), by_alias=by_alias) == before  # Unlike a fresh id or time.
    if has_fixed_defaults and read_back != after:
        raise UsageError("Its type converts a field that it changed, so that would not be read back as it is.")
    return changed


def _with_changes(original: Any, before: Any, after: Any) -> Any:
    """`original`, with whatever differs between `before` and `after`."""
    if before == after:
        return original
    if all(isinstance(one, dict) for one in (original, before, after)):
        kept = {key: item for key, item in original.items() if key in after or key not in before}
        differing = (key for key in after if key not in before or before[key] != after[key])
        return kept | {key: _with_changes(original.get(key), before.get(key), after[key]) for key in differing}
    if all(isinstance(one, list) for one in (original, before, after)) and len(original) == len(before):
        unchanged = {repr(old): item for item, old in zip(original, before, strict=True)}
        places = zip(original, before, after, strict=False) if len(before) == len(after) else ()
        edited = [_with_changes(*place) for place in places] or after
        return [unchanged.get(repr(new), item) for item, new in zip(edited, after, strict=True)]
    return after
