"""The A2A 1.0 server for a hub's agents. Its routes are behind the HTTP middleware, and load the SDK lazily."""

from importlib.util import find_spec

from fastapi import APIRouter, Request, Response

from tierline.capabilities.a2a.sdk import load_sdk

AGENT_CARD_PATH = "/.well-known/agent-card.json"


def build_router() -> APIRouter:
    """It is empty without the `a2a` extra. A2A has a schema of its own, so it is no part of the OpenAPI one."""
    router = APIRouter(include_in_schema=False)
    if find_spec("a2a") and find_spec("sse_starlette"):
        router.add_api_route(AGENT_CARD_PATH, a2a_card)
        router.add_api_route(f"/a2a/{{agent}}{AGENT_CARD_PATH}", a2a_card)
        router.add_api_route("/a2a/{agent}", a2a_call, methods=["POST"])
    return router


async def a2a_card(request: Request) -> Response:
    load_sdk()
    from tierline.channels.a2a.agent_card import agent_card_response

    served = request.state.hub.served_to(request.state.caller, request.path_params.get("agent"))
    return agent_card_response(request, served)


async def a2a_call(request: Request, agent: str) -> Response:
    load_sdk()
    from tierline.channels.a2a.handler import dispatch_request

    return await dispatch_request(request, request.state.hub.served_to(request.state.caller, agent).name)
