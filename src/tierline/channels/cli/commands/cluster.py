"""`tierline cluster`: starts Postgres, Temporal, workers and `serve` on this machine.

Whatever it starts ends with it, the servers last.
"""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import UsageError
from tierline.core.json_values import digest
from tierline.foundation.system.dirs import user_data_dir
from tierline.foundation.system.extras import require_extra


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--workers", type=click.IntRange(0, 32), default=2, help="By default 2.")
@click.option("--port", type=int, default=8000, help="That of `serve`. By default 8000.")
@click.option("--data", metavar="FOLDER", help="Where the servers keep their files. By default among your data.")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def cluster(workers: int, port: int, data: str | None, flags: tuple[str, ...]) -> int:
    """Start Postgres, Temporal, workers and `serve` on loopback, to try a fleet.

    FLAGS, such as --agent and --model, go to the workers and to `serve`. The servers come from conda-forge.
    """
    if sys.platform == "win32":
        raise UsageError("A cluster needs Linux or macOS. On Windows, run it under WSL 2.")
    for extra, module in (("postgres", "psycopg"), ("temporal", "temporalio"), ("serve", "fastapi")):
        require_extra(extra, "A cluster", module)
    from tierline.testing.cluster.postgres import LocalPostgresServer
    from tierline.testing.cluster.temporal import LocalTemporalServer

    screen = ConsoleScreen()
    folder = Path(os.path.expanduser(data)).absolute() if data else _default_data_folder()
    screen.line((f"Starting Postgres and Temporal in {folder}. The first time, they are downloaded.", "dim"))
    for number in (signal.SIGTERM, signal.SIGHUP):  # A terminal that closes reaches none of what this starts.
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as started:
        postgres = LocalPostgresServer(folder / "postgres")
        temporal = LocalTemporalServer(folder / "temporal")
        for server in (postgres, temporal):
            started.callback(server.stop)
            server.start()
        settings = {"TIERLINE_STORE": postgres.url(), "TIERLINE_TEMPORAL": temporal.address}
        file = folder / "temporal" / "environment"
        file.touch(0o600)
        file.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items()))
        screen.line(f"To use it from another terminal: . {shlex.quote(str(file))}")
        env = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")} | settings
        processes: list[subprocess.Popen[bytes]] = []
        started.callback(_stop_processes, processes)
        worker_commands = [["worker"] for _ in range(workers)]
        for words in (*worker_commands, ["serve", "--port", str(port)]):
            command = [sys.executable, "-m", "tierline", *words, *flags]
            processes.append(subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, start_new_session=True))
        while processes[-1].poll() is None:  # Workers may be killed, to see what happens.
            time.sleep(0.2)
        return 2
    return 0


def _default_data_folder() -> Path:
    """Postgres does not run as root, and no other user can enter root's home."""
    return (user_data_dir() if os.geteuid() else Path("/var/lib/tierline")) / "clusters" / digest(str(Path.cwd()))[:12]


def _stop_processes(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    try:
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.kill()
