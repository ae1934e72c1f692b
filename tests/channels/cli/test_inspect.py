import json
import subprocess
import sys

import pytest

from tests.support.installed_command import tierline
from tests.support.project_files import agent, skill, write
from tierline.capabilities.workspace.toolset import FILE_TOOLS, SHELL_TOOLS

pytestmark = pytest.mark.slow

TOUCH = "open('started', 'w')"


@pytest.fixture(autouse=True)
def project(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("shop.py", TOUCH)
    write("tierline.toml", 'model = "anthropic:any"\ntools = ["shop:order"]\n[mcp.mail]\nurl = "${NO_URL}"')
    write(".mcp.json", {"mcpServers": {"stock": {"command": sys.executable, "args": ["-c", TOUCH]}}})
    skill("restock"), write(".claude/skills/bad/SKILL.md", "---\nname: bad\ndescription:\n---")
    agent("writer", "tools: Read, Bash"), agent("helper", under=".claude/agents"), write("agents/README.md", "Ours")


def test_a_trusted_folder_is_listed_with_no_key_and_nothing_starts(folder):
    tierline("trust")
    done = tierline("inspect", "--json")

    built_in = [*FILE_TOOLS, *SHELL_TOOLS, "calculate", "now", "write_todos", "ask_user"]
    assert json.loads(done.stdout) == {
        "tools": [*built_in, "load_skill", "task", "shop:order"],
        "skills": [{"name": "restock", "description": "How to restock."}],
        "agents": [
            {"name": "writer", "description": "Writes reports.", "tools": ["read_file", "shell"]},
            {"name": "helper", "description": "Writes reports.", "tools": None},
        ],
        "mcp_servers": [{"name": "mail", "transport": "http"}, {"name": "stock", "transport": "stdio"}],
        "problems": [
            {
                "file": ".claude/skills/bad/SKILL.md",
                "message": "Line 3: It has no description. "
                "Add a line `description: ...` that says when to use the skill.",
            },
            {
                "file": "tierline.toml",
                "message": "Line 3: The MCP server mail cannot be used. Set the variable NO_URL.",
            },
        ],
    }
    assert (done.returncode, (folder / "started").exists()) == (0, False)


def test_a_person_is_shown_the_lines_and_what_waits_for_trust_and_naming_the_file_grants_nothing():
    tierline("inspect", "--config", "tierline.toml")
    shown = tierline("inspect").stdout
    assert "Left out until you run `tierline trust`\n  tools (runs shop:order)\n  MCP server mail" in shown
    assert "  .claude/skills/bad/SKILL.md:3: warning: It has no description." in shown


def test_a_broken_tierline_toml_is_one_problem_among_the_rest():
    write("tierline.toml", "\nmodel = local")
    found = json.loads(tierline("inspect", "--json").stdout)
    assert (len(found["skills"]), found["problems"][0]["file"]) == (1, "tierline.toml")
    assert "line 2" in found["problems"][0]["message"]


def test_with_no_extra_it_lists_the_servers_and_says_what_to_install():
    write("tierline.toml", '[web]\n[knowledge]\npath = "skills"')
    missing = "sys.modules.update(dict.fromkeys(['mcp', 'xllamacpp', 'numpy', 'fastembed', 'markdownify']))"
    program = f"import sys; {missing}; from tierline.channels.cli import main; main()"
    found = json.loads(subprocess.check_output([sys.executable, "-c", program, "inspect", "--json"]))
    assert found["mcp_servers"] == [{"name": "stock", "transport": "stdio"}]
    assert [f"tierline[{extra}]" in str(found["problems"]) for extra in ("mcp", "web", "knowledge")] == [True] * 3
