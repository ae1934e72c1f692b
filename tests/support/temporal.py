"""One real Temporal server for each test process."""

import atexit
import functools
import tempfile
from pathlib import Path

from tests.support.postgres import CACHE
from tierline.testing.cluster.temporal import LocalTemporalServer, install_temporal


@functools.cache
def server() -> LocalTemporalServer:
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    temporal = LocalTemporalServer(Path(folder.name), program=install_temporal(CACHE), keep=False)
    temporal.start()
    atexit.register(temporal.stop)
    return temporal
