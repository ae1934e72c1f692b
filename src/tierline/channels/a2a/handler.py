"""The A2A request handler behind the SDK's JSON-RPC dispatcher. It lasts for one request, and keeps no state.

It has limits of its own, since protobuf's JSON is parsed in Python, at many times the cost of any other route's.
"""

import logging
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from datetime import UTC
from typing import Any, NoReturn

import msgspec
from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.jsonrpc_models import InvalidParamsError, InvalidRequestError, JSONParseError, JSONRPCError
from a2a.server.request_handlers import RequestHandler
from a2a.server.request_handlers.response_helpers import build_error_response
from a2a.server.routes.common import ServerCallContextBuilder
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils import errors
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from google.protobuf.descriptor import Descriptor

from tierline.channels.a2a import renderer
from tierline.channels.a2a.task_service import A2ATaskHandle, A2ATaskService
from tierline.channels.a2a.tasks import A2ATask
from tierline.channels.limits.asgi import MAX_ERROR
from tierline.channels.limits.json_payload import JsonLimitError, check_json
from tierline.core.errors import ConflictError, ForbiddenError, NotFoundError, TierlineError, UsageError
from tierline.core.json_values import map_text
from tierline.core.store import page_length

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


MAX_PAGE_BYTES = 4 << 20  # Of a list of tasks, which has at least one.
A2AResponseStream = AsyncGenerator[types.Task | renderer.A2ATaskUpdate, None]
_A2A_ERROR_TYPES: dict[type[Exception], type[errors.A2AError]] = {
    NotFoundError: errors.TaskNotFoundError,
    ForbiddenError: errors.InvalidRequestError,
    ConflictError: errors.InvalidRequestError,
    UsageError: errors.InvalidParamsError,
    TierlineError: errors.InternalError,
}
# A client's mistake is for the client to read. The SDK would log it too, with a traceback.
logging.getLogger(JsonRpcDispatcher.__module__).addFilter(lambda record: str(record.msg).startswith("Unhandled"))


async def dispatch_request(request: Request, agent: str) -> Response:
    if refused := find_request_error(await request.body()):
        return JSONResponse(build_error_response(*refused))
    service = A2ATaskService(request.state.hub, request.state.caller, agent, request.state.claim)
    handler = _A2ARequestHandler(request, service)
    return truncate_error(await JsonRpcDispatcher(handler, _VersionOnlyContextBuilder()).handle_requests(request))


class _VersionOnlyContextBuilder(ServerCallContextBuilder):
    """The SDK is not given the token."""

    def build(self, request: Request) -> ServerCallContext:
        version = request.headers.get("a2a-version") or request.query_params.get("A2A-Version")
        return ServerCallContext(state={"headers": {"a2a-version": version}})


class _A2ARequestHandler(RequestHandler):
    def __init__(self, request: Request, service: A2ATaskService) -> None:
        self._request = request
        self._service = service

    async def on_message_send(self, params: types.SendMessageRequest, context: ServerCallContext) -> types.Task:
        with _translate_errors():
            handle = await self._accept_message(params)
            if not (handle.task.is_at_rest or params.configuration.return_immediately):
                with suppress(ForbiddenError):  # An error here would say that the message was not taken.
                    async for _ in self._service.follow(handle, self._is_awaited):
                        pass
            return apply_history_length(renderer.render_task(handle.task, handle.problem), params.configuration)

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> A2AResponseStream:
        with _translate_errors():
            handle = await self._accept_message(params)
            yield apply_history_length(renderer.render_task(handle.task, handle.problem), params.configuration)
            if not handle.task.is_at_rest:
                async with aclosing(self._service.follow(handle, self._request.state.is_token_valid)) as updates:
                    async for update in updates:
                        yield update

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> A2AResponseStream:
        with _translate_errors():
            if (handle := await self._service.find(params.id)).task.is_final:
                raise errors.UnsupportedOperationError(f"The task has ended as {handle.task.phase}. Use GetTask.")
            yield renderer.render_task(handle.task)
            async with aclosing(self._service.follow(handle, self._request.state.is_token_valid)) as updates:
                async for update in updates:
                    yield update

    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        validate_history_length(params)
        with _translate_errors():
            return apply_history_length(renderer.render_task((await self._service.find(params.id)).task), params)

    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        with _translate_errors():
            return renderer.render_task(await self._service.cancel(params.id))

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        validate_history_length(params)
        size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
        validate_page_size(size)
        if (token := params.page_token) and not token.partition(" ")[0].isdecimal():
            raise errors.InvalidParamsError("That pageToken is not one that this server gave.")
        since = params.status_timestamp_after.ToDatetime(UTC)
        with _translate_errors():
            found = await self._service.tasks(params.context_id)
        found = [task for task in found if task.updated >= since and params.status in (0, renderer.task_state(task))]
        rest = sorted((task for task in found if not token or _sort_key(task) < token), key=_sort_key, reverse=True)
        count = page_length((task.size for task in rest[:size]), MAX_PAGE_BYTES)
        with _translate_errors():
            page = await self._service.with_content(rest[:count])
        return types.ListTasksResponse(
            tasks=[apply_history_length(renderer.render_task(task), params) for task in page],
            next_page_token=_sort_key(rest[count - 1]) if len(rest) > count else "",
            page_size=size,
            total_size=len(found),
        )

    async def _no_push(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def on_get_extended_agent_card(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("This agent has only the one card.")

    async def _accept_message(self, params: types.SendMessageRequest) -> A2ATaskHandle:
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        validate_proto_required_fields(params)
        validate_history_length(params.configuration)
        return await self._service.accept_message(params.message)

    async def _is_awaited(self) -> bool:
        return await self._request.state.is_token_valid() and not await self._request.is_disconnected()


def _sort_key(task: A2ATask) -> str:
    return f"{task.updated:%Y%m%d%H%M%S%f} {task.id}"


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except TierlineError as error:
        raise next(theirs for ours, theirs in _A2A_ERROR_TYPES.items() if isinstance(error, ours))(str(error)) from None
