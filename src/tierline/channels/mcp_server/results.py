"""Converts tools and their results to MCP's types. Whatever did not plainly succeed is an error result."""

import base64
from urllib.parse import quote

import mcp_types as types

from tierline.capabilities.mcp.taint import LABELS_KEY, shared_labels
from tierline.core.events import ToolFinished
from tierline.core.json_values import as_text
from tierline.core.messages import Attachment
from tierline.core.tools import Tool
from tierline.governance.budget import LARGER_BUDGET_ADVICE
from tierline.orchestration.kernel.recovery import REPEAT_NEEDS_APPROVAL

# What the kernel says of a session, and is not so for a client: its next call is another session.
_SESSION_ONLY_SENTENCES = (REPEAT_NEEDS_APPROVAL, LARGER_BUDGET_ADVICE)


def to_mcp_tool(tool: Tool) -> types.Tool:
    is_read = tool.effect == "read"
    is_open_world = bool(tool.labels & {"untrusted", "sends"})
    hints = types.ToolAnnotations(
        read_only_hint=is_read,
        destructive_hint=not is_read,
        idempotent_hint=is_read or tool.effect == "idempotent",
        # A composite's steps may be anything.
        open_world_hint=None if tool.effect == "composite" and not is_open_world else is_open_world,
    )
    schema = {"type": "object"} | tool.spec.parameters
    meta = {LABELS_KEY: shared_labels(tool.labels)}
    return types.Tool(
        name=tool.name, description=tool.spec.description, input_schema=schema, annotations=hints, _meta=meta
    )


def call_result(session: str, finished: ToolFinished) -> types.CallToolResult:
    if finished.outcome != "ok":
        return error_result(session, as_text(finished.value), finished.outcome)
    value = finished.value
    texts = [text for text in (finished.note, None if value is None else as_text(value)) if text is not None]
    content: list[types.ContentBlock] = [types.TextContent(text=text) for text in texts]
    content += [_content_block(session, file) for file in finished.files]
    structured = value if isinstance(value, dict) else None
    return types.CallToolResult(content=content, structured_content=structured, _meta=_result_meta(session, "ok"))


def repeated_call_result(session: str, finished: ToolFinished) -> types.CallToolResult:
    """The reply to an answer that is sent again. It gives the result, in case the first reply was lost."""
    ending = "succeeded, with this result" if finished.outcome == "ok" else "did not succeed"
    message = f"This call has already ended, and was not run again. It {ending}: {as_text(finished.value)}"
    return error_result(session, message, "repeated")


def error_result(session: str, message: str, outcome: str = "error") -> types.CallToolResult:
    for sentence in _SESSION_ONLY_SENTENCES:
        message = message.replace(f" {sentence}", "")
    return types.CallToolResult(
        content=[types.TextContent(text=message)], is_error=True, _meta=_result_meta(session, outcome)
    )


def _content_block(session: str, file: Attachment) -> types.ContentBlock:
    data = base64.b64encode(file.data).decode()
    if file.media_type.startswith("image/"):
        return types.ImageContent(data=data, mime_type=file.media_type)
    uri = f"tierline://{session}/{quote(file.name)}"
    return types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri, mime_type=file.media_type, blob=data))


def _result_meta(session: str, outcome: str) -> dict[str, str]:
    return {"tierline/session": session, "tierline/outcome": outcome}
