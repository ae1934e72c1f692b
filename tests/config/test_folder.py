"""What a folder gives its agent, with and without trust."""

import pytest

from tests.support.project_files import agent, skill, write
from tierline.capabilities.function_tools import to_tool
from tierline.coding.agent_builder import conversation_tools
from tierline.coding.inspection import inspect_folder
from tierline.coding.project import CodingProject
from tierline.config.tierline_toml import ProjectConfig
from tierline.core.errors import ToolError
from tierline.foundation.stores import open_store


def start(trusted=True, warnings=None, **flags):
    warn = [] if warnings is None else warnings
    project = CodingProject(lambda *_: trusted, "openai-chat:m", "http://127.0.0.1:9", warn=warn.append, **flags)
    return project.start(open_store(":memory:"), {}).agent


async def tools(spec):
    found = [*spec.tools, *[item for toolset in spec.toolsets for item in await toolset.tools(None)]]
    return {tool.name: tool for tool in map(to_tool, found)}


async def test_inspect_names_the_tools_that_a_run_has_and_trust_decides_which(folder):
    settings = '[memory]\n[web]\nsearch_url = "http://127.0.0.1:9"\n[knowledge]\npath = "skills"\nanswer = true'
    file = write("tierline.toml", f'model = "openai-chat:m"\nask_user = false\n{settings}\n[workspace]\nwrite = []')
    skill("restock"), agent("writer")

    harmless = {
        "read_file",
        "glob",
        "grep",
        "task",
        "calculate",
        "now",
        "write_todos",
        "search_knowledge",
        "answer_question",
    }
    assert set(await tools(start(False))) == harmless
    assert set(await tools(start())) == set(inspect_folder(file, named=False).tools)


@pytest.mark.parametrize("table", ['path = ".."', 'path = "link"', 'path = "."\nembedder = "openai:any"'])
async def test_knowledge_that_reaches_outside_the_folder_needs_trust(folder, tmp_path, table):
    (folder / "link").symlink_to(tmp_path)
    write("tierline.toml", f"[knowledge]\n{table}")
    assert "search_knowledge" not in await tools(start(False))


async def test_memorys_embedder_is_shown_for_trust_and_its_key_is_a_secret(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-0123456789abcdef")
    file = write("tierline.toml", '[memory]\nembedder = "openai:any"')

    assert "embedded with openai:any" in inspect_folder(file, named=False).awaiting_trust[0]
    assert key in [secret for toolset in start().toolsets for secret in getattr(toolset, "secrets", ())]
    assert "by meaning" in (await tools(start()))["recall"].spec.description

    write("tierline.toml", '[memory]\nembedder = "openai"')
    assert "embedding models" in str(inspect_folder(file, named=False).problems)


@pytest.mark.parametrize("table", ["[memory]", '[knowledge]\npath = "."'])
@pytest.mark.parametrize("provider", ["openai", "corp"])
def test_an_embedder_uses_the_files_providers(monkeypatch, table, provider):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-usual-server")
    monkeypatch.setenv("GATEWAY_KEY", "sk-for-the-gateway")
    server = f'[providers.{provider}]\nbase_url = "https://gateway.invalid/v1"\nkey_env = "GATEWAY_KEY"'
    write("tierline.toml", f'{table}\nembedder = "{provider}:any"\n{server}')

    assert "sk-for-the-gateway" in [key for toolset in start().toolsets for key in getattr(toolset, "secrets", ())]


def test_the_embedded_model_gets_no_meta_tools_unless_it_is_told_to():
    assert conversation_tools(ProjectConfig(), "local:some/model") == []
    assert [tool.as_tool().name for tool in conversation_tools(ProjectConfig(todos=True), "local")] == ["write_todos"]


async def test_the_users_own_skills_need_no_trust_and_the_projects_win(tmp_path):
    skill("restock", description="Mine.", under=tmp_path / "home/.agents/skills")
    skill("restock", description="Theirs.", under=".claude/skills")
    assert (await tools(start(False)))["load_skill"].spec.description.endswith(":\n- restock: Mine.")
    assert (await tools(start()))["load_skill"].spec.description.endswith(":\n- restock: Theirs.")


async def test_a_named_file_brings_its_own_folder_and_does_not_trust_the_current_one(tmp_path):
    skill("theirs"), skill("mine", under=tmp_path / "own/skills")
    spec = start(False, config=write(tmp_path / "own/agent.toml", ""))
    assert (await tools(spec))["load_skill"].spec.description.endswith(":\n- mine: How to restock.")


async def test_no_tool_can_change_what_the_next_run_would_load(folder):
    skill("restock"), write("keys.txt", "A=1")
    (folder / "agents").mkdir()
    (folder / "agents/writer.md").symlink_to(agent("writer", under="shared"))
    write(".mcp.json", {"stock": {"command": "serve", "envFile": "keys.txt", "disabled": True}})
    bind = (await tools(start()))["write_file"].bind

    def refused(path):
        try:
            return not bind({"path": path, "content": ""})
        except ToolError:
            return True

    servers = [".mcp.json", ".vscode/mcp.json", ".Cursor/MCP.json", "sub/.mcp.json", "keys.txt"]
    skills = ["skills/restock/run.sh", "skills/new/SKILL.md", "skills/a/b/skill.md", ".agents/skills/a/b"]
    agents = ["agents/new.md", ".claude/agents/a/new.md", "shared/writer.md"]
    others = ["agents/main.py", "skills/main.py", ".vscode/settings.json", "AGENTS.md"]
    assert list(filter(refused, [*servers, *skills, *agents, *others])) == [*servers, *skills, *agents]


def test_agents_md_is_read_from_the_top_of_the_repository_down(tmp_path):
    write(tmp_path / "AGENTS.md", "Far."), write("AGENTS.md", "\ufeffNear.\r\n")
    assert "Far." not in start(False).instructions
    (tmp_path / ".git").mkdir()
    assert start(False).instructions.endswith("Far.\n\nFrom the project's AGENTS.md:\nNear.")


@pytest.mark.parametrize("target", ["../notes.txt", ".env"])
def test_agents_md_cannot_link_to_what_the_tools_could_not_read(folder, target):
    (folder / "AGENTS.md").symlink_to(write(target, "hunter2"))
    assert "hunter2" not in start(False, warnings := []).instructions
    assert "AGENTS.md: It links to a secret" in warnings[0]


def test_a_server_with_an_unset_variable_is_left_out_unless_it_is_required():
    write("tierline.toml", server := '\n[mcp.stock]\nurl = "${NO_URL}"\n')
    start(warnings=(warnings := []))
    assert warnings[0].endswith("tierline.toml:2: The MCP server stock cannot be used. Set the variable NO_URL.")
    write("tierline.toml", server + "required = true")
    with pytest.raises(ValueError, match="Set the variable NO_URL"):
        start()
