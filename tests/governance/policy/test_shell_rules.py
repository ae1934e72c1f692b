import os
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tierline import Policy, tool
from tierline.governance.policy.modes import (
    PERMISSION_MODES,
    PermissionModePolicy,
)
from tierline.governance.policy.shell_parser import MAX_READ, parse_command_line
from tierline.governance.policy.suggested_rules import rules_cover_call, suggest_allow_rules


def named(name, *labels, effect="write"):
    return replace(tool(lambda: None, name=name, effect=effect).as_tool(), labels=frozenset(labels))


SHELL, UNCONFINED = named("shell", "command"), named("shell", "command", "unconfined")
EDIT, READ, ORDER = named("edit_file", "edits"), named("read_file", effect="read"), named("order")


def verdict(rules, command, shell=SHELL):
    return rules.decide(shell, {"command": command}).verdict


ALLOWING = Policy(allow=["shell(git *)", "shell(cd *)", "shell(make test)", "shell(cat *.md)"])


@pytest.mark.parametrize(
    "command",
    [
        "git",
        "cd src && git status",
        "git status; git diff || git log | git stripspace\nmake  test\n",
        "git commit -m 'a; b $(c)' -m \"d && e\"",
        "git add *.py ~/x HEAD~1",
        "git status 2>&1 >/dev/null",
        "'git' sta\"tus\"",
        "cat README.md",
        "git grep -e 'a\\.b\\' -e \"c\\|d\"",
    ],
)
def test_a_command_runs_when_every_segment_is_allowed(command):
    assert verdict(ALLOWING, command) == "allow"


@pytest.mark.parametrize(
    "command",
    [
        "git status && touch x",
        "git status \n\\\ntouch x",
        "git status\rtouch x",
        "git status & touch x",
        "git status $(touch x)",
        'git status "`touch x`"',
        "git diff <(touch x)",
        "git status > x",
        "git status >&x",
        "make test >/dev/null install",
        "make test install",
        "make test - 2>/dev/null",
        "git log == 2>&1",
        "GIT_PAGER=touch git log",
        "git $X",
        "git 'status",
        'git log "\\" \'"; touch x; git log \\\'',
        "(git status)",
        "git() { touch x; }; git",
        "./git status",
        "Git status",
        "gitk",
        "cat README.md secret",
        "cat *.md",
        "git apply <<EOF\nx\nEOF",
        "git " + "x" * MAX_READ,
        "",
        None,
    ],
    ids=lambda command: repr(command)[:40],
)
def test_any_other_command_asks(command):
    assert verdict(ALLOWING, command) == "ask"


DENYING = Policy(allow=["shell"], deny=["shell(rm -rf *)", "shell(git push)"])


@pytest.mark.parametrize(
    "command",
    [
        "ls && rm -rf x",
        "rm x -fvr",
        "rm -r -f x",
        "sh -c 'r\\m -rf x'",
        "/bin/RM -rf x",
        "r'm' -rf x",
        "\\rm -rf x",
        "A=1 rm -rf x",
        "echo $(rm -rf x)",
        'echo "`rm -rf x`"',
        "export A=$(rm -rf x)",
        "cat <(rm -rf x)",
        "cat <<EOF\n$(rm -rf x)\nEOF",
        "(cd a; { rm -rf x; }) &",
        "for f in *; do if true; then rm -rf $f; fi; done",
        "f() { rm -rf x; }",
        "time ! rm -rf x",
        "env -i A=1 sudo -u root nice -n 5 timeout 5s rm -rf x",
        "env -S 'rm -rf x'",
        "ls | xargs -n 1 rm -rf",
        "find . -exec rm -rf {} +",
        "bash -lc 'ls; sh -c \"rm -rf x\"'",
        "eval 'rm -rf x'",
        "trap 'rm -rf x' EXIT",
        "uv run rm -rf x",
        "git -C repo --no-pager push origin main",
        "ls && git >log push",
    ],
)
def test_a_denied_command_is_caught_wherever_it_stands(command):
    assert verdict(DENYING, command) == "deny"


@pytest.mark.parametrize(
    "command",
    [
        "$PROGRAM -rf x",
        "/bin/r? -rf x",
        "{rm,-rf,x}",
        "rm $FLAGS x",
        "git $(echo push)",
        "echo push | xargs git",
        "echo rm -rf x | sh",
        "bash <<< 'rm -rf x'",
        'sh -c "$SCRIPT"',
        "source <(echo rm -rf x)",
        "cat <<EOF\n`rm -rf x`\nEOF",
        "$'\\x72m' -rf x",
        "echo 'unclosed",
        "env -S 'rm\\_-rf\\_x'",
        "eval " * 3000 + "ls",
        "ls | " * 3000 + "ls",
        "echo " + "$(" * 5000,
    ],
    ids=lambda command: repr(command)[:40],
)
def test_a_command_that_might_be_a_denied_one_asks(command):
    assert verdict(DENYING, command) == "ask"
    assert verdict(replace(DENYING, allow=(), writes="deny"), command) == "deny"


@pytest.mark.parametrize(
    "command",
    [
        "rm x",
        "rm -f x; grep 'a\\|b' x",
        "echo 'rm -rf x'",
        "git add *.py $FILE > log",
        "timeout 5 grep rm -rf .",
        "bash build.sh",
        "command -v rm",
        "cat <<'EOF'\n`rm -rf x`\nEOF",
        "export A=1; ls # rm -rf x",
    ],
)
def test_a_deny_rule_leaves_other_commands_alone(command):
    assert verdict(DENYING, command) == "allow"


def test_an_ask_rule_beats_a_wider_allow_rule_and_says_so():
    policy = Policy(allow=["shell(git *)"], ask=["shell(git push *)"])
    decisions = [policy.decide(SHELL, {"command": command}).rule for command in ("git log", "git log; git push")]
    assert decisions == ["allow shell(git *)", "ask shell(git push *)"]


def test_a_command_rule_allows_no_other_tool():
    assert Policy(allow=["shell(*)"], writes="ask").decide(ORDER, {"command": "ls"}).verdict == "ask"


@pytest.mark.parametrize("rule", ["shell()", "shell(git", "shell(a && b)", "shell(echo 'a)", "shell(git push:*)"])
def test_a_malformed_command_rule_is_refused(rule):
    with pytest.raises(ValueError, match="The rule"):
        Policy(deny=[rule])


PIECES = [*"ab  \n;|'\"#=-{}\\", "a ", "b ", "&&", "||", "'a b'", '"b;"', "'\\'", '"\\a"']
PIECES += ["!", "\t", "2>&1", ">/dev/null", "1", "é", ",", "''", "%", "]"]


@settings(max_examples=30)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=7).map("".join), min_size=30, max_size=30))
def test_bash_runs_only_the_segments_that_were_read(tmp_path_factory, endings):
    log = tmp_path_factory.mktemp("log") / "log"
    lines = [line for line in (f"a {ending}" for ending in endings) if parse_command_line(line).segments]
    known = {"\x1f".join(words) for line in lines for words in parse_command_line(line).segments if None not in words}
    script = """record() { local IFS=$'\\x1f'; printf '%s\\0' "$*" >>"$LOG"; }; a() { record a "$@"; }
        command_not_found_handle() { record "$@"; }; PATH=/nowhere; : >"$LOG"; for line; do eval "$line"; done"""
    lines = [line for line in lines if all(None not in words for words in parse_command_line(line).segments)]
    subprocess.run(["bash", "-c", script, "bash", *lines], env=os.environ | {"LOG": str(log)}, capture_output=True)
    assert set(log.read_bytes().decode().split("\0")[:-1]) <= known


@pytest.mark.parametrize(
    ("mode", "verdicts"),
    [
        ("plan", ["allow", "deny", "deny", "deny", "allow"]),
        ("ask", ["allow", "ask", "ask", "ask", "ask"]),
        ("auto-edit", ["allow", "allow", "ask", "ask", "ask"]),
        ("full", ["allow", "allow", "allow", "allow", "allow"]),
    ],
)
def test_each_mode_decides_reads_edits_other_writes_and_commands(mode, verdicts):
    permissions = PermissionModePolicy(Policy())
    permissions.mode = mode
    calls = [(READ, ""), (EDIT, ""), (ORDER, ""), (SHELL, "make"), (SHELL, "git log -3 | head")]
    assert [verdict(permissions, command, tool) for tool, command in calls] == verdicts


@pytest.mark.parametrize("mode", PERMISSION_MODES)
def test_no_mode_loosens_a_rule_or_runs_unconfined_commands_unasked(mode):
    permissions = PermissionModePolicy(Policy(allow=["*"], ask=["shell(ls)"], deny=["edit_file", "shell(cat *)"]), mode)
    calls = [(EDIT, ""), (SHELL, "cat x"), (SHELL, "ls"), (UNCONFINED, "pwd"), (UNCONFINED, "cat x")]
    assert [verdict(permissions, command, tool) for tool, command in calls] == ["deny", "deny", "ask", "ask", "deny"]
    assert verdict(PermissionModePolicy(Policy(writes="deny"), mode), "", EDIT) == "deny"


def test_an_unconfined_command_asks_in_a_program_too():
    assert (verdict(Policy(), "ls", UNCONFINED), verdict(Policy(), "ls")) == ("ask", "allow")


@pytest.mark.parametrize(
    "command", ["ls > x", "ls; touch x", "git diff --output=x", "git -c core.pager=x log", "git log *", "git", "./ls"]
)
def test_plan_mode_denies_what_could_write_and_asks_for_a_plan(command):
    decision = PermissionModePolicy(Policy(allow=["shell"]), "plan").decide(SHELL, {"command": command})
    assert (decision.verdict, "present your plan" in decision.rule) == ("deny", True)


@pytest.mark.parametrize(
    ("command", "rules"),
    [
        ("cd src && pytest -q tests/*.py 2>&1", ["shell(cd *)", "shell(pytest *)"]),
        ("git status -s; git status", ["shell(git status *)"]),
        ("git push origin main", ["shell(git push origin main)"]),
        ("python -c 'print([1])' \"it's\" ''", ["shell(python -c 'print([1])' 'it'\"'\"'s' '')"]),
        ("sed 's/\\.//' x", ["shell(sed 's/\\.//' x)"]),
        ("rm *", []),
        ("rm '*'", []),
        ("ls $(pwd)", []),
        ("ls > x", []),
    ],
)
def test_always_remembers_narrow_rules_that_cover_the_call(command, rules):
    assert suggest_allow_rules("shell", {"command": command}) == rules
    assert rules_cover_call(rules, "shell", {"command": command}) == bool(rules)
    assert not rules_cover_call(rules, "shell", {"command": f"{command}; touch x"})


def test_other_tools_are_remembered_by_name_except_input_to_a_process():
    assert (suggest_allow_rules("order", {}), suggest_allow_rules("process_input", {})) == (["order"], [])
    assert (rules_cover_call(["order"], "order", {}), rules_cover_call(["order"], "shell", {"command": "order"})) == (
        True,
        False,
    )


def test_in_plan_mode_a_command_that_only_looks_asks_if_it_has_no_sandbox():
    open_shell = replace(SHELL, labels=SHELL.labels | {"sends"})
    assert PermissionModePolicy(Policy(), "plan").decide(open_shell, {"command": "cat .env"}).verdict == "ask"


def test_a_rule_with_a_no_break_space_still_denies():
    assert verdict(Policy(deny=["shell(git\u00a0push)"]), "git push") == "deny"
