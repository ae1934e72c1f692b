"""Protocol-neutral helpers for a scripted reply's calls of server tools, which the provider runs itself."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from tierline.core.messages import Reply, ServerToolCall


def keep_declared_calls(reply: Reply, declared: Collection[str]) -> Reply:
    """A model can use only the tools that the request offers, and cites only what they found."""
    calls = tuple(call for call in reply.server_tool_calls if call.name in declared)
    citations = reply.citations if "web_search" in declared or "web_fetch" in declared else ()
    return replace(reply, server_tool_calls=calls, citations=citations)


def interleave_text_and_calls(reply: Reply) -> Iterator[slice | ServerToolCall]:
    """The spans of a reply's text, with the calls between them."""
    start = 0
    for call in sorted(reply.server_tool_calls, key=lambda call: call.position):
        end = min(call.position, len(reply.text))
        if end > start:
            yield slice(start, end)
            start = end
        yield call
    if start < len(reply.text):
        yield slice(start, len(reply.text))


def search_sources(call: ServerToolCall, reply: Reply) -> dict[str, str]:
    """The titles of what a search found, by address. Its result has one address on each line."""
    titles = {citation.url: citation.title for citation in reply.citations}
    return {url: titles.get(url) or url for url in call.result.splitlines() if url} or titles


def search_queries(call: ServerToolCall) -> list[str]:
    return list(call.arguments.get("queries") or [call.arguments.get("query", "")])


def fetch_url(call: ServerToolCall) -> str:
    return str(call.arguments.get("url") or next(iter(call.arguments.get("urls", ())), ""))


def executed_code(call: ServerToolCall) -> str:
    return str(call.arguments.get("code") or call.arguments.get("command", ""))
