"""Prompts on plain lines for approvals, input and trust. The person sees all that they would approve."""

import json
import re
import shutil
from collections.abc import Sequence
from typing import Any

import msgspec

from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.channels.common.screen import ConsoleScreen, abbreviate, escape_text
from tierline.coding.session import AlwaysAllow
from tierline.core.errors import UsageError
from tierline.core.forms import field_choices, form_fields, parse_field_value
from tierline.core.results import Answer, Question

_FILE_MODE_CHANGE = re.compile(r"^[ \t]*new (mode|file mode \d*755)", re.MULTILINE)


def show_question(screen: ConsoleScreen, question: Question, changes: Sequence[FileChange] = ()) -> None:
    title = f"Approve {question.tool}?" if question.kind == "approval" else f"{question.tool} asks:"
    screen.line((f"? {title}", "bold yellow"), (f"  {question.id} at {question.path}", "dim"))
    _show_changes(screen, changes)
    for name, value in () if diff_shows_whole_call(changes, question.arguments) else question.arguments.items():
        if isinstance(value, str) and "\n" in value:
            screen.line((f"    {name}:", "cyan"))
            for line in value.removesuffix("\n").split("\n"):
                screen.line(("    │ ", "dim"), line)
        else:
            screen.line((f"    {name}: ", "cyan"), json.dumps(value, ensure_ascii=False))
    screen.line((f"  {question.prompt}", "dim" if question.cause == "policy" else ""))
    for number, option in enumerate(question.options, 1):
        screen.line((f"    {number}. ", "cyan"), abbreviate(option, 300))
    for name, field in form_fields(question.schema).items():
        if question.kind == "approval":
            screen.line((f"    Yes sets {abbreviate(name)}. {abbreviate(field.get('description', ''), 300)}", "dim"))
        elif not screen.interactive:
            screen.line(f"    {_field_label(name, field)}")


def diff_shows_whole_call(changes: Sequence[FileChange], arguments: dict[str, Any]) -> bool:
    """Whether a diff can stand for its call. It cannot if more than text changes, such as a file's mode."""
    textual = bool(changes) and all(change.before != change.after for change in changes)
    return textual and not _FILE_MODE_CHANGE.search(str(arguments.get("patch")))


def _show_changes(screen: ConsoleScreen, changes: Sequence[FileChange]) -> None:
    for change in changes:
        from tierline.channels.common.diffs import draw_change

        for line in draw_change(change, shutil.get_terminal_size((200, 24)).columns - 5):
            screen.line("    ", *((part.text, str(part.style or "")) for part in line))


def prompt_for_answer(
    screen: ConsoleScreen, question: Question, changes: Sequence[FileChange], rules: Sequence[str]
) -> Answer | None:
    """Returns None if the person leaves it for later."""
    show_question(screen, question, changes)
    if rules:
        screen.line((f"  Always allows, in this project: {', '.join(rules)}", "dim"))
    try:
        if question.kind == "input" and question.schema is None:
            value = screen.ask("  Your answer (or nothing, to answer later): ")
            numbered = {str(number): option for number, option in enumerate(question.options, 1)}
            return Answer(value=value if value in question.options else numbered.get(value, value)) if value else None
        edit = "" if question.cause == "tool" else ", [e]dit"
        yes = "Fill it in? [y]es" if question.kind == "input" else "[y]es, [a]lways" if rules else "[y]es"
        while True:
            match screen.ask(f"  {yes}, [n]o{edit} or [l]ater: ").lower():
                case "a" | "always" if rules:
                    return AlwaysAllow()
                case "y" | "yes":
                    form = _fill_form(screen, question.schema or {}) if question.kind == "input" else None
                    return Answer(approve=True, value=form)
                case "n" | "no":
                    return Answer(approve=False, reason=screen.ask("  Reason for the model (optional): ") or None)
                case "e" | "edit" if edit:
                    if arguments := _edit_arguments(screen, question):
                        return Answer(approve=True, arguments=arguments)
                case "l" | "later":
                    return None
    except EOFError:
        return None


def _fill_form(screen: ConsoleScreen, schema: dict[str, Any]) -> dict[str, Any]:
    form: dict[str, Any] = {}
    for name, field in form_fields(schema).items():
        needed = name in (schema.get("required") or ()) and field.get("default") is None
        while name not in form and ((text := screen.ask(escape_text(f"    {_field_label(name, field)}: "))) or needed):
            try:
                form |= {name: parse_field_value(name, field, text)} if text else {}
            except UsageError as error:
                screen.problem("error", str(error))
    return form


def _field_label(name: str, field: dict[str, Any]) -> str:
    kind = " | ".join(map(str, field_choices(field))) or field.get("type")
    default = f"by default {field['default']}" if field.get("default") is not None else None
    return abbreviate(f"{name} ({'; '.join(map(str, filter(None, [field.get('description'), kind, default])))})", 300)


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


def ask_for_trust(screen: ConsoleScreen, path: object, powers: list[str]) -> bool:
    """Ask whether a folder is to be trusted. With no terminal, say what is left out."""
    if screen.interactive:
        screen.line((f"? {path} is not trusted yet. It sets:", "bold yellow"))
        for power in powers:
            screen.line(f"    {power}")
        try:
            if screen.ask("  Trust it from now on? [y/N]: ").lower() in ("y", "yes"):
                return True
        except EOFError:
            pass
    screen.problem(
        "warning",
        f"{path} is not trusted, so these settings are left out: {'; '.join(powers)}. "
        "To use them, run `tierline trust` there, or name its tierline.toml with --config.",
    )
    return False
