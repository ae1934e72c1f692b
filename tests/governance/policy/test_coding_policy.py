"""What the coding agent runs unasked, what it infers that a command needs, and which rules it offers."""

import subprocess
from dataclasses import replace

import pytest

from tests.support.images import commit_all
from tierline import Policy, Rule, tool
from tierline.core.errors import UsageError
from tierline.governance.policy.access_inference import infer_access
from tierline.governance.policy.access_rules import plain_commands
from tierline.governance.policy.coding_policy import CodingAgentPolicy
from tierline.governance.policy.modes import PERMISSION_MODES, next_mode
from tierline.governance.policy.read_only_commands import is_read_only_call
from tierline.governance.policy.suggested_rules import rules_cover_call, suggest_allow_rules, suggest_session_rules


def named(name, *labels):
    return replace(tool(lambda: None, name=name).as_tool(), labels=frozenset(labels))


SHELL = named("shell", "command", "escalates", "sandboxed")
NO_SANDBOX = named("shell", "command", "escalates", "sends")
INPUT = named("process_input", "escalates", "sandboxed")


def verdict(command, *access, mode="ask", shell=SHELL, **policy):
    return CodingAgentPolicy(Policy(**policy), mode).decide(shell, {"command": command, "access": access}).verdict


LOOKING = [
    "ls -la && pwd",
    "cd src && ls *.py | head -3",
    "git status --short; git --no-pager log --oneline -5; git diff HEAD -- src",
    "git -C src branch -a",
    "git branch --contains HEAD",
    "git stash list",
    "git tag -l 'v*'",
    "git remote -v",
    "git config core.bare && git config --list && git reflog -5 && git symbolic-ref --short HEAD && git tag -n",
    "test -f src/a.py && command -v git && sed -n '/x/,/y/p' src/a.py",
    "git grep -n x",
    "find . -name '*.py' -not -path './.git/*' 2>/dev/null",
    "sed -n '1,20p' src/a.py",
    "sort src/a.py | uniq -c | wc -l",
]
DOING = [
    "ls > a",
    "ls $(touch a)",
    "ls; touch a",
    "./ls",
    "PATH=. ls",
    "find . -delete",
    "find . -exec touch a ;",
    "find . -fprint a",
    "find *",
    "sed -n '1w a' b",
    "sed -n 1p -i a",
    "sed -i s/a/b/ a",
    "sort -o a b",
    "sort --compress-program=x b",
    "uniq a b",
    "rg --pre ./x y",
    "tree -o a",
    "date -s 1",
    "git branch new",
    "git branch -d old",
    "git branch -v new",
    "git tag v1",
    "git stash",
    "git config user.name a",
    "git config --unset a.b",
    "git reflog expire --all",
    "git symbolic-ref HEAD refs/heads/a",
    "sed -n '/a/w b' c",
    "test -v 'a[$(touch b)]'",
    "command touch a",
    "git remote add a b",
    "git diff --output=a",
    "git grep -Ox y",
    "git -c core.pager=x log",
    "python --version -c x",
]


@pytest.mark.parametrize("command", LOOKING)
def test_a_command_that_runs_unasked_works_and_changes_nothing(command, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.py").write_text("x = 1\n")
    commit_all(tmp_path)

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.name != "index"}

    before = files()
    subprocess.run(["bash", "-c", command], cwd=tmp_path, check=True, capture_output=True)

    assert files() == before
    assert {verdict(command, mode=mode) for mode in PERMISSION_MODES} == {"allow"}


@pytest.mark.parametrize("command", DOING)
def test_a_command_that_could_do_more_asks_and_plan_mode_denies_it(command):
    assert (verdict(command), verdict(command, mode="plan")) == ("ask", "deny")


def test_a_command_that_looks_asks_where_a_rule_or_the_lack_of_a_sandbox_says_so():
    assert not is_read_only_call({"command": "tail -f log", "background": True})
    assert verdict("ls", shell=NO_SANDBOX) == verdict("ls", shell=NO_SANDBOX, mode="auto") == "ask"
    assert verdict("ls", ask=["shell"]) == verdict("git log", ask=["shell(git log)"]) == "ask"
    assert verdict("ls", writes="deny") == verdict("ls", deny=["shell(ls)"]) == "deny"


@pytest.mark.parametrize(
    "policy",
    [
        {"rules": [Rule("deny", tool="read_file", path="private/**")]},
        {"rules": [Rule("ask", effect="read", path="private/**")]},
        {"deny": ["read_file"]},
    ],
)
def test_a_rule_on_reading_files_is_not_got_round_by_a_command(policy):
    showing = ["cat private/a", "git show HEAD:private/a", "git log -p", "git status -vv", "ls && grep -r x ."]
    assert {verdict(command, **policy) for command in showing} == {"ask"}
    assert verdict("git status && ls && git log --oneline -3", **policy) == "allow"


@pytest.mark.parametrize("access", ["git", "network", "/srv/data", "all"])
@pytest.mark.parametrize("mode", ["ask", "auto-edit", "auto", "full"])
def test_no_mode_and_no_plain_rule_grants_access(mode, access):
    for policy in ({}, {"allow": ["shell"]}, {"allow": ["shell(ls *)"]}, {"writes": "allow"}):
        assert verdict("ls", access, mode=mode, **policy) == "ask"
    assert verdict("ls", access, mode="plan") == verdict("ls", access, mode=mode, deny=["shell(ls)"]) == "deny"
    assert CodingAgentPolicy(Policy(), mode).decide(INPUT, {"id": 1, "access": [access]}).verdict == "ask"


def test_auto_mode_runs_what_stays_in_the_sandbox_and_asks_about_the_rest():
    policy = CodingAgentPolicy(Policy(), "auto")
    tools = [SHELL, INPUT, named("edit_file", "edits"), NO_SANDBOX, named("order")]

    verdicts = [policy.decide(each, {"command": "make"}).verdict for each in tools]

    assert verdicts == ["allow", "allow", "allow", "ask", "ask"]
    assert [next_mode(mode) for mode in PERMISSION_MODES] == ["ask", "auto-edit", "auto", "plan", "ask"]


@pytest.mark.parametrize(
    ("command", "access", "expected"),
    [
        ("git commit -m x", ["git"], "allow"),
        ("git status && git commit -m x | tail -3", ["git"], "allow"),
        ("git commit -m x && make", ["git"], "ask"),  # The plain rule for make gives it no access.
        ("git commit -m x", ["git", "network"], "allow"),
        ("git pull", ["git", "network"], "ask"),
        ("git commit -m x", ["all"], "ask"),
        ("git commit -m x", ["git", "/srv"], "ask"),
        ("git commit -m $(make)", ["git"], "ask"),
        ("git commit --amend", ["git"], "ask"),
        ("curl $ANY", ["network"], "allow"),
        ("curl $ANY", [], "ask"),
    ],
)
def test_a_rule_grants_only_the_access_and_the_command_that_it_names(command, access, expected):
    allow = ["shell+git(git commit *)", "shell(make)", "shell+network"]
    assert verdict(command, *access, allow=allow, ask=["shell(git commit --amend)"]) == expected


@pytest.mark.parametrize("rule", ["shell+all", "shell+git+all(ls)", "shell+/srv(ls)", "shell+"])
def test_no_rule_can_name_everything(rule):
    with pytest.raises(UsageError, match="only"):
        CodingAgentPolicy(Policy(allow=[rule]))


MESSAGE = 'git commit -m "$(cat <<\'EOF\'\nFix `it` (really)\n\n$(touch made) "; touch made\nEOF\n)"'
PIPED_MESSAGE = "git commit -F - <<'E'\nEnd `it`\n$(touch made)\ntouch made\nE"


@pytest.mark.parametrize("command", [MESSAGE, PIPED_MESSAGE])
def test_a_quoted_here_document_is_a_message_and_bash_agrees(command, tmp_path):
    subprocess.run(["bash", "-c", command.replace("git", "echo")], cwd=tmp_path, check=True, capture_output=True)

    assert [words[:2] for words in plain_commands({"command": command})] == [("git", "commit")]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command",
    [
        MESSAGE.replace("<<'EOF'", "<<EOF"),
        MESSAGE.replace("Fix", "EOF)\nFix"),
        MESSAGE.replace("Fix", "EOF\ntouch made\nFix"),
        MESSAGE.replace("-m ", "-m ' ") + " '",
        MESSAGE.replace("-m ", "# -m "),
        MESSAGE.replace("Fix", "EOF touch made)\nFix"),
        PIPED_MESSAGE.replace("End", "E\nEnd"),
        PIPED_MESSAGE.replace("-F", "# -F"),
    ],
)
def test_any_other_here_document_is_covered_by_no_rule(command):
    assert plain_commands({"command": command}) == ()


@pytest.mark.parametrize(
    ("command", "access"),
    [
        ("git add -A && git -c user.name=a commit -m y", ["git"]),
        (MESSAGE, ["git"]),
        ("cd lib && git switch -c fix", ["git"]),
        ("git config user.name a", ["git"]),
        ("git config user.name; git branch -a; git stash list; git apply a.patch", []),
        ("git pull --rebase", ["git", "network"]),
        ("git commit -m x && git push", ["all"]),
        ("gh pr create", ["all"]),
        ("npm i -D mocha 2>&1 | tail", ["network"]),
        ("timeout 60 .venv/bin/python -m pip install -e .", ["network"]),
        ("uv sync", ["network"]),
        ("npm --prefix web install", ["network"]),
        ("git remote update", ["git", "network"]),
        ("git config --global user.name a", ["all"]),
        ("git worktree add ../feature", ["all"]),
        ("curl -s https://example.com", ["network"]),
        ("curl -s http://localhost:3000/; npm test; npm init -y; pip install --no-index a.whl; echo git commit", []),
    ],
)
def test_what_a_command_needs_is_inferred(command, access):
    assert infer_access({"command": command}).items == access


@pytest.mark.parametrize(
    ("command", "access", "rules"),
    [
        (".venv/bin/python -m pytest tests/a.py -q 2>&1 | tail", [], ["shell(.venv/bin/python -m pytest *)"]),
        ("cd web && npm run build -- --watch", [], ["shell(npm run build *)"]),
        ("uv run mypy src", [], ["shell(uv run mypy *)"]),
        ("python fix.py", [], ["shell(python fix.py)"]),
        ("rm -rf build", [], ["shell(rm -rf build)"]),
        ("npm install left-pad", ["network"], ["shell+network(npm install *)"]),
        ("git branch -D old", ["git"], ["shell+git(git branch -D old)"]),
        ("git push", ["all"], []),
        ("make", ["/srv"], []),
    ],
)
def test_the_rules_on_offer_cover_their_call(command, access, rules):
    arguments = {"command": command, "access": access}

    assert suggest_allow_rules("shell", arguments, reads_are_free=True) == rules
    assert rules_cover_call(rules, "shell", arguments, reads_are_free=True) == bool(rules)


def test_staging_for_a_session_covers_the_commit_and_nothing_that_discards_work():
    rules = suggest_session_rules(
        "shell", {"command": "git add a", "access": ["git"]}, reads_are_free=True, is_sandboxed=True
    )

    def covered(command):
        return rules_cover_call(rules, "shell", {"command": command, "access": ["git"]}, reads_are_free=True)

    assert all(
        map(
            covered,
            [
                MESSAGE,
                PIPED_MESSAGE,
                "git branch topic",
                "git switch -c fix",
                "git add -A && git commit -m x && git log -1",
            ],
        )
    )
    assert not any(map(covered, ["git checkout -b x -f", "git switch -c x --discard-changes", "git mv --force a b"]))
    assert not any(map(covered, ["git reset --hard", "git checkout .", "git -c alias.x=!sh x", "git branch -D main"]))


def test_a_script_can_be_allowed_for_a_session_only_as_one_of_all_the_commands_in_a_sandbox():
    script = {"command": "for f in *.py; do python $f; done"}

    def offered(arguments, is_sandboxed):
        return suggest_session_rules("shell", arguments, reads_are_free=True, is_sandboxed=is_sandboxed)

    assert rules_cover_call(rules := offered(script, True), "shell", script)
    assert offered(script, False) == offered(script | {"access": ["network"]}, True) == []
    for tool_name in ("shell", "process_input"):
        assert not rules_cover_call(rules, tool_name, script | {"access": ["network"]})
