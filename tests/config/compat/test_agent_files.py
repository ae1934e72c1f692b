from dataclasses import replace

import pytest

from tests.support.project_files import agent, skill, write
from tierline import Model, tool
from tierline.capabilities.skills import Skills
from tierline.capabilities.workspace.toolset import SHELL_TOOLS
from tierline.coding.project import CodingProject
from tierline.coding.subagents import build_subagent
from tierline.config.compat.agent_files import read_agents
from tierline.core.context import AgentSpec
from tierline.foundation.stores import open_store
from tierline.orchestration.session import Session
from tierline.testing import StrictProvider, call


def read(fields):
    (found,) = read_agents([agent("writer", fields)], problems := [])
    return found, problems


@pytest.mark.parametrize(
    ("fields", "tools"),
    [
        ("color: red", None),
        ("tools: *", None),
        ("tools: []", ()),
        ("tools: Read, Grep", ("read_file", "grep")),
        ("tools: Read Grep", ("read_file", "grep")),
        ("tools: [Read, Grep]", ("read_file", "grep")),
        ("tools:\n\t- read\n\t- grep", ("read_file", "grep")),
        ("Tools:Read,Grep,", ("read_file", "grep")),
        ("allowed-tools: Read", ("read_file",)),
        ("tools:\n  read: true\n  bash: false", ("read_file",)),
        ("tools: Bash, WebFetch, TodoWrite, Task", ("shell", "web_fetch", "write_todos")),
        ("tools: mcp__stock__count, mcp__mail, docs/*, order", ("stock__count", "mail__*", "docs__*", "order")),
        ("tools: Read, Write\ndisallowedTools: Write", ("read_file",)),
    ],
)
def test_tools_are_understood_in_each_shape(fields, tools):
    found, problems = read(fields)
    assert (found.tools, [problem for problem in problems if not problem.minor]) == (tools, [])


@pytest.mark.parametrize(
    "fields",
    [
        "tools:",
        "tools: [Read, Grep",
        "tools: all except Write",
        "tools: {write: false}",
        "tools: {read: maybe}",
        "tools: [[Read]]",
        "tools: Read\ntools: *",
        "tools: Edit(docs/**)",
        "tools: Bash(git log | less)",
        "tool: Read",
        "toosl: Read",
        "  tools: Read",
        "  tools:Read",
        "tools = Read",
        "tools Read",
        "base: &base {tools: Read}\n<<: *base",
        "permission:\n  edit: deny",
        "disallowedTools: Wrte",
        "disallowedTools: {Write: true}",
        "disallowedTools: Write\ndisallowedTools: Edit",
        "tools: Read, Write\n  disallowedTools: Write",
        "model: opus\n  disallowedTools: Write",
    ],
)
def test_a_restriction_that_is_not_understood_leaves_no_tools_and_says_where(fields):
    found, problems = read(fields)
    assert found.tools == ()
    assert any(problem.line and not problem.minor for problem in problems)


@pytest.mark.parametrize(
    ("fields", "writes"),
    [
        ("permissionMode: bypassPermissions", None),
        ("permissionMode: plan", "deny"),
        ("permissionMode: careful", "deny"),
        ("readonly: true", "deny"),
        ("hooks:\n  PreToolUse: []", "ask"),
        ("isolation: worktree", "ask"),
    ],
)
def test_a_mode_can_only_tighten(fields, writes):
    assert read(fields)[0].writes == writes


def test_a_dialogue_in_the_description_stays_there():
    found, _ = read('Context: A sale.\nuser: "Sum it up"\nassistant: "I will: now"\n</example>\ntools: Read')
    assert (found.description.endswith('"I will: now" </example>'), found.tools) == (True, ("read_file",))


def built(fields, model="openai-chat:m", tools=()):
    main = AgentSpec("main", Model(model, base_url="http://127.0.0.1:9", api_key="none"), tools=tools)
    return build_subagent(read(fields)[0], main, Skills.of([]), "", [])


@pytest.mark.parametrize(
    ("main", "named", "used"),
    [
        ("anthropic:claude-opus-5", "haiku", "anthropic:claude-haiku-5-5"),
        ("anthropic:claude-opus-5", "Haiku", "anthropic:claude-haiku-5-5"),
        ("anthropic:claude-opus-5", "opus", "anthropic:claude-opus-5"),
        ("anthropic:claude-opus-5", "inherit", "anthropic:claude-opus-5"),
        ("anthropic:claude-opus-5", "GPT-5 (copilot)", "anthropic:claude-opus-5"),
        ("openai-chat:m", "sonnet", "openai-chat:m"),
        ("openai-chat:m", "openai-chat:small", "openai-chat:small"),
        ("openai-chat:m", "nobody:small", "openai-chat:m"),
    ],
)
def test_an_alias_names_an_anthropic_model_only_beside_one(main, named, used):
    model = built(f"model: {named}", main).model
    assert (model.name, model.base_url) == (used, "http://127.0.0.1:9")


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ("", ["read_file", "disk__read_file", "disk__write_file"]),
        ("tools: Read, Bash", ["read_file"]),
        ("tools: mcp__disk", ["disk__read_file", "disk__write_file"]),
        ("disallowedTools: Write", ["read_file", "disk__read_file"]),
        ("permissionMode: plan", ["read_file", "disk__read_file"]),
    ],
)
async def test_a_servers_own_name_for_a_tool_can_deny_it_but_not_allow_it(fields, names):
    def made(name, effect):
        source, _, alias = name.rpartition("__")
        return replace(tool(lambda: 0, name=name, effect=effect).as_tool(), source=source, alias=source and alias)

    tools = [made("read_file", "read"), made("disk__read_file", "read"), made("disk__write_file", "write")]
    assert [found.name for found in await built(fields, tools=tools).toolsets[0].tools(None)] == names


def job(server):
    project = CodingProject(lambda *_: True, "openai-chat:strict", server.base_url)
    return project.start(open_store(":memory:"), {}).run_request("s")


def offered(request):
    return [item["function"]["name"] for item in request.get("tools", [])]


async def test_a_subagent_has_its_own_text_and_tools_and_never_task():
    agent("writer", "skills: restock"), agent("reader", "tools: Read, Bash", under=".claude/agents"), skill("restock")
    write("AGENTS.md", "Count in dozens.")

    def brain(messages):
        if messages[0].text != "Go" or len(messages) > 4:
            return "Done."
        return call("task", agent="writer" if len(messages) == 1 else "Reader", task="Report")

    with StrictProvider(brain) as server:
        assert (await Session(job(server)).run("Go")).status == "completed"

    main, writer, _, reader, _ = server.requests
    assert offered(main)[:3] == ["write_todos", "ask_user", "task"]
    assert (set(offered(main)) - set(offered(writer)), offered(reader)) == (
        {"task", "write_todos"},
        ["read_file", *SHELL_TOOLS],
    )
    assert "AGENTS.md:\nCount in dozens." in main["messages"][0]["content"]
    assert writer["messages"][0]["content"].startswith(
        "Be brief.\n\nFrom the project's AGENTS.md:\nCount in dozens.\n\nThe skill restock:\nTop up to 50."
    )


async def test_a_subagent_stops_at_its_turns_and_a_wrong_name_is_answered_with_the_right_ones():
    agent("writer", "maxTurns: 2")

    def brain(messages):
        if messages[0].text != "Go":
            return call("calculate", expression=str(len(messages)))
        tasks = [call("task", agent=name, task="Report") for name in ("writer", "wrier")]
        return tasks if len(messages) == 1 else " | ".join(message.text for message in messages[2:])

    with StrictProvider(brain) as server:
        result = await Session(job(server)).run("Go")

    assert len(server.requests) == 4
    assert ("limit of 2 turns" in result.output, "The agents are: writer, explore, plan." in result.output) == (
        True,
        True,
    )
