import pytest

from tierline.capabilities.mcp.protocol.jsonrpc import scan_messages
from tierline.capabilities.remote_json_limits import MAX_CONTAINERS, reply_size_problem
from tierline.core.limits import MAX_TEXT

LISTS = "[]," * MAX_CONTAINERS


@pytest.mark.parametrize(
    "row", ["[1700000000,12.5],", '{"id":123,"qty":4},', '{"id":1,"name":"a \\"[b]\\"","tags":[]},']
)
def test_the_largest_result_of_rows_fits_with_a_copy_as_text(row):
    rows = row * (MAX_TEXT // len(row) - 10)
    text = rows.replace("\\", "\\\\").replace('"', '\\"')

    assert reply_size_problem(f'{{"text":"{text}","rows":[{rows}0]}}'.encode()) is None


def test_another_encoding_hides_nothing():
    assert reply_size_problem(f'["\\"",{LISTS}0]'.encode("utf-16")) == "has more than 600,000 JSON lists and objects"


def test_a_quote_in_a_log_hides_nothing():
    found = scan_messages(f'12" of log {{"jsonrpc":"2.0","id":1,"result":[{LISTS}0]}}')

    assert (found.size_problem, found.after_log) == ("has more than 600,000 JSON lists and objects", None)
