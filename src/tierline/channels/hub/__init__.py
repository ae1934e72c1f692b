"""The hub, which every served channel is a client of. It decides on access and runs sessions, for any protocol."""

from tierline.channels.hub.auth import Caller
from tierline.channels.hub.hub import Hub
from tierline.channels.hub.notification import QuestionNotification
from tierline.channels.hub.runner import ServedAgent
from tierline.channels.hub.session_settings import SessionInfo
from tierline.channels.hub.signal_receipt import SignalReceipt
from tierline.core.errors import ConflictError, ForbiddenError, NotFoundError

__all__ = [
    "Caller",
    "ConflictError",
    "ForbiddenError",
    "Hub",
    "NotFoundError",
    "QuestionNotification",
    "ServedAgent",
    "SessionInfo",
    "SignalReceipt",
]
