"""Checkpoint storage: file contents in a bare git repository among the user's data, and metadata beside it.

Git is given bytes and never a path, and it reads no settings, so no hook, filter or line-end rule can come into
play. Each metadata file is written atomically, and can name any path.
"""

import hashlib
import os
import subprocess
import sys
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


def checkpoints_dir() -> Path:
    return user_data_dir() / "checkpoints"


class ShadowRepository:
    """That of the workspace `root`, or else the one in `folder`."""

    def __init__(self, root: Path, folder: Path | None = None) -> None:
        self.folder = folder or checkpoints_dir() / f"{root.name[:40]}-{digest(os.fsencode(root))[:12]}"
        self.ledger = self.folder / "ledger"
        self.backups = self.folder / "overwritten"
        self.stat_cache = self.folder / "known"  # Which files have their content here already.
        self._repository = self.folder / "contents.git"
        self.git = find_program("git", root)

    @property
    def pruned_before(self) -> float:
        """The time before which checkpoints have been removed. It changes whenever contents are."""
        return load_metadata(self.folder / "pruned", float) or 0.0

    @pruned_before.setter
    def pruned_before(self, time: float) -> None:
        save_metadata(self.folder / "pruned", time)

    @contextmanager
    def locked(self, *, to_prune: bool = False) -> Iterator[None]:
        """Keeps pruning and all other work apart, across processes. Pruning never waits: it gets BlockingIOError."""
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        with ExitStack() as stack:
            # Where there are no locks, there is no pruning either.
            if not _lock_folder(self.folder, stack, exclusive=to_prune) and to_prune:
                raise BlockingIOError
            yield

    def keep_only(self, names: Iterable[str]) -> None:
        """Pack these blobs, and then remove all others. It can be cut short at any point."""
        objects = self._repository / "objects"
        if not objects.is_dir():
            return
        kept = set(names)
        kept -= self.missing_blobs(kept)
        words = ("pack-objects", "--quiet", "--window=0", str(objects / "pack/pack"))
        with self._run_git(self._repository, *words) as (stdin, stdout):
            stdin.write("".join(f"{name}\n" for name in kept).encode())
            stdin.close()
            pack = stdout.read().decode().strip()
        if not (objects / f"pack/pack-{pack}.idx").is_file():
            raise CheckpointError("git made no pack")
        # An index goes before its pack, so that none names what is gone.
        for file in sorted([*objects.glob("pack/*"), *objects.glob("??/*")], key=lambda file: file.suffix != ".idx"):
            if file.stem != f"pack-{pack}":
                file.unlink()
        for folder in objects.glob("??"):
            folder.rmdir()

    def prepare(self) -> bool:
        """Make the repository if it is not there. Returns whether it was. It has to be `locked`."""
        if self._repository.is_dir():
            return True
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
                if not git.stdin.closed:
                    git.communicate()
            if git.wait():
                stderr.seek(0)
                raise CheckpointError(f"git failed: {stderr.readline(300).decode(errors='replace').strip()}")


def _lock_folder(folder: Path, stack: ExitStack, *, exclusive: bool) -> bool:
    """Until `stack` is closed. Only a shared lock is waited for."""
    if sys.platform != "win32":
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
            return True
    return False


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
