"""Trials of the limits of instruction files, the user's own commands and Claude Code's settings."""

import json
from pathlib import Path

from tests.limits.trial import CUT, costly, cut, filled, many_files, trial, write


def first(problems):
    return f"error: {problems[0].message}" if problems else "read"


def instructions(content=None, size=0):
    from tierline.config.folder import ProjectFolder
    from tierline.config.instructions import InstructionReader

    if content is not None:
        write("CLAUDE.md", content, size)
    problems = []
    InstructionReader(ProjectFolder(Path.cwd()), Path.cwd(), problems)
    return first(problems)


def all_instructions(size):
    for start in range(0, size, 50_000):
        write(f".claude/rules/{start}.md", f"{start:x<{min(50_000, size - start)}}"[: size - start])
    return instructions()


def rule_files(count):
    many_files(count, ".claude/rules/{}.md", "Rule {}.")
    return instructions()


def imports(depth):
    for level in range(1, depth + 1):
        write(f"{level}.md", f"Level {level}. @{level + 1}.md" if level < depth else "The last.")
    return instructions("@1.md")


def imports_of_imports(count):
    names = " ".join(f"@{at}.md" for at in range(count))
    many_files(count, "{}.md", "File {}. " + names)
    return instructions(names)


FILE = "Instructions: A file"
trial("instructions file", FILE, 0, "larger than", lambda n: instructions("a", n), times=10**5)
for name, unit in {"ticks": "` ``", "fences": "```\n~", "comments": "<!--\n", "blanks": " ", "quotes": ">"}.items():
    costly(f"instructions of {name}", FILE, 0, lambda n, unit=unit: instructions(filled(n, unit)))
trial("instructions in all", "Instructions: All", 0, "in all", all_instructions)
trial("instructions files", "Instructions: All", 1, "files of instructions", rule_files, times=20)
trial("instructions imports", "Instructions: Imports", 0, "imports go", imports)
costly("instructions import each other", "Instructions: All", 1, imports_of_imports)


def found_commands():
    from tierline.config.custom_commands import find_custom_commands
    from tierline.config.folder import ProjectFolder

    problems = []
    return find_custom_commands(ProjectFolder(Path.cwd(), command_folders=[Path.cwd()]), problems), first(problems)


def commands(count):
    many_files(count, "{}.md", "Work.")
    return found_commands()[1]


def command_file(content, size=0, arguments=""):
    write("a.md", content, size)
    found, outcome = found_commands()
    return [len(command.expand(arguments)) for command in found] or outcome


def description(size):
    write("a.md", f"---\ndescription: {'a' * size}\n---\nWork.")
    return cut(len(found_commands()[0][0].description), size)


def split_arguments(size):
    write("a.md", "Fix $0")
    return found_commands()[0][0].expand("a" * size)[-size - 20 :][:40]


COMMANDS = "Commands: Your own"
trial("commands count", COMMANDS, 0, "commands are read", commands, times=20)
trial("commands file", COMMANDS, 1, "larger than", lambda n: command_file("a", n), times=1000)
trial("commands description", COMMANDS, 2, CUT, description)
costly("commands inline", COMMANDS, 1, lambda n: command_file(filled(n, "!`a ")))
trial("commands arguments", "Commands: Arguments", 0, "ARGUMENTS: a", split_arguments, times=500)
costly("commands long paste", "Commands: Arguments", 0, lambda n: command_file("Fix $ARGUMENTS", 0, "a " * n * 250))


def settings(content, size=0):
    """The folder's agent is set up, and asked about a command and an edit."""
    from tests.support.project_setup import running, start, writing

    write(".claude/settings.json", content if isinstance(content, str) else json.dumps(content), size)
    warnings = []
    setup = start(warnings=warnings)
    return f"{running(setup, 'make all')} {writing(setup, 'a.txt')} {warnings}"


def rules(count, form):
    return settings({"permissions": {"deny": [form.format(at) for at in range(count)]}})


def hooks(count):
    return settings({"hooks": {"Stop": [{"hooks": [{"command": f"echo {at}"} for at in range(count)]}]}})


SETTINGS = "Configuration: A settings"
RULES = "Configuration: Rules or"
trial("settings file", SETTINGS, 0, "None of it holds", lambda n: settings("{}", n), times=10**4)
trial("settings with comments", SETTINGS, 1, "None of it holds", lambda n: settings("// A.\n{}", n), times=4)
costly("settings broken", SETTINGS, 0, lambda n: settings(filled(n, '\\"', '{"deny": ["')))
costly("settings nested", SETTINGS, 0, lambda n: settings(filled(n, "[")))
costly("settings comments and values", SETTINGS, 1, lambda n: settings(filled(n, "1,", "{a:[", "]}")))
costly(
    "settings repeated keys",
    SETTINGS,
    0,
    lambda n: settings("{" + ",".join(f'"a":{{"{at}":1}}' for at in range(n // 17)) + "}"),
)
costly("settings long variable", SETTINGS, 0, lambda n: settings(filled(n, ":", '{"env": {"A": "://', '"}}')))
trial(
    "settings long rule",
    RULES,
    1,
    "it has more than",
    lambda n: rules(1, filled(n - 2, " ", "Bash(a") + "b)"),
    times=25,
)
costly(
    "settings long hook",
    SETTINGS,
    0,
    lambda n: settings({"hooks": {"Stop": [{"hooks": [{"command": "a " * (n // 2 - 40)}]}]}}),
)
trial("settings commands", RULES, 0, "Only the first", lambda n: rules(n, "Bash(a{}:*)"), times=10)
trial("settings reads", RULES, 0, "Only the first", lambda n: rules(n, "Read(a{}/**)"), times=10)
costly("settings edits", RULES, 0, lambda n: rules(n, "Edit(a{}/**)"))
trial("hooks count", "Hooks: Hooks in", 0, "of its hooks are run", hooks)


def claudes_own_file(size):
    from tierline.config.folder import ProjectFolder
    from tierline.config.unused_files import find_unused_personal_files

    write(Path.home() / ".claude.json", '{"mcpServers": {"stockroom": {}}}', size)
    return cut(str(find_unused_personal_files(ProjectFolder(Path.cwd()))).count("stockroom"), 1)


trial("settings of Claude Code itself", "Configuration: `~/.claude", 0, CUT, claudes_own_file, times=1000)
