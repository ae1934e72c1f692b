"""Asks a run's questions in dialogs. All that the person would approve is printed first, however long it is."""

import json
from functools import partial
from typing import Any

import msgspec

from tierline.channels.common import layout, questions
from tierline.channels.common.diffs import draw_change
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import abbreviate
from tierline.channels.terminal.output.call_view import summarize_arguments
from tierline.channels.terminal.ui.dialog import DialogChoice, TerminalDialog
from tierline.channels.terminal.ui.redirect import WindowScreen
from tierline.channels.terminal.ui.window import TerminalWindow
from tierline.coding.session import AlwaysAllow, CodingSession
from tierline.core.forms import form_fields
from tierline.core.results import Answer, Question
from tierline.foundation.system.concurrency import run_in_thread
from tierline.governance.policy.shell_rules import SHELL_TOOL

_BAR = ("┃ ", "yellow")


async def ask_question(window: TerminalWindow, bench: CodingSession, question: Question) -> Answer | None:
    """None if the person leaves it for later."""
    if question.kind == "approval":
        return await _ask_for_approval(window, bench, question)
    if question.schema is not None:
        try:
            return await run_in_thread(partial(questions.prompt_for_answer, WindowScreen(window), question, (), ()))
        finally:
            if window.dialog:
                window.dialog.close()
    window.transcript.put(layout.draw(layout.text(question.prompt), window.width, _BAR, _BAR))
    options = [DialogChoice(option) for option in question.options]
    answer = None
    while answer is None or answer == "":
        answer = await window.ask(TerminalDialog(f"{question.tool} asks", options, free=True, unbidden=True))
    return Answer(value=question.options[answer] if isinstance(answer, int) else answer.strip())


async def _ask_for_approval(window: TerminalWindow, bench: CodingSession, asked: Question) -> Answer:
    question = asked
    await _show_call(window, bench, question)
    while True:
        edited = question.arguments if question.arguments != asked.arguments else None
        rules = [] if edited else bench.always_rules(question)
        choices = [
            DialogChoice("Yes", "yes"),
            *([DialogChoice(f"Yes, and always allow {', '.join(rules)} in this project", "always")] if rules else []),
            DialogChoice("No, and say why", "no"),
            *([DialogChoice("Edit it first", "edit")] if question.cause != "tool" and question.arguments else []),
        ]
        title = f"Allow {question.tool} {abbreviate(summarize_arguments(question.arguments), 50)}".rstrip()
        title = f"{question.tool} asks" if question.cause == "tool" else f"{title}?"
        chosen = await window.ask(TerminalDialog(title, choices, unbidden=True))
        match choices[chosen].word if isinstance(chosen, int) else None:
            case "yes" | "always" as word:
                window.transcript.tree.reviewed(question.path)
                return AlwaysAllow() if word == "always" else Answer(approve=True, arguments=edited)
            case "no":
                reason = await window.ask(
                    TerminalDialog("Why not, or what should it do instead? (optional)", free=True)
                )
                if isinstance(reason, str):
                    return Answer(approve=False, reason=reason.strip() or None)
            case "edit":
                if (arguments := await _edit_arguments(window, question.arguments)) != question.arguments:
                    question = msgspec.structs.replace(question, arguments=arguments)
                    await _show_call(window, bench, question)


async def _show_call(window: TerminalWindow, bench: CodingSession, question: Question) -> None:
    width = window.width - 2
    callers = window.transcript.tree.lineage(question.path)
    above = "".join(
        f"{call.name} {abbreviate(summarize_arguments(call.arguments), 30)}".rstrip() + " → " for call in callers
    )
    lines = layout.draw(layout.text((above, "dim"), (question.tool, "bold")), width)
    lines += await run_in_thread(partial(_call_details, bench, question, width))
    notes = [question.prompt] if question.cause != "policy" else []
    notes += [
        f"Yes sets {name}. {field.get('description', '')}" for name, field in form_fields(question.schema).items()
    ]
    for note in notes:
        lines += layout.draw(layout.text((note, "yellow")), width)
    window.transcript.put(layout.prefix_lines(lines, _BAR, _BAR))


def _call_details(bench: CodingSession, question: Question, width: int) -> list[StyledLine]:
    changes = bench.preview(question)
    lines = [line for change in changes for line in [[], *draw_change(change, width)]][1:]
    if questions.diff_shows_whole_call(changes, question.arguments):
        return lines
    defaults = {} if question.tool == SHELL_TOOL else question.defaults or {}  # A command says all that matters.
    for name, value in (question.arguments | {f"{name} (default)": value for name, value in defaults.items()}).items():
        if value is not None:
            label = ("$ " if name == "command" else f"{abbreviate(name, 30)}: ", "dim")
            lines += layout.draw(layout.text(_editable_text(value)), width, label) or [layout.row(width, label)]
    return lines


async def _edit_arguments(window: TerminalWindow, arguments: dict[str, Any]) -> dict[str, Any]:
    names = list(arguments)
    choices = [DialogChoice(name, detail=abbreviate(value) or '""') for name, value in arguments.items()]
    at = await window.ask(TerminalDialog("Edit which argument?", choices)) if len(names) > 1 else 0
    if not isinstance(at, int):
        return arguments
    name = names[at]
    title = f"Edit {name} (Ctrl-G opens your editor)"
    typed: int | str | None = _editable_text(arguments[name])
    while isinstance(typed := await window.ask(TerminalDialog(title, free=True), str(typed)), str):
        try:
            return arguments | {name: typed if isinstance(arguments[name], str) else msgspec.json.decode(typed)}
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            window.transcript.problem("error", f'{name} must be JSON, such as 3, true or "text" ({error}).')
    return arguments


def _editable_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
