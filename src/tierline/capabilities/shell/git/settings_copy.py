"""Copies of git's settings for the sandbox, less whatever may hold a token."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from tierline.foundation.system.git import GitSetting, file_settings, format_settings, user_settings
from tierline.foundation.system.paths import real_path

MAX_INCLUDED_SETTINGS = 50  # Files that the user's settings include.

INCLUDE_SETTING = re.compile(r"include(if\..+)?\.path")
# How the user commits. Signing is among them, so that a commit which must be signed fails rather than goes unsigned.
_COMMIT_SETTING = re.compile(
    r"(user|author|committer)\.(name|email)|user\.useconfigonly|(commit|tag)\.gpgsign|tag\.forcesignannotated"
    r"|core\.(hookspath|autocrlf|eol|excludesfile|attributesfile)|safe\.directory|filter\..+"
    r"|init\.defaultbranch|(pull|merge)\.(ff|rebase|conflictstyle)|push\.(default|autosetupremote|followtags)"
    r"|rebase\.(autostash|autosquash|updaterefs)|branch\.autosetup(merge|rebase)|fetch\.prune|rerere\.enabled"
)
_PATH_SETTINGS = ("core.hookspath", "core.excludesfile", "core.attributesfile")
# Git would go on with these after the command, and be killed. It would also take hidden worktrees for deleted ones.
_NO_MAINTENANCE = [("gc.auto", "0"), ("maintenance.auto", "false")]
_PUBLIC_SETTING = re.compile(r"(core|extensions|user|branch|remote|submodule|commit|tag|pull|push|merge|filter)\..*")
_SECRET = re.compile(r"(?i)token|pass|header|command|[?&]")
_USER_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]*@")


class CommitSettingsCopy:
    """The user's settings for commits, in a new `folder`. Git itself chooses among their conditional includes."""

    def __init__(self, root: Path, folder: Path) -> None:
        self.named_paths = [real_path(os.path.expanduser("~/.config/git/attributes"))]  # They have to be readable.
        self.file = folder / "config"
        self._root = root
        self._folder = folder
        self._copies: dict[Path, Path] = {}
        folder.mkdir()
        self.file.write_bytes(self._copy(user_settings(root)) + format_settings(_NO_MAINTENANCE))

    def _copy(self, settings: Iterable[GitSetting]) -> bytes:
        kept = []
        for origin, name, value in settings:
            if INCLUDE_SETTING.fullmatch(name):
                condition = name.replace(":./", f":{origin.parent}/", 1)
                included = self._copy_included(origin.parent / os.path.expanduser(value))
                kept += [(condition, str(included))] if included else []
            elif name.startswith("filter."):
                kept += _without_secret(name, value)
            elif name in _PATH_SETTINGS and value.startswith(("/", "~")):
                self.named_paths.append(real_path(os.path.expanduser(value)))  # The sandbox has no link in the home.
                kept.append((name, str(self.named_paths[-1])))
            elif _COMMIT_SETTING.fullmatch(name):
                kept.append((name, value))
        return format_settings(kept)

    def _copy_included(self, file: Path) -> Path | None:
        if file not in self._copies and len(self._copies) < MAX_INCLUDED_SETTINGS:
            self._copies[file] = copy = self._folder / f"included{len(self._copies)}"
            copy.write_bytes(self._copy(GitSetting(file, *each) for each in file_settings(self._root, file) or ()))
        return self._copies.get(file)


def copy_public_settings(root: Path, config: Path, copy: Path) -> Path:
    """A repository's settings without the token for which they are hidden."""
    public = [each for each in file_settings(root, config) or () if _PUBLIC_SETTING.fullmatch(each[0])]
    copy.write_bytes(format_settings([kept for name, value in public for kept in _without_secret(name, value)]))
    return copy


def _without_secret(name: str, value: str) -> list[tuple[str, str]]:
    value = _USER_IN_ADDRESS.sub("", value)
    if "@" not in name and not _SECRET.search(f"{name} {value}"):
        return [(name, value)]
    # A filter may encrypt. With this, git fails rather than goes on without it.
    return [(f"{name.rpartition('.')[0]}.required", "true")] if name.startswith("filter.") else []
