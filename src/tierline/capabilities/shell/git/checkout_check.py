"""Puts a script before git on a command's PATH, which refuses a checkout that would stop part-way at a guarded file.

It runs in the sandbox each time that git is called, and so also sees what the same line has just fetched.
"""

import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tierline.foundation.sandboxes.spec import PathAccess


def write_checkout_check(folder: Path, tops: Sequence[Path], access: Mapping[Path, PathAccess]) -> bool:
    """Make the folder, with the script in it, for these working trees. Returns whether there is git to check."""
    if not (git := shutil.which("git")):
        return False
    program = shlex.quote(git)
    lines = ["#!/bin/sh", f'real_git() {{ {program} "$@"; }}', "guarded_git() {", "case $top in"]
    for top in tops:
        calls = [f'real_git -C "$top" "$@" -- {shlex.join(paths)}' for paths in _unwritable_pathspecs(top, access)]
        lines.append(f"{shlex.quote(str(top))}) {' && '.join(calls)} ;;")
    lines += ["esac", "}", Path(__file__).with_suffix(".sh").read_text("utf-8"), f'exec {program} "$@"\n']
    folder.mkdir()
    (folder / "git").write_bytes(os.fsencode("\n".join(lines)))
    (folder / "git").chmod(0o700)
    return True


def _unwritable_pathspecs(top: Path, access: Mapping[Path, PathAccess]) -> Iterator[list[str]]:
    """For each part of a working tree that cannot be written: that part, less the writable folders in it."""
    nearest = next((access[path] for path in (top, *top.parents) if path in access), "read")
    inside = {path: kind for path, kind in access.items() if top in path.parents}
    writable = [path for path, kind in inside.items() if kind == "write"]
    whole = []
    for path, kind in {top: nearest, **inside}.items():
        if kind == "write":
            continue
        own = f":(literal){path.relative_to(top)}"
        if excluded := [f":(exclude,literal){each.relative_to(top)}" for each in writable if path in each.parents]:
            yield [own, *excluded]
        else:
            whole.append(own)
    if whole:
        yield whole
