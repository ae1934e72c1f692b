"""The status that ends a shell tool's result, such as "[exit code 1]"."""

import re

_EXIT_CODE = re.compile(r"\[exit code (-?\d{1,10})\]")


def status_text(exit_code: int | None) -> str:
    return "running" if exit_code is None else f"exit code {exit_code}"


def split_exit_code(result: str) -> tuple[str, int | None]:
    """A result's output and its exit code. If it ends with no exit code, the whole result and None."""
    output, _, last_line = result.rpartition("\n")
    found = _EXIT_CODE.fullmatch(last_line)
    return (output, int(found[1])) if found else (result, None)
