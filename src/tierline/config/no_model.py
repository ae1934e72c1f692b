"""A server of tools can do without a model, as it must when the client that starts it passes on no keys."""

from dataclasses import dataclass

from tierline.core.errors import ModelError
from tierline.core.messages import Listener, Reply, Request


@dataclass(frozen=True)
class NoModel:
    """Stands for a model that cannot be set up. That matters only to a tool that turns to it."""

    problem: str
    name = "none"
    base_url = window = None
    secrets = ()

    async def reply(self, request: Request, listener: Listener) -> Reply:
        raise ModelError(f"The server has no model. {self.problem}")
