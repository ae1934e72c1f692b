"""What the tests of stores put into them: the contract's own samples."""

from tierline.testing.store_contract.base import MESSAGE, NOON, ignore, record

__all__ = ["MESSAGE", "NOON", "ignore", "record"]
