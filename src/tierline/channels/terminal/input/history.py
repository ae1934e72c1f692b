"""A folder's prompt history, kept among the user's data. It holds no known key, and its failure stops nothing."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit.history import FileHistory

from tierline.core.json_values import digest
from tierline.foundation.system.dirs import user_data_dir
from tierline.foundation.text.redaction import SecretRedactor

MAX_ENTRY = 20_000  # Characters. A longer message is remembered only until the program ends.
MAX_BYTES = 1 << 20  # Past this, the older half is forgotten.


class PromptHistory(FileHistory):
    def __init__(self, folder: Path) -> None:
        self._file = user_data_dir() / "history" / digest(os.fsencode(folder))
        super().__init__(self._file)

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError:
            return ()

    def store_string(self, string: str) -> None:
        if len(string) > MAX_ENTRY:
            return
        with suppress(OSError):
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._file.touch(0o600)
            if self._file.stat().st_size > MAX_BYTES:
                newer = self._file.read_bytes()[-MAX_BYTES // 2 :]
                self._file.write_bytes(newer[max(0, newer.find(b"\n# ")) :])
            super().store_string(SecretRedactor().redact(string))
