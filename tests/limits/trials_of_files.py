"""Trials of the limits of the workspace, the shell, skills, configuration and evals."""

import json
from pathlib import Path

from tests.limits.trial import CUT, costly, cut, filled, finished_calls, many_files, told, trial, use, write
from tierline.testing import call


def workspace(name, sandbox="off", **arguments):
    from tierline import Workspace

    return use(Workspace(".", sandbox=sandbox), name, **arguments)


def on_file(text, name, size=0, **arguments):
    write("a.txt", text, size)
    return workspace(name, **arguments)


def image(size):
    from PIL import Image

    Image.new("RGB", (9, 9)).save("a.png")
    write("a.png", Path("a.png").read_bytes(), size)
    return workspace("read_file", path="a.png")


def patch(*sections):
    return "\n".join(["*** Begin Patch", *sections, "*** End Patch"])


def patch_files(count):
    return workspace("apply_patch", patch=patch(*(f"*** Add File: {at}.txt\n+a" for at in range(count))))


def patch_hunks(count):
    hunks = patch("*** Update File: a.txt", *(f"@@\n-old {at}.\n+new {at}." for at in range(count)))
    return on_file("".join(f"old {at}.\n" for at in range(count)), "apply_patch", patch=hunks)


async def listed(count, name, **arguments):
    many_files(count, content="match")
    return cut((await workspace(name, **arguments)).count(".txt"), count)


def edit(text, **arguments):
    return on_file(text, "edit_file", path="a.txt", new="y", **arguments)


FILE = "Files: A file that"
trial("files read", FILE, 0, "larger than", lambda n: on_file("a", "read_file", n, path="a.txt"), times=1000)
trial("files search", FILE, 0, "Not searched", lambda n: on_file("a", "grep", n, pattern="a"), times=20)
trial(
    "files write",
    FILE,
    0,
    "larger than",
    lambda n: on_file("a", "edit_file", 10**7, path="a.txt", old="a", new="b" * (n - 10**7 + 1)),
    times=1,
)
trial("files image", FILE, 1, "an image may have|larger than", image, times=1000)
costly("files read short lines", FILE, 0, lambda n: on_file("\n" * n, "read_file", path="a.txt"))
costly("files search short lines", FILE, 0, lambda n: on_file(filled(n, "a\n"), "grep", pattern="a", context=10**9))
costly("files edit that misses", FILE, 0, lambda n: edit(filled(n, "a\n"), old="a\n" * 150 + "b"))
costly("files edit that is unclear", FILE, 0, lambda n: edit(filled(n, "a\n"), old="a"))
costly(
    "files patch short lines",
    FILE,
    0,
    lambda n: on_file(filled(n - 9, "a\n"), "apply_patch", patch=patch("*** Update File: a.txt\n@@\n a\n a\n-b\n+c")),
)
costly(
    "files patch of short lines",
    FILE,
    0,
    lambda n: workspace("apply_patch", patch=patch("*** Add File: a.txt" + "\n+" * (n // 3 - 99))),
)
trial(
    "files path",
    "Files: A path",
    0,
    "is not a path",
    lambda n: on_file("a", "read_file", path="./" * ((n - 5) // 2) + "/" * ((n - 5) % 2) + "a.txt"),
)
trial("files glob", "Files: A path", 1, "A glob may have", lambda n: on_file("a", "glob", pattern=("*a" * n)[:n]))
trial(
    "files glob braces",
    "Files: A path",
    2,
    "A glob may have",
    lambda n: on_file("a", "glob", pattern="{" + ",".join("a" * n) + "}"),
)
trial("files pattern", "Files: A path", 3, "must be one line", lambda n: on_file("a", "grep", pattern="a" * n))
costly(
    "files glob nested", "Files: A path", 1, lambda n: on_file("a", "glob", pattern="{a," * (n // 4) + "}" * (n // 4))
)
costly(
    "files pattern nested", "Files: A path", 3, lambda n: on_file("a", "grep", pattern="(" * (n // 2) + ")" * (n // 2))
)
trial("files replacements", "Files: Matches", 0, "may replace", lambda n: edit("x" * n, old="x", replace_all=True))
trial("files patch files", "Files: A patch", 0, "A patch may have", patch_files)
trial("files patch hunks", "Files: A patch", 1, "A patch may have", patch_hunks)
trial("files listing", "Files: A listing", 0, CUT, lambda n: listed(n, "read_file", path="."))
trial("files glob results", "Files: A listing", 0, CUT, lambda n: listed(n, "glob", pattern="*"))
trial("files search results", "Files: A listing", 0, CUT, lambda n: listed(n, "grep", pattern="match"))


async def shell_output(size):
    size += 20_000  # The tail, which is kept too.
    return cut((await workspace("shell", command=f"head -c {size} /dev/zero | tr '\\0' Z")).count("Z"), size)


async def background(count):
    from tierline import Workspace

    calls = [call("shell", command=f"sleep 60.{at}", background=True) for at in range(count)]
    return told((await finished_calls([Workspace(".", sandbox="off")], calls))[-1])


def guarded(count):
    many_files(count, "{}/.env")
    return workspace("shell", sandbox="workspace-write", command="true")


trial("shell command", "Shell: A command, or", 0, "more than", lambda n: workspace("shell", command="#" * n), times=90)
trial("shell timeout", "Shell: A command's time", 1, "up to", lambda n: workspace("shell", command=":", timeout=n))
trial("shell output", "Shell: Output", 0, CUT, shell_output, times=250_000)
trial("shell background", "Shell: Background", 0, "is the limit", background, times=3)
trial("shell guarded", "Shell: Guarded", 0, "secret or protected", guarded, times=10, slack=10)
costly(
    "shell rules on pipes",
    "Shell: A command, as",
    0,
    lambda n: workspace("shell", command=filled(n, "a|", "exit\n", "a")),
)
costly(
    "shell rules on nesting", "Shell: A command, as", 0, lambda n: workspace("shell", command=filled(n, "$(", "exit\n"))
)


def folder():
    """What Tierline makes of the files in the folder: its first problem, if it has any."""
    from tierline.config.folder import read_folder
    from tierline.config.tierline_toml import ProjectConfig

    found = read_folder(Path.cwd(), None, ProjectConfig())
    problems = sorted(found.problems, key=lambda problem: problem.minor)
    return f"{'note' if problems[0].minor else 'error'}: {problems[0].message}" if problems else "read"


def with_file(name, content, size=0):
    write(name, content, size)
    return folder()


def with_files(count, name, content):
    many_files(count, name, content)
    return folder()


def skill(header="", size=0, name="a"):
    return with_file("skills/a/SKILL.md", f"---\nname: {name}\ndescription: A.\n{header}\n---\n", size)


def skill_depth(levels):
    from tierline import Skills

    write("d/" * min(levels, 500) + "SKILL.md", "---\ndescription: A.\n---\n")
    return cut(len(Skills(".").skills), 1)


def skill_file(size):
    from tierline import Skills

    skill()
    write("skills/a/a.txt", "a", size)
    return use(Skills("skills"), "read_skill_file", name="a", path="a.txt")


def agent_tools(count):
    from tierline.config.compat.agent_files import read_agents

    header = f"---\nname: a\ndescription: A.\ntools: {' '.join(f't{at}' for at in range(count))}\n---\nWork."
    return cut(len(read_agents([write("a.md", header)], [])[0].tools), count)


SKILL = "Skills: A skill's or"
HEADER = "---\nname: a{0}\ndescription: A.\n---\nWork."
trial("skills file", SKILL, 0, "larger than", lambda n: skill(size=n), times=10_000)
trial("skills header", SKILL, 1, "front matter has more", lambda n: skill("#" * (n - 25)), times=15)
trial("skills name", SKILL, 2, "name must be at most", lambda n: skill(name="a" * n))
costly("skills header of fields", SKILL, 1, lambda n: skill(filled(n - 25, "a: [\n")))
costly(
    "skills header of aliases",
    SKILL,
    1,
    lambda n: skill("a0: &a0 []\n" + "".join(f"a{at + 1}: &a{at + 1} [*a{at}, *a{at}]\n" for at in range(n // 35))),
)
trial(
    "skills header levels",
    "Skills: A header's",
    0,
    "plain text",
    lambda n: skill("a: " + "[" * (n - 1) + "]" * (n - 1)),
    times=1000,
)
trial(
    "skills count",
    "Skills: Skills;",
    0,
    "skills are read",
    lambda n: with_files(n, "skills/a{}/SKILL.md", HEADER),
    times=10,
)
trial(
    "skills agents", "Skills: Skills;", 1, "agents are read", lambda n: with_files(n, "agents/a{}.md", HEADER), times=10
)
trial("skills depth", "Skills: The search", 0, CUT, skill_depth)
trial("skills entries", "Skills: The search", 1, "were looked at", lambda n: with_files(n, "skills/{}", ""), times=3)
trial("skills tool names", "Skills: Names", 0, CUT, agent_tools, times=15)
trial("skills other file", "Skills: A skill's other", 1, "larger than", skill_file, times=1000)


def config(content, size=0):
    from tierline.config.tierline_toml import read_config

    return bool(read_config(write("tierline.toml", content, size)))


def toml(text):
    from tierline.config.toml_parser import parse_toml

    return parse_toml(text)


def servers(names, file=".mcp.json"):
    return with_file(file, json.dumps({"mcpServers": {name: {"command": "a"} for name in names}}))


def servers_in_all(count):
    servers(["other"], ".cursor/mcp.json")
    return servers(map(str, range(count - 1)))


TOML = "Configuration: `tierline"
MCP_FILE = "Configuration: An MCP"
trial("config file", TOML, 0, "larger than", lambda n: config("", n), times=10_000)
costly("config nested", TOML, 0, lambda n: config(filled(n, "[", "a = ")))
costly("config dotted key", TOML, 0, lambda n: config(filled(n, "a.", end="a = 1")))
costly("config dotted table", TOML, 0, lambda n: config(filled(n, "a.", "[", "a]")))
TABLES = "Configuration: Tables"
trial("config key parts", TABLES, 1, "a key has more", lambda n: len(toml("'a'." * (n - 1) + "a = 1")), times=2000)
trial(
    "config tables",
    TABLES,
    0,
    "tables and lists",
    lambda n: len(toml("".join(f"[{at}]\n" for at in range(n)))),
    times=2,
)
costly("config long key", TOML, 0, lambda n: config(filled(n, "a", end=" = 1")))
trial("config mcp file", MCP_FILE, 0, "larger than", lambda n: with_file(".mcp.json", "{}", n), times=10**5)
trial("config mcp servers", MCP_FILE, 1, "more than 100 servers", lambda n: servers(map(str, range(n))), times=20)
costly("config mcp nested", MCP_FILE, 0, lambda n: with_file(".mcp.json", filled(n, "[", "// a\n")))
costly("config mcp repeated keys", MCP_FILE, 0, lambda n: with_file(".mcp.json", filled(n, "a:1,", "{", "}")))
trial("config servers", "Configuration: Servers", 0, "Keep at most", servers_in_all, times=1)
trial("config server name", "Configuration: A server's", 0, "a name of at most", lambda n: servers(["a" * n]))


def cases(content, size=0):
    from tierline.testing.evals.cases import read_cases

    return len(read_cases(write("cases.toml", content, size)))


def results(content, size=0):
    from tierline.testing.evals.results import read_results

    return len(read_results(write("results.jsonl", content, size)))


def many_defaults(size):
    each = "".join(f'[[case]]\nname = "{at}"\n' for at in range(size // 60))
    return cases(f'[defaults]\ngoal = "{"x" * (size // 2)}"\n{each}')


CASE = '[[case]]\nname = "a"\ngoal = "Go."\n'
CASES = "Evals: A file of cases"
trial("evals cases", CASES, 0, "larger than", lambda n: cases(CASE, n), times=1000)
trial("evals calls", CASES, 1, "length <= 100", lambda n: cases(f"{CASE}calls = {['a'] * n}"))
costly("evals nested", CASES, 0, lambda n: cases(filled(n, "[", "a = ")))
costly("evals dotted key", CASES, 0, lambda n: cases(filled(n, "a.", end="a = 1")))
costly("evals defaults", "Evals: The `[defaults]`", 0, lambda _: many_defaults(8 << 20))
trial("evals results", "Evals: A file of results", 0, "at most 256", lambda n: results("", n))
