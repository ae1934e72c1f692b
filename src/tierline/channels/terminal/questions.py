"""Puts a run's question to the person. All that they would approve is printed first, however long it is."""

import json
from functools import partial
from typing import Any

import msgspec

from tierline.channels.cli import asking
from tierline.channels.cli.screen import brief
from tierline.channels.terminal import ink
from tierline.channels.terminal.calls import subject
from tierline.channels.terminal.dialog import Choice, Dialog
from tierline.channels.terminal.diffs import draw_change
from tierline.channels.terminal.ink import Line
from tierline.channels.terminal.relay import Relay
from tierline.channels.terminal.window import Window
from tierline.config.workbench import Workbench
from tierline.core.forms import fields
from tierline.core.results import Question
from tierline.foundation.threads import in_thread
from tierline.governance.command_rules import SHELL

Answer = dict[str, Any]  # The arguments for `Workbench.answer`.
_BAR = ("┃ ", "yellow")


async def decide(window: Window, bench: Workbench, question: Question) -> Answer | None:
    """None if the person leaves it for later."""
    if question.kind == "approval":
        return await _approve(window, bench, question)
    if question.schema is not None:
        try:
            return await in_thread(partial(asking.ask, Relay(window), question, (), ()))
        finally:
            if window.dialog:
                window.dialog.close()
    window.transcript.put(ink.draw(ink.text(question.prompt), window.width, _BAR, _BAR))
    options = [Choice(option) for option in question.options]
    answer = None
    while answer is None or answer == "":
        answer = await window.ask(Dialog(f"{question.tool} asks", options, free=True, unbidden=True))
    return {"value": question.options[answer] if isinstance(answer, int) else answer.strip()}


async def _approve(window: Window, bench: Workbench, asked: Question) -> Answer:
    question = asked
    await _show(window, bench, question)
    while True:
        edited = question.arguments if question.arguments != asked.arguments else None
        rules = [] if edited else bench.always(question)
        choices = [
            Choice("Yes", "yes"),
            *([Choice(f"Yes, and always allow {', '.join(rules)} in this project", "always")] if rules else []),
            Choice("No, and say why", "no"),
            *([Choice("Edit it first", "edit")] if question.cause != "tool" and question.arguments else []),
        ]
        title = f"Allow {question.tool} {brief(subject(question.arguments), 50)}".rstrip()
        title = f"{question.tool} asks" if question.cause == "tool" else f"{title}?"
        chosen = await window.ask(Dialog(title, choices, unbidden=True))
        match choices[chosen].word if isinstance(chosen, int) else None:
            case "yes" | "always" as word:
                window.transcript.tree.reviewed(question.path)
                return {"approve": True, "always": word == "always", "arguments": edited}
            case "no":
                reason = await window.ask(Dialog("Why not, or what should it do instead? (optional)", free=True))
                if isinstance(reason, str):
                    return {"approve": False, "reason": reason.strip() or None}
            case "edit":
                if (arguments := await _edit(window, question.arguments)) != question.arguments:
                    question = msgspec.structs.replace(question, arguments=arguments)
                    await _show(window, bench, question)


async def _show(window: Window, bench: Workbench, question: Question) -> None:
    width = window.width - 2
    callers = window.transcript.tree.lineage(question.path)
    above = "".join(f"{call.name} {brief(subject(call.arguments), 30)}".rstrip() + " → " for call in callers)
    lines = ink.draw(ink.text((above, "dim"), (question.tool, "bold")), width)
    lines += await in_thread(partial(_body, bench, question, width))
    notes = [question.prompt] if question.cause != "policy" else []
    notes += [f"Yes sets {name}. {field.get('description', '')}" for name, field in fields(question.schema).items()]
    for note in notes:
        lines += ink.draw(ink.text((note, "yellow")), width)
    window.transcript.put(ink.hang(lines, _BAR, _BAR))


def _body(bench: Workbench, question: Question, width: int) -> list[Line]:
    changes = bench.preview(question)
    lines = [line for change in changes for line in [[], *draw_change(change, width)]][1:]
    if asking.tells_all(changes, question.arguments):
        return lines
    defaults = {} if question.tool == SHELL else question.defaults or {}  # A command says all that matters.
    for name, value in (question.arguments | {f"{name} (default)": value for name, value in defaults.items()}).items():
        if value is not None:
            label = ("$ " if name == "command" else f"{brief(name, 30)}: ", "dim")
            lines += ink.draw(ink.text(_as_typed(value)), width, label) or [ink.row(width, label)]
    return lines


async def _edit(window: Window, arguments: dict[str, Any]) -> dict[str, Any]:
    names = list(arguments)
    choices = [Choice(name, detail=brief(value) or '""') for name, value in arguments.items()]
    at = await window.ask(Dialog("Edit which argument?", choices)) if len(names) > 1 else 0
    if not isinstance(at, int):
        return arguments
    name = names[at]
    title = f"Edit {name} (Ctrl-G opens your editor)"
    typed: int | str | None = _as_typed(arguments[name])
    while isinstance(typed := await window.ask(Dialog(title, free=True), str(typed)), str):
        try:
            return arguments | {name: typed if isinstance(arguments[name], str) else msgspec.json.decode(typed)}
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            window.transcript.problem("error", f'{name} must be JSON, such as 3, true or "text" ({error}).')
    return arguments


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
