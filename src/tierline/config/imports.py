"""Imports the object that `module:name` refers to. Only a flag or a trusted file can name one, never a store."""

import importlib
import sys
import traceback
from pathlib import Path
from typing import Any

from tierline.core.errors import UsageError, describe_error


def load_object(reference: str, folder: Path) -> Any:
    """Import `package.module:name` or `path/to/file.py:name`, looking in `folder` first."""
    module, _, name = (part.strip() for part in reference.rpartition(":"))
    if not module or not name:
        raise UsageError(f"{reference!r} must have the form module:name, such as shop:order.")
    if module.endswith(".py"):
        folder = (folder / module).parent
        module = Path(module).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        found = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(folder)]
        own = [frame for frame in own if "site-packages" not in frame.filename and frame.filename != __file__]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise UsageError(f"{module} could not be imported from {folder}: {describe_error(error)}{where}") from None
    if not hasattr(found, name):
        raise UsageError(f"The module {module} ({found.__file__}) has nothing named {name}.")
    return getattr(found, name)
