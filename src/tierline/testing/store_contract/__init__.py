"""The tests that every store must pass, as pytest base classes. This package needs pytest, and no asyncio plugin."""

import pytest

# Before they are imported, so that a failed assertion shows its values.
pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("ledger", "memory", "sessions", "signals", "tenants"))
)

from tierline.testing.store_contract.ledger import UsageLedgerContract  # noqa: E402
from tierline.testing.store_contract.memory import MemoryStoreContract  # noqa: E402
from tierline.testing.store_contract.sessions import StoreContract  # noqa: E402
from tierline.testing.store_contract.signals import SignalMailboxContract  # noqa: E402
from tierline.testing.store_contract.tenants import TenantStoreContract  # noqa: E402

__all__ = [
    "MemoryStoreContract",
    "SignalMailboxContract",
    "StoreContract",
    "TenantStoreContract",
    "UsageLedgerContract",
]
