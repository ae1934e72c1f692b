"""A loopback network that a session's commands share with one another, and with nothing else.

Without it each has a network of its own, and a test could not reach the server that was started for it.
"""

import os
import subprocess

_NAMESPACE_HOLDER_ARGUMENTS = (
    "--unshare-user",
    "--unshare-net",
    "--ro-bind",
    "/",
    "/",
    "/bin/sh",
    "-c",
    "echo $$; read -r line",
)


def shared_loopback(bwrap: str, nsenter: str) -> tuple[str, ...]:
    """The words that start a program in a new such network. Empty if the system does not allow that."""
    pipe = subprocess.PIPE
    quiet = subprocess.DEVNULL
    descriptors: list[int] = []
    try:
        with subprocess.Popen(
            [bwrap, *_NAMESPACE_HOLDER_ARGUMENTS], stdin=pipe, stdout=pipe, stderr=quiet, env={}
        ) as first:
            assert first.stdout
            pid = int(first.stdout.readline())
            # A namespace lasts for as long as a descriptor of it is open, so no process has to stay in it.
            descriptors.extend(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net"))
        user, net = (f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in descriptors)
        entry = (nsenter, f"--user={user}", f"--net={net}", "--preserve-credentials", "--")
        trial = [*entry, bwrap, "--unshare-user", "--ro-bind", "/", "/", "/bin/sh", "-c", ":"]
        subprocess.run(trial, stdin=quiet, stdout=quiet, stderr=quiet, env={}, check=True, timeout=20)
    except (OSError, ValueError, subprocess.SubprocessError):
        for descriptor in descriptors:
            os.close(descriptor)
        return ()
    return entry
