"""The A2A agent card. Its URL is the one that the client used, and it reveals no instructions or tools."""

from importlib.metadata import version
from urllib.parse import quote

from a2a import types
from fastapi import Request
from fastapi.responses import JSONResponse
from google.protobuf.json_format import MessageToDict

from tierline.channels.hub import ServedAgent

_TEXT_MEDIA_TYPES = ["text/plain", "application/json"]
_FILE_MEDIA_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"]
_VERSION = version("tierline")


def agent_card_response(request: Request, served: ServedAgent) -> JSONResponse:
    path = f"{quote(request.scope.get('root_path', '').rstrip('/'))}/a2a/{quote(served.name, safe='')}"
    url = f"{request.url.scheme}://{request.url.netloc}{path}"
    description = served.description or f"Hand a task to the agent {served.name}."
    bearer = types.SecurityScheme(http_auth_security_scheme=types.HTTPAuthSecurityScheme(scheme="Bearer"))
    input_modes = _TEXT_MEDIA_TYPES + _FILE_MEDIA_TYPES if served.spec.strategy.takes_messages else _TEXT_MEDIA_TYPES
    card = types.AgentCard(
        name=served.name,
        description=description,
        version=_VERSION,
        supported_interfaces=[types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False),
        security_schemes={"token": bearer},
        security_requirements=[types.SecurityRequirement(schemes={"token": types.StringList()})],
        default_input_modes=input_modes,
        default_output_modes=_TEXT_MEDIA_TYPES,
        skills=[types.AgentSkill(id=served.name, name=served.name, description=description, tags=[served.name])],
    )
    return JSONResponse(MessageToDict(card))
