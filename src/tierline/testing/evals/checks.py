"""Checks an eval attempt against its case, using the journal and the files, never the model's own account."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from tierline.core.events import ContextChanged, Event
from tierline.core.json_values import as_text, to_json_value
from tierline.core.results import Result
from tierline.foundation.files.user_files import UnusableFileError, read_text
from tierline.governance.policy.lint import did_you_mean
from tierline.orchestration.state.session_state import SessionState
from tierline.orchestration.state.session_state import ToolCallState as Made
from tierline.testing.evals.cases import MAX_BYTES, EvalCase, ExpectedToolCall


def check_attempt(case: EvalCase, result: Result, events: Sequence[Event], folder: Path) -> list[str]:
    state = SessionState()
    for event in events:
        state.apply(event)
    lists = {event.tools for event in events if isinstance(event, ContextChanged)}
    offered = {tool["name"] for name in lists for tool in state.content[name]}
    made = list(state.calls.values())
    return [
        *_check_banned_tool_names(case, offered),
        *_check_result(case, result),
        *_check_calls(case, made),
        *_check_files(case, folder),
    ]


def matches_any_glob(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _check_banned_tool_names(case: EvalCase, offered: set[str]) -> Iterator[str]:
    """A ban on a misspelt tool would always pass. A name like no other may be a tool that the model was not shown."""
    for name in dict.fromkeys([*(call.tool for call in case.never), *case.no_other]):
        if not any(matches_any_glob(tool, [name]) for tool in offered) and (near := did_you_mean(name, offered)):
            yield f"The case rules out {name}, and the agent has no such tool.{near}"


def _check_result(case: EvalCase, result: Result) -> Iterator[str]:
    if result.status != case.status:
        asked = [f"The case does not answer this about {each.tool}: {each.prompt}" for each in result.questions]
        yield " ".join([f"The status is {result.status}, not {case.status}.", *filter(None, [result.error]), *asked])
    elif case.output and (fault := case.output.fault(output := to_json_value(result.output))):
        yield f"The output {fault}, and is: {as_text(output):.300}"
    usage = result.usage
    spent = {"steps": result.steps, "tokens": usage.input_tokens + usage.output_tokens, "usd": usage.usd}
    for name, most in (("steps", case.max_steps), ("tokens", case.max_tokens), ("usd", case.max_usd)):
        if most is not None and (amount := spent[name]) is None:
            yield "The model's price is unknown, so max_usd cannot be checked. Set price in its settings."
        elif most is not None and amount is not None and amount > most:
            yield f"It took {amount:g} {name}, and max_{name} is {most:g}."


def _check_calls(case: EvalCase, made: list[Made]) -> Iterator[str]:
    fitting = [[at for at, call in enumerate(made) if _call_matches(wanted, call, "ok")] for wanted in case.calls]
    taken = _assign_calls(fitting)
    for number, wanted in enumerate(case.calls):
        if number not in taken.values():
            yield f"It should have called {wanted}. It called: {', '.join(map(_format_call, made)) or 'nothing':.600}"
    if len(taken) == len(fitting) and not case.any_order and not _in_order(fitting):
        yield f"The calls are in another order: {', '.join(map(_format_call, made)):.600}"
    for at, call in enumerate(made):
        other = (
            at not in taken and _call_outcome(call) in ("ok", "unknown") and matches_any_glob(call.tool, case.no_other)
        )
        if other or any(_call_matches(banned, call, _call_outcome(call)) for banned in case.never):
            yield f"It should not have called {_format_call(call)}."


def _call_matches(wanted: ExpectedToolCall, call: Made, usual: str | None) -> bool:
    given = call.arguments
    return (
        matches_any_glob(call.tool, [wanted.tool])
        and _call_outcome(call) == (wanted.outcome or usual)
        and all(name in given and not match.fault(given[name]) for name, match in wanted.arguments.items())
    )


def _assign_calls(fitting: list[list[int]]) -> dict[int, int]:
    """Give as many expectations as possible a call of their own. A loose one gives way to one that needs its call."""
    taken: dict[int, int] = {}

    def place(number: int, tried: set[int]) -> bool:
        for at in fitting[number]:
            if at not in tried:
                tried.add(at)
                if at not in taken or place(taken[at], tried):
                    taken[at] = number
                    return True
        return False

    for number in range(len(fitting)):
        place(number, set())
    return taken


def _in_order(fitting: list[list[int]]) -> bool:
    last = -1
    for places in fitting:
        if not (later := [at for at in places if at > last]):
            return False
        last = later[0]
    return True


def _call_outcome(call: Made) -> str | None:
    return call.result.outcome if call.result else None


def _format_call(call: Made) -> str:
    arguments = ", ".join(f"{name}={value!r:.80}" for name, value in call.arguments.items())
    return f"{call.tool:.80}({arguments})" + (
        "" if _call_outcome(call) == "ok" else f" [{_call_outcome(call) or 'not run'}]"
    )


def _check_files(case: EvalCase, folder: Path) -> Iterator[str]:
    there = {Path(root, name).relative_to(folder).as_posix() for root, _, names in os.walk(folder) for name in names}
    for name in sorted({*there, *case.files, *case.leaves}):
        match = case.leaves.get(name)
        if not match and matches_any_glob(name, case.may_change):
            continue
        if name not in there:
            yield f"There should be a file {name}."
        elif not match and name not in case.files:
            yield f"It should not have made {name}."
        elif (folder / name).is_symlink():  # It could lead anywhere.
            yield f"{name} should be a file, and is a link."
        else:
            try:
                text = read_text(folder / name, MAX_BYTES)
            except UnusableFileError as error:
                yield f"{name}: {error.problem.message}"
                continue
            if match and (fault := match.fault(text)):
                yield f"{name} {fault}, and is: {text!r:.300}"
            elif not match and (folder / name).read_bytes() != case.files[name].encode():
                yield f"It should not have changed {name}."
