"""Keeps a forked child away from its parent's event loops and connections."""

import os
from typing import Any


def abandon_in_child(holder: list[Any] | dict[Any, Any]) -> None:
    """After a fork, empty the child's copy of `holder`, without ever finalizing what it held.

    The two processes share a loop's selector. Closing the loop in the child, even as garbage or at exit, would take
    the parent's sockets out of it, and the parent would wait for ever.
    """

    def abandon() -> None:
        if holder:
            import ctypes

            ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder.copy()))
            holder.clear()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=abandon)
