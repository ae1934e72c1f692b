"""JavaScript in QuickJS, with limits and no access to the host."""

from tierline.foundation.javascript.runner import require_javascript_engine, run_javascript

__all__ = ["require_javascript_engine", "run_javascript"]
