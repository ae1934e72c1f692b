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

T = TypeVar("T")


class CheckpointError(TierlineError):
    """Its message completes "There is no checkpoint, because"."""


class ShadowRepository:
    def __init__(self, root: Path) -> None:
        self.folder = user_data_dir() / "checkpoints" / f"{root.name[:40]}-{digest(os.fsencode(root))[:12]}"
        self.stat_cache = self.folder / "known"  # Which files have their content here already.
        self._repository = self.folder / "contents.git"
        self.git = find_program("git", root)

    def prepare(self) -> bool:
        """Make the repository if it is not there. Returns whether it was."""
        if self._repository.is_dir():
            return True
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        self.stat_cache.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            temp = Path(scratch) / "new"
            with self._run_git(temp, "init", "--bare", "--template=", "--object-format=sha1"):
                pass
            with suppress(OSError):  # Another process was quicker.
                temp.rename(self._repository)
        return False

    @contextmanager
    def blob_writer(self) -> Iterator[Callable[[bytes], None]]:
        """Yields the function that stores a blob. All are safe once the block has ended without an error."""
        with ExitStack() as stack:
            pipes: list[IO[bytes]] = []

            def write(data: bytes) -> None:
                if not pipes:
                    pipes.extend(stack.enter_context(self._run_git(self._repository, "fast-import", "--depth=0")))
                pipes[0].writelines([b"blob\ndata %d\n" % len(data), data, b"\n"])

            yield write

    def missing_blobs(self, names: Iterable[str]) -> set[str]:
        with self._run_git(self._repository, "cat-file", "--batch-check") as pipes:
            return {name for name in names if _blob_size(name, *pipes) is None}

    @contextmanager
    def blob_reader(self) -> Iterator[Callable[[str], bytes]]:
        with self._run_git(self._repository, "cat-file", "--batch") as (stdin, stdout):

            def read(name: str) -> bytes:
                size = _blob_size(name, stdin, stdout)
                if size is None or git_blob_id(data := stdout.read(size + 1)[:-1]) != name:
                    raise CheckpointError(f"{self._repository} is damaged")
                return data

            yield read

    @contextmanager
    def _run_git(self, repository: Path, *words: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        if not self.git:
            raise CheckpointError("git is not installed")
        settings = {"GIT_DIR": str(repository), "HOME": str(self.folder), "PATH": os.defpath}
        with tempfile.TemporaryFile(dir=self.folder) as stderr:
            with (
                suppress(BrokenPipeError),  # Then git has failed, and says why.
                subprocess.Popen(
                    [self.git, "-c", "core.compression=1", *words],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    cwd=self.folder,
                    env=minimal_git_environment() | settings,
                    start_new_session=True,  # Ctrl-C is when a checkpoint is needed most.
                ) as git,
            ):
                assert git.stdin
                assert git.stdout
                yield git.stdin, git.stdout
                git.communicate()
            if git.wait():
                stderr.seek(0)
                raise CheckpointError(f"git failed: {stderr.readline(300).decode(errors='replace').strip()}")


def git_blob_id(data: bytes) -> str:
    hashed = hashlib.sha1(b"blob %d\0" % len(data), usedforsecurity=False)
    hashed.update(data)
    return hashed.hexdigest()


def _blob_size(name: str, stdin: IO[bytes], stdout: IO[bytes]) -> int | None:
    stdin.write(f"{name}\n".encode())
    stdin.flush()
    words = stdout.readline().split()
    return int(words[2]) if len(words) == 3 else None


def save_metadata(file: Path, value: object) -> None:
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    temp = file.with_name(f"{os.urandom(8).hex()}.tmp")
    try:
        temp.write_bytes(msgspec.msgpack.encode(value))
        temp.replace(file)
    finally:
        temp.unlink(missing_ok=True)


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
