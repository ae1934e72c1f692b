"""`CommandSandbox` confines commands to a workspace, or says why it cannot.

It is trusted only after a trial command has run in it.
"""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tierline.foundation.sandboxes import bubblewrap, package_managers, seatbelt, seccomp
from tierline.foundation.sandboxes.environment import inherited_environment
from tierline.foundation.sandboxes.loopback import shared_loopback
from tierline.foundation.sandboxes.spec import PathAccess, SandboxLaunch, SandboxOptions, SandboxSpec
from tierline.foundation.sandboxes.toolchains import toolchain_paths
from tierline.foundation.system.git import (
    format_settings,
    git_settings,
    repository_dirs,
)
from tierline.foundation.system.paths import find_program, is_within, real_path

_PRIVATE_FOLDERS = ("/home", "/root", "/Users", "/run", "/var/tmp")
_SYSTEM_SECRETS = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssh", "/etc/ssl/private")
_REQUIRED_SYSTEM_PATHS = ("/etc/resolv.conf", "/home/linuxbrew")
_USUAL_OPTIONS = SandboxOptions()


@dataclass
class SandboxSession:
    """What the commands of one session have in common."""

    folder: Path
    loopback: tuple[str, ...] | None = None

    @property
    def intact(self) -> bool:
        """Systems clear out old temporary files, and a command whose workspace is /tmp can put links in their place."""
        return all(real_path(path) == path and path.exists() for path in (self.folder / "tmp", self.folder / "empty"))


class CommandSandbox:
    """With `for_coding`, commands also get the user's settings for package managers."""

    def __init__(self, root: Path, *, network: bool, for_coding: bool = False) -> None:
        self.for_coding = for_coding
        self._root = root
        self._network = network

    @cached_property
    def problem(self) -> str | None:
        """Why there is no sandbox here, and what to do about it."""
        if sys.platform == "linux":
            if not self._bwrap:
                return "bubblewrap is not installed. Install your system's package named bubblewrap."
            if platform.machine() not in seccomp.MACHINES:
                return f"Tierline has no system call filter for {platform.machine()}. Run it in a container."
        elif sys.platform != "darwin":
            return "Tierline has none for this system. On Windows, run it under WSL 2."
        try:
            failure = self._probe()
        except (OSError, subprocess.TimeoutExpired) as error:
            failure = str(error)
        advice = " This system may forbid user namespaces, as many containers do." if self._bwrap else ""
        return f"it does not start ({failure:.300}).{advice}" if failure else None

    def launch(
        self,
        command: list[str],
        access: Mapping[Path, PathAccess],
        session: SandboxSession,
        variables: Mapping[str, str],
        options: SandboxOptions = _USUAL_OPTIONS,
    ) -> SandboxLaunch:
        """`access` is for the workspace and what is guarded."""
        denied = {path for path, kind in access.items() if kind == "none"}
        system = {path: kind for path, kind in self._system_access.items() if denied.isdisjoint(path.parents)}
        system = {path: kind for path, kind in system.items() if kind == "none" or not is_within(path, options.opened)}
        system = {path: kind for path, kind in system.items() if path not in options.shown}
        network = self._network if options.network is None else options.network
        tmp = bubblewrap.TMP if self._bwrap else session.folder / "tmp"
        own = {"TMPDIR": f"{tmp}", "XDG_CACHE_HOME": f"{tmp}/.cache", "GIT_CONFIG_GLOBAL": f"{tmp}/.gitconfig"}
        environment = inherited_environment(network=network)
        if self.for_coding:
            environment |= package_managers.variables(session.folder / "tmp", tmp, options.opened, network=network)
        if options.git_config:
            own["GIT_CONFIG_GLOBAL"] = str(options.git_config)
        environment |= {**variables, **own}
        homes = tuple(home for home in self._homes if home != self._root)
        rules = {**system, **access}
        spec = SandboxSpec(self._root, rules, homes, session.folder, environment, network, options.substitutes)
        if self._bwrap:
            return bubblewrap.build_launch(self._bwrap, spec, command, () if network else session.loopback or ())
        return seatbelt.build_launch(spec, command)

    def create_session(self, folder: Path) -> SandboxSession:
        """Set up a session's files in a new, empty folder."""
        (folder / "tmp").mkdir()
        (folder / "empty").touch()
        (folder / "tmp/.gitconfig").write_bytes(format_settings(self._git_settings))
        if self.for_coding:
            package_managers.copy_settings(folder / "tmp")
        return SandboxSession(folder)

    def share_loopback(self, session: SandboxSession) -> None:
        """From now on, let the session's commands reach one another's ports."""
        if session.loopback is None and self._bwrap and not self._network:
            nsenter = find_program("nsenter", self._root)
            session.loopback = shared_loopback(self._bwrap, nsenter) if nsenter else ()

    def _probe(self) -> str | None:
        with tempfile.TemporaryDirectory(prefix="tierline-") as folder:
            session = self.create_session(real_path(folder))
            launch = self.launch(["/bin/sh", "-c", "echo ready"], {self._root: "read"}, session, {})
            try:
                process = subprocess.run(
                    launch.arguments,
                    env=launch.environment,
                    pass_fds=launch.descriptors,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    start_new_session=True,
                    timeout=20,
                )
            finally:
                for descriptor in launch.descriptors:
                    os.close(descriptor)
        if process.stdout == b"ready\n":
            return None
        return " ".join(process.stderr.decode(errors="replace").split()) or f"exit code {process.returncode}"

    @cached_property
    def _bwrap(self) -> str | None:
        return find_program("bwrap", self._root) if sys.platform == "linux" else None

    @cached_property
    def _git_settings(self) -> list[tuple[str, str]]:
        return git_settings(self._root)

    @cached_property
    def _homes(self) -> tuple[Path, ...]:
        """The user's, by $HOME and by their account, and the other places where people and daemons keep their own."""
        import pwd

        own = [os.path.expanduser("~")]
        with suppress(KeyError):  # A container may run as a number that has no account.
            own.append(pwd.getpwuid(os.getuid()).pw_dir)
        folders = dict.fromkeys(real_path(folder) for folder in (*own, *_PRIVATE_FOLDERS))
        return tuple(f for f in folders if os.access(f, os.F_OK) and f not in (f.parent, bubblewrap.TMP, Path("/dev")))

    @cached_property
    def _system_access(self) -> dict[Path, PathAccess]:
        """Found once, before any command has run, so that no command can widen what the next one sees."""
        root = self._root
        secrets = (real_path(path) for path in _SYSTEM_SECRETS if os.access(path, os.R_OK))
        rules: dict[Path, PathAccess] = dict.fromkeys(secrets, "none")
        needed = {*toolchain_paths(root, self._homes), *repository_dirs(root), *map(real_path, _REQUIRED_SYSTEM_PATHS)}
        for name, value in self._git_settings:
            if name == "core.excludesfile":
                needed.add(real_path(os.path.expanduser(value)))
        if self.for_coding:
            needed.update(package_managers.certificate_paths())
        hidden_folders = (*self._homes, bubblewrap.TMP)
        needed = {
            path for path in needed if not any(folder.is_relative_to(real_path(path)) for folder in hidden_folders)
        }
        for path in needed:
            hidden = any(folder in path.parents for folder in hidden_folders) and needed.isdisjoint(path.parents)
            if hidden and os.access(path, os.R_OK) and not path.is_relative_to(root):
                rules[path] = "read"
        for top in needed.intersection(root.parents):
            rules |= {real_path(path): "none" for path in top.glob(".env*") if path.is_file()}
        if root in self._homes:  # It cannot be hidden whole, but its keys and start-up files can.
            kept = {root / ".git", *(path for path in needed if path.parent == root)}
            rules |= {real_path(path): "read" if path in kept else "none" for path in root.glob(".*")}
            rules |= {path: "read" for path in needed if root in path.parents and path.exists()}
        return rules
