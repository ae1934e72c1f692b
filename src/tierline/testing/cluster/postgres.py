"""A local Postgres server with pgvector, on loopback. It requires a password and never runs as root."""

import os
import secrets
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tierline.core.errors import UsageError
from tierline.testing.cluster.programs import ensure_installed, free_port, run_program, start_error

PACKAGES = ("postgresql=18", "pgvector")
START_SECONDS = 60.0


def install_postgres(cache: Path | None = None) -> Path:
    """The folder of Postgres's programs, which are fetched from conda-forge the first time."""
    if cache and not _is_reachable(cache):
        cache = None
    if not cache and os.geteuid() == 0:  # Root's home is closed to the server's user, as a rule.
        cache = Path("/var/cache/tierline")
    return ensure_installed(PACKAGES, cache)


class LocalPostgresServer:
    """A server whose files lie in `folder`. Under root, every user must be able to pass through the folders above it.

    `settings` are Postgres's own, such as `max_connections="200"`. Port 0 is any that is free.
    """

    def __init__(self, folder: Path, port: int = 0, *, programs: Path | None = None, **settings: str) -> None:
        self.folder = folder.absolute()
        self.port = port or free_port()
        self._programs = programs or install_postgres()
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def password(self) -> str:
        return (self.folder / "password").read_text()

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://tierline:{self.password}@127.0.0.1:{self.port}/{database}"

    def start(self) -> None:
        """Return once it takes connections. The data of an earlier start is kept."""
        if self._process and self._process.poll() is None:
            return
        if not (self.folder / "data").exists():
            self._create()
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""} | self._settings
        flags = [f"--{name}={value}" for name, value in settings.items()]
        with (self.folder / "log").open("ab") as log:
            # In a session of its own, so that Ctrl-C reaches its clients first.
            self._process = subprocess.Popen(
                [self._programs / "postgres", "-D", self.folder / "data", *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._process_options(),
            )
        try:
            self._wait_until_ready(self._process)
        except BaseException:
            self.stop(crash=True)
            raise

    def stop(self, *, crash: bool = False) -> None:
        """With `crash`, it writes nothing more, and has to recover from its log at the next start."""
        if process := self._process:
            process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            process.wait()
            self._process = None

    def restart(self, *, crash: bool = False, pause: float = 0.0) -> None:
        self.stop(crash=crash)
        time.sleep(pause)
        self.start()

    def _create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not _is_reachable(self.folder.parent):
            raise UsageError(
                f"Postgres does not run as root, and other users cannot reach {self.folder}. "
                "Name a folder that they can, such as one in /var/lib."
            )
        self.folder.chmod(0o700)
        password = self.folder / "password"
        staging = self.folder / "draft"
        password.write_text(secrets.token_hex(16))
        options = self._process_options()
        if "user" in options:
            for path in (self.folder, password):
                os.chown(path, options["user"], options["group"], follow_symlinks=False)
        shutil.rmtree(staging, ignore_errors=True)  # What an interrupted attempt left.
        flags = ("--username=tierline", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync")
        run_program(self._programs / "initdb", "-D", staging, f"--pwfile={password}", *flags, **options)
        staging.rename(self.folder / "data")

    def _wait_until_ready(self, process: subprocess.Popen[bytes]) -> None:
        """The file's first line is the server's process, and its eighth is its state."""
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(FileNotFoundError):
                lines = (self.folder / "data" / "postmaster.pid").read_text().splitlines()
                if len(lines) > 7 and lines[0] == str(process.pid) and lines[7].strip() in ("ready", "standby"):
                    return
            time.sleep(0.02)
        raise start_error("Postgres", self.port, self.folder)

    def _process_options(self) -> dict[str, Any]:
        """Under root, Postgres's programs run as another user."""
        if os.geteuid():
            return {"cwd": self.folder}
        import pwd  # Windows has none.

        try:
            user = pwd.getpwnam("postgres")
        except KeyError:
            user = pwd.getpwnam("nobody")
        return {"cwd": self.folder, "user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "env": {}}


def _is_reachable(folder: Path) -> bool:
    """Whether the server's user can pass through it."""
    folders = (each for each in (folder.resolve(), *folder.resolve().parents) if each.exists())
    return os.geteuid() != 0 or all(each.stat().st_mode & 0o001 for each in folders)
