"""Writes the files of a project, into the current folder."""

import json
from pathlib import Path


def write(name, content):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    content = json.dumps(content, indent=2) if isinstance(content, dict) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def skill(name, body="Top up to 50.", under="skills", description="How to restock."):
    return write(f"{under}/{name}/SKILL.md", f"---\nname: {name}\ndescription: {description}\n---\n{body}\n")


def agent(name, fields="", under="agents"):
    return write(f"{under}/{name}.md", f"---\nname: {name}\ndescription: Writes reports.\n{fields}\n---\nBe brief.\n")
