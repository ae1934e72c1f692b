"""What the tests of stores put into them."""

from datetime import UTC, datetime

from tierline.core.records import StoredRecord
from tierline.core.store import InboxMessage

LETTER = InboxMessage("input.received", 1, "user", b'{"text":"hi"}')
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def record(seq):
    return StoredRecord(
        seq, "value.recorded", 1, 10**15 + seq, "run1/é", "runtime", b'{"value":1}', b"\0salt", b"\xffhash"
    )


def ignore():
    pass
