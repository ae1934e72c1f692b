"""Lets event loops run side by side under gevent, whose monkey patching turns each thread into a greenlet.

Asyncio keeps the running loop for each thread of the system. Greenlets share one, so each would see the others' loop:
a second loop could not start, and Django would refuse every query. Here a greenlet's loop is put aside while it waits.
"""

import asyncio
import sys
import weakref
from typing import Any

_prepared_hubs: weakref.WeakSet[Any] = weakref.WeakSet()


def isolate_loops_of_greenlets() -> None:
    """Does nothing unless gevent has patched `threading`."""
    monkey = sys.modules.get("gevent.monkey")
    if not (monkey and monkey.is_module_patched("threading")):
        return
    hub = sys.modules["gevent"].get_hub()
    if hub in _prepared_hubs:
        return
    _prepared_hubs.add(hub)
    waiting: weakref.WeakKeyDictionary[Any, tuple[asyncio.AbstractEventLoop, Any]] = weakref.WeakKeyDictionary()
    # At exit, greenlets are still switched after the globals of modules are gone.
    get_loop = asyncio._get_running_loop
    set_loop = asyncio._set_running_loop
    get_hooks = sys.get_asyncgen_hooks
    set_hooks = sys.set_asyncgen_hooks

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        # Only a switch to the hub is a wait. SQLAlchemy switches between greenlets that share a loop.
        if target is hub and (loop := get_loop()):
            waiting[origin] = (loop, get_hooks())
            set_loop(None)
            set_hooks(None, None)
        elif resumed := waiting.pop(target, None):
            set_loop(resumed[0])
            set_hooks(*resumed[1])
        if previous:
            previous(event, greenlets)

    previous = sys.modules["greenlet"].settrace(on_switch)
