"""The user's own slash commands: command files, Codex's prompts, and skills.

A command is only text. Nothing runs when one is expanded, and nothing in its front matter grants a tool.
"""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from tierline.capabilities.skills.placeholders import fill_placeholders
from tierline.config.folder import ProjectFolder
from tierline.config.markdown_files import find_markdown_files, read_markdown
from tierline.foundation.files.front_matter import FrontMatterDocument
from tierline.foundation.files.user_files import FileProblem, UnusableFileError
from tierline.foundation.system.dirs import codex_config_dir

MAX_COMMANDS = 500
MAX_SUMMARY = 200  # Characters of a description or a hint.
MAX_SPLIT_CHARS = 20_000  # Of the arguments, that are split into words. That takes quadratic time in a word's length.

_UNUSED_FIELDS = {
    "allowedtools": "Its tools are asked about as usual. To allow them, use [policy] in tierline.toml.",
    "disallowedtools": "To deny tools, use [policy] in tierline.toml.",
    "model": "The command runs on the session's model.",
    "effort": "The command runs with the session's effort.",
    "context": "The command runs in the conversation itself.",
    "agent": "The command runs in the conversation itself.",
    "hooks": "Put them in .claude/settings.json.",
}


@dataclass(frozen=True)
class CustomCommand:
    name: str  # Without the slash.
    description: str
    argument_hint: str
    file: Path
    template: str = field(default="", repr=False)
    argument_names: tuple[str, ...] = ()
    is_codex_prompt: bool = False

    def expand(self, arguments: str) -> str:
        """The message for the model. What the user typed is inserted once, and never searched for placeholders."""
        arguments = arguments.strip()
        values = self._placeholder_values(arguments)
        used = set()

        def substitute(found: re.Match[str]) -> str:
            if found["name"] not in values:
                return found[0].removeprefix("\\") if re.match(r"\d|ARGUMENTS", found["name"] or "") else found[0]
            if found["escape"]:
                return found[0][1:]
            used.add(found["name"])
            return values[found["name"]]

        names = "".join(f"|{re.escape(name)}\\b" for name in sorted(values, key=len, reverse=True))
        dollars = r"\$\$|" if self.is_codex_prompt else ""
        placeholder = rf"{dollars}(?P<escape>(?<!\\)\\)?\$(?P<name>ARGUMENTS\[\d+\]|\d+\b{names})"
        text = re.sub(placeholder, substitute, self.template)
        is_taken = "ARGUMENTS" in used or (used and len(arguments) <= MAX_SPLIT_CHARS)
        return f"{text}\n\nARGUMENTS: {arguments}" if arguments and not is_taken else text

    def _placeholder_values(self, arguments: str) -> dict[str, str]:
        words = _split_arguments(arguments[:MAX_SPLIT_CHARS])
        values = {"ARGUMENTS": arguments}
        # Claude Code counts from 0, but it once counted from 1, and many files still do.
        counts_from_zero = not self.is_codex_prompt and re.search(r"(?<!\\)\$(0\b|ARGUMENTS\[)", self.template)
        values |= {str(number): word for number, word in enumerate(words, 0 if counts_from_zero else 1)}
        if self.is_codex_prompt:
            pairs = (re.fullmatch(r"([A-Z][A-Z0-9_]*)=(.*)", word, re.DOTALL) for word in words)
            return {pair[1]: pair[2] for pair in pairs if pair} | values
        values |= {f"ARGUMENTS[{index}]": word for index, word in enumerate(words)}
        return dict.fromkeys(self.argument_names, "") | dict(zip(self.argument_names, words, strict=False)) | values


def find_custom_commands(folder: ProjectFolder, problems: list[FileProblem]) -> list[CustomCommand]:
    """Of two with one name, a skill wins, and then the one in the earlier folder."""
    sources = [(skill.file.parent.name, skill.file) for skill in folder.skills]
    for directory in folder.command_folders:
        files = (file for file in find_markdown_files(directory, problems) if file.name.lower() != "readme.md")
        sources += [(":".join(file.relative_to(directory).with_suffix("").parts), file) for file in files]
    commands: dict[str, CustomCommand] = {}
    for name, file in sources:
        if len(commands) == MAX_COMMANDS:
            message = f"Only {MAX_COMMANDS} commands are read, and not this one. Remove some."
            problems.append(FileProblem(file, None, message))
            break
        try:
            document = read_markdown(file)
            if document.text("userinvocable").lower() in ("false", "no", "off", "0"):
                continue
            command = _parse_command("-".join(name.split()), document, folder.root)
        except UnusableFileError as error:
            problems.append(error.problem)
            continue
        first = commands.setdefault(command.name.casefold(), command)
        if first is command:
            problems += _unused_fields(document)
        elif os.path.realpath(first.file) != os.path.realpath(file):
            message = f"/{command.name} is taken from {first.file}. To use both, rename one."
            problems.append(FileProblem(file, None, message, minor=True))
    return list(commands.values())


def _parse_command(name: str, document: FrontMatterDocument, root: Path) -> CustomCommand:
    file = document.path
    template = document.body or document.text("description")
    if not template:
        raise UnusableFileError(file, None, "It is empty. Write the command's prompt in it.")
    if not name.isprintable():
        raise UnusableFileError(file, None, "Its name has a character that cannot be typed. Rename it.")
    description = document.text("description") or template.partition("\n")[0].lstrip("# ")
    template = fill_placeholders(template, file).replace("${CLAUDE_PROJECT_DIR}", str(root))
    # A hint such as `[file] [format]` is meant as text, whatever YAML makes of it.
    written = re.search(r"(?im)^argument[-_]?hint[ \t]*:(.*)", document.header)
    hint = document.text("argumenthint") or (written[1].strip() if written else "")
    names = document.fields["arguments"].value if "arguments" in document.fields else []
    names = names if isinstance(names, list) else document.text("arguments").split()
    return CustomCommand(
        name,
        description[:MAX_SUMMARY],
        hint[:MAX_SUMMARY],
        file,
        template,
        tuple(name for name in names if isinstance(name, str) and name),
        file.is_relative_to(codex_config_dir() / "prompts"),
    )


def _unused_fields(document: FrontMatterDocument) -> list[FileProblem]:
    found = [(document.fields[key], advice) for key, advice in _UNUSED_FIELDS.items() if key in document.fields]
    return [FileProblem(document.path, one.line, f"{one.key} is not used. {advice}", True) for one, advice in found]


def _split_arguments(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments)
    except ValueError:  # An apostrophe in a sentence.
        return arguments.split()
