"""Asks a run's questions in dialogs. All that the person would approve is printed first, however long it is."""

import json
from functools import partial
from typing import Any

import msgspec

from tierline.channels.common import layout, questions
from tierline.channels.common.access_warning import access_warning
from tierline.channels.common.diffs import draw_change
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import abbreviate, styled_text
from tierline.channels.terminal.output.call_node import summarize_arguments
from tierline.channels.terminal.ui.dialog import DialogChoice, TerminalDialog
from tierline.channels.terminal.ui.redirect import WindowScreen
from tierline.channels.terminal.ui.window import TerminalWindow
from tierline.coding.automatic_answers import RuleOffer
from tierline.coding.session import AllowForSession, AlwaysAllow, CodingSession
from tierline.core.results import Answer, Question
from tierline.foundation.system.concurrency import run_in_thread
from tierline.governance.policy.sandbox_access import ACCESS_ARGUMENT, ACCESS_TOOLS
from tierline.governance.policy.suggested_rules import describe_rules
from tierline.orchestration.views.question_view import QuestionView

_BAR = ("┃ ", "yellow")


async def ask_question(window: TerminalWindow, coding: CodingSession, question: Question) -> Answer | None:
    """None if the person leaves it for later."""
    can_wait = window.renderer.view.is_in_background(question.path)
    if question.kind == "approval":
        return await _ask_for_approval(window, coding, question, can_wait)
    if question.schema is not None:
        try:
            return await run_in_thread(partial(questions.prompt_for_answer, WindowScreen(window), question))
        finally:
            if window.dialog:
                window.dialog.close()
    window.scrollback.write_block(layout.draw(styled_text(question.prompt), window.width, _BAR, _BAR))
    options = [DialogChoice(option) for option in question.options]
    title = QuestionView(question).title
    answer = None
    while answer is None or answer == "":
        answer = await window.ask(TerminalDialog(title, options, accepts_text=True, unprompted=True, can_wait=can_wait))
        if answer is None and can_wait:
            return None
    return Answer(value=question.options[answer] if isinstance(answer, int) else answer.strip())


async def _ask_for_approval(
    window: TerminalWindow, coding: CodingSession, asked: Question, can_wait: bool
) -> Answer | None:
    view = QuestionView(asked)
    question = asked
    await _show_call(window, coding, question)
    while True:
        edited = question.arguments if question.arguments != asked.arguments else None
        offer = RuleOffer([], []) if edited else coding.rule_offer(question)
        choices = [DialogChoice("Yes", "yes")]
        if offer.project:
            choices.append(DialogChoice(f"Yes, and always allow {', '.join(offer.project)} in this project", "always"))
        if offer.session:
            label = f"Yes, and allow {describe_rules(offer.session)} for this session"
            choices.insert(1, DialogChoice(label, "session"))
        choices.append(DialogChoice("No, and say why", "no"))
        if view.is_call_approval and question.arguments:
            choices.append(DialogChoice("Edit it first", "edit"))
        if can_wait:
            choices.append(DialogChoice("Later, and go on talking", "later"))
        title = f"Allow {_short_call(question.tool, question.arguments, 50)}?" if view.is_call_approval else view.title
        chosen = await window.ask(TerminalDialog(title, choices, unprompted=True, can_wait=can_wait))
        match choices[chosen].word if isinstance(chosen, int) else None:
            case "yes" | "session" | "always" as word:
                window.renderer.tree.mark_reviewed(question.path)
                remembering = {"session": AllowForSession(), "always": AlwaysAllow()}
                return remembering.get(word, Answer(approve=True, arguments=edited))
            case "no":
                title = "Why not, or what should it do instead? (optional)"
                reason = await window.ask(TerminalDialog(title, accepts_text=True))
                if isinstance(reason, str):
                    return Answer(approve=False, reason=reason.strip() or None)
            case "later" | None if can_wait:
                return None
            case "edit":
                if (arguments := await _edit_arguments(window, question.arguments)) != question.arguments:
                    question = msgspec.structs.replace(question, arguments=arguments)
                    await _show_call(window, coding, question)


async def _show_call(window: TerminalWindow, coding: CodingSession, question: Question) -> None:
    width = window.width - 2
    callers = window.renderer.tree.callers(question.path)
    above = "".join(f"{_short_call(caller.name, caller.arguments, 30)} → " for caller in callers)
    lines = layout.draw(styled_text((above, "dim"), (question.tool, "bold")), width)
    lines += await run_in_thread(partial(_call_details, coding, question, width))
    notes = [question.prompt] if question.cause != "policy" else []
    notes += filter(None, [access_warning(question)])
    notes += [f"Yes sets {field.name}. {field.description}" for field in QuestionView(question).fields]
    for note in notes:
        lines += layout.draw(styled_text((note, "yellow")), width)
    window.scrollback.write_block(layout.prefix_lines(lines, _BAR, _BAR))


def _short_call(name: str, arguments: dict[str, Any], width: int) -> str:
    return f"{name} {abbreviate(summarize_arguments(arguments), width)}".rstrip()


def _call_details(coding: CodingSession, question: Question, width: int) -> list[StyledLine]:
    changes = coding.preview(question)
    lines = [line for change in changes for line in [[], *draw_change(change, width)]][1:]
    if questions.diff_shows_whole_call(changes, question.arguments):
        return lines
    shown = dict(question.arguments)
    if access_warning(question):
        del shown[ACCESS_ARGUMENT]
    if question.defaults and question.tool not in ACCESS_TOOLS:  # A command says all that matters.
        shown |= {f"{name} (default)": value for name, value in question.defaults.items()}
    for name, value in shown.items():
        if value is not None:
            label = ("$ " if name == "command" else f"{abbreviate(name, 30)}: ", "dim")
            lines += layout.draw(styled_text(_editable_text(value)), width, label) or [layout.row(width, label)]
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
    while isinstance(typed := await window.ask(TerminalDialog(title, accepts_text=True), str(typed)), str):
        try:
            return arguments | {name: typed if isinstance(arguments[name], str) else msgspec.json.decode(typed)}
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            window.scrollback.problem("error", f'{name} must be JSON, such as 3, true or "text" ({error}).')
    return arguments


def _editable_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
