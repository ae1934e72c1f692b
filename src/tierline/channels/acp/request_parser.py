"""Converts the folders, prompts and MCP servers in an editor's requests to the runtime's types.

A link is only named in the message: the file tools decide what may be read.
"""

import base64
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from acp import schema

from tierline.channels.common.markdown_text import code_fence
from tierline.config.tierline_toml import MCPServerTable
from tierline.core.errors import UsageError
from tierline.core.files import File
from tierline.core.json_values import checked_text
from tierline.foundation.files.attachments import load_attachments, media_type

ACPContentBlock = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
EditorMCPServer = schema.McpServerStdio | schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer


def parse_folder(cwd: str) -> Path:
    if not (Path(cwd).is_absolute() and os.path.isdir(cwd)):  # noqa: PTH112  # Path.is_dir raises on a long name.
        raise UsageError(f"A session needs the absolute path of a folder that exists, and {cwd!r:.200} is not one.")
    return Path(cwd).resolve()


def parse_prompt(blocks: Sequence[ACPContentBlock], folder: Path) -> tuple[str, list[File]]:
    """The text and the attachments. A resource is named where it stands, and quoted after the person's own words."""
    words: list[str] = []
    quoted: list[str] = []
    files: list[File] = []
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                words.append(block.text)
            case schema.ImageContentBlock():
                is_saved = block.uri is not None and block.uri.startswith("file:")
                file_name = _resource_name(block.uri or "", folder) if is_saved else None
                files.append(File(_decode_base64(block.data, "An image"), file_name, block.mime_type))
            case schema.ResourceContentBlock():
                words.append(f"@{_resource_name(block.uri, folder)}")
            case schema.EmbeddedResourceContentBlock(resource=resource):
                name = _resource_name(resource.uri, folder)
                words.append(f"@{name}")
                if isinstance(resource, schema.TextResourceContents):
                    quoted.append(f"{name}:\n{code_fence(resource.text)}")
                elif media_type(data := _decode_base64(resource.blob, name)):
                    files.append(File(data, name))
                else:
                    quoted.append(f"{name} is not text, an image or a PDF, so its {len(data):,} bytes are left out.")
            case _:
                raise UsageError("Tierline cannot listen to audio. Send text, images or files.")
    text = "\n\n".join([_join_blocks(words), *quoted]).strip() or ("See what is attached." if files else "")
    load_attachments(files)  # Checked here, so that a message which cannot be sent does not stop the turn under way.
    return checked_text(text, "The message"), files


def parse_mcp_servers(servers: Sequence[EditorMCPServer], warn: Callable[[str], object]) -> dict[str, MCPServerTable]:
    """One that cannot be used costs only its own tools."""
    tables: dict[str, MCPServerTable] = {}
    for server in servers:
        try:
            if server.name in tables:
                raise UsageError("Another has the same name. Rename it")
            tables[server.name] = _server_table(server)
        except UsageError as error:
            warn(f"The editor's MCP server {server.name} is left out. {error}.")
    return tables


def _server_table(server: EditorMCPServer) -> MCPServerTable:
    match server:
        case schema.McpServerStdio():
            return MCPServerTable(command=(server.command, *server.args), env={v.name: v.value for v in server.env})
        case schema.HttpMcpServer() | schema.SseMcpServer():
            return MCPServerTable(
                url=server.url, transport=server.type, headers={h.name: h.value for h in server.headers}
            )
        case _:
            raise UsageError("Give it a command or a URL")


def _join_blocks(words: Sequence[str]) -> str:
    """Editors cut a sentence into blocks around each mention. Other blocks need a space between them."""
    pieces: list[str] = []
    for word in filter(None, words):
        apart = not pieces or pieces[-1][-1].isspace() or word[0].isspace() or word[0] in ".,;:!?)"
        pieces.append(word if apart else f" {word}")
    return "".join(pieces)


def _resource_name(uri: str, folder: Path) -> str:
    """A file as the tools know it, with the lines that were selected. Anything else stays a URI."""
    try:
        parts = urlsplit(uri)
    except ValueError:
        return uri
    if parts.scheme != "file":
        return uri
    path = Path(url2pathname(parts.path))
    name = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else str(path)
    return f"{name}#{parts.fragment}" if parts.fragment else name


def _decode_base64(data: str, what: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise UsageError(f"{what} did not arrive as base64. Attach it again.") from None
