"""Variables last because the journal has every script and every result. A new process runs the scripts again.

So no dump of Monty's is ever stored, or loaded from anywhere but this process's memory, where the latest are kept.
"""

import threading

import msgspec

from tierline.capabilities.code.script import Link, Script, Start
from tierline.core.context import Inside
from tierline.core.errors import ToolError
from tierline.core.events import ValueRecorded

START = "start"
MAX_CACHED = 128 << 20  # Bytes.
MAX_DUMPS = 1000

_dumps: dict[float, bytes] = {}  # By the id of the script that left them, the oldest first.
_lock = threading.Lock()


def start_of(ctx: Inside, link: Link) -> Start:
    record = ctx.recall(f"{link.path}/{START}")
    assert isinstance(record, ValueRecorded)
    return msgspec.convert(record.value, Start)


async def after(ctx: Inside, last: Link | None) -> bytes | None:
    """The variables that a script left. Raises `ToolError` if they cannot be had again."""
    missing, link, variables = [], last, None
    while link and not (variables := _dumps.get(link.id)):
        start = start_of(ctx, link)
        missing.append((link, start))
        link = start.previous
    for link, start in reversed(missing):
        ending = await Script(ctx, link.path, start, None).run(variables)
        if not (variables := ending.variables):
            raise ToolError(f"The variables of earlier scripts are lost. {ending.error}")
    if last and variables:
        keep(last, variables)
    return variables


def keep(link: Link, variables: bytes, *, replacing: Link | None = None) -> None:
    with _lock:
        _dumps.pop((replacing or link).id, None)
        _dumps[link.id] = variables
        size = sum(map(len, _dumps.values()))
        while len(_dumps) > 1 and (size > MAX_CACHED or len(_dumps) > MAX_DUMPS):
            size -= len(_dumps.pop(next(iter(_dumps))))
