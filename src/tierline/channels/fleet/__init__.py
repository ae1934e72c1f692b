"""Sessions on a fleet of workers. Temporal says who runs one and when; the journal stays the only authority.

Only ids and times cross Temporal, so what it forgets or repeats costs time and nothing else.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tierline.core.errors import UsageError
from tierline.core.store import Store
from tierline.foundation.extras import require_extra
from tierline.foundation.stores.memory import MemoryStore

if TYPE_CHECKING:
    from tierline.channels.fleet.client import Fleet

QUEUE = "tierline"


def fleet_at(address: str, queue: str, store: Store) -> Fleet:
    """Nothing connects until it is used."""
    require_extra("temporal", "Running on Temporal", "temporalio")
    if isinstance(store, MemoryStore):
        raise UsageError("No other process can reach a store in memory. Name a shared one with --store.")
    from tierline.channels.fleet.client import Fleet

    return Fleet(address, queue)
