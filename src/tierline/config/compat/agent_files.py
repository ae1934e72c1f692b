"""Reads subagent definitions from agents/*.md. Whatever is not understood in one results in fewer tools."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tierline.config.compat.tool_names import parse_name_list, translate_command_limit, translate_tool_name
from tierline.core.policy import Verdict
from tierline.foundation.files.front_matter import FrontMatterDocument, normalize_key, read_front_matter
from tierline.foundation.files.user_files import FileProblem, UnusableFileError

MAX_AGENTS = 200
MAX_NAME = 64

_ALLOW_KEYS = ("tools", "allowedtools")
_DENY_KEYS = ("disallowedtools", "deniedtools", "excludetools")
_SUPPORTED_KEYS = (
    "name",
    "description",
    "model",
    "maxturns",
    "skills",
    "permissionmode",
    "readonly",
    *_ALLOW_KEYS,
    *_DENY_KEYS,
)
_IGNORED_KEYS = (
    "color",
    "icon",
    "emoji",
    "version",
    "author",
    "license",
    "category",
    "tags",
    "metadata",
    "argumenthint",
)
_GUARD_KEYS = ("hooks", "isolation")  # They may be what makes the agent's writes safe.
_RESTRICTION_KEY = re.compile("tool|permission|allow|deny|denied|restrict|sandbox|<<")
_FIELD_LIKE = re.compile(
    r"(?m)^(?:[ \t-]*(?=\S{1,20}[ \t]*[:=])|(?=[a-z]))"
    r"(?P<key>(?i:(?:(?:dis)?allowed[-_]?)?tools|permissionMode|readonly))\b(?P<proper>[ \t]*:\s)?"
)
_FALSE_VALUES = ("", "false", "no", "off")


@dataclass(frozen=True)
class AgentFile:
    name: str
    description: str
    instructions: str
    file: Path
    tools: tuple[str, ...] | None = None  # Patterns of our names. None is all that the main agent has.
    denied: tuple[str, ...] = ()
    writes: Verdict | None = None
    model: str = ""
    max_turns: int | None = None
    skills: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()  # Shell rules. Where `tools` has no shell, it gets one that runs only these.
    has_read_only_shell: bool = False  # Likewise, for the commands that only look.


def read_agents(files: Iterable[Path], problems: list[FileProblem]) -> list[AgentFile]:
    """Of two with one name, the first wins."""
    agents: dict[str, AgentFile] = {}
    for count, file in enumerate(files):
        if count == MAX_AGENTS:
            message = f"Only {MAX_AGENTS} agents are read, and not this one. Remove some."
            problems.append(FileProblem(file, None, message))
            break
        try:
            document = read_front_matter(file)
            agent = _parse_agent(document)
        except UnusableFileError as error:
            problems.append(error.problem)
            continue
        if (first := agents.setdefault(agent.name.casefold(), agent)) is not agent:
            document.add_problem(
                "name", f"It is left out, since {first.file} has the same name. Rename one.", minor=False
            )
        problems += document.problems
    return list(agents.values())


def _parse_agent(document: FrontMatterDocument) -> AgentFile:
    path = document.path
    description = document.text("description")
    name = document.text("name") or path.stem.removesuffix(".agent")
    if not description:
        message = "It has no description. Add a line `description: ...` that says when to use the agent."
        raise UnusableFileError(path, document.line("description"), message)
    if not 0 < len(name) <= MAX_NAME or not name.isprintable():
        message = f"Its name must be at most {MAX_NAME} printable characters. Change it."
        raise UnusableFileError(path, document.line("name"), message)
    commands: list[str] = []
    tools = _allowed_tools(document, commands)
    denied = _denied_tools(document)
    if not _check_all_fields(document) or denied is None:
        tools = []
        commands = []
    if tools and denied:
        tools = [pattern for pattern in tools if pattern not in denied]
    return AgentFile(
        name,
        description,
        document.body or description,
        path,
        None if tools is None else tuple(dict.fromkeys(tools)),
        tuple(denied or ()),
        _write_verdict(document),
        _parse_model(document),
        _parse_max_turns(document),
        tuple(parse_name_list(document.fields["skills"].value) or ()) if "skills" in document.fields else (),
        tuple(dict.fromkeys(commands)),
    )


def _allowed_tools(document: FrontMatterDocument, commands: list[str]) -> list[str] | None:
    """Adds to `commands` those that a shell is limited to."""
    keys = [key for key in _ALLOW_KEYS if key in document.fields]
    if not keys:
        return None
    key = keys[-1]
    field = document.fields[key]
    once = len(keys) == 1 and not field.repeated
    if once and (field.value == ["*"] or document.text(key).lower() in ("*", "all", "all tools", "inherit")):
        return None
    if document.text(key).lower() == "none":
        return []
    if (names := parse_name_list(field.value)) is None or not once:
        fix = f"{field.key} is not one list of names. Write it once, as in `tools: Read, Grep`."
        _report_no_tools(document, key, fix)
        return []
    patterns: list[str] = []
    for name in names:
        if rules := translate_command_limit(name):
            commands += rules
        elif "(" in name and translate_tool_name(name.partition("(")[0]) != []:
            fix = f"The limit in {name:.80} cannot be enforced, so that tool is left out. Name it with no limit."
            document.add_problem(key, fix, minor=False)
        elif (mapped := translate_tool_name(name.partition("(")[0])) is None:
            document.add_problem(key, f"There is no tool like {name:.80}, so it is left out. Check its spelling.")
        else:
            patterns += mapped
    return patterns


def _denied_tools(document: FrontMatterDocument) -> list[str] | None:
    """None if what is denied cannot be told."""
    patterns: list[str] = []
    for key in (key for key in _DENY_KEYS if key in document.fields):
        field = document.fields[key]
        names = None if field.repeated or isinstance(field.value, dict) else parse_name_list(field.value or [])
        mapped = [translate_tool_name(name.partition("(")[0]) for name in names or ()]
        if names is None or None in mapped:
            fix = f"{field.key} is not one list of known tools. Write it as in `Write, Edit`."
            _report_no_tools(document, key, fix)
            return None
        patterns += [pattern for some in mapped for pattern in some or ()]
    return patterns


def _check_all_fields(document: FrontMatterDocument) -> bool:
    understood = True
    for key, field in document.fields.items():
        if key in _SUPPORTED_KEYS or key in _IGNORED_KEYS or key in _GUARD_KEYS:
            continue
        if _RESTRICTION_KEY.search(key) or difflib.get_close_matches(key, ["tools", "readonly"], cutoff=0.75):
            understood = False
            fix = f"{field.key:.64} may be a restriction. Use tools or disallowedTools in its place."
            _report_no_tools(document, key, fix)
        elif key == "mcpservers":
            document.add_problem(key, "An agent's own servers are not started. Declare them in tierline.toml.")
        else:
            document.add_problem(key, f"{field.key:.64} is not used. It can be removed.")
    # With a slip in its indent or its colon, a field becomes part of the one above it.
    for found in _FIELD_LIKE.finditer(document.header):
        if normalize_key(found["key"]) not in document.fields and (document.is_invalid_yaml or not found["proper"]):
            line = document.start + document.header.count("\n", 0, found.start())
            fix = f"The agent gets no tools, because {found['key']} is not a field. Begin the line `{found['key']}: `."
            document.problems.append(FileProblem(document.path, line, fix))
            return False
    return understood


def _write_verdict(document: FrontMatterDocument) -> Verdict | None:
    if any(key in document.fields and _means_read_only(document, key) for key in ("permissionmode", "readonly")):
        return "deny"
    guards = [key for key in _GUARD_KEYS if key in document.fields]
    for key in guards:
        document.add_problem(key, f"{key} is not supported, so each write by this agent asks. Remove it to end that.")
    return "ask" if guards else None


def _means_read_only(document: FrontMatterDocument, key: str) -> bool:
    field = document.fields[key]
    value = document.text(key).lower()
    if field.repeated or not isinstance(field.value, str):
        return True
    if key == "readonly":
        return value not in _FALSE_VALUES
    if value in ("acceptedits", "bypasspermissions", "dontask", "auto"):
        document.add_problem(key, f"{field.key} approves nothing here. Use [policy] in tierline.toml.")
    elif value not in ("", "default", "plan"):
        document.add_problem(
            key, f"{field.key} is not known, so the agent only reads. Use default or plan.", minor=False
        )
        return True
    return value == "plan"


def _parse_model(document: FrontMatterDocument) -> str:
    model = document.text("model")
    model = model if ":" in model else model.lower()
    if "model" in document.fields and not re.fullmatch(r"inherit|haiku|sonnet|opus|fable|claude-\S+|\S+:\S+|", model):
        document.add_problem(
            "model", "This model is not known, so the main agent's is used. Name it as provider:model."
        )
        return ""
    return "" if model == "inherit" else model


def _parse_max_turns(document: FrontMatterDocument) -> int | None:
    if "maxturns" not in document.fields:
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,8}", turns := document.text("maxturns")):
        raise UnusableFileError(document.path, document.line("maxturns"), "Make maxTurns a whole number above 0.")
    return int(turns)


def _report_no_tools(document: FrontMatterDocument, key: str, fix: str) -> None:
    document.add_problem(key, f"The agent gets no tools, because {fix}", minor=False)
