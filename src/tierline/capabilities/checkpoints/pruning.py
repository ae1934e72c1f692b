"""Removes old checkpoints, in every project, each by that project's own setting.

It leaves a project alone while any process is taking or restoring a checkpoint there, and may be cut short anywhere.
"""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from tierline.capabilities.checkpoints.change_log import CheckpointEntry
from tierline.capabilities.checkpoints.snapshots import load_stat_cache
from tierline.capabilities.checkpoints.storage import (
    CheckpointError,
    ShadowRepository,
    checkpoints_dir,
    load_metadata,
    save_metadata,
)

DEFAULT_DAYS = 30  # For a project that has recorded no setting.
MISSING_FOLDER_DAYS = 7  # At most, once its folder is gone. It may only be on a disk that is not mounted.
DAY_SECONDS = 24 * 3600
_LONGEST_DAYS = 100_000  # Any more could not be stored, and mean for ever anyway.


class _Retention(Struct, frozen=True):
    root: bytes
    days: int


def record_retention(shadow: ShadowRepository, root: Path, days: int) -> None:
    """For a project that has checkpoints."""
    retention = _Retention(os.fsencode(root), min(days, _LONGEST_DAYS))
    with suppress(OSError):
        if shadow.folder.is_dir() and load_metadata(shadow.folder / "retention", _Retention) != retention:
            save_metadata(shadow.folder / "retention", retention)


def prune_checkpoints(root: Path, now: float | None = None, *, own_days: int = DEFAULT_DAYS) -> None:
    """`root` is the workspace that is in use, from which git must not come. This blocks.

    A project that has recorded no setting gets `own_days` if that is longer, since it may be a personal setting.
    """
    for folder in checkpoints_dir().glob("*/"):
        with suppress(OSError, CheckpointError):  # A later process tries again.
            _prune_project(ShadowRepository(root, folder), now or time.time(), max(own_days, DEFAULT_DAYS))


def _prune_project(shadow: ShadowRepository, now: float, default_days: int) -> None:
    retention = load_metadata(shadow.folder / "retention", _Retention)
    is_missing = retention is not None and not os.path.isdir(retention.root)  # noqa: PTH112
    days = retention.days if retention else min(default_days, _LONGEST_DAYS)
    cutoff = now - (min(days, MISSING_FOLDER_DAYS) if is_missing else days) * DAY_SECONDS
    # Packing copies all that is kept, so it waits until something is a day overdue.
    is_abandoned = is_missing and not _older_than(shadow, float("inf"))
    if not (is_abandoned or _older_than(shadow, cutoff - DAY_SECONDS)):
        return
    with shadow.locked(to_prune=True):
        old = _older_than(shadow, cutoff)
        entries = set(shadow.ledger.glob("*")) - old
        if is_missing and not entries and old.issuperset(shadow.backups.glob("*")):
            shutil.rmtree(shadow.folder)
            return
        shadow.pruned_before = max(cutoff, shadow.pruned_before + 0.001)
        if not entries:
            shadow.stat_cache.unlink(missing_ok=True)
        needed = {state.content for _, state in load_stat_cache(shadow).values() if state.kind in ("file", "link")}
        for file in entries:
            if entry := load_metadata(file, CheckpointEntry):
                needed |= entry.contents
        shadow.keep_only(needed)
        for path in old:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()


def _older_than(shadow: ShadowRepository, cutoff: float) -> set[Path]:
    """Of its entries, and of the backups that rewinds have made."""
    return {path for path in (*shadow.ledger.glob("*"), *shadow.backups.glob("*")) if path.lstat().st_mtime < cutoff}
