"""Search through SearXNG's JSON API. A query goes to the instance that the programmer named, and nowhere else."""

import json

import msgspec
from yarl import URL

from tierline.capabilities.web.download import MAX_URL, get_once, parse_web_url
from tierline.core.errors import ToolError, UsageError

MAX_RESULTS = 10
MAX_QUERY = 500
MAX_SNIPPET = 500
MAX_CONTAINERS = 500_000  # Objects and lists in an answer. Each takes far more memory than its text.


class _SearxngResult(msgspec.Struct):
    url: str | None = None
    title: str | None = None
    content: str | None = None


class _SearxngResponse(msgspec.Struct):
    results: list[_SearxngResult]
    unresponsive_engines: list[tuple[str, str]] = []  # Each with its reason.


def search_endpoint(search_url: str) -> URL:
    try:
        url = parse_web_url(search_url)
    except ToolError:
        raise UsageError(
            "search_url must be the http or https address of a SearXNG instance, with no user name or password."
        ) from None
    return url.with_path(url.path.rstrip("/").removesuffix("/search") + "/search", keep_query=True)


async def search(url: URL, query: str) -> str:
    if not 0 < len(query := query.strip()) <= MAX_QUERY:
        raise ToolError(f"Give a query of 1 to {MAX_QUERY} characters.")
    response = await get_once(url.update_query(q=query, format="json"), None)
    if response.status == 403:
        raise ToolError(
            "The search server answered 403, as SearXNG does while JSON is off. "
            "Ask the user to add json to search.formats in its settings.yml."
        )
    if response.status != 200:
        advice = "Try again later." if response.is_retryable else "Tell the user to check it."
        raise ToolError(f"The server at search_url answered {response.status}. {advice}")
    if response.body.count(b"{") + response.body.count(b"[") > MAX_CONTAINERS:
        raise ToolError("The server at search_url answered with far too much. Tell the user to check it.")
    try:
        found = msgspec.convert(json.loads(response.body), _SearxngResponse)  # msgspec's own decoder refuses NaN.
    except (ValueError, RecursionError):
        raise ToolError("The server at search_url did not answer as SearXNG does. Tell the user to check it.") from None
    if results := [result for result in found.results if result.url][:MAX_RESULTS]:
        return "\n\n".join(map(_format_result, results))
    if failures := ", ".join(f"{engine}: {reason}" for engine, reason in found.unresponsive_engines):
        raise ToolError(f"Nothing was found, but some search engines failed ({failures:.500}). Try again later.")
    return "Nothing was found. Try other words."


def _format_result(result: _SearxngResult) -> str:
    parts = ((result.title, MAX_SNIPPET), (result.url, MAX_URL), (result.content, MAX_SNIPPET))
    return "\n".join(" ".join(part.split())[:limit] for part, limit in parts if part)
