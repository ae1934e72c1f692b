import subprocess
import sys
from datetime import UTC, datetime

import pytest

from tierline.capabilities.builtin import clock
from tierline.core.errors import ToolError


class Frozen(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime(2026, 7, 3, 20, 15, 9, tzinfo=UTC).astimezone(tz)


async def now(**arguments):
    return await clock.now.as_tool().bind(arguments).run(None)


@pytest.mark.parametrize(
    ("zone", "expected"),
    [
        ("UTC", "Friday 2026-07-03 20:15:09 UTC+00:00 (UTC)"),
        ("America/New_York", "Friday 2026-07-03 16:15:09 UTC-04:00 (America/New_York)"),
        (" Asia/Kolkata ", "Saturday 2026-07-04 01:45:09 UTC+05:30 (Asia/Kolkata)"),
    ],
)
async def test_it_gives_the_weekday_date_time_and_offset_in_a_zone(monkeypatch, zone, expected):
    monkeypatch.setattr(clock, "datetime", Frozen)

    assert await now(timezone=zone) == expected


@pytest.mark.slow
def test_the_default_is_the_zone_of_the_machine(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Kathmandu")
    script = "from tierline.capabilities.builtin.clock import now; print(now())"

    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith(" UTC+05:45 (local)\n")


@pytest.mark.parametrize("zone", ["Mars/Olympus", "Europe", "../UTC", "/UTC", "zone.tab", "a\0b", "x" * 300])
async def test_an_unknown_zone_is_an_error_that_shows_a_good_name(zone):
    with pytest.raises(ToolError, match=r"There is no time zone .* IANA name such as"):
        await now(timezone=zone)


async def test_the_error_for_a_city_names_its_zone():
    with pytest.raises(ToolError, match="such as America/New_York"):
        await now(timezone="new york")


def test_asking_the_time_only_reads():
    assert (clock.now.as_tool().name, clock.now.as_tool().effect) == ("now", "read")
