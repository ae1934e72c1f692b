"""`tierline worker`: runs the sessions that are handed to Temporal."""

from __future__ import annotations

import asyncio
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from tierline.channels.cli.hub_options import hosted_options, open_hub, webhook_option
from tierline.channels.hub import Hub
from tierline.channels.temporal import create_temporal_engine
from tierline.core.errors import UsageError
from tierline.foundation.system.extras import require_extra

if TYPE_CHECKING:
    from tierline.channels.temporal.client import TemporalEngine
from tierline.channels.cli.options import NO_TEMPORAL_MESSAGE


@click.command()
@click.option(
    "--slots", type=click.IntRange(1, 10_000), default=200, help="Runs of each agent at once. By default 200."
)
@click.option("--access", metavar="FILE", help="The server's file of tokens, so that revoked roles stop counting.")
@webhook_option
@hosted_options
def worker(slots: int, access: str | None, temporal: str | None, queue: str, **given: Any) -> int:
    """Run the sessions that `serve`, `run` and schedules hand to Temporal."""
    if not temporal:
        raise UsageError(NO_TEMPORAL_MESSAGE)
    hub = open_hub(temporal=None, queue=queue, **given)
    if access:
        require_extra("serve", "Reading an access file", "jwt")
        from tierline.channels.http.auth.authenticator import TokenAuthenticator

        TokenAuthenticator(access, hub)  # The hub keeps it, as its directory of roles.
    asyncio.run(_run_until_signal(hub, create_temporal_engine(temporal, queue, hub.store), slots))
    return 0


async def _run_until_signal(hub: Hub, engine: TemporalEngine, slots: int) -> None:
    from tierline.channels.temporal_worker.worker import run_workers

    loop = asyncio.get_running_loop()
    stop = asyncio.Event()

    def drain(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one ends it at once.
        loop.call_soon_threadsafe(stop.set)

    def ready() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, drain)
        print(f"Working for {', '.join(hub.agents)} on {engine.queue} at {engine.address}", file=sys.stderr, flush=True)

    if hub.notifier:
        hub.notifier.start()
    try:
        await run_workers(hub, engine, slots, ready, stop)
    finally:
        if hub.notifier:
            await hub.notifier.close(hub.drain)
