"""Mocks of Gemini's server tools: their declarations, their parts in a reply, and grounding metadata.

Sources: the types of google-genai 3.12.0, pydantic-ai 2.84.0 (models/google.py) and recorded traffic.
"""

from collections.abc import Iterator
from uuid import uuid4

from tierline.core.messages import Reply, ServerToolCall
from tierline.testing.strict import server_tool_calls
from tierline.testing.strict.gemini import models
from tierline.testing.strict.protocol import Json, StrictRequest
from tierline.testing.strict.rules import require

_SCRIPT_NAMES = {"googleSearch": "web_search", "urlContext": "web_fetch", "codeExecution": "code_execution"}
_TOOL_TYPES = {"web_search": "GOOGLE_SEARCH_WEB", "web_fetch": "URL_CONTEXT"}
_INCLUDE_INVOCATIONS_FLAG = "includeServerSideToolInvocations"


def declare_tools(exchange: StrictRequest, tools: list[Json], config: Json) -> None:
    declared = [name for tool in tools for key, name in _SCRIPT_NAMES.items() if tool.get(key) is not None]
    for name in declared:
        exchange.server_tools[name] = {_INCLUDE_INVOCATIONS_FLAG: config.get(_INCLUDE_INVOCATIONS_FLAG)}
    on_vertex = exchange.service.cloud == "google"
    require(
        not on_vertex or _INCLUDE_INVOCATIONS_FLAG not in config,
        f"Invalid JSON payload received. Unknown name \"{_INCLUDE_INVOCATIONS_FLAG}\" at 'tool_config': "
        "Cannot find field.",
    )
    if not (model := models.find_gemini_model(exchange.name)):
        return
    mixed = declared and any(tool.get("functionDeclarations") for tool in tools)
    if not model.since_gemini_3:
        require(
            not config.get(_INCLUDE_INVOCATIONS_FLAG),
            f"Tool call context circulation is not enabled for models/{exchange.name}",
        )
        require(not mixed, "Built-in tools and Function Calling cannot be combined in the same request.")
    require(
        not mixed or on_vertex or config.get(_INCLUDE_INVOCATIONS_FLAG),
        "Please enable tool_config.include_server_side_tool_invocations to use Built-in tools with Function calling.",
    )


def read_calls(parts: list[Json]) -> tuple[ServerToolCall, ...]:
    """The calls that came back as parts. Each needs its result, and a search or a fetch its signature."""
    calls = [part for part in parts if "toolCall" in part]
    results = [part for part in parts if "toolResponse" in part]
    require(
        [part["toolCall"].get("id") for part in calls] == [part["toolResponse"].get("id") for part in results],
        "Each tool_call part needs its tool_response part.",
    )
    require(all(part.get("thoughtSignature") for part in calls), "A tool_call part lacks its thought_signature.")
    names = {type: name for name, type in _TOOL_TYPES.items()}
    invocations = [part["toolCall"] for part in calls]
    web = [ServerToolCall(names.get(call.get("toolType"), "web_search"), call.get("args", {})) for call in invocations]
    programs = [part["executableCode"] for part in parts if "executableCode" in part]
    return (*web, *(ServerToolCall("code_execution", {"code": code["code"]}) for code in programs))


def call_parts(exchange: StrictRequest, call: ServerToolCall) -> Iterator[Json]:
    """Without the flag, a search or a fetch shows only in the metadata."""
    if call.name == "code_execution":
        yield {"executableCode": {"language": "PYTHON", "code": server_tool_calls.executed_code(call)}}
        yield {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": call.result}}
        return
    if not exchange.server_tools[call.name][_INCLUDE_INVOCATIONS_FLAG]:
        return
    response: Json
    if call.name == "web_search":
        arguments = {"queries": server_tool_calls.search_queries(call)}
        response = {"search_suggestions": ""}
    else:
        arguments = {"urls": [server_tool_calls.fetch_url(call)]}
        response = {"url_metadata": [_url_metadata(call)]}
    shared = {"id": uuid4().hex[:8], "toolType": _TOOL_TYPES[call.name]}
    signature = {"thoughtSignature": exchange.reasoning_state.seal("")}
    yield {"toolCall": shared | {"args": arguments}} | signature
    yield {"toolResponse": shared | {"response": response}} | signature


def grounding_metadata(exchange: StrictRequest, reply: Reply) -> Json:
    """The fields of the last candidate. Offsets count the bytes of the text in UTF-8, and a zero is left out."""
    searches = [call for call in reply.server_tool_calls if call.name == "web_search"]
    titles = {url: title for call in searches for url, title in server_tool_calls.search_sources(call, reply).items()}
    titles |= {citation.url: citation.title for citation in reply.citations}
    supports: dict[tuple[int, int], list[int]] = {}
    for citation in reply.citations:
        supports.setdefault((citation.start, citation.end), []).append(list(titles).index(citation.url))
    grounding = {
        "webSearchQueries": [query for call in searches for query in server_tool_calls.search_queries(call)],
        "groundingChunks": [{"web": {"uri": url, "title": title}} for url, title in titles.items()],
        "groundingSupports": [
            {"segment": _segment(reply.text, start, end), "groundingChunkIndices": chunks}
            for (start, end), chunks in supports.items()
        ],
    }
    fetches = [call for call in reply.server_tool_calls if call.name == "web_fetch"]
    unseen = fetches and not exchange.server_tools["web_fetch"][_INCLUDE_INVOCATIONS_FLAG]
    fields = {
        "groundingMetadata": _without_empty(grounding),
        "urlContextMetadata": {"urlMetadata": [_url_metadata(call) for call in fetches]} if unseen else {},
    }
    return _without_empty(fields)


def _segment(text: str, start: int, end: int) -> Json:
    offsets = {"startIndex": len(text[:start].encode()), "endIndex": len(text[:end].encode())}
    return _without_empty(offsets) | {"text": text[start:end]}


def _url_metadata(call: ServerToolCall) -> Json:
    return {"retrievedUrl": server_tool_calls.fetch_url(call), "urlRetrievalStatus": "URL_RETRIEVAL_STATUS_SUCCESS"}


def _without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
