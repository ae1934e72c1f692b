"""Saves an image from the system's clipboard as a private file, which lasts until the program ends."""

import os
import sys
import tempfile
from functools import cache
from pathlib import Path

from tierline.channels.common.image_paths import is_image
from tierline.core.errors import UsageError, describe_error

MAX_SIDE = 4096  # Pixels. A larger image is scaled down.


def save_clipboard_image(number: int) -> Path:
    """Raises `UsageError` if there is none to be had. This blocks."""
    from PIL import Image, ImageGrab, UnidentifiedImageError

    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise UsageError("There is no display, so no clipboard. Name the image's file with @")
    try:
        image = ImageGrab.grabclipboard()
        if isinstance(image, list):  # Windows gives the names of copied files.
            if found := next(filter(is_image, map(Path, image)), None):
                return found
        elif image:
            image.thumbnail((MAX_SIDE, MAX_SIDE))
            file = Path(_folder().name, f"image-{number}.png")
            image.save(file)
            return file
    except NotImplementedError:
        program = "wl-clipboard" if os.environ.get("WAYLAND_DISPLAY") else "xclip"
        raise UsageError(f"Install {program} to paste an image, or name its file with @") from None
    except UnidentifiedImageError:  # xclip may answer with whatever the clipboard has.
        pass
    except Image.DecompressionBombError:
        raise UsageError("The clipboard's image is too large. Copy a part of it") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"The clipboard cannot be read: {describe_error(error)}") from None
    raise UsageError("The clipboard holds no image")


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tierline-")
