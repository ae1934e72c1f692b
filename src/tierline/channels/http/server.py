"""Runs the app on uvicorn. When it is told to stop, readers stay connected while the runs drain."""

import logging
import socket

import uvicorn
from starlette.types import ASGIApp

from tierline.channels.hub import Hub
from tierline.channels.listening import is_no_cancellation

LAST_REQUESTS = 3  # Seconds that requests get once the runs have drained.


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, hub: Hub) -> None:
        logging.getLogger("uvicorn.error").addFilter(is_no_cancellation)
        quiet = {"log_config": None, "access_log": False, "server_header": False}
        super().__init__(uvicorn.Config(app, ws="none", timeout_graceful_shutdown=LAST_REQUESTS, **quiet))  # type: ignore[arg-type]
        self._hub = hub

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await self._hub.__aexit__()  # Otherwise uvicorn would wait for the streams, which wait for the hub.
        await super().shutdown(sockets)
