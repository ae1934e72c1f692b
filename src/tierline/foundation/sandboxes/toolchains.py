"""The toolchain folders in a hidden home that a project needs in order to build.

A link in the workspace cannot add a secret to them.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tierline.foundation.files.user_files import is_folder
from tierline.foundation.system.paths import real_path

# Programs and packages only. Their neighbours, such as .cargo/credentials.toml and .m2/settings.xml, hold keys.
HOME_TOOLCHAIN_PATHS = (
    *(".pyenv", ".rbenv", ".rustup", ".nvm", ".volta", ".asdf", ".tool-versions", ".sdkman/candidates", ".nix-profile"),
    *(".cargo/bin", ".cargo/registry", ".cargo/git", ".bun/bin", ".deno/bin", "go/bin", "go/pkg", ".m2/repository"),
    *(".local/bin", ".local/lib", ".local/pipx", ".virtualenvs", ".cache/pypoetry/virtualenvs", ".config/git/ignore"),
    *(f".local/share/{name}" for name in ("uv/python", "uv/tools", "pipx", "mise", "fnm", "pnpm", "virtualenvs")),
)


def toolchain_paths(root: Path, homes: tuple[Path, ...]) -> Iterator[Path]:
    yield from (home / name for home in homes for name in HOME_TOOLCHAIN_PATHS)
    on_path = [real_path(entry) for entry in os.get_exec_path() if Path(entry).is_absolute()]
    for folder in on_path:
        if not folder.is_relative_to(root):
            yield folder
            if folder.name == "bin" and folder.parent.name != ".local" and is_folder(folder.parent / "lib"):
                yield folder.parent
    venvs = [root / ".venv", root / "venv", Path(os.environ.get("VIRTUAL_ENV") or root / "env")]
    venvs += [folder.parent for folder in on_path if os.path.lexists(folder.parent / "pyvenv.cfg")]
    for environment in venvs:
        prefix = real_path(environment / "bin/python").parent.parent
        with suppress(OSError):
            if any(prefix.glob("lib/python3*/os.py")):
                yield prefix
