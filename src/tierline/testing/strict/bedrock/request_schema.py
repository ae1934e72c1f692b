"""The schema of a Converse request, from botocore 1.45.8's bedrock-runtime model. Unknown members are refused."""

import re
from collections.abc import Callable
from typing import Any

from tierline.testing.strict.rules import RequestRejectedError

ShapeValidator = Callable[[Any, str], None]  # Checks a value, given its path.


def _expect(condition: object, path: str, constraint: str) -> None:
    if not condition:
        raise RequestRejectedError(
            f"1 validation error detected: Value at '{path.lstrip('.')}' failed to satisfy constraint: "
            f"Member must {constraint}"
        )


def _check_length(value: Any, path: str, minimum: int, maximum: float) -> None:
    _expect(len(value) >= minimum, path, f"have length greater than or equal to {minimum}")
    _expect(len(value) <= maximum, path, f"have length less than or equal to {maximum}")


def _any(value: Any, path: str) -> None:
    """A document, or a part of the request that no script can tell from its absence."""


def _boolean(value: Any, path: str) -> None:
    _expect(isinstance(value, bool), path, "be a boolean")


def _text(minimum: int = 0, maximum: float = float("inf"), pattern: str | None = None) -> ShapeValidator:
    def check(value: Any, path: str) -> None:
        _expect(isinstance(value, str), path, "be a string")
        _check_length(value, path, minimum, maximum)
        _expect(not pattern or re.fullmatch(pattern, value), path, f"satisfy regular expression pattern: {pattern}")

    return check


def _number(kind: Any, minimum: int, maximum: float = float("inf")) -> ShapeValidator:
    def check(value: Any, path: str) -> None:
        _expect(isinstance(value, kind) and not isinstance(value, bool), path, "be a number")
        _expect(value >= minimum, path, f"have value greater than or equal to {minimum}")
        _expect(value <= maximum, path, f"have value less than or equal to {maximum}")

    return check


def _enum(*values: str) -> ShapeValidator:
    return lambda value, path: _expect(value in values, path, f"satisfy enum value set: [{', '.join(values)}]")


def _list(member: ShapeValidator, minimum: int = 0, maximum: float = float("inf")) -> ShapeValidator:
    def check(value: Any, path: str) -> None:
        _expect(isinstance(value, list), path, "be a list")
        _check_length(value, path, minimum, maximum)
        for number, item in enumerate(value, 1):
            member(item, f"{path}.{number}.member")

    return check


def _structure(*required: str, **members: ShapeValidator) -> ShapeValidator:
    def check(value: Any, path: str) -> None:
        _expect(isinstance(value, dict), path, "be a structure")
        for name in required:
            _expect(value.get(name) is not None, f"{path}.{name}", "not be null")
        for name, inner in value.items():
            _expect(name in members, f"{path}.{name}", f"be one of: {', '.join(members)}")
            members[name](inner, f"{path}.{name}")

    return check


def _union(**members: ShapeValidator) -> ShapeValidator:
    def check(value: Any, path: str) -> None:
        _structure(**members)(value, path)
        _expect(len(value) == 1, path, f"set exactly one of: {', '.join(members)}")

    return check


_NAME = _text(1, 64, "[a-zA-Z0-9_-]+")
_ID = _text(1, 64, "[a-zA-Z0-9_.:-]+")
_CACHE_POINT = _structure("type", type=_enum("default"), ttl=_enum("5m", "1h"))
_S3 = _structure("uri", uri=_text(1, 1024, "s3://.+"), bucketOwner=_text(pattern="[0-9]{12}"))
_IMAGE = _structure(
    "format",
    "source",
    format=_enum("png", "jpeg", "gif", "webp"),
    source=_union(bytes=_text(1), s3Location=_S3),
    error=_any,
)
_DOCUMENT = _structure(
    "name",
    "source",
    format=_enum("pdf", "csv", "doc", "docx", "xls", "xlsx", "html", "txt", "md"),
    name=_text(1, 200),
    source=_union(bytes=_text(1), s3Location=_S3, text=_text(), content=_list(_union(text=_text()))),
    context=_text(),
    citations=_structure("enabled", enabled=_boolean),
)
_RESULT_BLOCK = _union(json=_any, text=_text(), image=_IMAGE, document=_DOCUMENT, video=_any, searchResult=_any)
_BLOCK = _union(
    text=_text(),
    image=_IMAGE,
    document=_DOCUMENT,
    toolUse=_structure(
        "toolUseId", "name", "input", toolUseId=_ID, name=_NAME, input=_any, type=_enum("server_tool_use")
    ),
    toolResult=_structure(
        "toolUseId",
        "content",
        toolUseId=_ID,
        content=_list(_RESULT_BLOCK),
        status=_enum("success", "error"),
        type=_text(),
    ),
    cachePoint=_CACHE_POINT,
    reasoningContent=_union(reasoningText=_structure("text", text=_text(), signature=_text()), redactedContent=_text()),
    video=_any,
    audio=_any,
    guardContent=_any,
    citationsContent=_any,
    searchResult=_any,
    toolAddition=_any,
    toolRemoval=_any,
)
_TOOL = _union(
    toolSpec=_structure(
        "name", "inputSchema", name=_NAME, description=_text(1), inputSchema=_union(json=_any), strict=_boolean
    ),
    systemTool=_structure("name", name=_NAME),
    cachePoint=_CACHE_POINT,
)
_FORMAT = _structure(
    "type",
    "structure",
    type=_enum("json_schema"),
    structure=_union(jsonSchema=_structure("schema", schema=_text(), name=_text(), description=_text())),
)
_REQUEST = _structure(
    messages=_list(_structure("role", "content", role=_enum("user", "assistant", "system"), content=_list(_BLOCK))),
    system=_list(_union(text=_text(1), guardContent=_any, cachePoint=_CACHE_POINT)),
    inferenceConfig=_structure(
        maxTokens=_number(int, 1),
        temperature=_number(int | float, 0, 1),
        topP=_number(int | float, 0, 1),
        stopSequences=_list(_text(1), maximum=2500),
    ),
    toolConfig=_structure(
        "tools",
        tools=_list(_TOOL, minimum=1),
        toolChoice=_union(auto=_structure(), any=_structure(), tool=_structure("name", name=_NAME)),
    ),
    outputConfig=_structure(textFormat=_FORMAT, effort=_text(maximum=16)),
    additionalModelRequestFields=_any,
    additionalModelResponseFieldPaths=_list(_text(1, 256), maximum=10),
    performanceConfig=_structure(latency=_enum("standard", "optimized")),
    serviceTier=_structure("type", type=_enum("priority", "default", "flex", "reserved")),
    projectIdentifier=_text(1, 2048),
    guardrailConfig=_any,
    promptVariables=_any,
    requestMetadata=_any,
)


def check_body(body: dict[str, Any]) -> None:
    _REQUEST(body, "")
