"""Starts shell commands, in the sandbox if the settings ask for one.

Once the sandbox has passed its probe, a command never falls back to running without it.
"""

import atexit
import concurrent.futures
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tierline.capabilities.shell.confiner import CommandConfiner
from tierline.capabilities.shell.process import ShellProcess
from tierline.core.errors import ToolError
from tierline.foundation.sandboxes.environment import inherited_environment
from tierline.foundation.sandboxes.sandbox import CommandSandbox, SandboxSession
from tierline.foundation.sandboxes.spec import SandboxLaunch
from tierline.foundation.system.paths import find_program, real_path
from tierline.governance.policy.sandbox_access import SandboxAccess

# Nobody is there to page, edit or answer.
NON_INTERACTIVE_ENV = {
    **dict.fromkeys(("PAGER", "GIT_PAGER", "GH_PAGER", "MANPAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR"), "false"),
    **dict.fromkeys(("GIT_TERMINAL_PROMPT", "GIT_OPTIONAL_LOCKS"), "0"),
    **dict.fromkeys(("NO_COLOR", "PYTHONUNBUFFERED"), "1"),
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "TERM": "dumb",
}

_lock = threading.Lock()
_running: set[ShellProcess] = set()  # And those that left a note, which must be shown even if nobody asks for it.
_temp_folders: list[Path] = []


class ShellRunner:
    def __init__(
        self, root: Path, sandbox: CommandSandbox | None, confiner: CommandConfiner, variables: Mapping[str, str]
    ) -> None:
        self._root = root
        self._sandbox = sandbox
        self._confiner = confiner
        self._variables = variables
        self._sandbox_sessions: dict[str, SandboxSession] = {}

    def start(
        self, session: str, command: str, access: SandboxAccess, *, background: bool, keeps_output: bool
    ) -> ShellProcess:
        """Blocks while the workspace is scanned."""
        if os.name != "posix":
            raise ToolError("Commands need Linux or macOS. Tell the user to run Tierline under WSL 2.")
        # Models also put & after a server, which would then end at once, with its shell.
        arguments = [self._shell, "-c", "--", f"trap wait EXIT; {command}" if background else command]
        on_exit = None
        prefix: tuple[str, ...] = ()
        try:
            sandbox = None if access.everything else self._sandbox
            if sandbox and not sandbox.problem:
                shared = self._sandbox_session(session, sandbox, serving=background)
                confined = self._confiner.confine(command, access, shared.folder, background=background)
                on_exit = confined.restore
                variables = {**NON_INTERACTIVE_ENV, **confined.variables, **self._variables}
                launch = sandbox.launch(arguments, confined.rules, shared, variables, confined.options)
                if background and sandbox.for_coding and not access.network:
                    prefix = shared.loopback or ()
            else:
                environment = inherited_environment(network=True) if sandbox else dict(os.environ)
                launch = SandboxLaunch(arguments, {**environment, **NON_INTERACTIVE_ENV, **self._variables})
            process = ShellProcess(
                launch, self._root, stdin=background, on_exit=on_exit, keeps_output=keeps_output, network_prefix=prefix
            )
        except OSError as error:
            if on_exit:
                on_exit()
            raise ToolError(f"The command could not be started: {error}. Tell the user.") from None
        _running.add(process)
        process.ended.add_done_callback(lambda _: None if process.note else _running.discard(process))
        return process

    def temporary_folder(self, session: str) -> Path | None:
        shared = self._sandbox_sessions.get(session)
        return shared.folder / "tmp" if shared and shared.intact else None

    @cached_property
    def _shell(self) -> str:
        return find_program("bash", self._root) or shutil.which("bash", path=os.defpath) or "/bin/sh"

    def _sandbox_session(self, session: str, sandbox: CommandSandbox, *, serving: bool) -> SandboxSession:
        with _lock:
            if session not in self._sandbox_sessions or not self._sandbox_sessions[session].intact:
                folder = real_path(tempfile.mkdtemp(prefix="tierline-"))
                _temp_folders.append(folder)
                self._sandbox_sessions[session] = sandbox.create_session(folder)
            if serving:
                sandbox.share_loopback(self._sandbox_sessions[session])
            return self._sandbox_sessions[session]


def _stop_all_processes() -> None:
    running = _running.copy()
    for process in running:
        process.stop(grace=0.3)
    concurrent.futures.wait([process.ended for process in running], timeout=5)
    for note in filter(None, (process.take_note() for process in running)):
        print(f"warning: {note}", file=sys.stderr)
    for folder in _temp_folders:
        for parent, names, _ in os.walk(folder):  # Go makes the folders of its cache read-only.
            for path in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


atexit.register(_stop_all_processes)
if hasattr(os, "register_at_fork"):  # They are the parent's to end.
    os.register_at_fork(after_in_child=_running.clear)
    os.register_at_fork(after_in_child=_temp_folders.clear)
