"""A placeholder for a model that cannot be set up.

A server of tools can do without a model, as it must when the client that starts it passes on no keys.
"""

from dataclasses import dataclass

from tierline.core.errors import ModelError
from tierline.core.messages import ModelStreamHandler, Reply, Request


@dataclass(frozen=True)
class MissingModel:
    """Stands for a model that cannot be set up. That matters only to a tool that turns to it."""

    problem: str
    name = "none"
    base_url = window = None
    secrets = ()

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        raise ModelError(f"The server has no model. {self.problem}")
