"""Runs the app on uvicorn. When it is told to stop, readers stay connected while the runs drain."""

import logging
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress

import uvicorn
from starlette.types import ASGIApp

from tierline.channels.asgi_limits import is_no_dropped_reply
from tierline.channels.http.access import Access
from tierline.channels.hub import Hub
from tierline.channels.listening import is_no_cancellation, listen
from tierline.foundation.hosts import is_loopback

LAST_REQUESTS = 3  # Seconds that requests get once the runs have drained.


def run(app: ASGIApp, hub: Hub, host: str, port: int, tokens: Access | None) -> None:
    with listen(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"Serving {', '.join(hub.agents)} at {url}", file=sys.stderr, flush=True)
        if tokens:
            tokens.announce(url)
        if not is_loopback(host):
            print("This is plain HTTP. Put a proxy with TLS in front, or tokens can be read.", file=sys.stderr)
        with ExitStack() as stack, suppress(KeyboardInterrupt):
            # Uvicorn raises the signal again once it has drained. Left to kill, it would skip the exit handlers.
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
            Server(app, hub).run([listener])


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, hub: Hub) -> None:
        logging.getLogger("uvicorn.error").addFilter(is_no_cancellation)
        logging.getLogger("uvicorn.error").addFilter(is_no_dropped_reply)
        quiet = {"log_config": None, "access_log": False, "server_header": False}
        super().__init__(uvicorn.Config(app, ws="none", timeout_graceful_shutdown=LAST_REQUESTS, **quiet))  # type: ignore[arg-type]
        self._hub = hub

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await self._hub.__aexit__()  # Otherwise uvicorn would wait for the streams, which wait for the hub.
        await super().shutdown(sockets)
