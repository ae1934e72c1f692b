"""Serves the Agent Lab's files, and only those. Their policy lets the page load nothing else, and parse no HTML."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": POLICY, "Referrer-Policy": "no-referrer"}
# The system's table is not asked: on Windows it may call a script text/plain, which a browser will not run.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return await asset("index.html")


@router.api_route("/lab/{name}", methods=["GET", "HEAD"])
async def asset(name: str) -> Response:
    if name not in _assets():
        raise HTTPException(404, "The Lab has no such file")
    return Response(_assets()[name], headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


@cache
def _assets() -> dict[str, bytes]:
    found = (files(__name__) / "static").iterdir()
    return {file.name: file.read_bytes() for file in found if file.name.rpartition(".")[2] in _TYPES}
