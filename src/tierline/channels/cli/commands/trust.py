"""`tierline trust`: grants or revokes trust in a folder, without starting or importing anything of it."""

from pathlib import Path

import click

from tierline.channels.common.screen import ConsoleScreen
from tierline.config import trust as folder_trust
from tierline.config.folder import ProjectFolder
from tierline.config.loader import ConfigLoader
from tierline.config.repository import folders_down_to, in_main_checkout
from tierline.config.tierline_toml import CONFIG_FILE_NAME


@click.command()
@click.option("--revoke", is_flag=True, help="Stop trusting it.")
def trust(revoke: bool) -> None:
    """Let this folder run its code, servers and hooks, use its skills and agents, and loosen policy."""
    screen = ConsoleScreen()
    root = Path.cwd()
    if revoke:
        _revoke(screen, root)
        return
    file = root / CONFIG_FILE_NAME if (root / CONFIG_FILE_NAME).exists() else None
    loader = ConfigLoader(root, file)
    *above, own = loader.project_folders
    # With nothing here to trust, the user can only mean the repository.
    means_repository = not (file or _settings(own))
    _grant(screen, own)
    for folder in above:
        if not _settings(loader.usable_part(folder)) or folder_trust.is_completely_trusted(folder):
            continue
        if means_repository:
            _grant(screen, folder)
        else:
            screen.line(f"{folder.root} has settings that hold here too. To trust those, run `tierline trust` there.")


def _grant(screen: ConsoleScreen, folder: ProjectFolder) -> None:
    folder_trust.grant(folder, "trusted")
    settings = _settings(folder)
    screen.line(f"Trusted {folder.root}", ", which sets:" if settings else ".")
    for setting in settings:
        screen.line(f"    {setting}")


def _revoke(screen: ConsoleScreen, root: Path) -> None:
    folder_trust.revoke(ProjectFolder(root))
    covering = [each for each in folders_down_to(root) if folder_trust.is_completely_trusted(ProjectFolder(each))]
    if root not in covering:
        screen.line(f"{root} is not trusted.")
    for each in covering:
        granted = each if folder_trust.is_granted(ProjectFolder(each), "trusted") else in_main_checkout(each)
        screen.line(f"The trust in {granted} still holds here. To end it, run `tierline trust --revoke` there.")


def _settings(folder: ProjectFolder) -> list[str]:
    return folder_trust.settings_awaiting_trust(folder, has_trust=False)
