"""Finds and reads Markdown files whose front matter is optional: commands and rules."""

from collections.abc import Iterator
from pathlib import Path

from tierline.foundation.files.front_matter import FrontMatterDocument, read_front_matter
from tierline.foundation.files.user_files import MAX_BYTES, FileProblem, is_folder, read_text, walk_files


def find_markdown_files(folder: Path, problems: list[FileProblem]) -> Iterator[Path]:
    files = walk_files(folder, problems) if is_folder(folder) else ()
    return (file for file in files if file.suffix.lower() == ".md")


def read_markdown(file: Path, limit: int = MAX_BYTES) -> FrontMatterDocument:
    text = read_text(file, limit).strip()
    has_front_matter = text.partition("\n")[0].rstrip() == "---"
    return read_front_matter(file) if has_front_matter else FrontMatterDocument(file, "", 1, text)
