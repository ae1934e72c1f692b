"""Keeps `ask_user` from stopping a run that was started with `--yes` and has nobody to answer."""

from typing import cast

from tierline.coding.automatic_answers import AutomaticAnswers
from tierline.core.context import Context, InternalContext
from tierline.core.errors import ToolError
from tierline.core.messages import ToolCall
from tierline.core.plugin import Plugin


class UnattendedRunPlugin(Plugin):
    def __init__(self, automatic: AutomaticAnswers) -> None:
        self._automatic = automatic

    async def prepare_call(self, ctx: Context, call: ToolCall) -> None:
        if call.name != "ask_user" or self._automatic.attended or not self._automatic.yes:
            return
        if cast(InternalContext, ctx).step_status("answer") == "new":  # One that was asked earlier keeps its answer.
            raise ToolError("nobody is there to answer. Choose what is most reasonable, and say what you assumed")
