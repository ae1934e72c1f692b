"""What every served channel is a client of. Access is decided here, and runs go on here, whatever the protocol."""

from tierline.channels.hub.auth import Caller, ConflictError, ForbiddenError, NotFoundError
from tierline.channels.hub.hub import Hub
from tierline.channels.hub.runner import ServedAgent

__all__ = ["Caller", "ConflictError", "ForbiddenError", "Hub", "NotFoundError", "ServedAgent"]
