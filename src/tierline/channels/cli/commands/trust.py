"""`tierline trust`: grants or revokes trust in a folder, without starting or importing anything of it."""

from pathlib import Path

import click

from tierline.channels.common.screen import ConsoleScreen
from tierline.config import trust as folder_trust
from tierline.config.folder import ProjectFolder, read_folder
from tierline.config.tierline_toml import CONFIG_FILE_NAME, ProjectConfig, read_config


@click.command()
@click.option("--revoke", is_flag=True, help="Stop trusting it.")
def trust(revoke: bool) -> None:
    """Let this folder run its code and servers, use its skills and agents, and loosen policy."""
    screen = ConsoleScreen()
    root = Path.cwd()
    if revoke:
        folder_trust.revoke(ProjectFolder(root))
        screen.line(f"{root} is not trusted.")
        return
    file = root / CONFIG_FILE_NAME if (root / CONFIG_FILE_NAME).exists() else None
    folder = read_folder(root, file, read_config(file) if file else ProjectConfig())
    folder_trust.grant(folder, "trusted")
    settings = folder_trust.settings_needing_trust(folder)
    screen.line(f"Trusted {root}", ", which sets:" if settings else ".")
    for setting in settings:
        screen.line(f"    {setting}")
