"""`Web`: the `web_fetch` and `web_search` tools.

Each is labelled `untrusted`, since a stranger wrote its result, and `sends`, since its argument leaves the machine.
"""

import functools
from collections.abc import Iterable, Sequence

from tierline.capabilities.function_tools import tool
from tierline.capabilities.web.address_policy import IPAddressPolicy
from tierline.core.context import Context
from tierline.core.errors import ToolError
from tierline.core.tools import Tool
from tierline.foundation.system.extras import require_extra

TIMEOUT = 60.0  # Seconds for a whole call, with its redirects and its conversion.


class Web:
    """The tool `web_fetch` and, given a search server, `web_search`.

    Args:
        search_url: The address of a SearXNG instance. It may be private, which opens nothing to `web_fetch`.
        allow_private: Lets `web_fetch` reach addresses that are not public: all of them, or those of the hosts and
            networks in a list, such as `["wiki.example.com", "10.1.0.0/16"]`.

    Example:
        agent = Agent(model, tools=[Web(search_url="https://search.example.com")])
    """

    def __init__(self, search_url: str | None = None, allow_private: bool | Iterable[str] = False) -> None:
        from tierline.capabilities.web.searxng import search_endpoint  # aiohttp is slow to import.

        require_extra("web", "Web", "markdownify")
        self._address_policy = IPAddressPolicy(allow_private)
        self._endpoint = None if search_url is None else search_endpoint(search_url)

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """The tool `web_fetch`, and `web_search` if there is a search server."""
        return self._tools

    @functools.cached_property
    def _tools(self) -> tuple[Tool, ...]:
        declare = functools.partial(tool, effect="read", untrusted=True, sends=True, timeout=TIMEOUT)
        fetch = declare(self._fetch, name="web_fetch").as_tool()
        return (fetch, declare(self._search, name="web_search").as_tool()) if self._endpoint else (fetch,)

    async def _fetch(self, url: str) -> str:
        """Read a web page as text."""
        from tierline.capabilities.web.download import get_with_redirects, parse_web_url
        from tierline.capabilities.web.page_text import extract_text

        response = await get_with_redirects(parse_web_url(url), self._address_policy)
        if response.status >= 300:
            advice = "Try again later." if response.is_retryable else "Try another page."
            raise ToolError(f"{response.url} answered {response.status}. {advice}")
        return await extract_text(response)

    async def _search(self, query: str) -> str:
        """Search the web. Gives titles, URLs and snippets."""
        from tierline.capabilities.web.searxng import search

        assert self._endpoint
        return await search(self._endpoint, query)
