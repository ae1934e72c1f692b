"""The user's "always allow" rules for a project. They are kept among the user's data, so no folder can add any.

Each rule is a file of its own, so that two processes can add and remove rules without a lock.
"""

import os
from pathlib import Path

from tierline.core.json_values import digest
from tierline.foundation.system.dirs import user_data_dir


class AlwaysAllowRules:
    def __init__(self, folder: Path) -> None:
        self._directory = user_data_dir() / "allowed" / digest(os.fsencode(os.path.realpath(folder)))

    def rules(self) -> list[str]:
        found = ((file.name, file.read_bytes().decode(errors="replace")) for file in self._directory.glob("*"))
        # Half a rule, left by a crash, could mean more than the whole.
        return sorted(rule for name, rule in found if name == digest(rule))

    def add(self, rule: str) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        (self._directory / digest(rule)).write_bytes(rule.encode())

    def remove(self, rule: str) -> None:
        (self._directory / digest(rule)).unlink(missing_ok=True)
