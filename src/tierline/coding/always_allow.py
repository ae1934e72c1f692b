"""The user's "always allow" rules for a project. They are kept among the user's data, so no folder can add any.

Each rule is a file of its own, so that two processes can add and remove rules without a lock.
"""

import os
from pathlib import Path

from tierline.config.repository import in_main_checkout
from tierline.core.json_values import digest
from tierline.foundation.system.dirs import user_data_dir


class AlwaysAllowRules:
    def __init__(self, folder: Path) -> None:
        """A linked worktree shares the rules of its main checkout, and keeps any that were stored for it alone."""
        own = Path(os.path.realpath(folder))
        folders = dict.fromkeys([in_main_checkout(own) or own, own])
        self._directories = [user_data_dir() / "allowed" / digest(os.fsencode(each)) for each in folders]

    def rules(self) -> list[str]:
        files = (file for directory in self._directories for file in directory.glob("*"))
        found = ((file.name, file.read_bytes().decode(errors="replace")) for file in files)
        # Half a rule, left by a crash, could mean more than the whole.
        return sorted({rule for name, rule in found if name == digest(rule)})

    def add(self, rule: str) -> None:
        self._directories[0].mkdir(0o700, parents=True, exist_ok=True)
        (self._directories[0] / digest(rule)).write_bytes(rule.encode())

    def remove(self, rule: str) -> None:
        for directory in self._directories:
            (directory / digest(rule)).unlink(missing_ok=True)
