"""The macOS sandbox: turns a `SandboxSpec` into a Seatbelt profile. It has never been run on a Mac.

No path in the profile can be mistaken for a rule. What programs need of macOS follows the sandboxes of Codex,
Anthropic's sandbox-runtime and Chromium. Of the rules that match one operation, Seatbelt takes the last.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tierline.foundation.sandboxes.spec import SandboxLaunch, SandboxSpec

SANDBOX_EXEC = "/usr/bin/sandbox-exec"

# By name, because one sysctl gives the environment of any process of the user, with Tierline's keys in it.
_SYSCTL_NAMES = (
    "kern.argmax",
    "kern.hostname",
    "kern.maxfiles",
    "kern.maxfilesperproc",
    "kern.maxproc",
    "kern.ngroups",
    "kern.osproductversion",
    "kern.osrelease",
    "kern.ostype",
    "kern.osvariant_status",
    "kern.osversion",
    "kern.secure_kernel",
    "kern.usrstack64",
    "kern.version",
    "security.mac.lockdown_mode_state",
    "sysctl.proc_cputype",
    "vm.loadavg",
)
_SYSCTL_PREFIXES = ("hw.", "machdep.cpu.", "kern.proc.pid.", "kern.proc.pgrp.", "net.routetable.")
_SERVICES = (
    "com.apple.PowerManagement.control",
    "com.apple.bsd.dirhelper",  # Finds the temporary folder for Apple's git, python3, make and cc.
    "com.apple.cfprefsd.agent",
    "com.apple.cfprefsd.daemon",
    "com.apple.system.logger",
    "com.apple.system.opendirectoryd.libinfo",  # Users' names.
)
_NETWORK_SERVICES = (
    "com.apple.SecurityServer",  # This and the next two check certificates.
    "com.apple.ocspd",
    "com.apple.trustd.agent",
    "com.apple.SystemConfiguration.DNSConfiguration",
    "com.apple.SystemConfiguration.configd",
    "com.apple.networkd",
    "com.apple.system.opendirectoryd.membership",
)
_TERMINALS = '(regex #"^/dev/ttys[0-9]+$")'
# Names stay visible in a hidden folder, or no program could find its way to the workspace inside it.
_PATH_RULES = {
    "none": "(deny file-read-data file-read-xattr file-write* {0})",
    "read": "(allow file-read-data file-read-xattr {0})\n(deny file-write* {0})",
    "write": "(allow file-read-data file-read-xattr file-write* {0})",
}


def build_launch(spec: SandboxSpec, command: list[str]) -> SandboxLaunch:
    # Apple's tools ask the system for their temporary folder, and not $TMPDIR. The user's own must stay closed:
    # programs outside the sandbox run whatever xcrun's cache there names.
    environment = {**spec.environment, "xcrun_db": str(spec.scratch / "tmp/xcrun_db")}
    if _darwin_user_folders(spec.scratch):
        environment["DIRHELPER_USER_DIR_SUFFIX"] = spec.scratch.name
    return SandboxLaunch([SANDBOX_EXEC, "-p", build_profile(spec), "--", *command], environment)


def build_profile(spec: SandboxSpec) -> str:
    network = _network_rules() if spec.network else ()
    return "\n".join(["(version 1)", "(deny default)", *_system_rules(), *network, *_file_rules(spec)])


def _system_rules() -> Iterator[str]:
    yield "(allow process-exec process-fork ipc-posix-sem ipc-posix-shm)"
    yield "(allow signal (target same-sandbox))"
    # The second way to another process's environment. `deny default` does not close it.
    yield "(deny process-info*)"
    yield "(allow process-info* (target self) (target same-sandbox))"
    names = _filters("sysctl-name", _SYSCTL_NAMES)
    prefixes = _filters("sysctl-name-prefix", _SYSCTL_PREFIXES)
    yield f"(allow sysctl-read {names} {prefixes})"
    yield '(allow sysctl-write (sysctl-name "kern.grade_cputype"))'  # Java's query counts as a write.
    yield '(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))'
    yield f"(allow mach-lookup {_filters('global-name', _SERVICES)})"
    # Language and region only. Applications' preferences are part of the hidden home, and some hold keys.
    yield '(allow user-preference-read (preference-domain "kCFPreferencesAnyApplication"))'


def _network_rules() -> Iterator[str]:
    """Loopback is among them, since on a Mac it is the machine's own, with all the user's servers on it."""
    yield "(allow system-socket (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))"
    yield '(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))'
    yield "(allow network-bind network-inbound (local ip))"
    yield f"(allow mach-lookup {_filters('global-name', _NETWORK_SERVICES)})"


def _file_rules(spec: SandboxSpec) -> Iterator[str]:
    yield "(allow file-read*)"
    yield '(allow file-write-data file-ioctl (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))'
    yield '(deny file-read-data (subpath "/private/tmp") (subpath "/private/var/folders"))'

    # A command may use the terminals that it opens, which carry the extension, and none of the user's.
    yield "(allow pseudo-tty)"
    yield '(allow file-write* file-ioctl (literal "/dev/ptmx"))'
    yield f"(deny file-read-data {_TERMINALS})"
    own_terminals = f'(require-all {_TERMINALS} (extension "com.apple.sandbox.pty"))'
    yield f"(allow file-read-data file-write* file-ioctl {own_terminals})"

    for path, access in spec.rules:
        yield _PATH_RULES[access].format(_filters("subpath", [path]))
    temporary = [spec.scratch / "tmp", *_darwin_user_folders(spec.scratch)]
    yield _PATH_RULES["write"].format(_filters("subpath", temporary))
    for folder in [*sorted(spec.pinned), *temporary]:
        yield f"(deny file-write-unlink {_filters('literal', [folder])})"
    # The service that checks certificates also unlocks these, and they are in sight if the workspace is the home.
    yield '(deny file-read-data file-write* (regex #"^/Users/[^/]+/Library/Keychains/"))'


def _darwin_user_folders(scratch: Path) -> list[Path]:
    """The temporary and cache folders that macOS gives a process whose suffix is the scratch folder's name."""
    if not scratch.match("/private/var/folders/*/*/T/*"):
        return []
    return [scratch, scratch.parents[1] / "C" / scratch.name]


def _filters(kind: str, values: Iterable[str | Path]) -> str:
    escaped = (str(value).replace("\\", "\\\\").replace('"', '\\"') for value in values)
    return " ".join(f'({kind} "{text}")' for text in escaped)
