import asyncio
from contextlib import suppress

import pytest

from tests.support.postgres import disconnect, server
from tierline.foundation.stores.postgres.store import PostgresStore

SYNC, READY = b"S\0\0\0\4", b"Z\0\0\0\5I"  # The ends of a request and of its reply.


class Network:
    """Stands between a store and the test's server, and fails once, at the next request that holds a word."""

    def __init__(self):
        self.word = None
        self.fault = None
        self.failed = asyncio.Event()
        self._tasks = set()

    def fail(self, word, fault):
        self.word = word
        self.fault = fault
        self.failed.clear()

    async def serve(self, client, to_client):
        self._tasks.add(asyncio.current_task())
        postgres, to_postgres = await asyncio.open_connection("127.0.0.1", server().port)
        losing = False

        async def requests():
            nonlocal losing
            while data := await client.read(1 << 16):
                if self.word and self.word in data:
                    self.word = None
                    losing = self.fault == "lose the reply"
                    if self.fault == "hold back the end":
                        data = data.removesuffix(SYNC)
                        self.failed.set()
                to_postgres.write(data)

        async def replies():
            while (data := await postgres.read(1 << 16)) and not (losing and data.endswith(READY)):
                to_client.write(b"" if losing else data)
            self.failed.set()

        pumps = [asyncio.create_task(requests()), asyncio.create_task(replies())]
        with suppress(asyncio.CancelledError):
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for pump in pumps:
            pump.cancel()
        to_client.close()
        to_postgres.close()
        await asyncio.gather(*pumps, return_exceptions=True)


@pytest.fixture
def store(postgres_url):
    return PostgresStore(postgres_url)


@pytest.fixture
def other(postgres_url):
    """The same store, as another process has it."""
    return PostgresStore(postgres_url)


@pytest.fixture
async def network(postgres_url):
    network = Network()
    async with await asyncio.start_server(network.serve, "127.0.0.1", 0) as relay:
        url = postgres_url.replace(f":{server().port}/", f":{relay.sockets[0].getsockname()[1]}/")
        network.store = PostgresStore(url)
        yield network
        await asyncio.to_thread(disconnect, url)
        await asyncio.gather(*network._tasks)
