"""Starts and stops the embedded model's worker processes, and shows their download progress.

Each model has one worker, which every session and event loop shares and which ends when this process does. A long
wait is never silent, and the progress bar fills neither a terminal nor a log.
"""

import asyncio
import atexit
import contextlib
import secrets
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

import msgspec

from tierline.core.errors import ModelError
from tierline.foundation.models.local.worker_messages import (
    WorkerFailed,
    WorkerMessage,
    WorkerNotice,
    WorkerProgress,
    WorkerReady,
    format_download_size,
)
from tierline.foundation.system.concurrency import spawn_thread


class DownloadProgressBar:
    """Writes to stderr: one line that is redrawn on a terminal, and elsewhere a line for each tenth."""

    def __init__(self) -> None:
        self._shown: tuple[str, int] | None = None
        self._line_is_open = False

    def notice(self, text: str) -> None:
        self.close()
        _write_stderr(f"{text}\n")

    def progress(self, progress: WorkerProgress) -> None:
        percent = min(100, 100 * progress.done // max(1, progress.total))
        terminal = bool(sys.stderr and sys.stderr.isatty())
        step = (progress.phase, percent if terminal else percent // 10)
        if step == self._shown:
            return
        self._shown = step
        amount = f"{percent:3}% of {format_download_size(progress.total)}"
        if terminal:
            self._line_is_open = percent < 100
            end = "" if self._line_is_open else "\n"
            _write_stderr(f"\r{progress.phase:11} [{'#' * (percent // 4):25}] {amount}{end}")
        else:
            _write_stderr(f"{progress.phase} {amount}\n")

    def close(self) -> None:
        """End a line that was left unfinished."""
        if self._line_is_open:
            self._line_is_open = False
            _write_stderr("\n")


def _write_stderr(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # A closed stderr is no reason to give up a download.
        if sys.stderr:
            print(text, end="", file=sys.stderr, flush=True)


WORKER_API_KEY = secrets.token_urlsafe(32)  # Any user of the machine, and any web page, can reach a loopback port.

_workers: dict[Path, "_LocalWorkerProcess"] = {}
_lock = threading.Lock()
_decode_message = msgspec.json.Decoder(WorkerMessage).decode


async def ensure_worker(path: Path, repo: str | None) -> WorkerReady:
    """Return the model's server, fetching and loading it if need be. A worker that has died is replaced."""
    with _lock:
        worker = _workers.get(path)
        if worker is None or worker.has_exited:
            worker = _workers[path] = _LocalWorkerProcess(path, repo)
        worker.waiters += 1
    try:
        return await asyncio.wrap_future(worker.ready)
    finally:
        with _lock:
            worker.waiters -= 1
            if not worker.waiters and not worker.ready.done():  # Nobody wants the download any more.
                worker.stop()


@atexit.register
def stop_all_workers() -> None:
    for worker in list(_workers.values()):
        worker.stop()


class _LocalWorkerProcess:
    def __init__(self, path: Path, repo: str | None) -> None:
        self.waiters = 0
        self._name = repo or str(path)
        self._progress_bar = DownloadProgressBar()
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `_watch` closes it.
            self._process = subprocess.Popen(
                # -P: the working folder may be a project that is not trusted, with a numpy.py of its own.
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(path), repo or ""],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C in a chat ends a turn, and should not unload the model.
            )
        except OSError as error:
            raise ModelError(f"The embedded model's process could not be started ({error}).") from None
        self.ready: Future[WorkerReady] = spawn_thread(self._watch)

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(0.3)  # Time to delete a half-written file.
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._progress_bar.close()

    def _watch(self) -> WorkerReady:
        """Read the worker's messages until it is ready. It sends none after that."""
        stdin = self._process.stdin
        stdout = self._process.stdout
        assert stdin
        assert stdout
        with self._log, stdout:
            with contextlib.suppress(OSError, ValueError):  # It has died or been stopped, which shows below.
                stdin.write(f"{WORKER_API_KEY}\n".encode())
                stdin.flush()
            failure = None
            for line in stdout:
                try:
                    message: WorkerMessage = _decode_message(line)
                except msgspec.DecodeError:  # Cut short, or printed by something that Python runs at start-up.
                    continue
                match message:
                    case WorkerNotice():
                        self._progress_bar.notice(message.text)
                    case WorkerProgress():
                        self._progress_bar.progress(message)
                    case WorkerReady():
                        return message
                    case WorkerFailed():
                        failure = message
            self.stop()
            if failure and not failure.logged:
                raise ModelError(failure.message)
            self._log.seek(0)
            logged = self._log.read().decode(errors="replace").splitlines()
        died = f"The process for {self._name} ended with status {self._process.returncode}. Is there enough memory?"
        raise ModelError("\n  ".join([failure.message if failure else died, *logged[-5:]]))
