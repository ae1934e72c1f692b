"""Tells the model of plan mode, which it would otherwise learn of one denial at a time."""

from tierline.core.context import Context
from tierline.core.plugin import Plugin
from tierline.governance.policy.modes import PermissionModePolicy

PLAN_MODE_INSTRUCTIONS = (
    "Plan mode is on, so nothing can be changed. Investigate, and answer with a plan: the files to change, how, "
    "and how to check the result. The user changes the mode when they want it carried out."
)


class PlanModePlugin(Plugin):
    def __init__(self, permissions: PermissionModePolicy) -> None:
        self._permissions = permissions

    async def instructions(self, ctx: Context) -> str | None:
        return PLAN_MODE_INSTRUCTIONS if self._permissions.mode == "plan" else None
