"""Finds the paths of images in text, in the forms that terminals give a file that is dragged or pasted into them."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from tierline.foundation.files.attachments import media_type

MAX_SEARCHED_CHARS = 2000  # In a longer text, such as a log, a path is not one that the user has picked.
# A macOS screenshot has a narrow space in its name, which the terminal does not escape. So only ASCII spaces count.
_WORD = re.compile(r"""(?<![^\s(])(?:'((?:'\\''|[^'\n])+)'|"([^"\n]+)"|((?:\\.|\S)+))""", re.ASCII)
_ABSOLUTE = re.compile(r"/|~/|file://|[A-Za-z]:\\")
UNSUPPORTED_IMAGE_SUFFIXES = (".bmp", ".tif", ".tiff", ".heic", ".avif")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", *UNSUPPORTED_IMAGE_SUFFIXES)
TRAILING_PUNCTUATION = ".,;:!?)'\"`"


def find_image_paths(text: str) -> list[str]:
    """The absolute paths in a short text that have an image's suffix, and name a file."""
    if len(text) > MAX_SEARCHED_CHARS:
        return []
    return [path for word in _words(text) if (path := _image_path(word))]


def dropped_images(text: str) -> list[Path]:
    """The images that a pasted text names, if it holds nothing else."""
    if len(text) > MAX_SEARCHED_CHARS:
        return []
    whole = _image_path(text.strip())
    paths = [whole] if whole else [_image_path(word) for word in _words(text)]
    images = [Path(path) for path in paths if path and is_image(Path(path))]
    return images if len(images) == len(paths) else []


def unescape_path(word: str) -> str:
    """The path that a URL of a file, or a word with a shell's escapes, stands for."""
    if url := re.fullmatch(r"file://(?:localhost)?(/.*)", word):
        path = unquote(url[1], errors="surrogateescape")
        return path.removeprefix("/") if os.name == "nt" else path
    return word if os.name == "nt" else re.sub(r"\\(.)", r"\1", word)


def file_media_type(file: Path) -> str | None:
    """The type of an image or a PDF, by its first bytes."""
    try:
        if not file.is_file():
            return None
        with file.open("rb") as opened:
            return media_type(opened.read(1024))
    except (OSError, ValueError):
        return None


def is_image(file: Path) -> bool:
    return (file_media_type(file) or "").startswith("image/")


def _words(text: str) -> list[str]:
    found = _WORD.findall(text)
    return [single.replace("'\\''", "'") or double or bare for single, double, bare in found]


def _image_path(word: str) -> str | None:
    word = word.rstrip(TRAILING_PUNCTUATION)
    if not (_ABSOLUTE.match(word) and word.lower().endswith(_IMAGE_SUFFIXES)):
        return None
    paths = (os.path.expanduser(one) for one in (word, unescape_path(word)))
    return next(filter(os.path.isfile, paths), None)
