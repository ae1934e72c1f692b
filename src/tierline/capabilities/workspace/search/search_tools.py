"""The `glob` and `grep` tools. They show only what `read_file` could read, with bounded output and time."""

import asyncio
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tierline.capabilities.workspace import disk, text_codec
from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.capabilities.workspace.folder_listing import explain_file_errors
from tierline.capabilities.workspace.search import git_files, globs
from tierline.capabilities.workspace.text_file import TextFile
from tierline.core.errors import ToolError
from tierline.foundation.system.concurrency import run_in_thread, spawn_thread

MAX_RESULTS = 200  # Paths, or matching lines.
MAX_OUTPUT = 30_000  # Characters of matches, which then fit on one page.
MAX_WIDTH = 300  # Characters of one line.
MAX_CONTEXT = 20
MAX_REGEX = 10_000  # Characters.
MAX_PATHS = 50_000  # For completion.
SEARCH_SECONDS = 60.0
FILE_SECONDS = 5.0  # Only a pattern that backtracks without end takes so long over one file.
FILES_PER_PROCESS = 2000  # Fewer are searched sooner than another process starts.

# Resolved now, because the link in a virtual environment may lie where a tool can change it.
_SCANNER_COMMAND = (os.path.realpath(sys.executable), "-I", "-S", str(Path(__file__).with_name("scanner.py")))
_IGNORED_FILES_NOTE = "Ignored files are left out, unless `path` names their folder."


class WorkspaceSearchTools:
    def __init__(self, boundary: WorkspaceBoundary) -> None:
        self._boundary = boundary

    def paths(self) -> list[str]:
        root = self._boundary.root
        names = sorted(self.names(".", ""), key=lambda name: name.count("/"))[:MAX_PATHS]
        links = {name for name in names if os.path.islink(f"{root}/{name}")}  # noqa: PTH114 (Path takes much longer)
        return sorted(name for name in names if name not in links or self._boundary.is_visible(root / name))

    def glob(self, pattern: str, path: str = ".") -> str:
        """Find files by name, such as *.py or src/**/*.ts."""
        names = iter(self.names(path, pattern))
        found = list(
            islice((name for name in names if self._boundary.is_visible(self._boundary.root / name)), MAX_RESULTS)
        )
        if more := len(list(names)):
            found.append(f"[And {more:,} more. Give a narrower pattern or path.]")
        return "\n".join(found) or f"No files match. {_IGNORED_FILES_NOTE}"

    async def grep(
        self,
        pattern: str,
        path: str = ".",
        glob: str = "",
        ignore_case: bool = False,
        context: int = 0,
        files_only: bool = False,
    ) -> str:
        """Find the lines in files that match a regex."""
        if not 0 < len(pattern) <= MAX_REGEX or "\n" in pattern:
            raise ToolError(f"The pattern must be one line of 1 to {MAX_REGEX:,} characters. Lines match one by one.")
        names = await run_in_thread(lambda: self.names(path, glob))
        request = {
            "pattern": re.sub(r"^\.\*\??(?![*+?{])", "", pattern),  # It changes no result, but squares the time.
            "ignore_case": ignore_case,
            "files_only": files_only,
            "room": MAX_RESULTS + 1,
            "max_bytes": disk.MAX_FILE,
            "seconds": SEARCH_SECONDS,
            "file_seconds": FILE_SECONDS,
            "decoding": text_codec.__file__,
        }
        entries, finished = await self._scan(request, names)
        if problem := next((entry["error"] for entry in entries if "error" in entry), None):
            raise ToolError(f"The pattern is not a regex as Python writes them: {problem}. Escape ( [ . with \\.")
        context = min(max(context, 0), MAX_CONTEXT)
        lines = await run_in_thread(lambda: self._format_matches(entries, context, files_only))
        if not finished:
            slow = "The search took too long, and was stopped. Use a simpler pattern or a narrower path."
            if not lines:
                raise ToolError(slow)
            lines.append(f"[{slow}]")
        return "\n".join(lines) or f"No matches in {len(names):,} files. {_IGNORED_FILES_NOTE}"

    def names(self, path: str, pattern: str) -> list[str]:
        boundary = self._boundary
        starts = boundary.search_roots(path)
        top = boundary.top_of(starts[0])
        top = top if top.is_dir() else top.parent
        names = []
        for start in starts:
            with explain_file_errors(boundary, start, "search"):
                start.stat()
                if start.is_dir():
                    names += git_files.list_files(top, start, workspace=boundary.root)
                else:
                    names.append(start.relative_to(top).as_posix())
        if pattern := pattern.strip().removeprefix(f"{top.as_posix()}/"):
            within = starts[0].relative_to(top).as_posix() if len(starts) == 1 and starts[0] != top else ""
            names = globs.filter_by_glob(names, pattern, within)
        if top != boundary.root:
            names = [boundary.relative_name(top / name) for name in names]
        return boundary.filter_visible(names)

    async def _scan(self, request: dict[str, Any], names: list[str]) -> tuple[list[dict[str, Any]], bool]:
        """What the scanners found, in the order of `names`, and whether they all came to an end in time."""
        count = min(os.cpu_count() or 1, 8, len(names) // FILES_PER_PROCESS + 1)
        batches = [names[len(names) * n // count : len(names) * (n + 1) // count] for n in range(count)]
        processes: list[subprocess.Popen[bytes]] = []
        exchanges = []
        try:
            for batch in batches:  # Each gets its thread at once, which closes its pipes however this call ends.
                process = self._start_scanner()
                processes.append(process)
                exchanges.append(spawn_thread(functools.partial(_run_scanner, process, {**request, "names": batch})))
            outputs = await asyncio.gather(*map(asyncio.wrap_future, exchanges))
        finally:
            for process in processes:
                process.kill()
        return [entry for entries in outputs for entry in entries], not any(each.returncode for each in processes)

    def _start_scanner(self) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        root = self._boundary.root
        return subprocess.Popen(_SCANNER_COMMAND, cwd=root, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)

    def _format_matches(self, entries: list[dict[str, Any]], context: int, files_only: bool) -> list[str]:
        root = self._boundary.root
        visible = (entry for entry in entries if self._boundary.is_visible(root / entry["name"]))
        lines = list[str]()
        large = []
        matches = 0
        size = 0
        for entry in visible:
            if "hits" not in entry:
                large.append(entry["name"])
                continue
            for line, is_match in [(entry["name"], True)] if files_only else self._excerpts(entry, context):
                if is_match:
                    matches += 1
                size += len(line) + 1
                if matches > MAX_RESULTS or size > MAX_OUTPUT:
                    return [*lines, "[There are more. Give a narrower pattern, path or glob, or set files_only.]"]
                lines.append(line)
        if large:
            names = ", ".join(large[:3]) + (f" and {len(large) - 3:,} more" if len(large) > 3 else "")
            return [*(lines or ["No matches."]), f"[Not searched, being over {disk.MAX_FILE:,} bytes: {names}]"]
        return lines

    def _excerpts(self, entry: dict[str, Any], context: int) -> Iterator[tuple[str, bool]]:
        """The text is read here, as `read_file` would, so a link that was slipped in meanwhile shows nothing."""
        try:
            lines = text_codec.split_lines(TextFile(disk.load(self._boundary.root / entry["name"])).text)
        except (OSError, ToolError):
            return
        columns = dict(entry["hits"])
        near = {n for hit in columns for n in range(max(0, hit - context), min(len(lines), hit + context + 1))}
        for number in sorted(near):
            line = lines[number]
            mark = ":" if number in columns else "-"
            start = max(0, min(columns.get(number, 0) - MAX_WIDTH // 3, len(line) - MAX_WIDTH))
            end = start + MAX_WIDTH
            shown = ("…" if start else "") + line[start:end] + ("…" if end < len(line) else "")
            yield f"{entry['name']}{mark}{number + 1}{mark}{shown}", number in columns


def _run_scanner(process: subprocess.Popen[bytes], request: dict[str, Any]) -> list[dict[str, Any]]:
    output, _ = process.communicate(json.dumps(request).encode())
    return [json.loads(line) for line in output.split(b"\n")[:-1]]  # A stopped scanner may leave half a line.
