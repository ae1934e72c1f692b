"""A folder as it is, to compare byte for byte, and git as a user runs it."""

import os
import stat
import subprocess


def picture(root):
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (root / folder / name for name in (*folders, *files)):
            mode = path.lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(mode) else None  # noqa: PTH115
            found[path.relative_to(root).as_posix()] = (oct(mode), content)
    return found


def git(root, *words):
    who = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    return subprocess.run(["git", *who, *words], cwd=root, check=True, capture_output=True, text=True).stdout


def commit_all(root):
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"]):
        git(root, *words)
