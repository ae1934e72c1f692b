"""One HTTP connection pool for each event loop. It closes itself, so a script needs no cleanup."""

import asyncio
import atexit
from collections.abc import AsyncGenerator

import aiohttp

from tierline.foundation.system.concurrency import abandon_after_fork

_pools: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}
abandon_after_fork(_pools)


async def get_http_session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        # Servers set cookies, which must not pass from one user's session to another's.
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())
        closer = _close_at_loop_shutdown(loop, session)
        _pools[loop] = session, closer
        await anext(closer)
    return _pools[loop][0]


async def _close_at_loop_shutdown(
    loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession
) -> AsyncGenerator[None, None]:
    """asyncio has no hook for the end of a loop, but it does finish the loop's async generators."""
    try:
        yield
    finally:
        _pools.pop(loop, None)
        await session.close()


@atexit.register
def _close_remaining_pools() -> None:
    """Close the pools of loops that were driven by hand and never shut down."""
    for loop, (_, closer) in list(_pools.items()):
        if loop.is_closed():
            asyncio.run(closer.aclose())
        elif not loop.is_running():
            loop.run_until_complete(closer.aclose())
