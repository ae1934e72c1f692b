"""The user's and the project's own instructions, as the coding agent is given them."""

from pathlib import Path

from tierline.capabilities.workspace import Workspace
from tierline.config.folder import ProjectFolder, read_agents_md
from tierline.core.plugin import Plugin
from tierline.foundation.files.user_files import FileProblem


class ProjectInstructions:
    def __init__(self, folder: ProjectFolder, root: Path, problems: list[FileProblem]) -> None:
        texts = read_agents_md(root, problems).values()
        self.text = "\n\n".join(f"From the project's AGENTS.md:\n{text}" for text in texts)

    def plugins(self, workspace: Workspace) -> list[Plugin]:
        return []
