"""Trials of the limits of a store's signal mailbox."""

from datetime import timedelta

from tests.limits.trial import trial
from tests.support.records import NOON
from tierline.errors import UsageError
from tierline.foundation.stores import open_store
from tierline.stores import StoredSignal

MEGABYTE = 1_000_000


async def add_signals(store, sizes):
    mailbox = open_store(store).signals
    try:
        for number, size in enumerate(sizes):
            signal = StoredSignal("id", str(number), None, "bank", b" " * size, NOON + timedelta(days=1))
            await mailbox.add(signal, NOON)
    except UsageError as error:
        return f"error: {error}"
    return "added"


async def many_signals(count):
    return await add_signals(":memory:", (2 for _ in range(count)))


async def large_signals(size):
    return await add_signals("runs.db", (min(MEGABYTE, size - start) for start in range(0, size, MEGABYTE)))


trial("mailbox signals", "Mailbox:", 0, "have reached the limit", many_signals)
trial("mailbox bytes", "Mailbox:", 1, "have reached the limit", large_signals)
