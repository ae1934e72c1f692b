"""The route of signals. Its body is the signal's value and nothing else, so that a webhook can be pointed at it."""

from dataclasses import asdict
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response

from tierline.channels.http import schemas
from tierline.channels.http.dependencies import CurrentCaller, CurrentHub, IdempotencyKeyHeader
from tierline.core.errors import UsageError
from tierline.core.limits import MAX_NAME

router = APIRouter(prefix="/v1", tags=["signals"])
_ANY_JSON_BODY = {
    "requestBody": {
        "description": "The signal's value. By default true.",
        "content": {"application/json": {"schema": {}}},
    }
}


@router.post(
    "/signals/{name:path}", response_model=schemas.SignalReceiptBody, status_code=202, openapi_extra=_ANY_JSON_BODY
)
async def send_signal(
    request: Request,
    hub: CurrentHub,
    caller: CurrentCaller,
    name: str,
    header_key: IdempotencyKeyHeader = None,
    key: Annotated[str | None, Query(max_length=MAX_NAME, description="In place of `Idempotency-Key`.")] = None,
    session: Annotated[str | None, Query(description="By default the one that has waited longest.")] = None,
) -> Response:
    """Send a signal to a session that waits for it, now or later. It takes the role signaller or admin."""
    if None not in (key, header_key) and key != header_key:
        raise UsageError("The Idempotency-Key header and ?key= differ. Give only one of them.")
    value = _parse_value(await request.body())
    receipt = await hub.signal(caller, name, value, key=header_key if key is None else key, session=session)
    return schemas.json_response(asdict(receipt), 202)


def _parse_value(body: bytes) -> Any:
    """Whatever its Content-Type, which not every sender lets one choose."""
    try:
        return msgspec.json.decode(body) if body.strip() else True
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"The body must be the signal's value as JSON, or empty ({error}).") from None
