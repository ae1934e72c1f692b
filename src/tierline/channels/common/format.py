"""Formats token counts, times, amounts and limits, so that every channel words them alike."""

from collections.abc import Sequence
from datetime import datetime

from tierline.core.messages import Usage
from tierline.core.results import Result


def format_tokens(usage: Usage) -> str:
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    return f"{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out"


def format_wake_time(until: datetime) -> str:
    return f"It sleeps until {until.astimezone():%Y-%m-%d %H:%M:%S}"


def format_signals(names: Sequence[str]) -> str:
    """Such as "the signal paid:A-17"."""
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return f"the signal{'' if len(names) == 1 else 's'} {', '.join(names[:5])}{more}"


def format_wait(signals: Sequence[str], wake_at: datetime | None) -> str:
    """What a run waits for, other than a person. Empty if there is nothing."""
    if not signals:
        return format_wake_time(wake_at) if wake_at else ""
    until = f", or until {wake_at.astimezone():%Y-%m-%d %H:%M:%S}" if wake_at else ""
    return f"It waits for {format_signals(signals)}{until}"


def format_duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def exceeded_limit(result: Result) -> str | None:
    """The limit that stopped a run, if a flag of that name can raise it."""
    return result.cause if result.cause in ("steps", "tokens", "usd", "seconds") else None
