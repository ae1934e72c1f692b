"""Sample values that every protocol must carry unchanged, and raw HTTP requests to a `StrictProvider`."""

import base64
import http.client
import io
import json
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from PIL import Image

PROTOCOLS = ["chat", "responses", "anthropic", "gemini"]

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)
PDF = b"%PDF-1.4\n%\xfb\xff\xfe\xbf\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
KEYS = {"Authorization": "Bearer k", "anthropic-version": "2023-06-01"}
USER = {"role": "user", "content": "go"}


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(media_type, data):
    return f"data:{media_type};base64,{encoded(data)}"


def png(width, height=1):
    file = io.BytesIO()
    Image.new("1", (width, height)).save(file, "PNG")
    return file.getvalue()


def object_of(count, schema, required=True):
    """A closed schema with so many properties."""
    properties = {f"p{number}": schema for number in range(count)}
    names = list(properties) if required else []
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


class StrictServerResponse(NamedTuple):
    status: int
    body: Any
    headers: Any


def send(server, path, body, headers=KEYS):
    url = urlsplit(server.base_url)
    with closing(http.client.HTTPConnection(url.netloc)) as connection:
        connection.request("POST", url.path + path, json.dumps(body), headers)
        response = connection.getresponse()
        return StrictServerResponse(response.status, json.loads(response.read()), response.headers)


def send_to_claude(server, model, messages=(USER,), headers=KEYS, **fields):
    return send(server, "/v1/messages", {"model": model, "max_tokens": 4000, "messages": messages} | fields, headers)


def assert_refusal(server, words):
    """The server refused one request with these words, or with None refused nothing."""
    assert [words if words and words in reason else reason for reason in server.rejections] == (
        [words] if words else []
    )
