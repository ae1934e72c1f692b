"""The routes' FastAPI dependencies: the hub, the authenticated caller and the idempotency key."""

from typing import Annotated, cast

from fastapi import Depends, Header, Request

from tierline.channels.hub import Caller, Hub
from tierline.core.limits import MAX_NAME


async def _get_hub(request: Request) -> Hub:
    return cast(Hub, request.state.hub)


async def _get_caller(request: Request) -> Caller:
    return cast(Caller, request.state.caller)


CurrentHub = Annotated[Hub, Depends(_get_hub)]
CurrentCaller = Annotated[Caller, Depends(_get_caller)]
IdempotencyKeyHeader = Annotated[
    str | None,
    Header(alias="Idempotency-Key", max_length=MAX_NAME, description="Of the requests with one key, the first counts."),
]
