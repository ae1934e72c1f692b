"""Limits on an A2A request. Protobuf's JSON is parsed in Python, at many times the cost of any other route's."""

from codecs import BOM_UTF8
from typing import Any

import msgspec
from a2a.server.jsonrpc_models import InvalidParamsError, InvalidRequestError, JSONParseError, JSONRPCError
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from fastapi import Response
from fastapi.responses import JSONResponse
from google.protobuf.descriptor import Descriptor

from tierline.channels.limits.asgi import MAX_ERROR
from tierline.channels.limits.json_payload import JsonLimitError, check_json
from tierline.core.json_values import map_text

MAX_VALUES = 10_000
MAX_ID = 1000  # Characters. Every event of a stream repeats it.


def find_request_error(body: bytes) -> tuple[str | int | None, JSONRPCError] | None:
    """The id and the error to answer with, if the SDK must not be given this request."""
    try:  # The SDK's parser lets NaN and lone surrogates in, and then fails on them.
        request = msgspec.json.decode(body.removeprefix(BOM_UTF8))
    except (ValueError, RecursionError) as error:
        return None, JSONParseError(message=f"The body is not JSON: {error}.")
    fields = request if isinstance(request, dict) else {}
    id = fields.get("id") if type(fields.get("id")) in (str, int) else None
    if len(str(id)) > MAX_ID:
        return None, InvalidRequestError(message=f"A request's id may have {MAX_ID:,} characters.")
    try:
        check_json(body, max_values=MAX_VALUES)
    except JsonLimitError as error:
        return id, InvalidRequestError(message=f"{error} Data of any size can go as a text part.")
    model: Any = JsonRpcDispatcher.METHOD_TO_MODEL.get(str(fields.get("method")))
    if model and (name := _find_misplaced_text(fields.get("params"), model.DESCRIPTOR, "params")):
        return id, InvalidParamsError(message=f"There is text in {name}, where an object belongs.")
    return None


def truncate_error(response: Response) -> Response:
    """The SDK's errors quote all of what they refuse."""
    if not isinstance(response, JSONResponse) or not bytes(response.body[:8]).startswith(b'{"error"'):
        return response
    return JSONResponse(map_text(msgspec.json.decode(response.body), lambda text: text[:MAX_ERROR]))


def _find_misplaced_text(value: Any, message: Descriptor, name: str) -> str | None:
    """Protobuf would take each of its characters for the name of a field."""
    if message.full_name.startswith("google.protobuf."):
        return None
    if isinstance(value, str):
        return name
    if isinstance(value, list):
        return next(filter(None, (_find_misplaced_text(item, message, name) for item in value)), None)
    for key, item in value.items() if isinstance(value, dict) else ():
        field = message.fields_by_camelcase_name.get(key) or message.fields_by_name.get(key)
        if field and field.message_type and (found := _find_misplaced_text(item, field.message_type, key)):
            return found
    return None
