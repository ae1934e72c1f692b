"""A real PgBouncer in front of the tests' Postgres. Unless the system has one, Debian's is unpacked into the cache."""

import fcntl
import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.postgres import CACHE, disconnect, server
from tierline.testing.cluster.programs import free_port, run_program


def install():
    """The program, and the variables that it needs."""
    if found := shutil.which("pgbouncer"):
        return found, {}
    assert shutil.which("apt-get"), "The tests need PgBouncer. Install your system's package of that name."
    folder = CACHE / "test-tools" / "pgbouncer"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            unpack(folder)
            (folder / "ready").touch()
    libraries = {str(path.parent) for path in folder.rglob("lib*.so*")}
    return folder / "usr/sbin/pgbouncer", {"LD_LIBRARY_PATH": os.pathsep.join(libraries)}


def unpack(folder):
    """Installing the package would start a service."""
    if os.geteuid() == 0:
        subprocess.run(["apt-get", "-qq", "update"], capture_output=True)
    depends = subprocess.run(["apt-cache", "depends", "pgbouncer"], capture_output=True, text=True, env={"LC_ALL": "C"})
    libraries = re.findall(r"Depends: (lib(?:c-?ares|event)\S*)", depends.stdout)
    with tempfile.TemporaryDirectory() as downloads:
        run_program("apt-get", "download", "pgbouncer", *libraries, cwd=downloads)
        for package in Path(downloads).glob("*.deb"):
            run_program("dpkg-deb", "--extract", package, folder)


@contextmanager
def pgbouncer(url, **settings):
    """The URL of the same database, through a pooler with these settings."""
    program, environment = install()
    port = free_port()
    pooled = url.replace(f":{server().port}/", f":{port}/")
    with tempfile.TemporaryDirectory(prefix="tierline-pgbouncer-") as name:
        folder = Path(name)
        (folder / "users").write_text(f'"tierline" "{server().password}"\n')
        settings |= {
            "listen_addr": "127.0.0.1",
            "listen_port": port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": folder / "users",
        }
        if os.geteuid() == 0:  # It refuses to run as root.
            settings["user"] = "nobody"
            os.chown(folder, pwd.getpwnam("nobody").pw_uid, -1)
        lines = ["[databases]", f"* = host=127.0.0.1 port={server().port}", "[pgbouncer]"]
        lines += [f"{key} = {value}" for key, value in settings.items()]
        (folder / "pgbouncer.ini").write_text("\n".join(lines))
        with subprocess.Popen([program, folder / "pgbouncer.ini"], env=environment) as process:
            try:
                wait_until_listening(process, port)
                yield pooled
            finally:
                disconnect(pooled)
                process.kill()


def wait_until_listening(process, port):
    while True:
        assert process.poll() is None, "PgBouncer did not start."
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
