"""The signal mailbox of the in-memory store. One lock makes each method atomic."""

import heapq
import itertools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from tierline.core.signals import SignalWaiter, StoredSignal, fits_mailbox, mailbox_full_error


@dataclass
class _AddressQueues:
    """Unlike a dict, an OrderedDict finds its first key at once however many before it were deleted."""

    undelivered: OrderedDict[str, None] = field(default_factory=OrderedDict)  # The ids of signals, the oldest first.
    waiters: OrderedDict[SignalWaiter, str | None] = field(default_factory=OrderedDict)  # Each with its signal's id.
    assigned: set[str] = field(default_factory=set)


@dataclass
class _TenantSignals:
    count: int = 0  # Of the undelivered ones.
    size: int = 0
    expiries: list[tuple[datetime, str, str]] = field(default_factory=list)  # A heap, with each address and id.


class InMemoryMailbox:
    def __init__(self) -> None:
        self._signals: dict[tuple[str, str], StoredSignal] = {}  # By address and id.
        self._queues: defaultdict[str, _AddressQueues] = defaultdict(_AddressQueues)
        self._tenants: defaultdict[str | None, _TenantSignals] = defaultdict(_TenantSignals)
        self._session_waiters: defaultdict[str, dict[tuple[str, SignalWaiter], int]] = defaultdict(dict)
        self._ready: OrderedDict[str, None] = OrderedDict()  # The addresses that have both a signal and a waiter.
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    async def add(self, signal: StoredSignal, now: datetime) -> bool:
        with self._lock:
            if old := self._signals.get((signal.address, signal.id)):
                if old.waiter or old.expires > now:
                    return False
                self._delete(old)
            tenant = self._tenants[signal.tenant]
            if signal.payload is None:
                self._save_unassigned(signal)
                return True
            if not fits_mailbox(tenant.count + 1, tenant.size + len(signal.payload)):
                self._remove_expired(tenant, now)
            if not fits_mailbox(tenant.count + 1, tenant.size + len(signal.payload)):
                raise mailbox_full_error()
            tenant.count += 1
            tenant.size += len(signal.payload)
            queues = self._queues[signal.address]
            queues.undelivered[signal.id] = None
            if signal.waiter and queues.waiters.get(signal.waiter) is None:
                self._add_waiter(signal.address, signal.waiter)
                self._pair(signal, signal.waiter)
            else:
                self._save_unassigned(signal)
            self._refresh(signal.address)
            return True

    async def add_waiter(self, address: str, waiter: SignalWaiter) -> None:
        with self._lock:
            self._add_waiter(address, waiter)
            self._refresh(address)

    async def remove_waiter(self, address: str, waiter: SignalWaiter) -> None:
        with self._lock:
            self._remove_waiter(address, waiter)

    async def assign(self, address: str, now: datetime) -> Sequence[StoredSignal]:
        with self._lock:
            if address not in self._ready:
                return []
            queues = self._queues[address]
            free_waiters = (waiter for waiter, id in queues.waiters.items() if id is None)
            for waiter, signal in list(zip(free_waiters, self._free_signals(address, now), strict=False)):
                self._pair(signal, waiter)
            if queues.assigned:
                self._ready.move_to_end(address)
            else:
                del self._ready[address]
            assigned = (self._signals[address, id] for id in queues.undelivered if id in queues.assigned)
            return list(itertools.islice(assigned, len(queues.assigned)))

    async def mark_delivered(self, address: str, id: str) -> None:
        with self._lock:
            if signal := self._signals.get((address, id)):
                self._mark_delivered(signal)

    async def remove(self, address: str, id: str) -> None:
        with self._lock:
            signal = self._signals.get((address, id))
            if signal and signal.payload is not None:
                self._delete(signal)

    async def deliverable(self, now: datetime, limit: int) -> Sequence[str]:
        def is_deliverable(address: str) -> bool:
            return bool(self._queues[address].assigned) or any(self._free_signals(address, now))

        with self._lock:
            return list(itertools.islice(filter(is_deliverable, self._ready), limit))

    async def remove_expired(self, now: datetime) -> int:
        with self._lock:
            return sum(self._remove_expired(tenant, now) for tenant in self._tenants.values())

    async def entries(self) -> Sequence[StoredSignal]:
        with self._lock:
            return list(self._signals.values())

    async def waiters(self) -> Sequence[tuple[str, SignalWaiter]]:
        with self._lock:
            numbers = {key: number for found in self._session_waiters.values() for key, number in found.items()}
        return sorted(numbers, key=numbers.__getitem__)

    def forget_session(self, session: str) -> None:
        """Remove the session's waiters, and mark the signals that are assigned to them as delivered."""
        with self._lock:
            for address, waiter in list(self._session_waiters.get(session, ())):
                if (id := self._queues[address].waiters[waiter]) is not None:
                    self._mark_delivered(self._signals[address, id])
                self._remove_waiter(address, waiter)

    def _free_signals(self, address: str, now: datetime) -> Iterator[StoredSignal]:
        signals = (self._signals[address, id] for id in self._queues[address].undelivered)
        return (signal for signal in signals if not signal.waiter and signal.expires > now)

    def _pair(self, signal: StoredSignal, waiter: SignalWaiter) -> None:
        self._signals[signal.address, signal.id] = signal._replace(waiter=waiter)
        self._queues[signal.address].waiters[waiter] = signal.id
        self._queues[signal.address].assigned.add(signal.id)

    def _save_unassigned(self, signal: StoredSignal) -> None:
        self._signals[signal.address, signal.id] = signal._replace(waiter=None)
        heapq.heappush(self._tenants[signal.tenant].expiries, (signal.expires, signal.address, signal.id))

    def _add_waiter(self, address: str, waiter: SignalWaiter) -> None:
        self._queues[address].waiters.setdefault(waiter, None)
        self._session_waiters[waiter.session].setdefault((address, waiter), next(self._numbers))

    def _remove_waiter(self, address: str, waiter: SignalWaiter) -> None:
        queues = self._queues[address]
        if (id := queues.waiters.pop(waiter, None)) is not None:
            queues.assigned.remove(id)
            self._save_unassigned(self._signals[address, id])
        self._session_waiters[waiter.session].pop((address, waiter), None)
        if not self._session_waiters[waiter.session]:
            del self._session_waiters[waiter.session]
        self._refresh(address)

    def _mark_delivered(self, signal: StoredSignal) -> None:
        if signal.payload is not None:
            self._dequeue(signal)
            self._save_unassigned(signal._replace(payload=None))

    def _delete(self, signal: StoredSignal) -> None:
        if signal.payload is not None:
            self._dequeue(signal)
        del self._signals[signal.address, signal.id]

    def _dequeue(self, signal: StoredSignal) -> None:
        queues = self._queues[signal.address]
        del queues.undelivered[signal.id]
        if signal.waiter:
            queues.waiters[signal.waiter] = None
            queues.assigned.remove(signal.id)
        self._tenants[signal.tenant].count -= 1
        self._tenants[signal.tenant].size -= len(signal.payload or b"")
        self._refresh(signal.address)

    def _remove_expired(self, tenant: _TenantSignals, now: datetime) -> int:
        undelivered = 0
        while tenant.expiries and tenant.expiries[0][0] <= now:
            _, address, id = heapq.heappop(tenant.expiries)
            signal = self._signals.get((address, id))
            if signal and not signal.waiter and signal.expires <= now:  # It may have been assigned or replaced since.
                self._delete(signal)
                if signal.payload is not None:
                    undelivered += 1
        return undelivered

    def _refresh(self, address: str) -> None:
        queues = self._queues[address]
        if queues.undelivered and queues.waiters:
            self._ready.setdefault(address, None)
        else:
            self._ready.pop(address, None)
        if not (queues.undelivered or queues.waiters):
            del self._queues[address]
