"""A lenient parser for Markdown with YAML front matter. It reports what it had to guess.

Every scalar stays text, so `name: no` and `version: 1.10` mean what they say. An alias shares its value and is never
expanded, so many aliases cost no more than their text.
"""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tierline.foundation.files.user_files import FileProblem, UnusableFileError, read_text

MAX_HEADER = 65_536  # Characters.
MAX_NESTING = 20

_OPENING_FENCE = re.compile(r"\s*---[ \t]*\n")
_CLOSING_FENCE = re.compile(r"^(?:---+|\.\.\.)[ \t]*$", re.MULTILINE)
# Descriptions often hold a sample dialogue that is not indented. Its speakers are not keys.
_SPEAKER = r"(?:user|assistant|context|examples?|https?):"
_KEY = re.compile(rf"""(?!{_SPEAKER})["']?([\w<][\w< -]{{0,63}}?)["']?[ \t]*:""", re.IGNORECASE)


@dataclass(frozen=True)
class FrontMatterField:
    key: str  # As it was written.
    value: Any
    line: int
    repeated: bool = False


@dataclass
class FrontMatterDocument:
    path: Path
    header: str
    start: int  # The header's first line.
    body: str
    fields: dict[str, FrontMatterField] = field(default_factory=dict)  # By `normalize_key`.
    problems: list[FileProblem] = field(default_factory=list)
    is_invalid_yaml: bool = False  # Whether the header is not valid YAML.

    def text(self, key: str) -> str:
        """A field as one line of text, which is empty if the field is missing or is not text."""
        value = self.fields[key].value if key in self.fields else None
        return " ".join(value.split()) if isinstance(value, str) else ""

    def line(self, key: str) -> int:
        return self.fields[key].line if key in self.fields else 1

    def add_problem(self, key: str, message: str, *, minor: bool = True) -> None:
        self.problems.append(FileProblem(self.path, self.line(key), message, minor))

    def add(self, key: str, value: Any, line: int) -> None:
        normalized = normalize_key(key)
        repeated = normalized in self.fields
        self.fields[normalized] = FrontMatterField(key, value, line, repeated)
        if repeated:
            self.add_problem(normalized, f"{key:.64} is set twice. Keep one.")


def normalize_key(key: str) -> str:
    """One spelling for maxTurns, max-turns and max_turns."""
    return re.sub(r"[-_\s]", "", key).lower()


def read_front_matter(path: Path) -> FrontMatterDocument:
    text = read_text(path)
    if not (opening := _OPENING_FENCE.match(text)):
        message = "It has no front matter. Begin it with ---, name:, description: and --- lines."
        raise UnusableFileError(path, 1, message)
    first = opening[0].count("\n") + 1
    if not (closing := _CLOSING_FENCE.search(text, opening.end())):
        raise UnusableFileError(path, first - 1, "Its front matter never ends. Add a line of --- after the last field.")
    if len(header := text[opening.end() : closing.start()]) > MAX_HEADER:
        raise UnusableFileError(path, first, f"Its front matter has more than {MAX_HEADER:,} characters. Shorten it.")
    if control := re.search(r"[\x01-\x08\x0b-\x1f\x7f]", header):  # One could hide the field that it stands before.
        line = first + header.count("\n", 0, control.start())
        raise UnusableFileError(path, line, f"It has the control character {control[0]!r}. Remove it.")
    document = FrontMatterDocument(path, header, first, text[closing.end() :].strip())
    if (entries := _parse_yaml_mapping(header)) is None:
        _parse_fields_separately(document)
    for key, value, offset in entries or ():
        document.add(key, value, first + offset)
    return document


def _parse_yaml_mapping(source: str) -> list[tuple[str, Any, int]] | None:
    """The keys, values and lines of a YAML mapping, or None if that is not what `source` is."""
    import yaml

    loader_class = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0
        for event in yaml.parse(source, loader_class):  # The C loader would overflow its stack.
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_NESTING:
                return None
        loader = loader_class(source)
        if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
            return None
        entries = []
        for key, node in root.value:
            if not isinstance(key, yaml.ScalarNode):
                return None
            value = loader.construct_object(node, deep=True)
            if normalize_key(key.value) in ("name", "description") and getattr(node, "flow_style", False):
                value = source[node.start_mark.index : node.end_mark.index]  # As in `description: [Beta]`.
            entries.append((key.value, value, key.start_mark.line))
    except (yaml.YAMLError, ValueError, RecursionError):
        return None
    return entries


def _parse_fields_separately(document: FrontMatterDocument) -> None:
    """Read each field by itself, and take one that is not YAML for plain text."""
    document.is_invalid_yaml = True
    blocks: list[tuple[re.Match[str], int, list[str]]] = []
    for number, line in enumerate(textwrap.dedent(document.header).split("\n"), document.start):
        if key := _KEY.match(line):
            blocks.append((key, number, [line[key.end() :]]))
        elif blocks and not line.startswith("#"):
            blocks[-1][2].append(re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), line))
        elif line.strip() and not line.lstrip().startswith("#"):
            document.problems.append(FileProblem(document.path, number, "This is no field. Write key: value.", True))
    for key, number, lines in blocks:
        text = "\n".join(lines)
        entries = _parse_yaml_mapping(f"{key[1]}: {text}")
        if entries and len(entries) == 1:
            document.add(key[1], entries[0][1], number)
            continue
        text = text.strip()
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        document.add(key[1], text[1:-1] if quoted else text, number)
        message = f"{key[1]} is not valid YAML, so it was read as plain text. Put it in quotes."
        document.add_problem(normalize_key(key[1]), message)
