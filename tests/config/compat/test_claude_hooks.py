"""Claude Code's hooks as data, and the tool calls that each is for."""

from pathlib import Path

import pytest

from tests.support.project_files import write
from tierline.config.compat.claude_hooks import read_hooks
from tierline.config.compat.claude_tool_calls import to_claude_calls
from tierline.core.messages import ToolCall

EDIT = ToolCall("edit_file", {"path": "src/a.ts", "old": "a", "new": "b"})
PUSH = ToolCall("shell", {"command": "npm test && CI=1 git push"})


def read(event="PreToolUse", matcher="", **handler):
    problems = []
    table = {event: [{"matcher": matcher, "hooks": [{"type": "command", "command": "true", **handler}]}]}
    return read_hooks(table, Path.cwd() / ".claude/settings.json", problems), problems


@pytest.mark.parametrize(
    ("matcher", "condition", "call", "expected"),
    [
        ("*", "", EDIT, True),
        ("Write, Edit", "", EDIT, True),
        ("Edi", "", EDIT, False),
        ("^Ed.*", "", EDIT, True),
        ("mcp__stock__.*", "", ToolCall("stock__count", {}), True),
        ("Task", "", ToolCall("task", {"agent": "plan", "task": "Plan"}), True),
        ("", "Edit(*.ts)", EDIT, True),
        ("", "Edit(docs/**)", EDIT, False),
        ("", "Bash(git *)", EDIT, False),
        ("Bash", "Bash(git push *)", PUSH, True),
        ("Bash", "Bash(rm *)", PUSH, False),
    ],
)
def test_a_hook_is_for_the_calls_that_its_matcher_and_condition_name(matcher, condition, call, expected, folder):
    (hook,), _ = read(matcher=matcher, **{"if": condition})

    assert to_claude_calls(call, folder)[0].is_for(hook, folder) == expected


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"event": "PreCompact"}, "PreCompact hooks are not used"),
        ({"type": "prompt"}, "Its type is prompt"),
        ({"command": 7}, "Give it a command"),
        ({"args": "a"}, "args"),
        ({"shell": "powershell"}, "Only bash"),
        ({"timeout": "9"}, "timeout"),
        ({"matcher": "Edit("}, "not a regular expression"),
        ({"matcher": ["Edit"]}, "matcher"),
        ({"event": "SessionStart", "matcher": "compact"}, "It is for compact"),
    ],
)
def test_a_hook_that_will_not_run_is_named(fields, named):
    hooks, (problem,) = read(**fields)

    assert (hooks, named in problem.message, problem.minor) == ([], True, False)


@pytest.mark.parametrize("table", [[], {"Stop": "true"}, {"Stop": [{"command": "true"}]}, {"Stop": [{"hooks": [7]}]}])
def test_a_table_of_another_shape_is_named(table):
    problems = []

    assert (read_hooks(table, Path("settings.json"), problems), len(problems)) == ([], 1)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ('"$CLAUDE_PROJECT_DIR"/tools/check --all', ["tools/check"]),
        ("uv run ${CLAUDE_PROJECT_DIR}/not-yet.py >> log.js", ["not-yet.py"]),
        ('bash "$(git rev-parse --show-toplevel)/a.sh"', ["a.sh"]),
        ('python3 "$CLAUDE_PROJECT_DIR/my hooks/a.py"', ["my hooks/a.py"]),
        ("bash -c 'cd . && node a.mjs'; x=\"$(./b.sh)\"", ["a.mjs", "b.sh"]),
        ("# It's a check.\npython3 -u a.py\nnpx tsc src/main.ts", ["a.py"]),
        ("jq -r .tool_input.file_path | grep '\\.py$' | xargs /bin/sh -n *.sh README.md", []),
    ],
)
def test_the_scripts_of_a_hook_are_found_in_its_command(command, expected, folder):
    write("tools/check", "").chmod(0o755)
    write("README.md", "")
    (hook,), _ = read(command=command)

    assert hook.scripts(folder) == [folder / name for name in expected]
