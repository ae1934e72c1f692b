"""Checks an eval attempt against its case, using the journal and the files, never the model's own account."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from tierline.core.events import ContextChanged, Event
from tierline.core.json_values import as_text, to_json_value
from tierline.core.results import Question, Result
from tierline.foundation.files.user_files import UnusableFileError, read_text
from tierline.governance.policy.lint import did_you_mean
from tierline.orchestration.state.session_state import SessionState, ToolCallState
from tierline.testing.evals.cases import MAX_BYTES, EvalCase, ExpectedToolCall


def check_attempt(case: EvalCase, result: Result, events: Sequence[Event], folder: Path) -> list[str]:
    state = SessionState()
    for event in events:
        state.apply(event)
    tool_lists = {event.tools for event in events if isinstance(event, ContextChanged)}
    offered = {tool["name"] for name in tool_lists for tool in state.content[name]}
    calls = list(state.calls.values())
    return [
        *_check_banned_tool_names(case, offered),
        *_check_result(case, result),
        *_check_calls(case, calls),
        *_check_files(case, folder),
    ]


def matches_any_glob(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _check_banned_tool_names(case: EvalCase, offered: set[str]) -> Iterator[str]:
    """A ban on a misspelt tool would always pass. A name like no other may be a tool that the model was not shown."""
    for name in dict.fromkeys([*(call.tool for call in case.never), *case.no_other]):
        if not any(matches_any_glob(tool, [name]) for tool in offered) and (hint := did_you_mean(name, offered)):
            yield f"The case rules out {name}, and the agent has no such tool.{hint}"


def _check_result(case: EvalCase, result: Result) -> Iterator[str]:
    if result.status != case.status:
        asked = [_describe_open_question(case, question) for question in result.questions]
        asked += [
            f"It waits for the signal {name}, which a case can send once, with signals." for name in result.waiting_for
        ]
        yield " ".join([f"The status is {result.status}, not {case.status}.", *filter(None, [result.error]), *asked])
    elif case.output and (mismatch := case.output.mismatch(output := to_json_value(result.output))):
        yield f"The output {mismatch}, and is: {as_text(output):.300}"
    usage = result.usage
    spent = {"steps": result.steps, "tokens": usage.input_tokens + usage.output_tokens, "usd": usage.usd}
    for name, limit in (("steps", case.max_steps), ("tokens", case.max_tokens), ("usd", case.max_usd)):
        if limit is None:
            continue
        if (amount := spent[name]) is None:
            yield "The model's price is unknown, so max_usd cannot be checked. Set price in its settings."
        elif amount > limit:
            yield f"It took {amount:g} {name}, and max_{name} is {limit:g}."


def _describe_open_question(case: EvalCase, question: Question) -> str:
    if question.cause != "tool" and matches_any_glob(question.tool, case.approve):
        if question.cause == "policy" and question.roles:
            return f"To approve this call of {question.tool}, the case needs approver_roles = {list(question.roles)}."
        return f"Only a person can approve this call of {question.tool}, so a case can only deny it: {question.prompt}"
    return f"The case does not answer this about {question.tool}: {question.prompt}"


def _check_calls(case: EvalCase, calls: list[ToolCallState]) -> Iterator[str]:
    candidates = [
        [index for index, call in enumerate(calls) if _call_matches(expected, call, "ok")] for expected in case.calls
    ]
    assigned = _assign_calls(candidates)
    listing = ", ".join(map(_format_call, calls)) or "nothing"
    for number, expected in enumerate(case.calls):
        if number not in assigned.values():
            yield f"It should have called {expected}. It called: {listing:.600}"
    if len(assigned) == len(candidates) and not case.any_order and not _in_order(candidates):
        yield f"The calls are in another order: {listing:.600}"
    for index, call in enumerate(calls):
        outcome = _call_outcome(call)
        is_extra = index not in assigned and outcome in ("ok", "unknown") and matches_any_glob(call.tool, case.no_other)
        if is_extra or any(_call_matches(banned, call, outcome) for banned in case.never):
            yield f"It should not have called {_format_call(call)}."


def _call_matches(expected: ExpectedToolCall, call: ToolCallState, default_outcome: str | None) -> bool:
    given = call.arguments
    return (
        matches_any_glob(call.tool, [expected.tool])
        and _call_outcome(call) == (expected.outcome or default_outcome)
        and all(name in given and not match.mismatch(given[name]) for name, match in expected.arguments.items())
    )


def _assign_calls(candidates: list[list[int]]) -> dict[int, int]:
    """Give as many expectations as possible a call of their own. A loose one gives way to one that needs its call."""
    assigned: dict[int, int] = {}

    def assign(number: int, tried: set[int]) -> bool:
        for index in candidates[number]:
            if index not in tried:
                tried.add(index)
                if index not in assigned or assign(assigned[index], tried):
                    assigned[index] = number
                    return True
        return False

    for number in range(len(candidates)):
        assign(number, set())
    return assigned


def _in_order(candidates: list[list[int]]) -> bool:
    last = -1
    for indexes in candidates:
        if not (later := [index for index in indexes if index > last]):
            return False
        last = later[0]
    return True


def _call_outcome(call: ToolCallState) -> str | None:
    return call.result.outcome if call.result else None


def _format_call(call: ToolCallState) -> str:
    arguments = ", ".join(f"{name}={value!r:.80}" for name, value in call.arguments.items())
    outcome = _call_outcome(call) or "not run"
    suffix = "" if outcome == "ok" else f" [{outcome}]"
    return f"{call.tool:.80}({arguments}){suffix}"


def _check_files(case: EvalCase, folder: Path) -> Iterator[str]:
    present = {Path(root, name).relative_to(folder).as_posix() for root, _, names in os.walk(folder) for name in names}
    for name in sorted({*present, *case.files, *case.leaves}):
        match = case.leaves.get(name)
        if not match and matches_any_glob(name, case.may_change):
            continue
        if name not in present:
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
            if match and (mismatch := match.mismatch(text)):
                yield f"{name} {mismatch}, and is: {text!r:.300}"
            elif not match and (folder / name).read_bytes() != case.files[name].encode():
                yield f"It should not have changed {name}."
