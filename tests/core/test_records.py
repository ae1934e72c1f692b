import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierline.core.errors import StoreError
from tierline.core.events import EPOCH, ValueRecorded
from tierline.core.records import (
    GENESIS_HASH,
    StoredRecord,
    first_defect,
    make_record,
    to_event,
    verified_records,
    with_envelope,
)


def chain():
    records, head = [], GENESIS_HASH
    for seq in range(1, 6):
        records.append(
            make_record(with_envelope(ValueRecorded(seq), seq, EPOCH, "run1", "runtime"), b'{"value":%d}' % seq, head)
        )
        head = records[-1].hash
    return records


@given(st.integers(0, 4), st.sampled_from(StoredRecord._fields))
def test_a_change_to_any_field_is_found_at_its_event(index, field):
    records = chain()
    value = getattr(records[index], field)
    records[index] = records[index]._replace(**{field: value + {int: 1, str: "x", bytes: b" "}[type(value)]})
    with pytest.raises(StoreError, match=f"Event {index + 1} "):
        list(verified_records(records))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6).filter(lambda order: order != list(range(len(order)))))
def test_removing_repeating_or_reordering_events_is_found(order):
    records = chain()
    with pytest.raises(StoreError):
        list(verified_records(records[index] for index in order))


def test_a_payload_that_was_erased_off_the_record_is_found():
    records = chain()
    records[2] = records[2].erased()
    assert first_defect(records) == (3, "was emptied, and no erasure accounts for that")


def test_bytes_cannot_move_between_a_payload_and_its_salt():
    records = chain()
    records[1] = records[1]._replace(salt=records[1].salt + b"{", payload=records[1].payload[1:])
    assert first_defect(records) == (2, "was changed")


def test_a_flaw_says_whether_the_event_was_changed_removed_or_moved():
    a, b, c, d, e = chain()
    assert first_defect([a, b._replace(actor="ana"), c, d, e]) == (2, "was changed")
    assert first_defect([a, c, d, e]) == (2, "was removed")
    assert first_defect([a, c._replace(seq=2), b._replace(seq=3), d, e]) == (2, "was moved")


def test_the_same_payload_leaves_a_different_digest_each_time():
    assert chain()[0].erased().salt != chain()[0].erased().salt


@pytest.mark.parametrize("change", [{"version": 2}, {"type": "value.invented"}])
def test_an_event_from_a_later_release_is_refused_and_not_skipped(change):
    with pytest.raises(StoreError, match="newer Tierline"):
        to_event(chain()[0]._replace(**change))
