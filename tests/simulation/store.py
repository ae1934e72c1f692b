"""One simulated process's connection to a real store. Each operation is carried out whole, after a seeded delay.

The operating system's part is simulated: a dead process's leases end, and a frozen one's lapse if the store's do.
"""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager

from tierline.core.errors import StoreError
from tierline.core.store import lease_lost_error

DELAYS = (0, 0, 0, 0, 0, 0.001, 0.004, 0.03)
POLLS = ("deliverable", "remove_expired")  # A hub makes them all the time, so they would use up every fault.


class SharedStore:
    """The real store, and what the connections to it have in common."""

    def __init__(self, real, loop, scheduler, chance):
        self.real = real
        self.scheduler = scheduler
        self.chance = chance
        self.holders = {}  # By lease: its connection, and what hears of a command.
        self.watchers = defaultdict(dict)
        self.dead = set()
        self.complete = loop.run_until_complete

    def end_leases(self, connection):
        for lease, (holder, _) in list(self.holders.items()):
            if holder is connection:
                del self.holders[lease]
                self.complete(self.real.release(lease))

    def tell(self, session, news):
        for on_news, process in list(self.watchers[session].items()):
            if process.alive:
                process.loop.call_soon(on_news, news)


class SimulatedMailbox:
    """The real mailbox, through a connection's delays and faults."""

    def __init__(self, call, real):
        self._call = call
        self._real = real

    def __getattr__(self, name):
        method = getattr(self._real, name)
        return lambda *args, **options: self._call(name, lambda: method(*args, **options))


class SimulatedConnection:
    def __init__(self, shared, process, kill):
        self.leases_lapse = shared.real.leases_lapse
        self.notes = None
        self.ledger = self
        self.signals = SimulatedMailbox(self._call_mailbox, shared.real.signals)
        self.process_id = None if self.leases_lapse else process.name
        self.fault = None  # Of an append to come: what happens, whether it is stored, and how many go before it.
        self.mailbox_fault = None  # The same, for a call of the mailbox.
        self.on_question = None  # Called once, when a question has been stored.
        self._shared = shared
        self._real = shared.real
        self._process = process
        self._kill = kill
        self._stored = {}  # By lease: the last event and the commands. An append that was cancelled is sent again.

    def has_ended(self, process_id):
        return process_id in self._shared.dead

    async def _call(self, operation):
        """`operation` runs outside every process, and returns a coroutine of the real store's."""
        if not self._process.alive:
            raise StoreError("The process is dead.")
        reply = asyncio.get_running_loop().create_future()

        def carry_out():
            if self._process.alive and not reply.done():
                try:
                    result = self._shared.complete(operation())
                except Exception as error:
                    reply.set_exception(error)
                else:
                    reply.set_result(result)

        self._shared.scheduler.after(self._shared.chance.choice(DELAYS), carry_out)
        return await reply

    async def acquire(self, session, on_letter, *, force=False):
        got = []

        async def acquire():
            got.append(await self._real.acquire(session, lambda: None, force=force))
            self._shared.holders[got[0]] = (self, on_letter)
            return got[0]

        try:
            return await self._call(acquire)
        except asyncio.CancelledError:
            if got:
                await self.release(got[0])
            raise

    async def release(self, lease):
        def release():
            if self._shared.holders.pop(lease, None):
                self._shared.complete(self._real.release(lease))

        if self._process.alive:
            self._shared.scheduler.after(0, release)  # No cancellation stops it.
            await self.sync()

    async def append(self, lease, records, *, taken=(), summary=None):
        async def append():
            fault, self.fault = _count_down(self.fault)
            if not fault or fault["stored"]:
                if lease not in self._shared.holders:
                    raise lease_lost_error(lease.session)
                last, gone = self._stored.get(lease, (0, frozenset()))
                fresh = [record for record in records if record.seq > last]
                await self._real.append(lease, fresh, taken=[n for n in taken if n not in gone], summary=summary)
                self._stored[lease] = (fresh[-1].seq if fresh else last, gone.union(taken))
                if fresh:
                    self._shared.tell(lease.session, fresh[-1].seq)
                if self.on_question and any(record.type == "question.asked" for record in fresh):
                    self.on_question()
                    self.on_question = None
            self._strike(fault)

        await self._call(append)

    async def _call_mailbox(self, name, operation):
        async def call():
            fault = None
            if name not in POLLS:
                fault, self.mailbox_fault = _count_down(self.mailbox_fault)
            result = await operation() if not fault or fault["stored"] else None
            self._strike(fault)
            return result

        return await self._call(call)

    def _strike(self, fault):
        if fault and fault["op"] == "kill":
            self._kill()
        if fault:
            raise StoreError("The disk failed.")

    async def post(self, session, letter):
        async def post():
            number = await self._real.post(session, letter)
            for lease, (holder, on_letter) in self._shared.holders.items():
                if lease.session == session and holder._process.alive:
                    on_letter()
            return number

        return await self._call(post)

    @asynccontextmanager
    async def watch(self, session, on_news):
        self._shared.watchers[session][on_news] = self._process
        try:
            yield
        finally:
            del self._shared.watchers[session][on_news]

    def announce(self, session, event):
        if self._process.alive:
            self._shared.tell(session, event)

    async def sync(self):
        await self._call(lambda: asyncio.sleep(0))  # No history cuts the power.

    async def reclaim(self):
        await self.sync()

    async def book(self, *args, **options):
        return await self._call(lambda: self._real.ledger.book(*args, **options))

    async def settle(self, *args):
        return await self._call(lambda: self._real.ledger.settle(*args))


def _count_down(fault):
    """The fault if its time has come, and what is left of it otherwise."""
    if fault and fault["appends"]:
        return None, fault | {"appends": fault["appends"] - 1}
    return fault, None


def _passed_on(name):
    async def method(self, *args, **options):
        return await self._call(lambda: getattr(self._real, name)(*args, **options))

    return method


for _name in ("held", "read", "inbox", "summary", "sessions", "tenant_sessions", "due", "ids", "erase", "remove"):
    setattr(SimulatedConnection, _name, _passed_on(_name))
