"""Handles one `tools/call` request. It keeps no state: all that a later request needs is in the journal.

The state that a client sends back only names a session and its questions. An answer counts because the journal takes
it, which it does once, and not because the state is valid, which it stays.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime

import mcp_types as types
import msgspec
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from tierline.capabilities.mcp.taint import CARRIES_TAINT_KEY, TAINTED_KEY, is_tainted
from tierline.channels.mcp_server import elicitation, results
from tierline.channels.mcp_server.client_taint import InheritedTaint, MCPClientTaintTracker, brings_taint
from tierline.channels.mcp_server.service import CALL_PATH, MCPToolService
from tierline.core import events as e
from tierline.core.errors import SessionBusyError, TierlineError, UsageError, describe_error
from tierline.core.json_values import as_text, to_json_value
from tierline.core.limits import MAX_CORRECTIONS
from tierline.core.messages import ToolCall
from tierline.core.results import Question, Result
from tierline.orchestration.session_client import approve_automatically

MCPCallResponse = types.CallToolResult | types.InputRequiredResult
_CLIENT_TAINT_SOURCE = "something that the MCP client has read"
_FORM_CAPABILITY = types.ClientCapabilities(
    elicitation=types.ElicitationCapability(form=types.FormElicitationCapability())
)


class _MCPRequestState(msgspec.Struct, frozen=True):
    session: str
    questions: dict[str, str]  # Their ids, by the keys that the client was given.


class MCPCallHandler:
    def __init__(
        self,
        service: MCPToolService,
        clients: MCPClientTaintTracker,
        ctx: ServerRequestContext,
        params: types.CallToolRequestParams,
    ) -> None:
        self._service = service
        self._ctx = ctx
        self._params = params
        self._state = msgspec.json.decode(params.request_state, type=_MCPRequestState) if params.request_state else None
        self._call = ToolCall(params.name, to_json_value(params.arguments or {}), "call")
        client = ctx.session.client_params
        self._by = "mcp:" + "".join(filter(str.isprintable, client.client_info.name[:100] if client else "client"))
        self._session = service.session(self._call, self._state.session if self._state else None, self._by)
        self._clients = clients
        self._scope = clients.scope_of(ctx)
        self._inherited: str | None = None  # The source of the taint that the client brings.
        self._tainted = False  # Whether the reply may hold untrusted text.
        self._finished: e.ToolFinished | None = None  # Set if the call ends during this request.
        self._problems: dict[str, str] = {}  # Why an answer was refused, by question.
        self._progress: float | None = None

    async def respond(self) -> MCPCallResponse:
        id = self._session.id
        try:
            response = await self._respond()
        except SessionBusyError:
            response = results.error_result(id, "This call is already running, and was not started again.", "repeated")
        except TierlineError as error:
            response = results.error_result(id, str(error))
        if self._tainted:
            response.meta = (response.meta or {}) | {TAINTED_KEY: True}
        return response

    async def _respond(self) -> MCPCallResponse:
        source = _CLIENT_TAINT_SOURCE if is_tainted(self._ctx.meta) else await self._clients.source(self._scope)
        self._inherited = source
        if source:
            self._session = self._service.session(self._call, self._session.id, self._by, [InheritedTaint(source)])
        session = self._session
        deps = self._service.deps
        if not self._state:
            # A goal counts as the user's own words, which vouch for a call's targets in the quiet mode.
            arguments = "(tainted)" if source else as_text(self._call.arguments)
            result = await self._follow(session.stream(f"{self._call.name:.200} {arguments:.200}", deps=deps))
        elif record := await self._record():
            return results.repeated_call_result(session.id, record)
        else:
            await self._take_answers(self._state)
            result = await self._follow(session.stream_resume(deps=deps))
        while result.status == "waiting" and result.questions:
            if not self._ctx.session.check_client_capability(_FORM_CAPABILITY):
                return await self._give_up(result.questions[0], "this client cannot ask one: it lacks elicitation")
            if self._ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
                return self._input_required(result.questions)
            for question in result.questions:
                if problem := await self._elicit(question):
                    return await self._give_up(question, f"asking one failed ({problem})")
            result = await self._follow(session.stream_resume(deps=deps))
        if self._finished:
            return results.call_result(session.id, self._finished)
        if record := await self._record():  # Another request, or a command, took the call to its end.
            return (
                results.repeated_call_result(session.id, record)
                if self._state
                else results.call_result(session.id, record)
            )
        return results.error_result(
            session.id, f"{self._call.name} stopped without a result. {result.error or ''}".strip()
        )

    async def _follow(self, events: AsyncGenerator[e.Event, None]) -> Result:
        """Read one stretch of the run. If the client cancels, the stream is closed, and that cancels the run."""
        async with aclosing(events):
            async for event in events:
                await self._note_taint(event)
                match event:
                    case e.ToolFinished() if event.path == CALL_PATH:
                        self._finished = event
                    case e.ToolProgress():
                        await self._report(event)
                    case e.QuestionAsked(cause="policy") if self._service.yes:
                        await approve_automatically(self._service.store, self._session.id, event.id)
        assert isinstance(event, e.RunFinished)
        assert event.result
        return event.result

    async def _note_taint(self, event: e.Event) -> None:
        """The client is marked before it is sent any of the text, which progress and questions can carry too."""
        if brings_taint(event, self._inherited) and not self._tainted:
            self._tainted = True
            if (self._ctx.meta or {}).get(CARRIES_TAINT_KEY) is not True:
                await self._clients.mark(self._scope, self._session.id)

    async def _report(self, event: e.ToolProgress) -> None:
        """The protocol wants a number that grows with each report, which several tools together do not give."""
        last = self._progress
        measured = event.done is not None and (last is None or event.done > last)
        self._progress = event.done if measured and event.done is not None else (last or 0) + 1
        await self._ctx.session.report_progress(self._progress, event.total if measured else None, event.text)

    async def _record(self) -> e.ToolFinished | None:
        events = await self._session.events()
        for event in events:
            await self._note_taint(event)
        return next((event for event in events if isinstance(event, e.ToolFinished) and event.path == CALL_PATH), None)

    def _input_required(self, questions: list[Question]) -> types.InputRequiredResult:
        asked = elicitation.questions_by_key(questions)
        state = _MCPRequestState(self._session.id, {key: question.id for key, question in asked.items()})
        requests: types.InputRequests = {key: types.ElicitRequest(params=self._form(q)) for key, q in asked.items()}
        return types.InputRequiredResult(input_requests=requests, request_state=msgspec.json.encode(state).decode())

    async def _take_answers(self, state: _MCPRequestState) -> None:
        """A question that gets no answer that fits stays open, and is asked again."""
        waiting = {question.id: question for question in await self._session.questions()}
        for key, response in (self._params.input_responses or {}).items():
            question = waiting.get(state.questions.get(key, ""))
            if question and isinstance(response, types.ElicitResult):
                await self._answer(question, response)

    async def _elicit(self, question: Question) -> str | None:
        """Ask while the request is open, as clients before 2026-07-28 expect. Returns what went wrong, if anything."""
        for _ in range(MAX_CORRECTIONS + 1):
            form = self._form(question)
            try:
                response = await self._ctx.session.elicit_form(
                    form.message, form.requested_schema, self._ctx.request_id
                )
            except (MCPError, ValueError) as error:
                return describe_error(error)[:500]
            except BaseException:  # No run is going that a cancellation would reach.
                await self._session.cancel(by=self._by)
                raise
            await self._answer(question, response)
            expired = question.expires and question.expires <= datetime.now(UTC)  # Going on then denies the call.
            if expired or question not in await self._session.questions():
                return None
        return self._problems.get(question.id)

    def _form(self, question: Question) -> types.ElicitRequestFormParams:
        return elicitation.build_form(self._session.id, question, self._problems.get(question.id))

    async def _answer(self, question: Question, response: types.ElicitResult) -> None:
        try:
            await self._session.answer(question.id, **elicitation.parse_answer(question, response), by=self._by)
        except UsageError as error:  # It does not fit, or another answer came first.
            self._problems[question.id] = str(error)

    async def _give_up(self, question: Question, why: str) -> types.CallToolResult:
        await self._session.cancel(by=self._by)
        if question.cause == "tool":
            said = f"{question.tool} needs an answer from a person, and {why}. It was stopped at: {question.prompt}"
        else:
            said = f"{question.tool} needs the approval of a person, and {why}. It was not run."
        return results.error_result(self._session.id, said, "cancelled")
