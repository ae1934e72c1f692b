"""The hub, which every served channel is a client of. It decides on access and runs sessions, for any protocol."""

from tierline.channels.hub.auth import Caller, ConflictError, ForbiddenError, NotFoundError
from tierline.channels.hub.hub import Hub
from tierline.channels.hub.notification import QuestionNotification
from tierline.channels.hub.runner import ServedAgent

__all__ = ["Caller", "ConflictError", "ForbiddenError", "Hub", "NotFoundError", "QuestionNotification", "ServedAgent"]
