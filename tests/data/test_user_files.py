"""Real skills, agents and MCP files, read where they lie. They are only parsed: nothing that they name is started."""

from pathlib import Path

from tierline.capabilities.skills.discovery import find_skills
from tierline.config.compat.agent_files import read_agents
from tierline.config.compat.mcp_files import read_servers
from tierline.foundation.files.user_files import UnusableFileError

PATTERNS = {"skill": "skills/*/SKILL.md", "agent": "agents/*.md", "servers": "mcp/*.json"}


def pytest_generate_tests(metafunc):
    folder, (kind,) = Path(metafunc.config.getoption("data")) / "user-files", PATTERNS.keys() & metafunc.fixturenames
    files = sorted(folder.glob(PATTERNS[kind]))
    assert files
    metafunc.parametrize(kind, files, ids=[file.relative_to(folder).as_posix() for file in files])


def test_a_skill_loads(skill):
    (found,) = find_skills([skill.parent], problems := [])
    assert (found.description[0] in "|>\"'", [str(one) for one in problems if not one.minor]) == (False, [])


def test_an_agent_loads_and_inherits_only_if_it_lists_no_tools(agent):
    (found,) = read_agents([agent], problems := [])
    text = agent.read_text("utf-8")
    assert (found.tools is None, found.tools == ()) == ("\ntools:" not in text, "\ntools: []" in text)
    assert [str(one) for one in problems if not one.minor] == []


def test_every_server_loads_and_lacks_nothing_but_variables(servers, tmp_path):
    found, text = read_servers(servers, problems := []), servers.read_text("utf-8")
    assert (len(found), problems) == (text.count('"url"') + text.count('"command"'), [])
    for server in found:
        try:
            outcome = repr(server.arguments(tmp_path))
        except UnusableFileError as error:
            outcome = "" if "Set the variable" in str(error) or "Give the input" in str(error) else "${"
        assert "${" not in outcome
