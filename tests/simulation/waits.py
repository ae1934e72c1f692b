"""Pairs the signals of a journal with its waits, as the documentation says and without the kernel's code."""

from dataclasses import dataclass


@dataclass
class Wait:
    start: object
    end: object = None  # Its signal, or the event that says that it timed out or was cancelled.


def waits_of(events):
    waits = []
    early = []
    for event in events:
        if event.type == "wait.started":
            in_time = (one for one in early if one.name == event.name and (event.until or one.sent) >= one.sent)
            waits.append(Wait(event, signal := next(in_time, None)))
            early = [one for one in early if one is not signal]
        elif event.type == "signal.received" and not event.path:
            early.append(event)
        elif event.type in ("signal.received", "value.recorded", "wait.cancelled"):
            for wait in waits:
                if wait.start.path == event.path and not wait.end:
                    wait.end = event
    return waits
