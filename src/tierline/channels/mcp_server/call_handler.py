"""Handles one `tools/call` request. It keeps no state: all that a later request needs is in the journal.

The state that a client sends back only names a session and its questions. An answer counts because the journal takes
it, which it does once, and not because the state is valid, which it stays.
"""

from collections import defaultdict

import mcp_types as types
import msgspec
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from tierline.capabilities.mcp.taint import CARRIES_TAINT_KEY, TAINTED_KEY, is_tainted
from tierline.channels.common.format import format_signals
from tierline.channels.mcp_server import elicitation, results
from tierline.channels.mcp_server.client_taint import InheritedTaint, MCPClientTaintTracker, brings_taint
from tierline.channels.mcp_server.service import CALL_PATH, MCPToolService
from tierline.coding.automatic_answers import access_of
from tierline.core import events as e
from tierline.core.errors import SessionBusyError, TierlineError, UsageError, describe_error
from tierline.core.json_values import as_text, to_json_value
from tierline.core.limits import MAX_CORRECTIONS
from tierline.core.messages import ToolCall
from tierline.core.results import Answer, Question
from tierline.orchestration.drive import drive
from tierline.orchestration.session_client import answer_automatically
from tierline.orchestration.state.session_state import to_question

MCPCallResponse = types.CallToolResult | types.InputRequiredResult
_CLIENT_TAINT_SOURCE = "something that the MCP client has read"
_FORM_CAPABILITY = types.ClientCapabilities(
    elicitation=types.ElicitationCapability(form=types.FormElicitationCapability())
)


class _MCPRequestState(msgspec.Struct, frozen=True):
    session: str
    questions: dict[str, str]  # Their ids, by the keys that the client was given.


class _CannotElicitError(Exception):
    """No answer is to be had, so the call has to be cancelled. Its text is for the client."""

    def __init__(self, question: Question, why: str) -> None:
        if question.cause == "tool":
            super().__init__(
                f"{question.tool} needs an answer from a person, and {why}. It was stopped at: {question.prompt}"
            )
        else:
            super().__init__(f"{question.tool} needs the approval of a person, and {why}. It was not run.")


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
        self._actor = "mcp:" + "".join(filter(str.isprintable, client.client_info.name[:100] if client else "client"))
        self._session = service.session(self._call, self._state.session if self._state else None, self._actor)
        self._clients = clients
        self._scope = clients.scope_of(ctx)
        self._inherited: str | None = None  # The source of the taint that the client brings.
        self._is_tainted = False  # Whether the reply may hold untrusted text.
        self._finished: e.ToolFinished | None = None  # Set if the call ends during this request.
        self._refusals: dict[str, list[str]] = defaultdict(list)  # By question, why its answers did not count.
        self._progress: float | None = None

    async def respond(self) -> MCPCallResponse:
        id = self._session.id
        try:
            response = await self._respond()
        except SessionBusyError:
            response = results.error_result(id, "This call is already running, and was not started again.", "repeated")
        except TierlineError as error:
            response = results.error_result(id, str(error))
        if self._is_tainted:
            response.meta = (response.meta or {}) | {TAINTED_KEY: True}
        return response

    async def _respond(self) -> MCPCallResponse:
        source = _CLIENT_TAINT_SOURCE if is_tainted(self._ctx.meta) else await self._clients.source(self._scope)
        self._inherited = source
        id = self._session.id
        if source:
            self._session = self._service.session(self._call, id, self._actor, [InheritedTaint(source)])
        goal = None
        if not self._state:
            # A goal counts as the user's own words, which vouch for a call's targets in the quiet mode.
            arguments = "(tainted)" if source else as_text(self._call.arguments)
            goal = f"{self._call.name:.200} {arguments:.200}"
        elif recorded := await self._recorded_result():
            return results.repeated_call_result(id, recorded)
        else:
            await self._take_answers(self._state)
        try:
            # A client's cancellation cancels this task, and with it the run.
            result = await drive(
                self._session,
                goal,
                on_event=self._on_event,
                select=self._questions_to_elicit,
                on_question=self._elicit,
                on_refusal=self._note_refusal,
                by=self._actor,
                tenant=self._service.tenant if goal else None,
                deps=self._service.deps,
            )
        except _CannotElicitError as error:
            await self._session.cancel(by=self._actor)
            return results.error_result(id, str(error), "cancelled")
        if result.status == "waiting" and result.questions:
            return self._input_required(result.questions)
        if self._finished:
            return results.call_result(id, self._finished)
        if recorded := await self._recorded_result():  # Another request, or a command, took the call to its end.
            return results.repeated_call_result(id, recorded) if self._state else results.call_result(id, recorded)
        if result.waiting_for:  # No later request could take the call up, and its wait would use up a signal.
            await self._session.cancel(by=self._actor)
            reason = f"it waits for {format_signals(result.waiting_for)}, which a call over MCP cannot do"
            return results.error_result(id, f"{self._call.name} was stopped part-way, because {reason}.", "cancelled")
        return results.error_result(id, f"{self._call.name} stopped without a result. {result.error or ''}".strip())

    async def _on_event(self, event: e.Event) -> None:
        await self._note_taint(event)
        match event:
            case e.ToolFinished() if event.path == CALL_PATH:
                self._finished = event
            case e.ToolProgress():
                await self._report_progress(event)
            case e.QuestionAsked(cause="policy") if self._service.yes and not access_of(to_question(event)):
                await answer_automatically(self._service.store, self._session.id, event.id, Answer(approve=True))

    async def _note_taint(self, event: e.Event) -> None:
        """The client is marked before it is sent any of the text, which progress and questions can carry too."""
        if brings_taint(event, self._inherited) and not self._is_tainted:
            self._is_tainted = True
            if (self._ctx.meta or {}).get(CARRIES_TAINT_KEY) is not True:
                await self._clients.mark(self._scope, self._session.id)

    async def _report_progress(self, event: e.ToolProgress) -> None:
        """The protocol wants a number that grows with each report, which several tools together do not give."""
        if event.done is not None and (self._progress is None or event.done > self._progress):
            self._progress = event.done
            total = event.total
        else:
            self._progress = (self._progress or 0) + 1
            total = None
        await self._ctx.session.report_progress(self._progress, total, event.text)

    async def _recorded_result(self) -> e.ToolFinished | None:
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
                try:
                    await self._session.answer(
                        question.id, elicitation.parse_answer(question, response), by=self._actor
                    )
                except UsageError as error:
                    self._note_refusal(question, error)

    def _questions_to_elicit(self, questions: list[Question]) -> list[Question]:
        """Clients before 2026-07-28 are asked while their request is open. Later ones answer in another request."""
        if questions and not self._ctx.session.check_client_capability(_FORM_CAPABILITY):
            raise _CannotElicitError(questions[0], "this client cannot ask one: it lacks elicitation")
        return [] if self._ctx.protocol_version in MODERN_PROTOCOL_VERSIONS else questions

    async def _elicit(self, question: Question) -> Answer:
        if len(refusals := self._refusals[question.id]) > MAX_CORRECTIONS:
            raise _CannotElicitError(question, f"asking one failed ({refusals[-1]})")
        form = self._form(question)
        try:
            response = await self._ctx.session.elicit_form(form.message, form.requested_schema, self._ctx.request_id)
        except (MCPError, ValueError) as error:
            raise _CannotElicitError(question, f"asking one failed ({describe_error(error):.500})") from None
        except BaseException:  # No run is going that a cancellation would reach.
            await self._session.cancel(by=self._actor)
            raise
        return elicitation.parse_answer(question, response)

    def _note_refusal(self, question: Question, error: UsageError) -> None:
        """The answer does not fit, or another came first."""
        self._refusals[question.id].append(str(error))

    def _form(self, question: Question) -> types.ElicitRequestFormParams:
        refusals = self._refusals[question.id]
        return elicitation.build_form(self._session.id, question, refusals[-1] if refusals else None)
