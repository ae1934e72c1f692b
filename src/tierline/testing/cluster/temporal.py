"""A local Temporal development server, on loopback. It has no authentication, so only ids are sent to it."""

import subprocess
import time
from pathlib import Path

from tierline.testing.cluster.programs import ensure_installed, free_port, start_error

START_SECONDS = 60.0


def install_temporal(cache: Path | None = None) -> Path:
    return ensure_installed(["temporalio-cli"], cache) / "temporal"


class LocalTemporalServer:
    """Its history lies in `folder`, and outlasts a restart. With `keep=False` it is in memory, which is much faster."""

    def __init__(self, folder: Path, port: int = 0, *, program: Path | None = None, keep: bool = True) -> None:
        self.folder = folder.absolute()
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._program = program or install_temporal()
        self._keep = keep
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._process = self._spawn()
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            if b"Server:" in (self.folder / "log").read_bytes():  # It says so once its namespace can be used.
                return
            time.sleep(0.05)
        self.stop()
        raise start_error("Temporal", self.port, self.folder)

    def stop(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()
            self._process = None

    def _spawn(self) -> subprocess.Popen[bytes]:
        flags = ["--headless", "--ip", "127.0.0.1", "--port", str(self.port), "--log-level", "error"]
        flags += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
        if self._keep:
            flags += ["--db-filename", str(self.folder / "temporal.db")]
            flags += ["--sqlite-pragma", "journal_mode=wal", "--sqlite-pragma", "synchronous=normal"]
        with (self.folder / "log").open("wb") as log:
            command = [str(self._program), "server", "start-dev", *flags]
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
