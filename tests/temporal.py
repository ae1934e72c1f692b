"""One real Temporal server for each test process."""

import atexit
import functools
import tempfile
from pathlib import Path

from tests.postgres import CACHE
from tierline.testing.cluster.temporal import Temporal, install


@functools.cache
def server() -> Temporal:
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    temporal = Temporal(Path(folder.name), program=install(CACHE), keep=False)
    temporal.start()
    atexit.register(temporal.stop)
    return temporal
