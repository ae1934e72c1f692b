"""What is at a path, in a form that is equal just when the bytes, the kind and the mode are. No link is followed."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from tierline.capabilities.checkpoints.shadow import name_of
from tierline.capabilities.workspace.boundary import Boundary
from tierline.foundation.paths import careful_opener

MAX_FILE = 32 << 20  # Bytes.


class State(NamedTuple):
    """`content` names what the shadow keeps. Of anything "other", such as a huge file, it only shows a change."""

    kind: Literal["file", "link", "folder", "other"]
    mode: int = 0
    content: str = ""


SECRET = State("other")


def secrets(boundary: Boundary, paths: Collection[str]) -> set[str]:
    doubtful = set(paths) - set(boundary.sifted(list(paths)))  # It also leaves out names that no model could type.
    return {path for path in doubtful if not boundary.shows(boundary.root / path)}


def parents(path: str) -> Iterator[str]:
    """The nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def statuses(root: Path, paths: Iterable[str]) -> dict[str, os.stat_result]:
    """Of those paths and their folders that exist. What lies behind a link is somewhere else, and so does not."""
    found: dict[str, os.stat_result] = {}
    for path in sorted({each for named in paths for each in (named, *parents(named))}):
        above = path.rpartition("/")[0]
        if not above or (above in found and stat.S_ISDIR(found[above].st_mode)):
            try:
                found[path] = os.lstat(f"{root}/{path}")
            except (FileNotFoundError, NotADirectoryError):
                continue
    return found


def read(root: Path, path: str, status: os.stat_result) -> tuple[State, bytes | None]:
    """The state, and the content that it names."""
    mode, place = stat.S_IMODE(status.st_mode), f"{root}/{path}"
    if stat.S_ISDIR(status.st_mode):
        return State("folder", mode), None
    try:
        if stat.S_ISLNK(status.st_mode):
            data = os.fsencode(os.readlink(place))  # noqa: PTH115 (a Path would drop a trailing slash)
            return State("link", 0, name_of(data)), data
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE:
            with open(place, "rb", opener=careful_opener) as file:
                data = file.read(status.st_size) or b""
            return State("file", mode, name_of(data)), data
    except OSError:
        pass
    return State("other", mode, f"{status.st_size} {status.st_mtime_ns}"), None
