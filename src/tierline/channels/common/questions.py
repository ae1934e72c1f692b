"""Prompts on plain lines for approvals, input and trust. The person sees all that they would approve."""

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.channels.common.access_warning import access_warning
from tierline.channels.common.screen import ConsoleScreen, abbreviate
from tierline.coding.automatic_answers import RuleOffer
from tierline.coding.session import AllowForSession, AlwaysAllow
from tierline.core.errors import UsageError
from tierline.core.forms import parse_field_value
from tierline.core.results import Answer, Question
from tierline.foundation.text.escaping import escape_controls
from tierline.governance.policy.suggested_rules import describe_rules
from tierline.orchestration.views.question_view import FormField, QuestionView

NAMED_SETTINGS = 6  # In the warning about a folder that is not trusted. The question lists them all.
_FILE_MODE_CHANGE = re.compile(r"^[ \t]*new (mode|file mode \d*755)", re.MULTILINE)


def show_question(screen: ConsoleScreen, question: Question, changes: Sequence[FileChange] = ()) -> None:
    view = QuestionView(question)
    screen.line((f"? {view.title}", "bold yellow"), (f"  {question.id} at {question.path}", "dim"))
    _show_changes(screen, changes)
    warning = access_warning(question)
    if not diff_shows_whole_call(changes, question.arguments):
        _show_arguments(screen, question.arguments)
    if not (warning and question.cause == "policy" and not question.roles):  # That would only say it again.
        screen.line((f"  {question.prompt}", "dim" if question.cause == "policy" else ""))
    if warning:
        screen.line((f"  {warning}", "yellow"))
    for number, option in enumerate(question.options, 1):
        screen.line((f"    {number}. ", "cyan"), abbreviate(option, 300))
    for field in view.fields:
        if question.kind == "approval":
            screen.line((f"    Yes sets {abbreviate(field.name)}. {abbreviate(field.description, 300)}", "dim"))
        elif not screen.interactive:
            screen.line(f"    {abbreviate(field.label, 300)}")


def diff_shows_whole_call(changes: Sequence[FileChange], arguments: dict[str, Any]) -> bool:
    """Whether a diff can stand for its call. It cannot if more than text changes, such as a file's mode."""
    textual = bool(changes) and all(change.before != change.after for change in changes)
    return textual and not _FILE_MODE_CHANGE.search(str(arguments.get("patch")))


def _show_changes(screen: ConsoleScreen, changes: Sequence[FileChange]) -> None:
    for change in changes:
        from tierline.channels.common.diffs import draw_change

        for line in draw_change(change, shutil.get_terminal_size((200, 24)).columns - 5):
            screen.line("    ", *((part.text, str(part.style or "")) for part in line))


def _show_arguments(screen: ConsoleScreen, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if isinstance(value, str) and "\n" in value:
            screen.line((f"    {name}:", "cyan"))
            for line in value.removesuffix("\n").split("\n"):
                screen.line(("    │ ", "dim"), line)
        else:
            screen.line((f"    {name}: ", "cyan"), json.dumps(value, ensure_ascii=False))


def prompt_for_answer(
    screen: ConsoleScreen, question: Question, changes: Sequence[FileChange] = (), offer: RuleOffer | None = None
) -> Answer | None:
    """Returns None if the person leaves it for later."""
    show_question(screen, question, changes)
    offer = offer or RuleOffer([], [])
    if offer.session:
        screen.line((f"  Session allows, until this command ends: {describe_rules(offer.session)}", "dim"))
    if offer.project:
        screen.line((f"  Always allows, in this project: {', '.join(offer.project)}", "dim"))
    try:
        if question.kind == "input" and question.schema is None:
            return _prompt_for_text(screen, question.options)
        return _prompt_for_decision(screen, QuestionView(question), offer)
    except EOFError:
        return None


def _prompt_for_text(screen: ConsoleScreen, options: Sequence[str]) -> Answer | None:
    if not (text := screen.ask("  Your answer (or nothing, to answer later): ")):
        return None
    numbered = {str(number): option for number, option in enumerate(options, 1)}
    return Answer(value=text if text in options else numbered.get(text, text))


def _prompt_for_decision(screen: ConsoleScreen, view: QuestionView, offer: RuleOffer) -> Answer | None:
    is_form = view.question.kind == "input"
    yes = "Fill it in? [y]es" if is_form else "[y]es"
    always = ", [a]lways" if offer.project else ""
    session = ", [s]ession" if offer.session else ""
    edit = ", [e]dit" if view.is_call_approval else ""
    while True:
        match screen.ask(f"  {yes}{session}{always}, [n]o{edit} or [l]ater: ").lower():
            case "a" | "always" if offer.project:
                return AlwaysAllow()
            case "s" | "session" if offer.session:
                return AllowForSession()
            case "y" | "yes":
                return Answer(approve=True, value=_fill_form(screen, view.fields) if is_form else None)
            case "n" | "no":
                return Answer(approve=False, reason=screen.ask("  Reason for the model (optional): ") or None)
            case "e" | "edit" if view.is_call_approval:
                if arguments := _edit_arguments(screen, view.question):
                    return Answer(approve=True, arguments=arguments)
            case "l" | "later":
                return None


def _fill_form(screen: ConsoleScreen, fields: Sequence[FormField]) -> dict[str, Any]:
    form: dict[str, Any] = {}
    for field in fields:
        while field.name not in form:
            if text := screen.ask(escape_controls(f"    {abbreviate(field.label, 300)}: ")):
                try:
                    form[field.name] = parse_field_value(field.name, field.schema, text)
                except UsageError as error:
                    screen.problem("error", str(error))
            elif not field.is_required:
                break
    return form


def _edit_arguments(screen: ConsoleScreen, question: Question) -> dict[str, Any] | None:
    example = json.dumps(dict.fromkeys(list(question.arguments)[:1], "..."))
    try:
        return question.arguments | parse_arguments(screen.ask(f"  Changes as JSON, such as {example}: "))
    except UsageError as error:
        screen.problem("error", str(error))
        return None


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f'The arguments must be a JSON object, such as {{"units": 3}} ({error}).') from None


def ask_for_trust(screen: ConsoleScreen, path: object, settings: list[str]) -> bool:
    """Ask whether a folder is to be trusted. With no terminal, say what is left out."""
    if screen.interactive:
        screen.line((f"? {path} is not trusted yet. It sets:", "bold yellow"))
        for setting in settings:
            screen.line(f"    {setting}")
        with suppress(EOFError):
            if screen.ask("  Trust it from now on? [y/N]: ").lower() in ("y", "yes"):
                return True
    screen.problem("warning", f"{describe_untrusted(path, settings)} To use them, run `tierline trust` there.")
    return False


def describe_untrusted(path: object, settings: list[str]) -> str:
    shown = [abbreviate(setting) for setting in settings[:NAMED_SETTINGS]]
    if more := len(settings) - len(shown):
        shown.append(f"and {more} more")
    return f"{path} is not trusted, so these settings are left out: {'; '.join(shown)}."
