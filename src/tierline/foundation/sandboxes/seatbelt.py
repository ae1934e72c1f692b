"""A view as a Seatbelt profile, in which no path can be taken for a rule. It has never been run on a Mac."""

from pathlib import Path

from tierline.foundation.sandboxes.view import Launch, View

SANDBOX_EXEC = "/usr/bin/sandbox-exec"

_ALWAYS = """\
(version 1)
(deny default)
(allow process-exec process-fork sysctl-read pseudo-tty ipc-posix-sem ipc-posix-shm)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo") (global-name "com.apple.system.logger"))
(allow file-read*)
(allow file-write-data file-ioctl (literal "/dev/null") (literal "/dev/zero") (literal "/dev/ptmx") (subpath "/dev/fd"))
(deny file-read-data (subpath "/private/tmp") (subpath "/private/var/folders"))"""
_NETWORK = """\
(allow system-socket)
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip))
(allow mach-lookup (global-name "com.apple.trustd.agent") (global-name "com.apple.SystemConfiguration.configd"))"""
# Names stay visible in a hidden folder, or no program could find its way to the workspace inside it.
_RULES = {
    "none": "(deny file-read-data file-read-xattr file-write* {0})",
    "read": "(allow file-read-data file-read-xattr {0})\n(deny file-write* {0})",
    "write": "(allow file-read-data file-read-xattr file-write* {0})",
}


def launch(view: View, command: list[str]) -> Launch:
    return Launch([SANDBOX_EXEC, "-p", profile(view), "--", *command], view.environment)


def profile(view: View) -> str:
    """Of the rules that match a path, Seatbelt takes the last."""
    rules = [*view.rules, (view.scratch / "tmp", "write")]
    lines = [_RULES[access].format(f"(subpath {_quoted(path)})") for path, access in rules]
    pins = [f"(deny file-write-unlink (literal {_quoted(folder)}))" for folder in sorted(view.pinned)]
    return "\n".join([_ALWAYS, *([_NETWORK] if view.network else []), *lines, *pins])


def _quoted(path: Path) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"') + '"'
