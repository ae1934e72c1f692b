"""Checks that an optional extra is installed. If it is not, the error gives the command that installs it."""

import importlib.util
import shlex
import sys

from tierline.core.errors import UsageError


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Check that `modules` are installed, without the cost of importing them."""
    if all(importlib.util.find_spec(module) for module in modules):
        return
    # Environments that uv makes have no pip.
    has_pip = importlib.util.find_spec("pip")
    installer = [sys.executable, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "-p", sys.executable]
    command = shlex.join([*installer, f"tierline[{extra}]"])
    raise UsageError(f"{feature} needs the `{extra}` extra. Install it with:\n  {command}")
