import json
import shlex
import sys

import pytest
from click.testing import CliRunner

from tests.support.installed_command import journal, tierline, using
from tests.support.project_files import write
from tierline.channels.cli import cli
from tierline.coding.always_allow import AlwaysAllowRules
from tierline.core.errors import UsageError
from tierline.foundation.system.dirs import claude_config_dir
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

TOOLS = """
def order(quantity: int = 1) -> str:
    open("ordered", "w").close()
    return "Ordered."
"""
RULES = """
model = "anthropic:any"
tools = ["purchases:order"]
[policy]
allow = ["order"]
[[policy.rules]]
name = "large orders"
verdict = "ask"
tool = "order"
when = "quantity > 100"
approver = "finance"
expires = 900
[[policy.rules]]
verdict = "deny"
tool = "order"
role = "intern"
"""
NAMED = ("--config", "tierline.toml")


@pytest.fixture(autouse=True)
def project(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write("purchases.py", TOOLS)
    write("tierline.toml", RULES)
    yield
    sys.modules.pop("purchases", None)


def policy(*words):
    return CliRunner().invoke(cli, ["policy", *words], standalone_mode=False, catch_exceptions=False)


def explained(*words):
    return json.loads(policy("explain", *words, *NAMED, "--json").stdout)


def test_explain_says_which_rules_match_and_which_wins():
    assert policy("explain", "order(quantity='200')", *NAMED).stdout.splitlines() == [
        "order(quantity=200) would be asked about.",
        "  Because   the rule `large orders`",
        "  Approver  finance",
        "  Expires   after 900 seconds",
        "  Tool      write",
        "  Mode      ask",
        "  Taint     after an untrusted read, a person must approve it, and --yes cannot",
        "Rules for this tool",
        "  matches   allow order",
        "  matches   large orders",
        "  no match  deny order, role intern  (it is for another agent or role)",
    ]


@pytest.mark.parametrize(
    ("words", "verdict", "rule", "taint"),
    [
        (["order"], "allow", "allow order", "ask"),
        (["order", "--role", "Intern"], "deny", "the rule `deny order, role intern`", "unchanged"),
        (["read_file(path='a')"], "allow", "default", "unchanged"),
        (["write_file(path='a', content='')", "--mode", "auto-edit"], "allow", "auto-edit mode", "ask"),
    ],
)
def test_explain_goes_by_the_caller_and_the_mode(words, verdict, rule, taint):
    report = explained(*words)
    assert (report["verdict"], report["rule"], report["taint"]) == (verdict, rule, taint)


def test_explain_knows_what_a_subagent_lacks_and_what_would_never_reach_policy():
    with pytest.raises(UsageError, match="no tool named order"):
        explained("order", "--as-agent", "explore")
    with pytest.raises(UsageError, match="Did you mean order"):
        explained("oder")
    assert "refused before policy" in explained("order(quantity='many')")["notes"][0]


def test_check_exits_with_1_for_an_idle_rule():
    assert policy("check", *NAMED).return_value == 0
    write("tierline.toml", RULES.replace("quantity >", "quantty >"))
    done = tierline("policy", "check", *NAMED)
    assert done.returncode == 1
    assert done.stdout.endswith("which order does not have. So it may catch every call. Did you mean quantity?\n")


@pytest.mark.parametrize(
    ("agent", "ending"),
    [("Explore", None), ("*", None), ("explor", "named explor. Did you mean explore?"), ("buyer", "named buyer.")],
)
def test_check_names_a_rule_for_an_agent_that_there_is_not(agent, ending):
    write("tierline.toml", RULES.replace('role = "intern"', f'agent = "{agent}"'))

    problems = json.loads(policy("check", *NAMED, "--json").stdout)["problems"]

    assert [problem.partition("matches no agent ")[2] for problem in problems] == [ending] * bool(ending)


def test_a_run_has_a_user_and_roles_and_so_has_its_approver(folder):
    with StrictProvider(call("order", quantity=200), "Done.") as server:
        who = ("--user", "shift-1", "--role", "Clerk")
        waiting = tierline("run", "Go", "--session", "s", "--yes", *who, *NAMED, *using(server))
        assert "role finance" in tierline("approve", "s", "q1").stderr
        assert (waiting.returncode, (folder / "ordered").exists()) == (3, False)
        (hint,) = (line.partition("tierline ")[2] for line in waiting.stderr.splitlines() if "To approve" in line)
        assert (tierline(*shlex.split(hint)).returncode, (folder / "ordered").exists()) == (0, True)
    assert '"user": "shift-1"' in json.dumps(events := journal("s"))
    assert '"roles": ["clerk"]' in json.dumps(events)


def test_a_cap_in_dollars_comes_from_its_flag():
    with StrictProvider("Done.") as server:
        done = tierline("run", "Go", "--usd", "0.5", *NAMED, *using(server))
    assert done.returncode != 0
    assert "price" in done.stderr


@pytest.mark.parametrize(
    ("command", "flags", "verdict", "rule", "taint"),
    [
        ("git status", [], "allow", "it only looks", "unchanged"),
        ("make", ["--mode", "auto"], "allow", "auto mode", "ask"),
        ("git commit -m a", ["--mode", "auto"], "ask", "it also gets", "ask"),
        ("git commit -m a", ["--allow", "shell+git(git commit *)"], "allow", "shell+git(git commit *)", "ask"),
    ],
)
def test_explain_judges_a_command_with_the_access_that_it_would_get(command, flags, verdict, rule, taint):
    report = explained(f"shell(command={command!r})", *flags)
    assert (report["verdict"], rule in report["rule"], report["taint"]) == (verdict, True, taint)
    assert [one["matches"] for one in report["rules"]] == (["yes"] if "--allow" in flags else [])


def test_explain_says_where_a_terminal_a_remembered_rule_or_a_hook_makes_a_difference(folder):
    hooks = {"PreToolUse": [{"matcher": "Write", "hooks": [{"command": "guard"}]}]}
    write(claude_config_dir() / "settings.json", {"permissions": {"allow": ["Bash(make)"]}, "hooks": hooks})
    write("tierline.toml", 'model = "anthropic:any"')
    AlwaysAllowRules(folder).add("shell(touch *)")

    def notes(call):
        return " ".join(json.loads(policy("explain", call, "--json").stdout)["notes"])

    assert "At a terminal it would be allowed" in notes("shell(command='make')")
    assert "always allow" in notes("shell(command='touch a')")
    assert "hook may still deny" in notes("write_file(path='a', content='')")
    assert notes("shell(command='rm a')") == ""


def test_explain_does_not_call_the_read_of_a_protected_file_allowed():
    assert policy("explain", "read_file(path='.env')", *NAMED).stdout.startswith(
        'read_file(path=".env") would be refused'
    )
    assert "would be asked about" in policy("explain", "write_file(path='a')", *NAMED).stdout
