"""Detects side effects of workflow code outside steps, which would be repeated at every resume.

File, network and process access is detected through Python's audit events. A test double for those, such as a list
of sent messages, is detected by comparing the objects that the agent's functions share before and after that code
runs.
"""

import gc
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any
from unittest.mock import NonCallableMock

from tierline.capabilities.function_tools import FunctionTool

MAX_OBJECTS = 100_000  # That are searched for the agent's functions, and for what those share.
MAX_COMPARED = 1000  # Items of a dict. A larger one is compared by its length.

# Set in a workflow's context. It takes what was done, and where.
ON_EFFECT: ContextVar[Callable[[str, str], None] | None] = ContextVar("on_effect", default=None)
_PACKAGE_DIR = str(Path(__file__).parents[2]) + os.sep
_LIBRARY_DIRS = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_RUNNER_MODULES = ("tierline.orchestration.kernel.task_tracking", "tierline.testing.crashes")
_EFFECTS_BY_AUDIT_EVENT = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "http.client.send", "smtplib.send"), "uses the network"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn"), "starts a process"),
    **dict.fromkeys(("os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.rmtree"), "changes a file"),
    "sqlite3.connect": "opens a database",
    "open": "writes to a file",
}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR


@cache
def install_audit_hook() -> None:
    """Python cannot remove an audit hook. Outside a crash test, this one does nothing."""
    sys.addaudithook(_audit_hook)


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    is_effect = event in _EFFECTS_BY_AUDIT_EVENT and (event != "open" or arguments[2] & _WRITE_FLAGS)
    if is_effect and (on_effect := ON_EFFECT.get()) and (location := _user_code_location(sys._getframe(1))):
        on_effect(_EFFECTS_BY_AUDIT_EVENT[event], location)


def _user_code_location(frame: FrameType | None) -> str | None:
    """Where the user's code led here. None if it was Tierline's, an import or a log."""
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith(_RUNNER_MODULES):
        file = frame.f_code.co_filename
        if file.startswith((_PACKAGE_DIR, "<frozen importlib")) or module.partition(".")[0] == "logging":
            return None
        if _is_user_file(file):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "in a task or thread of a library"


def _is_user_file(file: str) -> bool:
    return not file.startswith((_PACKAGE_DIR, *_LIBRARY_DIRS, "<frozen"))


class SharedStateWatcher:
    """The containers and variables that the user's functions reach without being given them."""

    def __init__(self, agent: object, deps: object) -> None:
        self._watched: list[tuple[str, Callable[[], object]]] = []
        self._seen: set[int] = set()
        queue = deque([("deps", deps), *(("self", function) for function in _functions_in(agent))])
        while queue and len(self._seen) < MAX_OBJECTS:
            name, value = queue.popleft()
            if id(value) not in self._seen:
                self._seen.add(id(value))
                queue += self._watch(name, value)

    def snapshot(self) -> list[object]:
        return [fingerprint() for _, fingerprint in self._watched]

    def changed_since(self, snapshot: list[object]) -> list[str]:
        pairs = zip(self._watched, snapshot, strict=True)
        return [name for (name, fingerprint), before in pairs if fingerprint() != before]

    def _watch(self, name: str, value: Any) -> Iterable[tuple[str, object]]:
        """Returns what else to watch."""
        if isinstance(value, list | set | deque):
            self._watched.append((name, value.__len__))
        elif isinstance(value, dict):
            self._watched.append((name, lambda: _dict_fingerprint(value)))
            return [(f"{name}[{key!r:.40}]", item) for key, item in value.items() if isinstance(item, list | dict)]
        elif isinstance(value, CellType):
            self._watched.append((name, lambda: _value_fingerprint(_cell_value(value))))
            return [(name, _cell_value(value))]
        elif isinstance(value, MethodType):
            return [(name, value.__self__), (name, value.__func__)]
        elif isinstance(value, FunctionType) and _is_user_file(value.__code__.co_filename):
            return self._watch_function(value)
        elif isinstance(value, FunctionTool | partial):
            return [(name, value.__wrapped__ if isinstance(value, FunctionTool) else value.func)]  # type: ignore[attr-defined]
        elif isinstance(value, NonCallableMock):
            self._watched.append((name, lambda: len(value.mock_calls)))
        elif _is_user_object(value):
            return [(name, vars(value)), *((f"{name}.{field}", item) for field, item in vars(value).items())]
        return ()

    def _watch_function(self, function: FunctionType) -> Iterable[tuple[str, object]]:
        namespace = function.__globals__
        names = [name for name in _referenced_names(function.__code__) if name in namespace]
        for name in names:
            self._watched.append((name, lambda name=name: _value_fingerprint(namespace.get(name))))  # type: ignore[misc]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return [*cells, *((name, namespace[name]) for name in names)]


def _functions_in(agent: object) -> Iterator[FunctionType | MethodType]:
    seen = {id(agent)}
    queue = deque([agent])
    while queue and len(seen) < MAX_OBJECTS:
        value = queue.popleft()
        function = value.__func__ if isinstance(value, MethodType) else value
        if isinstance(function, FunctionType) and _is_user_file(function.__code__.co_filename):
            yield value  # type: ignore[misc]
            continue
        parts = (value.__closure__ or ()) if isinstance(value, FunctionType) else gc.get_referents(value)
        for part in parts:
            if id(part) not in seen and gc.is_tracked(part) and not isinstance(part, type | ModuleType):
                seen.add(id(part))
                queue.append(part)


def _is_user_object(value: object) -> bool:
    module = value if isinstance(value, ModuleType) else sys.modules.get(type(value).__module__)
    file = getattr(module, "__file__", None)
    is_user_code = _is_user_file(file) if file else getattr(module, "__name__", "__main__") in ("__main__", "types")
    return is_user_code and isinstance(getattr(value, "__dict__", None), dict)


def _referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _referenced_names(constant)


def _cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable has no value yet.
        return None


def _dict_fingerprint(mapping: dict[Any, Any]) -> object:
    if len(mapping) > MAX_COMPARED:
        return len(mapping)
    return [_value_fingerprint(item) for item in list(mapping.values())]


def _value_fingerprint(value: object) -> object:
    return value if isinstance(value, int | float | str) else id(value)
