"""Runs the Python code in its first argument, with the names taken away that only Unix has.

What the standard library itself picks by platform is loaded first, since on Windows it would pick otherwise.
"""

import asyncio  # noqa: F401
import os
import select
import signal
import socket
import sys
import time
from functools import partial

MODULES = "curses fcntl grp pty pwd readline resource syslog termios tty"
NAMES = {
    os: """
        fork forkpty register_at_fork getuid geteuid getgid getegid getgroups getpgid getpgrp setpgid setsid killpg nice
        chown fchown fchmod mkfifo openpty ttyname uname sysconf statvfs getloadavg sched_getaffinity pread pwrite
        fdatasync sync lockf wait wait4 WNOHANG O_NOFOLLOW O_NONBLOCK O_DIRECTORY O_PATH O_CLOEXEC O_SYNC
    """,
    signal: """
        SIGKILL SIGHUP SIGQUIT SIGPIPE SIGALRM SIGCHLD SIGSTOP SIGTSTP SIGCONT SIGWINCH SIGUSR1 SIGUSR2 SIGXCPU
        alarm setitimer pause pthread_kill pthread_sigmask
    """,
    select: "poll epoll kqueue",
    socket: "AF_UNIX SO_REUSEPORT",
    time: "tzset clock_gettime",
}

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(MODULES.split()))  # None there makes an import fail.
    socket.socketpair = partial(socket.socketpair, socket.AF_UNIX)  # Windows has one of its own, which asyncio needs.
    os.process_cpu_count = os.cpu_count  # As it is defined where there is no sched_getaffinity.
    os.supports_dir_fd.clear()  # So that shutil takes the way that it takes on Windows.
    for module, names in NAMES.items():
        for name in names.split():
            vars(module).pop(name, None)
    exec(sys.argv.pop(1), {"__name__": "__main__"})
