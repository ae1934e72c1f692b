"""Runs the app on uvicorn. When it is told to stop, readers stay connected while the runs drain."""

import logging
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress

import uvicorn
from starlette.types import ASGIApp

from tierline.channels.common.server_socket import bind_server_socket, cancellation_log_filter
from tierline.channels.http.auth.authenticator import TokenAuthenticator
from tierline.channels.hub import Hub
from tierline.channels.limits.asgi import dropped_reply_log_filter
from tierline.foundation.system.hosts import is_loopback

SHUTDOWN_GRACE_SECONDS = 3  # What requests get once the runs have drained.


def run_server(app: ASGIApp, hub: Hub, host: str, port: int, authenticator: TokenAuthenticator | None) -> None:
    with bind_server_socket(host, port) as listener:
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{listener.getsockname()[1]}"
        print(f"Serving {', '.join(hub.agents)} at {url}", file=sys.stderr, flush=True)
        if authenticator:
            authenticator.announce(url)
        if not is_loopback(host):
            print("This is plain HTTP. Put a proxy with TLS in front, or tokens can be read.", file=sys.stderr)
        with ExitStack() as stack, suppress(KeyboardInterrupt):
            # Uvicorn raises the signal again once it has drained. Left to kill, it would skip the exit handlers.
            if threading.current_thread() is threading.main_thread():
                previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
                stack.callback(signal.signal, signal.SIGTERM, previous)
            DrainingServer(app, hub).run([listener])


class DrainingServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, hub: Hub) -> None:
        logging.getLogger("uvicorn.error").addFilter(cancellation_log_filter)
        logging.getLogger("uvicorn.error").addFilter(dropped_reply_log_filter)
        quiet = {"log_config": None, "access_log": False, "server_header": False}
        super().__init__(uvicorn.Config(app, ws="none", timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS, **quiet))  # type: ignore[arg-type]
        self._hub = hub

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await self._hub.__aexit__()  # Otherwise uvicorn would wait for the streams, which wait for the hub.
        await super().shutdown(sockets)
