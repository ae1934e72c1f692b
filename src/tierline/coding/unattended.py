"""Does not offer `ask_user` in a run that was started with `--yes` and has nobody to answer, since it would stop."""

from collections.abc import Awaitable, Callable

from tierline.coding.automatic_answers import AutomaticAnswers
from tierline.core.context import Context
from tierline.core.messages import Reply, Request
from tierline.core.plugin import Plugin


class UnattendedRunPlugin(Plugin):
    def __init__(self, automatic: AutomaticAnswers) -> None:
        self._automatic = automatic

    async def around_model(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        if self._automatic.yes and not self._automatic.attended:
            request = request.replace(tools=tuple(tool for tool in request.tools if tool.name != "ask_user"))
        return await proceed(request)
