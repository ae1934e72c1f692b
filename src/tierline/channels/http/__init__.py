"""The HTTP service. FastAPI is imported only once an app is made."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from tierline.channels.common.server_socket import LOOPBACK
from tierline.channels.hub import Caller, Hub
from tierline.foundation.system.extras import require_extra
from tierline.orchestration.agent import Agent

if TYPE_CHECKING:
    from fastapi import FastAPI

IdentifyCaller = Callable[[str], Awaitable[Caller | None]]
REQUESTS_PER_MINUTE = 600
_REQUIRED_MODULES = ("fastapi", "jwt", "ag_ui", "uvicorn")


def http_app(
    hub: Hub | Agent | Sequence[Agent],
    access: str | os.PathLike[str] | IdentifyCaller | None = None,
    *,
    hosts: Sequence[str] = (),
    origins: Sequence[str] = (),
    requests_per_minute: int = REQUESTS_PER_MINUTE,
) -> FastAPI:
    """An ASGI app with the API, the Agent Lab, AG-UI and A2A, to run or to mount in your own.

    Args:
        hub: A hub, or the agents to make one of.
        access: A file of hashed tokens and OIDC settings, or an async function from a bearer token to its `Caller`,
            or to None. By default `$TIERLINE_TOKEN` and the file that `tierline token` writes. If there is neither,
            a token is made and printed.
        hosts: The server's names. Addresses and "localhost" are always accepted.
        origins: Other sites whose pages may call it, such as "https://app.example.com".
        requests_per_minute: For each user. An admin with no tenant has a hundred times as many.

    Example:
        async def identify(token: str) -> Caller | None:
            return callers_by_token.get(token)

        app = http_app(Hub(agent), identify, origins=["https://app.example.com"])
    """
    require_extra("serve", "Serving HTTP", *_REQUIRED_MODULES)
    from tierline.channels.http.app import build_app
    from tierline.channels.http.auth.authenticator import TokenAuthenticator
    from tierline.channels.http.middleware import HTTPAccessSettings

    hub = hub if isinstance(hub, Hub) else Hub(hub)
    if not callable(access):
        authenticator = TokenAuthenticator(access, hub)
        authenticator.announce(None)
        access = authenticator.identify
    return build_app(hub, HTTPAccessSettings(access, hosts, origins, requests_per_minute))


def serve_http(
    hub: Hub | Agent | Sequence[Agent],
    access: str | os.PathLike[str] | IdentifyCaller | None = None,
    *,
    port: int = 8000,
    host: str = LOOPBACK,
    hosts: Sequence[str] = (),
    origins: Sequence[str] = (),
    requests_per_minute: int = REQUESTS_PER_MINUTE,
) -> None:
    """Serve `http_app` until the process is told to stop, and then drain. Port 0 is any that is free.

    It listens on `host` and `port`. `hub`, `access`, `hosts`, `origins` and `requests_per_minute` are as in `http_app`.

    Example:
        serve_http(agent, port=8000)
    """
    require_extra("serve", "Serving HTTP", *_REQUIRED_MODULES)
    from tierline.channels.http.auth.authenticator import TokenAuthenticator
    from tierline.channels.http.server import run_server

    hub = hub if isinstance(hub, Hub) else Hub(hub)
    authenticator = None
    if not callable(access):
        authenticator = TokenAuthenticator(access, hub)
        access = authenticator.identify
    app = http_app(hub, access, hosts=hosts, origins=origins, requests_per_minute=requests_per_minute)
    run_server(app, hub, host, port, authenticator)
