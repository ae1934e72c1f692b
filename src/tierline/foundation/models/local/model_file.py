"""Resolves an embedded model's name to its GGUF file and its hub repository.

The name is checked at once and without the network, and it means the same model from any folder.
"""

import re
from pathlib import Path

from tierline.core.errors import UsageError
from tierline.foundation.system.dirs import user_cache_dir

DEFAULT_LOCAL_MODEL = "HuggingFaceTB/SmolLM3-3B"
_REPO_NAME = re.compile(r"(?!.*(--|\.\.))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)


def locate_model_file(name: str) -> tuple[Path, str | None]:
    """Return the model's GGUF file, and the hub repository that it is made from if it is not the user's own."""
    if not name.lower().endswith(".gguf") and _REPO_NAME.fullmatch(name):
        # The hub allows no double hyphen in a name, so two repositories never share a file.
        return user_cache_dir().absolute() / "models" / f"{name.replace('/', '--')}.gguf", name
    if not name.lower().endswith(".gguf"):
        raise UsageError(
            f"local:{name} names neither a GGUF file nor a hub repository. "
            f"Use local:PATH.gguf, or local:HUB/REPO as in local:{DEFAULT_LOCAL_MODEL}."
        )
    try:
        path = Path(name).expanduser().absolute()  # Not resolved: in a hub cache, a link's target has no suffix.
        with path.open("rb") as file:
            magic = file.read(4)
    except (OSError, RuntimeError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"The model file {name} cannot be read ({reason}). Check the path.") from None
    if magic != b"GGUF":
        raise UsageError(f"{path} is not a GGUF file. Download it again, or name its repository as local:HUB/REPO.")
    return path, None
