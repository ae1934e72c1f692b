"""Asks a server that speaks OpenAI's protocol for the names of its models. It is sent no key."""

import asyncio

import aiohttp
import msgspec
from yarl import URL

from tierline.core.errors import UsageError
from tierline.foundation.models.transport.connection_pool import get_http_session
from tierline.foundation.models.transport.network import default_ssl_context, proxy_for

LISTING_TIMEOUT = 3.0  # Seconds.
MAX_LISTING_BYTES = 8 << 20


class _ListedModel(msgspec.Struct):
    id: str


class _ModelListing(msgspec.Struct):
    data: list[_ListedModel] | None  # Ollama writes null for none.


async def list_served_models(base_url: str) -> list[str]:
    """Raises `UsageError` with the reason, if it has none to offer."""
    body = bytearray()
    try:
        url = URL(base_url) / "models"
        session = await get_http_session()
        request = session.get(url, allow_redirects=False, proxy=proxy_for(url), ssl=default_ssl_context())
        async with asyncio.timeout(LISTING_TIMEOUT), request as response:
            if response.status in (401, 403):
                raise UsageError(f"{base_url} wants a key. Use `tierline login`, and then --model and --base-url.")
            while len(body) <= MAX_LISTING_BYTES and (piece := await response.content.readany()):
                body += piece
        listing = msgspec.json.decode(body, type=_ModelListing)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
        raise UsageError(f"Nothing answers at {base_url}.") from None
    except UsageError:
        raise
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise UsageError(f"{base_url} does not list models as OpenAI's API does.") from None
    if not (names := [model.id for model in listing.data or () if model.id.strip() and model.id.isprintable()]):
        raise UsageError(f"The server at {base_url} has no model. Load one there.")
    return names
