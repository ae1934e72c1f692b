"""`Skills`: the tools that load skills.

A skill costs tokens only as it is used: first one line, then its text, then each file that the model asks for.
"""

import difflib
import functools
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tierline.capabilities.function_tools import tool
from tierline.capabilities.skills.discovery import SkillDefinition, find_skills
from tierline.capabilities.skills.placeholders import fill_placeholders
from tierline.capabilities.workspace import disk, text_file
from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.capabilities.workspace.folder_listing import list_folder
from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.tools import Tool
from tierline.foundation.files.front_matter import read_front_matter
from tierline.foundation.files.user_files import FileProblem, UnusableFileError, is_folder, walk_files
from tierline.foundation.system.paths import PathName
from tierline.foundation.text.choice_list import format_choice_list

MAX_LISTED = 50  # Of a skill's other files.

log = logging.getLogger("tierline.warnings")


class Skills:
    """The tools `load_skill` and `read_skill_file`, over folders of SKILL.md files. With no skills there are no tools.

    The folders are searched once, here. A skill that cannot be used is logged, and listed in `problems`.

    Args:
        path: A folder of skills, or the folder of one.
        more: Further folders. Of two skills with one name, the first wins.

    Attributes:
        skills: The skills that were found, each with its `name` and `description`.

    Example:
        agent = Agent(model, tools=[Skills("skills")])
    """

    _is_for_coding = False  # Whether the model is told a skill's folder, so that it can run the scripts there.

    def __init__(self, path: PathName, *more: PathName) -> None:
        folders = [Path(os.path.expanduser(name)).absolute() for name in (path, *more)]
        for folder in folders:
            if not is_folder(folder):
                raise UsageError(f"{folder} is not a folder. Name the one that holds your skills, as NAME/SKILL.md.")
        self.problems: list[FileProblem] = []
        self.skills: list[SkillDefinition] = find_skills(folders, self.problems)
        for problem in self.problems:
            log.log(logging.INFO if problem.minor else logging.WARNING, "%s", problem)

    @classmethod
    def of(cls, skills: Iterable[SkillDefinition]) -> "Skills":
        """The toolset for skills that have been found already."""
        toolset = cls.__new__(cls)
        toolset.skills = list(skills)
        toolset.problems = []
        toolset._is_for_coding = True
        return toolset

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """The tool `load_skill` and, if a skill has other files, `read_skill_file`."""
        return self.offered

    @functools.cached_property
    def offered(self) -> tuple[Tool, ...]:
        if not (skills := [skill for skill in self.skills if skill.offered]):
            return ()
        lines = format_choice_list({skill.name: skill.description for skill in skills})
        description = f"Get a skill's instructions. Do so before a task that one of these fits:\n{lines}"
        loader = self._load_with_folder if self._is_for_coding else self.load
        load = tool(loader, name="load_skill", description=description, effect="read").as_tool()
        load = replace(load, pinned=True, lasting=True)
        if not any(map(_other_files, skills)):
            return (load,)
        return load, replace(tool(self._read, name="read_skill_file", effect="read").as_tool(), pinned=True)

    def load(self, name: str) -> str:
        """A skill's instructions, and the names of its other files."""
        skill = self._find(name)
        try:
            body = read_front_matter(skill.file).body or skill.description
        except UnusableFileError as error:
            raise ToolError(f"The skill {skill.name} cannot be loaded. {error.problem.message}") from None
        if not (files := _other_files(skill)):
            return body
        rest = ", and more" if len(files) > MAX_LISTED else ""
        return f"{body}\n\n[This skill's files, for read_skill_file: {', '.join(files[:MAX_LISTED])}{rest}]"

    def _load_with_folder(self, name: str) -> str:
        return fill_placeholders(self.load(name), self._find(name).file)

    def _read(self, name: str, path: str) -> str:
        """Read a file of a skill, by its path in the skill's folder."""
        skill = self._find(name)
        boundary = _skill_boundary(skill)
        try:
            real = boundary.resolve(path, "read")
        except ToolError:
            raise ToolError(
                f"Cannot read {path!r:.200}. Name a file that load_skill lists, by its path in the skill's folder."
            ) from None
        try:
            return list_folder(boundary, real) if real.is_dir() else text_file.text_for_model(disk.load(real))
        except ToolError as error:
            raise ToolError(f"Cannot read {path}: {error}") from None
        except OSError as error:
            files = ", ".join(_other_files(skill)[:MAX_LISTED]) or "none"
            raise ToolError(f"Cannot read {path}: {error.strerror}. The skill's files are: {files}.") from None

    def _find(self, name: str) -> SkillDefinition:
        skills = [skill for skill in self.skills if skill.offered]
        wanted = name.strip().casefold()
        found = [skill for skill in skills if skill.name.casefold() == wanted]
        if found := found or [skill for skill in skills if skill.file.parent.name.casefold() == wanted]:
            return found[0]
        near = difflib.get_close_matches(name[:200], [skill.name for skill in skills], n=20, cutoff=0)
        raise ToolError(f"There is no skill named {name!r:.200}. The skills include: {', '.join(near) or 'none'}.")


def _skill_boundary(skill: SkillDefinition) -> WorkspaceBoundary:
    return WorkspaceBoundary(skill.file.parent, read=None, write=(), protect=())


def _other_files(skill: SkillDefinition) -> list[str]:
    folder = skill.file.parent
    boundary = _skill_boundary(skill)
    names: list[str] = []
    for file in walk_files(folder, []):
        if file != skill.file and len(names) <= MAX_LISTED and boundary.is_visible(file):
            names.append(file.relative_to(folder).as_posix())
    return names
