"""Converts MCP content blocks to a tool's result. Data reaches the model once, and never as base64."""

import base64
from collections.abc import Iterable
from typing import Any

import mcp_types as types
import msgspec

from tierline.core.errors import Outcome, ToolError
from tierline.core.json_values import as_text, digest
from tierline.core.limits import MAX_FILE_BYTES, MAX_FILES
from tierline.core.tools import WithFiles
from tierline.foundation.files.attachments import media_type


def convert_call_result(result: types.CallToolResult) -> object:
    value = convert_content(result.content, result.structured_content)
    if result.is_error:  # A server that is Tierline says when it does not know itself.
        outcome: Outcome = "unknown" if (result.meta or {}).get("tierline/outcome") == "unknown" else "error"
        raise ToolError(result_text(value) or "The tool failed.", outcome=outcome)
    return value


def result_text(value: object) -> str:
    return as_text(value.value if isinstance(value, WithFiles) else value)


def convert_content(blocks: Iterable[Any], structured: Any = None) -> object:
    texts: list[str] = []
    files: list[bytes] = []
    for block in blocks:
        match item := getattr(block, "resource", block):
            case types.TextContent() | types.TextResourceContents():
                texts.append(item.text)
            case types.ResourceLink():
                texts.append(f"[Resource {item.name}: {item.uri}]")
            case _:
                encoded = getattr(item, "data", None) or getattr(item, "blob", "")
                texts.append(_attach_file(encoded, item.mime_type, files))
                if structured is not None and encoded and encoded[:200] in as_text(structured):
                    structured = None  # It only repeats the blocks.
    value = "\n".join(texts) if structured is None else _merge_structured_content(texts, structured)
    return WithFiles(value, files) if files else value


def _attach_file(encoded: str, declared_type: str | None, files: list[bytes]) -> str:
    try:
        data = base64.b64decode(f"{encoded}==", altchars=b"-_")  # Also with no padding, or in the alphabet for URLs.
    except ValueError:
        data = b""
    fits = len(files) < MAX_FILES and sum(map(len, files)) + len(data) <= MAX_FILE_BYTES
    if fits and (kind := media_type(data)):
        files.append(data)
        return f"[Attached: {kind}]"
    return f"[Left out, as it cannot be shown: {declared_type or 'data'}, {len(data):,} bytes]"


def _merge_structured_content(texts: list[str], data: Any) -> object:
    """As a rule the text is the data again. It is kept only where it says something else."""
    same = [data]
    if isinstance(data, dict) and len(data) == 1:
        ((key, inner),) = data.items()
        if key == "result" or texts == [inner]:  # The wrapper of a value that is no object.
            data = inner
            same.append(inner)
            if isinstance(inner, list):
                same += inner
    known = set(map(digest, same))
    other = [text for text in texts if text and digest(text) not in known]
    other = [text for text in other if digest(_try_parse_json(text)) not in known]
    return "\n".join([*other, as_text(data)]) if other else data


def _try_parse_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text
