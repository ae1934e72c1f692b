"""The commands that show or change how the agent works, and what it may do."""

from typing import get_args

from tierline.channels.common import layout
from tierline.channels.slash import reports
from tierline.channels.slash.host import CommandChoice, SlashCommandHost, show_text
from tierline.coding.automatic_answers import RuleScope
from tierline.core.errors import UsageError
from tierline.foundation.models.settings import ReasoningEffort
from tierline.governance.policy.modes import PERMISSION_MODES, validate_permission_mode

_SCOPE_LABELS: dict[RuleScope, str] = {
    "configuration": "from the configuration",
    "project": "always in this project",
    "session": "for this session",
}
_PERMISSIONS_USAGE = (
    "/permissions allow RULE adds a rule for this session, /permissions always RULE adds one for this project, and "
    "/permissions forget removes one. A rule looks like edit_file, shell(pytest *) or shell+git(git commit *)."
)


async def model(host: SlashCommandHost, spec: str) -> None:
    if spec:
        host.coding.set_model(spec)
    how = "" if spec else " Change it with /model PROVIDER:NAME. `tierline models` lists the providers."
    show_text(host, f"The model is {host.coding.model.name}.{how}")


async def mode(host: SlashCommandHost, name: str) -> None:
    if not name:
        rows = (("▸" if one == host.coding.mode else " ", one, summary) for one, summary in PERMISSION_MODES.items())
        host.show(layout.grid(rows, "cyan", "bold", "dim"))
    else:
        chosen = validate_permission_mode(name.lower())
        host.coding.set_mode(chosen)
        show_text(host, f"The mode is {chosen}. {PERMISSION_MODES[chosen]}.")


async def effort(host: SlashCommandHost, level: str) -> None:
    if level:
        host.coding.set_effort(level.lower())
    current = host.coding.effort or "the model's own default"
    how = (
        "It applies from the next message."
        if level
        else f"Change it with /effort {'|'.join(get_args(ReasoningEffort))}."
    )
    show_text(host, f"The effort is {current}. {how}")


async def permissions(host: SlashCommandHost, argument: str) -> None:
    coding = host.coding
    match argument.split(maxsplit=1):
        case []:
            rows = [(rule.verdict, rule.text, _SCOPE_LABELS[rule.scope]) for rule in coding.permission_rules()]
            show_text(host, f"The mode is {coding.mode}. {PERMISSION_MODES[coding.mode]}.")
            host.show(reports.grid_or_hint(rows, "There are no rules.", "cyan", "", "dim"))
            show_text(host, _PERMISSIONS_USAGE, "dim")
        case [("allow" | "always") as verb, rule]:
            scope: RuleScope = "session" if verb == "allow" else "project"
            coding.allow(_unquote(rule), scope)
            show_text(host, f"{_unquote(rule)} is allowed {_SCOPE_LABELS[scope]}. A rule that denies still wins.")
        case ["forget", *given]:
            if rule := _unquote(given[0]) if given else await _choose_rule(host):
                coding.forget(rule)
                show_text(host, f"Forgot {rule}.")
        case _:
            raise UsageError(_PERMISSIONS_USAGE)


async def _choose_rule(host: SlashCommandHost) -> str:
    if not (rules := [rule for rule in host.coding.permission_rules() if rule.scope != "configuration"]):
        raise UsageError("There is no remembered rule to forget.")
    choices = [CommandChoice(one.text, _SCOPE_LABELS[one.scope], f"/permissions forget {one.text}") for one in rules]
    at = await host.choose("Forget which rule?", choices)
    return "" if at is None else rules[at].text


async def add_dir(host: SlashCommandHost, path: str) -> None:
    if not path:
        raise UsageError("Name a folder, as in /add-dir ../library.")
    folder = host.coding.add_dir(_unquote(path))
    show_text(host, f"The agent can now work in {folder} too. A rewind does not cover it.")


def _unquote(text: str) -> str:
    """People quote an argument as they would in a shell."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
