"""Keeps contents in a bare git repository among the user's data.

Git is given bytes and never a path, and it reads no settings, so no hook, filter or line-end rule can come into play.
"""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from tierline.core.errors import TierlineError
from tierline.core.values import digest
from tierline.foundation.folders import data_folder
from tierline.foundation.git import bare_environment
from tierline.foundation.paths import find_program


class CheckpointError(TierlineError):
    """Its message completes "There is no checkpoint, because"."""


class Shadow:
    def __init__(self, root: Path) -> None:
        self.place = data_folder() / "checkpoints" / f"{root.name[:40]}-{digest(os.fsencode(root))[:12]}"
        self.known = self.place / "known"  # Which files have their content here already.
        self._repository = self.place / "contents.git"
        self.git = find_program("git", root)

    def prepare(self) -> bool:
        """Make the repository if it is not there. Returns whether it was."""
        if self._repository.is_dir():
            return True
        self.place.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.place.mkdir(0o700, exist_ok=True)
        self.known.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory(dir=self.place) as scratch:
            with self._running(draft := Path(scratch) / "new", "init", "--bare", "--template=", "--object-format=sha1"):
                pass
            with suppress(OSError):  # Another process was quicker.
                draft.rename(self._repository)
        return False

    @contextmanager
    def keeping(self) -> Iterator[Callable[[bytes], None]]:
        """Yields the function that keeps a content. All are safe once the block has ended without an error."""
        with ExitStack() as stack:
            pipes: list[IO[bytes]] = []

            def keep(data: bytes) -> None:
                if not pipes:
                    pipes.extend(stack.enter_context(self._running(self._repository, "fast-import", "--depth=0")))
                pipes[0].writelines([b"blob\ndata %d\n" % len(data), data, b"\n"])

            yield keep

    def missing(self, names: Iterable[str]) -> set[str]:
        with self._running(self._repository, "cat-file", "--batch-check") as pipes:
            return {name for name in names if _size(name, *pipes) is None}

    @contextmanager
    def reading(self) -> Iterator[Callable[[str], bytes]]:
        with self._running(self._repository, "cat-file", "--batch") as (asking, answers):

            def read(name: str) -> bytes:
                size = _size(name, asking, answers)
                if size is None or name_of(data := answers.read(size + 1)[:-1]) != name:
                    raise CheckpointError(f"{self._repository} is damaged")
                return data

            yield read

    @contextmanager
    def _running(self, repository: Path, *words: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        if not self.git:
            raise CheckpointError("git is not installed")
        settings = {"GIT_DIR": str(repository), "HOME": str(self.place), "PATH": os.defpath}
        with tempfile.TemporaryFile(dir=self.place) as complaints:
            with (
                suppress(BrokenPipeError),  # Then git has failed, and says why.
                subprocess.Popen(
                    [self.git, "-c", "core.compression=1", *words],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=complaints,
                    cwd=self.place,
                    env=bare_environment() | settings,
                    start_new_session=True,  # Ctrl-C is when a checkpoint is needed most.
                ) as git,
            ):
                assert git.stdin
                assert git.stdout
                yield git.stdin, git.stdout
                git.communicate()
            if git.wait():
                complaints.seek(0)
                raise CheckpointError(f"git failed: {complaints.readline(300).decode(errors='replace').strip()}")


def name_of(data: bytes) -> str:
    """As git names it."""
    hashed = hashlib.sha1(b"blob %d\0" % len(data), usedforsecurity=False)
    hashed.update(data)
    return hashed.hexdigest()


def _size(name: str, asking: IO[bytes], answers: IO[bytes]) -> int | None:
    asking.write(f"{name}\n".encode())
    asking.flush()
    words = answers.readline().split()
    return int(words[2]) if len(words) == 3 else None
