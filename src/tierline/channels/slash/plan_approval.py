"""The approval of a plan: the choices that each channel offers, and /implement, which makes one of them."""

from tierline.channels.slash.host import CommandChoice, SlashCommandHost
from tierline.coding.session import CodingSession
from tierline.core.errors import UsageError
from tierline.core.results import Result
from tierline.governance.policy.modes import PermissionMode, validate_permission_mode

PLAN_QUESTION = "Carry out this plan?"
PLAN_CHOICES: dict[PermissionMode, CommandChoice] = {
    "auto": CommandChoice("Yes, in auto mode", "asks only to leave the sandbox", "/implement auto"),
    "auto-edit": CommandChoice("Yes, in auto-edit mode", "asks before commands", "/implement auto-edit"),
    "ask": CommandChoice("Yes, in ask mode", "asks before edits and commands", "/implement ask"),
}


def is_plan_ready(coding: CodingSession, result: Result) -> bool:
    return coding.mode == "plan" and result.status == "completed"


async def implement(host: SlashCommandHost, name: str) -> str | None:
    if not await host.coding.turns():
        raise UsageError("There is no plan yet. Give /mode plan, and say what you want.")
    if name:
        if (mode := validate_permission_mode(name.lower())) == "plan":
            raise UsageError(f"Plan mode changes nothing. Give one of: {', '.join(PLAN_CHOICES)}.")
    elif (at := await host.choose(PLAN_QUESTION, list(PLAN_CHOICES.values()))) is not None:
        mode = list(PLAN_CHOICES)[at]
    else:
        return None
    return host.coding.carry_out_plan(mode)
