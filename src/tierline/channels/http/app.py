"""Builds the FastAPI app, with every route behind `AccessMiddleware`. Every error reply is `{"error": ...}`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tierline.channels import a2a
from tierline.channels.http import agui, lab, schemas
from tierline.channels.http.middleware import AccessMiddleware, HTTPAccessSettings
from tierline.channels.http.routes import flowgram, inspection, sessions, signals
from tierline.channels.hub import Hub
from tierline.channels.limits.asgi import error_response
from tierline.channels.limits.memory_quota import MemoryQuotaError
from tierline.core.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    SessionBusyError,
    TierlineError,
    UsageError,
)

ERROR_STATUSES = {NotFoundError: 404, ForbiddenError: 403, ConflictError: 409, SessionBusyError: 409, UsageError: 400}
ERROR_RESPONSE_SCHEMA = {"content": {"application/json": {"schema": schemas.ErrorBody.model_json_schema()}}}


def build_app(hub: Hub, settings: HTTPAccessSettings) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with hub:
            yield

    app = _BearerSecuredApp(
        title="Tierline",
        version=version("tierline"),
        lifespan=lifespan,
        docs_url=None,  # Those pages load their scripts from a CDN.
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": ERROR_RESPONSE_SCHEMA, 503: ERROR_RESPONSE_SCHEMA},
        exception_handlers=dict.fromkeys((TierlineError, HTTPException, RequestValidationError), _handle_error),
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_api_route("/healthz", health, openapi_extra={"security": []})
    app.include_router(sessions.router)
    app.include_router(signals.router)
    app.include_router(agui.router)
    app.include_router(inspection.router)
    app.include_router(lab.router)
    app.include_router(a2a.build_router())
    app.include_router(flowgram.build_router(hub))
    app.add_middleware(AccessMiddleware, hub, settings)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware, settings.origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["Retry-After"]
        )
    return app


async def health() -> dict[str, str]:
    """Whether the process answers."""
    return {"status": "ok"}


class _BearerSecuredApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The middleware checks the token, so no route declares it."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
        return schema


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, f"{error.detail}.", dict(error.headers or {}))
    if isinstance(error, RequestValidationError):
        if isinstance(error.body, bytes) and "json" not in request.headers.get("content-type", ""):
            return error_response(415, "Send the body as JSON, with `Content-Type: application/json`.")
        problems = (f"{'.'.join(map(str, one['loc'])):.200}: {one['msg']}." for one in error.errors()[:10])
        return error_response(422, " ".join(problems))
    if isinstance(error, MemoryQuotaError):
        return error_response(429, str(error), {"Retry-After": "1"})
    status = next((status for kind, status in ERROR_STATUSES.items() if isinstance(error, kind)), 503)
    return error_response(status, str(error))
