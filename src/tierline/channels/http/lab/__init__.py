"""Serves the Agent Lab's files, and only those. Their policy lets the page load nothing else, and parse no HTML."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": CONTENT_SECURITY_POLICY, "Referrer-Policy": "no-referrer"}
# The system's table is not asked: on Windows it may call a script text/plain, which a browser will not run.
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return await asset("index.html")


@router.api_route("/lab/{name}", methods=["GET", "HEAD"])
async def asset(name: str) -> Response:
    if name not in _load_assets():
        raise HTTPException(404, "The Lab has no such file")
    return Response(_load_assets()[name], headers=_HEADERS, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])


@cache
def _load_assets() -> dict[str, bytes]:
    found = (files(__name__) / "static").iterdir()
    return {file.name: file.read_bytes() for file in found if file.name.rpartition(".")[2] in _MEDIA_TYPES}
