"""The context window that an Ollama server really gives a model.

Ollama cuts a prompt that is too long and still answers 200. Its OpenAI-compatible API can neither set the window nor
report it, and the default depends on the server's memory. So the model is loaded, and the native API is asked.
"""

import asyncio
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from tierline.foundation.models.transport.connection_pool import get_http_session
from tierline.foundation.models.transport.network import default_ssl_context, proxy_for

TIMEOUT = 10.0  # Seconds for a request that loads nothing.
LOAD_TIMEOUT = 300.0  # Seconds for the whole lookup. It is Ollama's own limit for loading a model.
MAX_RESPONSE = 8 << 20  # Bytes. A model's description lists every tensor.
_CLOUD_NAME = re.compile(r":([^/:]*-)?cloud$", re.IGNORECASE)

T = TypeVar("T")


class _OllamaModelDescription(msgspec.Struct):
    """The response of /api/show."""

    model_info: dict[str, Any] | None
    modelfile: str = ""
    remote_host: str = ""

    @property
    def weights(self) -> str | None:
        found = re.search(r"^FROM (.+)$", self.modelfile, re.MULTILINE)
        return found[1] if found else None

    @property
    def trained_window(self) -> object:
        info = self.model_info or {}
        return info.get(f"{info.get('general.architecture')}.context_length")


class _OllamaLoadedModel(msgspec.Struct):
    name: str
    context_length: int = 0  # Older servers do not report it.


class _OllamaLoadedModels(msgspec.Struct):
    """The response of /api/ps."""

    models: list[_OllamaLoadedModel]


async def fetch_context_window(base_url: str, model: str, headers: Mapping[str, str]) -> int | None:
    """The tokens that the server allows `model`, or None if it is not Ollama or does not say.

    `base_url` is the OpenAI-compatible one, which ends in /v1. This loads the model, as the first request would.
    """
    try:
        async with asyncio.timeout(LOAD_TIMEOUT):
            window = await _OllamaNativeClient(base_url, headers).window(model)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError, RecursionError):
        return None  # The request that follows reports a server that is down, or a model that is missing.
    return window if type(window) is int and window > 0 else None


class _OllamaNativeClient:
    def __init__(self, base_url: str, headers: Mapping[str, str]) -> None:
        self._base = URL(base_url.strip())
        self._headers = headers

    async def window(self, model: str) -> object:
        description = await self._describe(model)
        if description.remote_host or _CLOUD_NAME.search(model):
            return description.trained_window  # A cloud model is never loaded here, and has its whole window.
        # With OLLAMA_KEEP_ALIVE=0 the model is gone before it can be listed, so the second load keeps it briefly.
        for options in ({}, {"keep_alive": "5s"}):
            # Also if it is loaded already: another client may have loaded it with a window of its own.
            await self._request("generate", object, {"model": model, "stream": False, **options}, LOAD_TIMEOUT)
            if loaded := await self._find_loaded(model, description.weights):
                return loaded.context_length
        return None

    async def _describe(self, model: str) -> _OllamaModelDescription:
        return await self._request("show", _OllamaModelDescription, {"model": model})

    async def _find_loaded(self, model: str, weights: str | None) -> _OllamaLoadedModel | None:
        listed = (await self._request("ps", _OllamaLoadedModels)).models
        for loaded in listed:
            if loaded.name.lower() in (model.lower(), f"{model.lower()}:latest"):
                return loaded
        # Models with the same weights share a process, which is listed under the name that started it.
        for loaded in listed if weights else ():
            if weights == (await self._describe(loaded.name)).weights:
                return loaded
        return None

    async def _request(
        self, route: str, response_type: type[T], body: object = None, seconds: float | None = None
    ) -> T:
        root = self._base.path.rstrip("/").removesuffix("/v1")
        request = (await get_http_session()).request(
            "GET" if body is None else "POST",
            self._base.with_path(f"{root}/api/{route}", keep_query=True),
            json=body,
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=seconds or TIMEOUT),
            proxy=proxy_for(self._base),
            ssl=default_ssl_context() if self._base.scheme == "https" else True,
            allow_redirects=False,  # The key would follow.
        )
        async with request as response:
            if response.status != 200:
                raise ValueError(f"/api/{route} answered {response.status}.")
            received = bytearray()
            async for chunk in response.content.iter_any():
                received += chunk
                if len(received) > MAX_RESPONSE:
                    raise ValueError(f"/api/{route} sent more than {MAX_RESPONSE} bytes.")
        return msgspec.json.decode(received, type=response_type)
