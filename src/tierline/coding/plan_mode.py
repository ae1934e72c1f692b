"""Tells the model of plan mode, which it would otherwise learn of one denial at a time.

Where a person can change the mode, that is said in a message, so that the system prompt and its cache stay the same.
"""

from tierline.coding.automatic_answers import AutomaticAnswers
from tierline.core.context import Context
from tierline.core.events import Event, ValueRecorded
from tierline.core.plugin import Plugin
from tierline.governance.policy.modes import PermissionModePolicy
from tierline.orchestration.session_client import model_note
from tierline.orchestration.state.session_state import SessionState

CARRY_OUT_GOAL = "I approve the plan. Carry it out."
_PLAN_MODE_ON = (
    "Plan mode is on, so nothing can be changed: do not edit, and run only plain commands that look, such as ls, rg, "
    "find, sed -n and git diff. Investigate, and answer with a plan: the files to change, how, and how to check the "
    "result. The user then decides whether it is carried out."
)
_PLAN_MODE_OFF = "Plan mode is off, so you can edit and run commands again."
_WAS_PLANNING = "tierline.plan_mode"  # A session's value.


class PlanModePlugin(Plugin):
    def __init__(self, permissions: PermissionModePolicy, automatic: AutomaticAnswers) -> None:
        self._permissions = permissions
        self._automatic = automatic

    async def instructions(self, ctx: Context) -> str | None:
        return _PLAN_MODE_ON if self._permissions.mode == "plan" and not self._automatic.attended else None

    def goal_events(self, state: SessionState) -> list[Event]:
        was_planning = bool(state.values.get(_WAS_PLANNING))
        if self._permissions.mode != "plan":
            return [ValueRecorded(False, _WAS_PLANNING), model_note(_PLAN_MODE_OFF)] if was_planning else []
        return [ValueRecorded(True, _WAS_PLANNING), model_note(_PLAN_MODE_ON)] if self._automatic.attended else []
