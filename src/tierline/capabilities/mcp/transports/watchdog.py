"""The script that runs a stdio server, and ends its process group when the server or Tierline ends.

That holds even after `kill -9`. It is started as the leader of that group. Of the server's standard error it keeps
only the end, so a noisy server fills neither a terminal nor a disk.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque


def main(parent: int, command: list[str]) -> None:
    try:
        server = subprocess.Popen(command, stderr=subprocess.PIPE, bufsize=0)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    os.close(0)  # The pipes are the server's alone, or their ends would not be noticed.
    ending = threading.Event()
    stderr_tail = deque[bytes](maxlen=8)
    signal.signal(signal.SIGTERM, lambda *_: ending.set())

    def read_stderr() -> None:
        while server.stderr and (chunk := server.stderr.read(4096)):
            stderr_tail.append(chunk)

    def wait() -> None:
        server.wait()
        ending.set()

    threads = [threading.Thread(target=work, daemon=True) for work in (read_stderr, wait)]
    for thread in threads:
        thread.start()
    while os.getppid() == parent and not ending.wait(0.2):
        pass
    os.killpg(0, signal.SIGTERM)
    deadline = time.monotonic() + 1
    for thread in threads:  # Standard error closes when the last descendant has gone.
        thread.join(max(0, deadline - time.monotonic()))
    try:
        os.write(2, b"".join(stderr_tail.copy())[-2000:])
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
