"""Tells the user what a rewind has left in their repository. It changes no commit, branch or index."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from tierline.capabilities.checkpoints.change_log import CheckpointEntry
from tierline.capabilities.checkpoints.restore import join_paths
from tierline.foundation.system.git_changes import GitChangeReader, GitHead


def describe_git_state(root: Path, entries: Sequence[CheckpointEntry], paths: Sequence[str]) -> list[str]:
    """`paths` are the files that the rewind has changed. This blocks."""
    if not (entries and (git := GitChangeReader.of(root)) and (now := git.head())):
        return []
    then = next((entry.head for entry in entries if entry.head), now)
    if then != now:
        return [_describe_move(then, now)]
    staged = {path for one in git.changed_files(staged=True) or () for path in (one.path, one.old_path)}
    if undone := sorted(staged.intersection(paths)):
        return [
            f"Git's index stays as it is, with what was staged for {join_paths(undone)}. To unstage all:\ngit reset"
        ]
    return []


def _describe_move(then: GitHead, now: GitHead) -> str:
    if then.branch == now.branch:
        what = f"Commits stay: git is at {now.commit[:10]}, and was at {then.commit[:10] or 'no commit'}."
        command = f"git reset {then.commit[:10]}" if then.commit else ""
    else:
        what = f"Commits and branches stay: git is on {_place(now)}, and was on {_place(then)}."
        command = f"git update-ref --no-deref HEAD {then.commit[:10]} && git reset"
        if then.branch:
            command = f"git symbolic-ref HEAD {shlex.quote(f'refs/heads/{then.branch}')} && git reset"
    if then.commit != now.commit:
        what += " So git shows the rewind as uncommitted changes."
    return f"{what} To take git back too, with the files as they are now:\n{command}" if command else what


def _place(head: GitHead) -> str:
    return f"the branch {head.branch}" if head.branch else f"the commit {head.commit[:10]}"
