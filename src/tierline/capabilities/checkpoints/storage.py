"""Checkpoint storage: file contents in a bare git repository among the user's data, and metadata beside it.

Git is given bytes and never a path, and it reads no settings, so no hook, filter or line-end rule can come into
play. Each metadata file is written atomically, and can name any path.
"""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from tierline.core.errors import TierlineError
from tierline.core.json_values import digest
from tierline.foundation.system.dirs import user_data_dir
from tierline.foundation.system.git import minimal_git_environment
from tierline.foundation.system.paths import find_program


class CheckpointError(TierlineError):
    """Its message completes "There is no checkpoint, because"."""


class ShadowRepository:
    def __init__(self, root: Path) -> None:
        self.place = user_data_dir() / "checkpoints" / f"{root.name[:40]}-{digest(os.fsencode(root))[:12]}"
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
            return {name for name in names if _blob_size(name, *pipes) is None}

    @contextmanager
    def reading(self) -> Iterator[Callable[[str], bytes]]:
        with self._running(self._repository, "cat-file", "--batch") as (asking, answers):

            def read(name: str) -> bytes:
                size = _blob_size(name, asking, answers)
                if size is None or git_blob_id(data := answers.read(size + 1)[:-1]) != name:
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
                    env=minimal_git_environment() | settings,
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


def git_blob_id(data: bytes) -> str:
    """As git names it."""
    hashed = hashlib.sha1(b"blob %d\0" % len(data), usedforsecurity=False)
    hashed.update(data)
    return hashed.hexdigest()


def _blob_size(name: str, asking: IO[bytes], answers: IO[bytes]) -> int | None:
    asking.write(f"{name}\n".encode())
    asking.flush()
    words = answers.readline().split()
    return int(words[2]) if len(words) == 3 else None


T = TypeVar("T")


def save_metadata(file: Path, value: object) -> None:
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = file.with_name(f"{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(msgspec.msgpack.encode(value))
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def load_metadata(file: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(file.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def encode_paths(paths: Iterable[str]) -> bytes:
    """Bytes, since a file's name need not be UTF-8."""
    return os.fsencode("\0".join(paths))


def decode_paths(paths: bytes) -> list[str]:
    return os.fsdecode(paths).split("\0") if paths else []
