"""JavaScript in QuickJS, with limits and no access to the host."""

from tierline.foundation.javascript.running import require_engine, run_main

__all__ = ["require_engine", "run_main"]
