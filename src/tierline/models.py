"""What a model backend needs: its protocol, and the messages of a request and a reply."""

from tierline.core.messages import (
    Attachment,
    Citation,
    Message,
    ModelBackend,
    ModelLimits,
    ModelStreamHandler,
    Reply,
    Request,
    ServerToolCall,
    ToolCall,
    ToolMessage,
    ToolSpec,
    Usage,
    UserMessage,
)

__all__ = [
    "Attachment",
    "Citation",
    "Message",
    "ModelBackend",
    "ModelLimits",
    "ModelStreamHandler",
    "Reply",
    "Request",
    "ServerToolCall",
    "ToolCall",
    "ToolMessage",
    "ToolSpec",
    "Usage",
    "UserMessage",
]
