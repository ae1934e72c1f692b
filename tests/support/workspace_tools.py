"""Calls a workspace's tools as the gateway does, without a run around them."""

import pytest

from tierline.capabilities.workspace.toolset import FILE_TOOLS
from tierline.core.errors import ToolError


class FakeWorkspaceContext:
    """The part of a `Context` that the workspace uses."""

    session, path = "session", "run1/turn1/call0"
    messages = ()

    def __init__(self):
        self.values = {}
        self.get, self.set = self.values.get, self.values.__setitem__

    def progress(self, text):
        pass

    def warn(self, text):
        pass


async def bound(workspace, tool, /, **arguments):
    if tool in FILE_TOOLS:  # Making all the tools, and trying out the sandbox, takes longer than most tests.
        return workspace._tool(tool).bind(arguments)
    return {each.name: each for each in await workspace.tools(FakeWorkspaceContext())}[tool].bind(arguments)


async def use(workspace, tool, ctx=None, /, **arguments):
    return await (await bound(workspace, tool, **arguments)).run(ctx or FakeWorkspaceContext())


async def failure(awaitable):
    with pytest.raises(ToolError) as caught:
        await awaitable
    return str(caught.value)


def put(path, data=b"old"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def fill(root, files):
    for name, data in files.items():
        put(root / name, data)


def contents(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
