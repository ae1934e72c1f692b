"""The Linux sandbox: turns a `SandboxSpec` into bubblewrap's arguments and mounts.

No mount lands on a path that an earlier command could have turned into a link.
"""

import os
import platform
from collections.abc import Iterator
from pathlib import Path

from tierline.foundation.sandboxes import seccomp
from tierline.foundation.sandboxes.spec import PathAccess, SandboxLaunch, SandboxSpec

TMP = Path("/tmp")
# Not --die-with-parent or --new-session: the caller gives it a session with no terminal, and ends its group politely.
_ISOLATION = ("--unshare-all", "--unshare-user", "--cap-drop", "ALL")


def build_launch(bwrap: str, spec: SandboxSpec, command: list[str], loopback: tuple[str, ...]) -> SandboxLaunch:
    arguments = [*loopback, bwrap, *_ISOLATION]
    if spec.network or loopback:
        arguments.append("--share-net")
    arguments += _mount_arguments(spec)
    # These are for the command alone. LD_LIBRARY_PATH, say, could lead bubblewrap itself into the workspace.
    for name, value in spec.environment.items():
        arguments += ["--setenv", name, value]
    reader, writer = os.pipe()
    os.write(writer, seccomp.build_filter(platform.machine()))
    os.close(writer)
    arguments += ["--seccomp", str(reader), "--chdir", str(spec.folder), "--", *command]
    return SandboxLaunch(arguments, {}, (reader,))


def _mount_arguments(spec: SandboxSpec) -> Iterator[str]:
    yield from ("--ro-bind", "/", "/", "--bind", str(spec.scratch / "tmp"), str(TMP))
    pins: list[tuple[Path, PathAccess]] = [(folder, "write") for folder in spec.pinned]
    rules = sorted([*spec.rules, *pins], key=lambda rule: rule[0].parts)
    shown = {path for path, access in rules if access != "none"} | set(spec.homes)
    # The session's /tmp outlasts a command. What lies deeper in it goes on a mount, which nothing can replace.
    for top in sorted({TMP / path.parts[2] for path in shown if TMP in path.parents} - shown):
        yield from ("--tmpfs", str(top))
    read_only = []
    for path, access in rules:
        if path in spec.substitutes:
            if path.exists() and _is_visible(spec, path.parent):
                yield from ("--ro-bind", str(spec.substitutes[path]), str(path))
        elif access != "none":
            yield from ("--bind-try" if access == "write" else "--ro-bind-try", str(path), str(path))
        elif path in spec.homes:
            yield from ("--tmpfs", str(path))
        elif path == spec.folder or _is_visible(spec, path.parent):
            if path.is_dir():
                read_only.append(path)
                yield from ("--tmpfs", str(path))
            elif path.exists():
                yield from ("--ro-bind", str(spec.scratch / "empty"), str(path))
    for path in read_only:  # Or a write would seem to succeed, and be lost.
        yield from ("--remount-ro", str(path))
    yield from ("--dev", "/dev", "--proc", "/proc")


def _is_visible(spec: SandboxSpec, folder: Path) -> bool:
    if spec.access_at(folder) == "none":
        return False
    return not folder.is_relative_to(TMP) or any(f in spec.access for f in (folder, *folder.parents))
