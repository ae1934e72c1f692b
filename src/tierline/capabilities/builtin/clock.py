"""The `now` tool, which gives the date and time.

The time comes from a tool and not from the prompt, so it is journalled and the prompt's prefix never changes.
"""

from datetime import UTC, datetime, tzinfo

from tierline.capabilities.function_tools import tool
from tierline.core.errors import ToolError


@tool(effect="read")
def now(timezone: str = "") -> str:
    """Get the date and time, local or in an IANA timezone."""
    name = timezone.strip()
    moment = datetime.now(UTC).astimezone(_find_timezone(name))
    offset = f"{moment:%z}"
    return f"{moment:%A %Y-%m-%d %H:%M:%S} UTC{offset[:3]}:{offset[3:]} ({name or 'local'})"


def _find_timezone(name: str) -> tzinfo | None:
    import zoneinfo  # Slow to import, and most runs never ask the time.

    if name.casefold() in ("", "local"):
        return None
    if name.casefold() == "utc":  # Needs no database.
        return UTC
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        known = sorted(zoneinfo.available_timezones())
    if not known:
        raise ToolError("This machine has no time zone database (pip install tzdata). Use UTC, or leave timezone out.")
    ending = "/" + name.casefold().replace(" ", "_").rpartition("/")[2]
    example = next((zone for zone in known if f"/{zone}".casefold().endswith(ending)), "Europe/Paris")
    raise ToolError(f"There is no time zone {name!r:.60}. Give an IANA name such as {example}, or none for local time.")
