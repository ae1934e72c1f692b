"""Which folders beyond the workspace a command can be given, and what stays closed in them."""

import os
from pathlib import Path

from tierline.core.errors import ToolError
from tierline.foundation.system.dirs import claude_config_dir, codex_config_dir, user_config_dir, user_data_dir
from tierline.foundation.system.paths import is_within, real_path

MAX_FOLDER_PATH = 4096  # Characters.

# In the home. They hold keys, or name programs that start outside the sandbox.
_PRIVATE_NAMES = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".password-store", ".mozilla", ".pki"),
    *(f".config/{name}" for name in ("gcloud", "gh", "git", "op", "autostart", "systemd", "google-chrome", "chromium")),
    *(".local/share/keyrings", "Library/Keychains", "Library/LaunchAgents", ".m2/settings-security.xml"),
)
_WIDE_FOLDERS = ("/home", "/Users", "/root", "/tmp", "/private/tmp", "/var/tmp", "/etc", "/usr")
_KERNEL_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"), Path("/run"))


def absolute_folder(root: Path, name: str) -> str:
    """It looks at no file, so that a replay comes to the same path."""
    if not name.strip() or not name.isprintable() or len(name) > MAX_FOLDER_PATH:
        raise ToolError(f'access takes "git", "network", "all" and paths of folders, and not {name!r:.80}.')
    folder = Path("/", os.path.normpath(root / os.path.expanduser(name)).lstrip("/"))
    _refuse_wide(folder, Path(os.path.expanduser("~")))
    return str(folder)


def check_folder(folder: Path) -> None:
    """Refuse one that is not what its name says, or that is never opened."""
    if (real := real_path(folder)) != folder:
        raise ToolError(f"Not run: {folder} is a link, or lies behind one. Ask for {real}, where it leads.")
    if os.path.lexists(folder) and not os.path.isdir(folder):  # noqa: PTH112 (it never raises)
        raise ToolError(f"Not run: {folder} is a file. Ask for its folder.")
    _refuse_wide(folder, real_path(os.path.expanduser("~")))
    if is_private(folder) or ".git" in folder.parts:
        advice = '"git"' if ".git" in folder.parts else '"all", if the task cannot do without it'
        raise ToolError(f"Not run: {folder} is never opened to the sandbox. Ask for {advice}.")


def is_private(path: Path) -> bool:
    return is_within(Path(str(path).casefold()), (Path(str(each).casefold()) for each in private_paths()))


def is_wide(folder: Path, home: Path | None = None) -> bool:
    wide = (home or real_path(os.path.expanduser("~")), *map(Path, _WIDE_FOLDERS))
    return any(each.is_relative_to(folder) for each in wide) or is_within(folder, _KERNEL_FOLDERS)


def private_paths() -> list[Path]:
    own = (user_data_dir(), user_config_dir(), claude_config_dir(), codex_config_dir())
    return [real_path(path) for path in (*own, *(Path.home() / name for name in _PRIVATE_NAMES))]


def _refuse_wide(folder: Path, home: Path) -> None:
    if is_wide(folder, home):
        raise ToolError(f'{folder} is too wide to give as a folder. Name a folder inside it, or ask for "all".')
