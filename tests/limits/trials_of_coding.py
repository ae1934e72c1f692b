"""Trials of the limits of the coding agent's tools, sandbox, hooks and commands."""

import json
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

from tests.limits.trial import CUT, costly, cut, filled, http_server, many_files, trial, write
from tests.support.installed_command import tierline, using
from tierline.testing import StrictProvider


@asynccontextmanager
async def coding():
    from tests.support.scripted_coding import ScriptedCoding

    scripted = ScriptedCoding()
    with scripted.server:
        session = await scripted.open()
        session._setup.automatic.attended = True  # Or what needs an approval is denied.
        yield scripted


async def result_of(*calls):
    """That of the last call, each of which is approved."""
    async with coding() as scripted:
        for each in calls:
            results = await scripted.call(each) or await scripted.approve()
        return results[0]


def command(*words, stdin="", answer="Done."):
    """What the installed command printed, and then the last message that its model got."""
    with StrictProvider(lambda _: answer) as server:
        done = tierline(*using(server), *words, stdin=stdin)
    if done.returncode:
        return f"error: exit {done.returncode}: {done.stderr}"
    return done.stdout + "".join(request["messages"][-1]["content"] for request in server.requests[-1:])


def git(*words):
    subprocess.run(["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *words], check=True)


def commit():
    git("init", "-q")
    git("add", "-f", ".")
    git("commit", "-q", "--allow-empty", "-m", "All")


def shell(line, *access):
    return "shell", {"command": line, "access": list(access)}


async def long_message(size):
    async with coding() as scripted:
        await scripted.say("¶" * size)
        return cut(scripted.server.requests[0]["messages"][-1]["content"].count("¶"), size)


trial("coding message", "Runs: A user's message", 1, CUT, long_message, times=70)


async def page(text):
    write("a.txt", text)
    return cut((await result_of(("read_file", {"path": "a.txt"}))).count("¶"), text.count("¶"))


async def replaced(text):
    write("a.txt", "old\n")
    shown = await result_of(("edit_file", {"path": "a.txt", "old": "old", "new": text}))
    return cut(shown.count("¶"), text.count("¶"))


def replaced_everywhere(size):
    write("a.txt", "".join(f"{at % 7}{'x' * (at % 50 == 0)}\n" for at in range(size * 10_000)))
    return result_of(("edit_file", {"path": "a.txt", "old": "x", "new": "y", "replace_all": True}))


PAGE = "Files: A page"
SHOWN = "Files: The lines that"
trial("coding page", PAGE, 0, CUT, lambda n: page(filled(n, "¶" * 99 + "\n")), slack=1200)
trial("coding page line", PAGE, 1, CUT, lambda n: page("¶" * n + "\nNext."), times=2000)
trial("coding edit rows", SHOWN, 0, CUT, lambda n: replaced("\n".join("¶" * (n - 1))))
trial("coding edit width", SHOWN, 1, CUT, lambda n: replaced("¶" * n))
costly("coding edit everywhere", SHOWN, 0, replaced_everywhere)


async def changed_paths(size):
    git("init", "-q")
    many_files(count := size // len("  ?? 00000.txt"), "{:05}.txt")
    async with coding() as scripted:
        await scripted.say("Go.")
        return cut(scripted.system_prompt.count(".txt"), count)


trial("coding status", "Files: The repository", 1, CUT, changed_paths, times=500, slack=80)


async def long_output(size):
    return cut((await result_of(shell(f"head -c {size} /dev/zero | tr '\\0' Z"))).count("Z"), size)


def grown_git_config(size):
    commit()
    write(".git/config", Path(".git/config").read_text() + "#", size)
    return result_of(shell("git config user.name B", "git"))


def long_rebase(size):
    commit()
    write(".git/rebase-merge/git-rebase-todo", "".join(f"pick {at:07}\n" for at in range(size // 13)))
    return result_of(shell("true", "git"))


async def included_settings(count):
    commit()
    many_files(count, str(Path.home() / "included{}"), "[user]\nname = User{}.")
    write(Path.home() / ".gitconfig", "".join(f"[include]\npath = included{at}\n" for at in range(count)))
    return cut((await result_of(shell("git config --get-all user.name", "git"))).count("User"), count)


async def tracked_secret(size):
    write(".env", "NAME=shown", size)
    commit()
    return cut((await result_of(shell("head -c 10 .env"))).count("shown"), 1)


async def package_settings(content, size=0):
    write(Path.home() / ".npmrc", content, size)
    return cut((await result_of(shell('head -c 9 "$NPM_CONFIG_USERCONFIG"'))).count("fund"), 1)


ACCESS = "Shell: Items"
GIT_FILE = "Shell: Git's"
SETTINGS = "Shell: A package"
trial("coding output", "Shell: Long output", 0, CUT, long_output, times=1000)
trial("coding access items", ACCESS, 0, "at most", lambda n: result_of(shell("true", *["git"] * n)))
trial(
    "coding access path", ACCESS, 1, "access takes", lambda n: result_of(shell("true", "a" + "/" * (n - 1))), times=10
)
trial("coding git config", GIT_FILE, 0, "put back", grown_git_config, slack=200)
costly("coding git steps", GIT_FILE, 0, long_rebase)
trial("coding git includes", "Shell: Files that", 0, CUT, included_settings)
trial("coding tracked secret", "Shell: A tracked", 0, CUT, tracked_secret, times=5)
trial("coding package settings", SETTINGS, 0, CUT, lambda n: package_settings("fund=false\n", n), times=1000)
costly("coding package empty lines", SETTINGS, 0, lambda n: package_settings("\n" * n))
costly("coding package long line", SETTINGS, 0, lambda n: package_settings(filled(n, "?a")))

LISTENER = """
import socket, time
servers = [socket.create_server(("127.0.0.1", 0)) for _ in range({})]
open("ready", "w").close()
time.sleep(60)
"""


async def ports(count):

    write("listen.py", LISTENER.format(count))
    async with coding() as scripted:
        await scripted.call(("shell", {"command": "python3 listen.py", "background": True}))
        await scripted.call(shell("until [ -e ready ]; do sleep 0.1; done; sleep 1"))
        await scripted.call(shell("true"))
        return cut(len({news for news in scripted.warnings if "is open outside" in news}), count)


trial("coding ports", "Shell: Ports", 0, CUT, ports, times=40)

# Each is a start, what is repeated, and an end. Rules read the whole of the shorter size, and a part of the longer.
COSTLY_COMMANDS = [
    ("git commit -m", " \"$(cat <<'A'\n", ""),
    ("git commit -m \"$(cat <<'A'\n", "a\n", 'A\n)"'),
    ("git ", "-C . ", "status"),
    ("git log --oneline -n", "1", "x"),
    ("curl ", "http://localhost ", ""),
    ("sed -n ", "1p", "x"),
    ("", "a/", "b"),
    ("", "git add a;", ""),
    ("", "sh -c ", "a"),
]


def judged_commands(size):
    from tierline.governance.policy.access_inference import infer_access
    from tierline.governance.policy.read_only_commands import is_read_only_call
    from tierline.governance.policy.suggested_rules import rules_cover_call, suggest_session_rules

    for start, unit, end in COSTLY_COMMANDS:
        arguments = {"command": filled(size, unit, start, end)}
        infer_access(arguments)
        is_read_only_call(arguments)
        rules = suggest_session_rules("shell", arguments, reads_are_free=True, is_sandboxed=True)
        rules_cover_call(rules, "shell", arguments, reads_are_free=True)


costly("coding rules on what is read", "Shell: A command, as", 0, judged_commands)
costly("coding rules on a long command", "Shell: A command, or", 0, judged_commands)


def hook(event, line):
    write(".claude/settings.json", json.dumps({"hooks": {event: [{"hooks": [{"command": line}]}]}}))


def hook_output(size):
    write("output", "{", size - 1)
    hook("PreToolUse", "cat output; printf }")
    return result_of(shell("true"))


async def hook_context(size):
    hook("UserPromptSubmit", f"head -c {size} /dev/zero | tr '\\0' Z")
    async with coding() as scripted:
        await scripted.say("Go.")
        return cut(scripted.server.requests[0]["messages"][-1]["content"].count("Z"), size)


def formatted(text, line):
    hook("PostToolUse", line)
    return result_of(("write_file", {"path": "a.txt", "content": text}))


def hook_diff(size):
    return formatted("a\n", f"head -c {size} /dev/zero | tr '\\0' Z > a.txt")


HOOK_DIFF = "Hooks: The diff"
trial("hooks output", "Hooks: Output", 0, "wrote more than", hook_output)
trial("hooks context", "Hooks: Output", 1, CUT, hook_context, times=10**5)
trial("hooks diff", HOOK_DIFF, 0, "Read that again", hook_diff, times=2000, slack=30)
costly(
    "hooks diff of repeated lines",
    HOOK_DIFF,
    0,
    lambda _: formatted("".join(f"{at % 120}\n" for at in range(4999)), "seq 2000000 | cut -c1-2 > a.txt"),
)


costly(
    "hooks diff of every other line",
    HOOK_DIFF,
    0,
    lambda _: formatted("".join(f"{at % 120}\nline {at}\n" for at in range(2400)), "sed -i s/line/Line/ a.txt"),
)


def diff(files):
    git("init", "-q")
    for name, text in files.items():
        write(name, text)
    return cut(command(stdin="/diff\n").count("¶"), "".join(files.values()).count("¶"))


def diff_of_file(size):
    git("init", "-q")
    write("a.txt", "¶", size)
    return command(stdin="/diff\n")


async def users_command(size):
    from types import SimpleNamespace

    from tierline.channels.slash import user_shell

    async with coding() as scripted:
        host = SimpleNamespace(coding=scripted.coding, show=lambda *_, **__: None)
        await user_shell.run(host, f"head -c {size} /dev/zero | tr '\\0' '\\132'")
        await scripted.say("Go.")
        return cut(json.dumps(scripted.server.requests[0]["messages"][1:]).count("Z"), size)


def exported(size):
    from tierline.testing import call

    write("a.txt", "Z" * size)
    with StrictProvider(call("shell", command="cat a.txt"), "Done.") as server:
        tierline(*using(server), stdin="Go.\n/export log.md\n")
    return cut(Path("log.md").read_text().count("Z"), size)


DIFF_FILES = "Commands: Files in"
DIFF_LINES = "Commands: Changed"
trial("commands diff files", DIFF_FILES, 0, CUT, lambda n: diff({f"{at}.txt": "¶" for at in range(n)}))
trial("commands diff large file", DIFF_FILES, 1, "it is large", diff_of_file, times=1000)
trial("commands diff lines", DIFF_LINES, 0, CUT, lambda n: diff({"a.txt": "¶\n" * n}))
trial("commands diff lines of a file", DIFF_LINES, 1, CUT, lambda n: diff({"a.txt": "¶\n" * n, "b.txt": "¶"}))
trial("commands diff width", DIFF_LINES, 2, CUT, lambda n: diff({"a.txt": "¶" * (n - 1)}), times=1000)
trial("commands user's output", "Commands: The output", 0, CUT, users_command, times=1000)
trial("commands export", "Commands: `/copy`", 1, CUT, exported)
trial(
    "commands session name",
    "Commands: A session's",
    0,
    "name must be",
    lambda n: command("--name", "a" * n, "-p", "Go."),
)


def with_schema(text, size=0):
    write("schema.json", text, size)
    return command("-p", "Go.", "--output-schema", "schema.json", answer="{}")


def doubling_schema(size):
    count = size // 110
    parts = {f"a{at}": {"properties": {key: {"$ref": f"#/$defs/a{at + 1}"} for key in "ab"}} for at in range(count)}
    return with_schema(json.dumps({"type": "object", "$ref": "#/$defs/a0", "$defs": parts | {f"a{count}": {}}}))


def login(size):
    done = tierline("login", "openai", "--insecure-storage", stdin="k" * size)
    return done.stdout + done.stderr


async def listed_models(size):
    from tierline.foundation.models.providers.model_listing import list_served_models

    with http_server(lambda *_: (200, {}, [filled(size, " ", '{"data": [{"id": "a"}]', "}")])) as url:
        return await list_served_models(url)


SCHEMA = "Command line: The file"
trial(
    "cli piped",
    "Command line: What is",
    0,
    "(?s)exit 2.*more than",
    lambda n: command("-p", "Go.", stdin="a" * n),
    times=10,
)
trial("cli schema", SCHEMA, 0, "(?s)exit 2.*larger than", lambda n: with_schema('{"type": "object"}', n), times=10**4)
costly("cli schema nested", SCHEMA, 0, lambda n: with_schema('{"not":' * (n // 9) + "{}" + "}" * (n // 9)))
costly("cli schema doubling", SCHEMA, 0, doubling_schema)
trial("cli key", "Models: A key for", 0, "not a key", login, times=1000)
trial("cli model list", "Models: A local", 0, "does not list", listed_models, times=10, slack=1 << 20)


def mention(text):
    from tierline import Workspace
    from tierline.channels.common.mentions import expand_mentions

    warnings = []
    message = expand_mentions(text, Workspace(".", sandbox="off"), warnings.append, 400_000)
    return message, " ".join(warnings)


def mentioned_files(count):
    many_files(count, content="a")
    return mention(" ".join(f"@{at}.txt" for at in range(count)))[1]


def mentioned_line(size):
    write("a.txt", filled(size, "a" * 1023 + "\n"))
    return mention(f"@a.txt:{-(-size // 1024)}")[1]


def mentioned_short_lines(size):
    many_files(20, content="ab\n" * (size // 3))
    return mention(" ".join(f"@{at}.txt" for at in range(20)))[1]


def mentioned_folder(count):
    many_files(count, "a/{}.txt")
    return cut(mention("@a/")[0].text.count(".txt"), count)


def missing_mentions(count):
    many_files(20_000)
    return len(mention(" ".join(f"@user{at}.name" for at in range(count * 2000)))[1])


def image_path(size):
    from PIL import Image

    Image.new("RGB", (9, 9)).save("a.png")
    return cut(len(mention(filled(size, " ", str(Path("a.png").resolve())))[0].files), 1)


MENTIONS = "Terminal: Files by"
trial("mentions files", MENTIONS, 0, "may bring", mentioned_files)
costly("mentions of no file", MENTIONS, 0, missing_mentions)
costly("mentions unclosed", MENTIONS, 0, lambda _: len(mention('(@"a":' * 10**5 + ' @"' * 10**5)[1]))
trial("mentions line", "Terminal: A text", 0, "cannot be mentioned", mentioned_line, times=10)
costly("mentions short lines", "Terminal: A text", 0, mentioned_short_lines)
trial("mentions folder", "Terminal: A folder", 0, CUT, mentioned_folder)
trial("mentions image path", "Terminal: A message in", 0, CUT, image_path)
