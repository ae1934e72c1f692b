"""A process that serves MCP over HTTP, on a port of its own choosing."""

import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Server(NamedTuple):
    url: str
    process: subprocess.Popen
    said: Path  # Its standard error.


@contextmanager
def serving(*command, **options):
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file, **options) as process:
        said = Path(file.name)
        try:
            while not (found := re.search(r"at (http\S+)\n.+\n", said.read_text())):
                assert process.poll() is None, said.read_text()
                time.sleep(0.02)
            yield Server(found[1], process, said)
        finally:
            process.kill()
        assert "Traceback" not in said.read_text(), said.read_text()
