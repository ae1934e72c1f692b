"""A loopback network that a session's commands share with one another, and with nothing else.

Without it each has a network of its own, and a test could not reach the server that was started for it.
"""

import os
import subprocess

_RUN_SHELL = ("--unshare-user", "--ro-bind", "/", "/", "/bin/sh", "-c")


def shared_loopback(bwrap: str, nsenter: str) -> tuple[str, ...]:
    """The command prefix that starts a program in a new such network. Empty if the system does not allow that."""
    pipe = subprocess.PIPE
    devnull = subprocess.DEVNULL
    descriptors: list[int] = []
    holder = [bwrap, "--unshare-net", *_RUN_SHELL, "echo $$; read -r line"]
    try:
        with subprocess.Popen(holder, stdin=pipe, stdout=pipe, stderr=devnull, env={}) as process:
            assert process.stdout
            pid = int(process.stdout.readline())
            # A namespace lasts for as long as a descriptor of it is open, so no process has to stay in it.
            descriptors.extend(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net"))
        user, net = (f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in descriptors)
        prefix = (nsenter, f"--user={user}", f"--net={net}", "--preserve-credentials", "--")
        trial = [*prefix, bwrap, *_RUN_SHELL, ":"]
        subprocess.run(trial, stdin=devnull, stdout=devnull, stderr=devnull, env={}, check=True, timeout=20)
    except (OSError, ValueError, subprocess.SubprocessError):
        for descriptor in descriptors:
            os.close(descriptor)
        return ()
    return prefix
