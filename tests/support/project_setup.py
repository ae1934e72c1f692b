"""Sets up a folder's agent as a command would, and asks its policy about calls."""

import os
from pathlib import Path

from tierline.capabilities.function_tools import to_tool
from tierline.coding.project import CodingProject
from tierline.config import trust
from tierline.core.errors import ToolError
from tierline.foundation.stores import open_store
from tierline.governance.policy.rule import placeholder_tool


def project(trusted=True, warnings=None, questions=None, **flags):
    def consent(root, settings):
        ([] if questions is None else questions).append((root, settings))
        return trusted

    flags = {"model": "openai-chat:m", "base_url": "http://127.0.0.1:9", **flags}
    return CodingProject(consent, warn=([] if warnings is None else warnings).append, **flags)


def start(*arguments, **flags):
    return project(*arguments, **flags).start(open_store(":memory:"), {})


def resume(origin, *arguments, **flags):
    origin = {name: value for name, value in origin.items() if value}
    return project(*arguments, model=None, base_url=None, **flags).resume(open_store(":memory:"), "s", origin)


def verdict(setup, tool, /, **arguments):
    """A call that the tool itself refuses counts as denied. A tool that the agent lacks is taken for a write."""
    offered = [*map(to_tool, setup.agent.tools), *setup.builder.workspace(setup.agent.model.name).offered]
    if not (found := next((one for one in offered if one.name == tool), None)):
        return setup.permissions.decide(placeholder_tool(tool, arguments), arguments).verdict
    try:
        return setup.permissions.decide(found, found.bind(arguments).arguments).verdict
    except ToolError:
        return "deny"


def writing(setup, path):
    return verdict(setup, "write_file", path=path, content="")


def running(setup, command):
    return verdict(setup, "shell", command=command)


def trust_as_first_released(root: Path):
    marker = trust.grant_file(root)
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.write_bytes(os.fsencode(root) + b"\n")
