"""Mocks of OpenAI's server tools in the Responses API: their declarations, and their items in a response.

Sources: the types of openai 3.76.1 and recorded traffic.
"""

from collections.abc import Iterator

from tierline.core.messages import Reply, ServerToolCall
from tierline.testing.strict import server_tool_calls
from tierline.testing.strict.openai import models
from tierline.testing.strict.protocol import Json, StrictRequest
from tierline.testing.strict.rules import RequestRejectedError, require

CALL_ITEM_TYPES = {"web_search_call": "web_search", "code_interpreter_call": "code_execution"}

_WEB_TOOL_NAMES = ("web_search", "web_fetch")  # The one tool also opens pages.
_SCRIPT_NAMES_BY_TYPE = {
    "web_search": _WEB_TOOL_NAMES,
    "web_search_2025_08_26": _WEB_TOOL_NAMES,
    "web_search_preview": _WEB_TOOL_NAMES,
    "web_search_preview_2025_03_11": _WEB_TOOL_NAMES,
    "code_interpreter": ("code_execution",),
}
_CONTAINER_ID = "cntr_strict"


def declare_tool(exchange: StrictRequest, tool: Json, path: str) -> None:
    """Check a tool that is no function. One that no script can use, such as file search, is let through."""
    type = tool["type"]
    if type not in _SCRIPT_NAMES_BY_TYPE:
        misnamed = type.startswith(("web_search", "web_fetch", "code_execution"))
        if misnamed and models.find_gpt_model(exchange):
            raise RequestRejectedError(f"Invalid value: '{type}'.", code="invalid_value", param=f"{path}.type")
        return
    require(exchange.service.cloud != "aws", f"Tool type '{type}' is not supported.")
    if type == "code_interpreter":
        container = tool.get("container")
        if not container:
            param = f"{path}.container"
            raise RequestRejectedError(
                f"Missing required parameter: '{param}'.", code="missing_required_parameter", param=param
            )
        if isinstance(container, str) and container != _CONTAINER_ID:
            raise RequestRejectedError(f"Container with id '{container}' not found.", status=404)
    exchange.server_tools.update(dict.fromkeys(_SCRIPT_NAMES_BY_TYPE[type], tool))


def read_call(item: Json, position: int) -> ServerToolCall:
    """A call that came back. Nothing is stored here, so it must be whole."""
    if item["type"] == "code_interpreter_call":
        require(item.get("id"), "Missing required parameter: 'id' of a code_interpreter_call.")
        require(item.get("container_id") == _CONTAINER_ID, "A code_interpreter_call needs its container_id.")
        return ServerToolCall("code_execution", {"code": item.get("code")}, position=position)
    require(item.get("id") and item.get("action"), "A web_search_call needs its id and its action.")
    action = item["action"]
    if action["type"] == "search":
        return ServerToolCall("web_search", {"query": action.get("query")}, position=position)
    return ServerToolCall("web_fetch", {"url": action.get("url")}, position=position)


def call_item(exchange: StrictRequest, call: ServerToolCall, reply: Reply) -> Json:
    """What a call found is sent only if the request includes it."""
    include = exchange.body.get("include") or ()
    if call.name == "code_execution":
        outputs = [{"type": "logs", "logs": call.result}] if "code_interpreter_call.outputs" in include else None
        code = server_tool_calls.executed_code(call)
        return {"type": "code_interpreter_call", "container_id": _CONTAINER_ID, "code": code, "outputs": outputs}
    if call.name == "web_fetch":
        return {"type": "web_search_call", "action": {"type": "open_page", "url": server_tool_calls.fetch_url(call)}}
    queries = server_tool_calls.search_queries(call)
    action: Json = {"type": "search", "query": queries[0], "queries": queries}
    if "web_search_call.action.sources" in include:
        action["sources"] = [{"type": "url", "url": url} for url in server_tool_calls.search_sources(call, reply)]
    return {"type": "web_search_call", "action": action}


def citation_annotations(reply: Reply, span: slice) -> list[Json]:
    """The citations that start in one message. Their offsets count from the start of that message."""
    return [
        {
            "type": "url_citation",
            "url": citation.url,
            "title": citation.title,
            "start_index": citation.start - span.start,
            "end_index": min(citation.end, span.stop) - span.start,
        }
        for citation in reply.citations
        if span.start <= citation.start < span.stop
    ]


def progress_events(item: Json) -> Iterator[tuple[str, Json]]:
    """The events between the start of a call's item and its end."""
    type = item["type"]
    yield f"{type}.in_progress", {}
    if type == "code_interpreter_call":
        yield "code_interpreter_call_code.delta", {"delta": item["code"]}
        yield "code_interpreter_call_code.done", {"code": item["code"]}
    yield f"{type}.{'searching' if type == 'web_search_call' else 'interpreting'}", {}
    yield f"{type}.completed", {}
