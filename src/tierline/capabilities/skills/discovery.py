"""Finds skills. A skill is only text: nothing in its front matter runs, and nothing there grants a tool."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tierline.foundation.files.front_matter import FrontMatterDocument, read_front_matter
from tierline.foundation.files.user_files import FileProblem, UnusableFileError, walk_files

SKILL_FILE = "SKILL.md"
MAX_SKILLS = 500
MAX_NAME = 64
MAX_DESCRIPTION = 1024


@dataclass(frozen=True)
class SkillDefinition:
    name: str
    description: str
    file: Path
    offered: bool = True  # False for one that only a person may invoke.


def find_skills(folders: Iterable[Path], problems: list[FileProblem]) -> list[SkillDefinition]:
    """The skills in these folders. Of two with one name, the first wins."""
    skills: dict[str, SkillDefinition] = {}
    seen = set()  # Installers link one skill into the folders of several programs.
    for file in (file for folder in folders for file in walk_files(folder, problems)):
        if file.name.lower() != SKILL_FILE.lower() or (real := os.path.realpath(file)) in seen:
            continue
        seen.add(real)
        if len(seen) > MAX_SKILLS:
            message = f"Only {MAX_SKILLS} skills are read, and not this one. Remove some."
            problems.append(FileProblem(file, None, message))
            break
        try:
            skill = _parse_skill(document := read_front_matter(file))
        except UnusableFileError as error:
            problems.append(error.problem)
            continue
        if (first := skills.setdefault(skill.name.casefold(), skill)) is not skill:
            document.add_problem("name", f"It is left out, since {first.file} has the same name. Rename or remove one.")
        problems += document.problems
    return list(skills.values())


def _parse_skill(document: FrontMatterDocument) -> SkillDefinition:
    path = document.path
    folder = document.path.parent.name
    name = document.text("name") or folder
    description = document.text("description")
    if not description:
        message = "It has no description. Add a line `description: ...` that says when to use the skill."
        raise UnusableFileError(path, document.line("description"), message)
    if len(name) > MAX_NAME or not name.isprintable():
        message = f"Its name must be at most {MAX_NAME} printable characters. Change it."
        raise UnusableFileError(path, document.line("name"), message)
    if not document.text("name"):
        document.add_problem("name", f"It has no name, so its folder's is used. Add `name: {folder}`.")
    elif name != folder or not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        document.add_problem(
            "name", "Other programs may refuse this name. Use the folder's, in lower case with hyphens."
        )
    if len(description) > MAX_DESCRIPTION:
        document.add_problem(
            "description", f"The model sees {MAX_DESCRIPTION:,} characters of the description. Shorten it."
        )
    if "hooks" in document.fields:
        document.add_problem("hooks", "Hooks are never run. Put what they do in the skill's text.")
    offered = document.text("disablemodelinvocation").lower() in ("", "false", "no", "off")
    if not offered:
        document.add_problem(
            "disablemodelinvocation", "The model is not offered this skill. Remove this line to offer it."
        )
    return SkillDefinition(name, description, path, offered)
