"""The backend for a model on an HTTP server. A reply is returned only if the server said it was complete."""

import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from tierline.core.errors import ModelError, UsageError
from tierline.core.json_values import digest
from tierline.core.messages import ModelLimits, ModelStreamHandler, Reply, Request, Usage
from tierline.foundation.models.adaptation.attachments import FittedAttachments, fit_attachments
from tierline.foundation.models.adaptation.profiles import profile_for
from tierline.foundation.models.adaptation.prompt_truncation import (
    CONTEXT_SIZE_ADVICE,
    SMALL_WINDOW,
    OllamaContextGuard,
    truncation_warning,
)
from tierline.foundation.models.adaptation.request_recovery import RequestPlan, alternative_plans
from tierline.foundation.models.credentials.credential import RequestCredential
from tierline.foundation.models.parsing.reply_builder import ReplyBuilder
from tierline.foundation.models.protocols import PROTOCOL_ADAPTERS
from tierline.foundation.models.protocols.base import MAX_SERVER_TOOL_USES, ProtocolAdapter, ResponseReader, WireRequest
from tierline.foundation.models.providers.account import ProviderAccount
from tierline.foundation.models.transport.endpoint import ModelEndpoint
from tierline.foundation.models.transport.failures import ProviderFailure

log = logging.getLogger("tierline.warnings")

MAX_RECOVERIES = 8  # Changed requests that follow one that was refused.
REASONING_TOKENS = 32_000  # Room for the reply of a model that thinks, if its own limit is not known.
SERVER_RESULT_TOKENS = 8000  # About what one use of a server tool adds to the prompt.
OLLAMA_PORT = 11434


class _ProtocolRoute:
    """One protocol to the model. Its dialect is replaced when a refusal has shown what the server does not take."""

    def __init__(self, account: ProviderAccount, model: str, protocol: str) -> None:
        entry = account.entry
        settings = account.settings
        if entry.own_models and not re.match(entry.own_models, model) and not account.first_party:
            entry = replace(entry, max_tokens_field="max_tokens")  # Some servers ignore the newer name.
        origin = digest((f"{account.provider}:{model}", protocol, account.base_url))[:8]
        profile = profile_for(account.provider, protocol, settings.base_model or model)
        self.dialect = PROTOCOL_ADAPTERS[protocol](model, entry, settings, origin, profile)
        self.endpoint = account.endpoint(self.dialect.path)


class _PreparedRequest(NamedTuple):
    plan: RequestPlan
    files: FittedAttachments
    wire: WireRequest


class HTTPModelBackend:
    def __init__(self, account: ProviderAccount, model: str) -> None:
        self.name = f"{account.provider}:{model}"
        self.secrets = account.secrets
        self._account = account
        self._prices = account.prices(account.settings.base_model or model)
        self._route = _ProtocolRoute(account, model, account.entry.protocol)
        dialect = self._route.dialect
        if not dialect.profile.known and (lacking := next(iter(dialect.adapted.changes), None)):
            raise UsageError(
                f"The {account.entry.protocol} protocol has no {lacking}. If your server has a field for it, put that "
                "in extra_body. If this is a known model under another name, give its usual name as base_model."
            )
        self._route_for_tools = _ProtocolRoute(account, model, "responses") if _needs_responses_api(dialect) else None
        self._has_responses = False
        is_ollama = dialect.profile.ask_ollama_for_window or f":{OLLAMA_PORT}/" in account.base_url
        self._ollama = (
            OllamaContextGuard(account.base_url, model) if is_ollama and account.base_url.endswith("/v1") else None
        )
        self._warned: set[str] = set()

    @property
    def window(self) -> int | None:
        windows = (self._prices.window, self._ollama.tokens if self._ollama else None)
        return min(filter(None, windows), default=None)

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        if request.tools and self._route_for_tools:
            return await self._reply_over_responses(self._route_for_tools, request, listener)
        return await self._reply(self._route, request, listener)

    async def _reply_over_responses(
        self, route: _ProtocolRoute, request: Request, listener: ModelStreamHandler
    ) -> Reply:
        """A gateway that has only Chat Completions is asked there, as it may translate the request itself."""
        try:
            reply = await self._reply(route, request, listener)
        except ModelError as error:
            if self._has_responses or not (error.kind == "request" or error.status in (403, 501)):
                raise
            refusal = error
        else:
            self._has_responses = True
            return reply
        await listener.failed(refusal)
        try:
            reply = await self._reply(self._route, request, listener)
        except ModelError as error:
            raise (refusal if error.kind == "request" and refusal.status == 400 else error) from None
        self._route_for_tools = None
        return reply

    async def _reply(self, route: _ProtocolRoute, request: Request, listener: ModelStreamHandler) -> Reply:
        """Make one attempt, and another for each refusal that a change to the request may overcome."""
        first = plan = RequestPlan.following(request, route.dialect)
        tried: set[int] = set()
        refused: dict[str, list[_PreparedRequest]] = {}  # By the server's words.
        while True:
            credential, limited = await self._start_attempt(route, plan.dialect, request, listener)
            prepared = await _prepare_request(plan, limited)
            draft = self._draft(prepared, listener)
            try:
                reply = await self._exchange(route.endpoint, prepared, credential, draft)
            except ProviderFailure as fault:
                error = self._account.explain(route.endpoint, fault)
                error.unmetered = draft.broke_off(len(prepared.wire.body)) or fault.is_silence
                error.usage = draft.usage and self._prices.priced(draft.spent())
                tried.add(hash(prepared.wire.body))
                alike = refused.setdefault(fault.what, [])
                alike.append(prepared)
                other = await _next_plan(alike, limited, fault, tried) if len(tried) <= MAX_RECOVERIES else None
                if other is None:
                    raise error from None
                plan = other
                await listener.failed(error)
            else:
                if plan.dialect is not first.dialect:  # Only now is it known that those were the fault.
                    route.dialect = plan.dialect
                return self._finished(reply, prepared, request)

    async def _start_attempt(
        self, route: _ProtocolRoute, dialect: ProtocolAdapter, request: Request, listener: ModelStreamHandler
    ) -> tuple[RequestCredential, Request]:
        """Wait for the key's turn, and return the request with the limit that the budget sets on its reply."""
        try:
            credential = await self._account.credential()
        except ProviderFailure as fault:
            await listener.attempt(self.name, ModelLimits(lambda usage: 0.0))  # So that its failure is on record.
            raise self._account.explain(route.endpoint, fault) from None
        most = await listener.attempt(self.name, self._terms(dialect, credential))
        return credential, request.replace(max_tokens=most) if most else request

    def _terms(self, dialect: ProtocolAdapter, credential: RequestCredential) -> ModelLimits:
        settings = dialect.settings
        budget = settings.reasoning if isinstance(settings.reasoning, int) else 0
        return ModelLimits(
            self._prices.usd,
            settings.max_tokens,
            256 + budget,
            settings.requests_per_minute,
            settings.tokens_per_minute,
            credential.identity,
            dialect.profile.max_output_tokens or (REASONING_TOKENS + budget if dialect.adapted.may_reason else None),
            _server_tool_allowance(settings.server_tools),
        )

    def _draft(self, prepared: _PreparedRequest, listener: ModelStreamHandler) -> ReplyBuilder:
        dialect = prepared.plan.dialect
        wire = prepared.wire
        dig = not self._account.first_party
        draft = ReplyBuilder(wire.request, listener, thinking=dig, calls=dig and dialect.settings.tool_choice != "none")
        draft.state |= {**prepared.plan.state, "continuation": None}
        for field in sorted(dialect.refused):
            draft.repaired(f"The server refuses {field}, so it was left out.")
        return draft

    async def _exchange(
        self, endpoint: ModelEndpoint, prepared: _PreparedRequest, credential: RequestCredential, draft: ReplyBuilder
    ) -> Reply:
        wire = prepared.wire
        if self._ollama:
            await self._ollama.check(wire.request, {**credential.headers, **self._account.settings.headers})
        reader = prepared.plan.dialect.reader(draft)
        reply = await receive_reply(endpoint, wire.body, reader, draft, credential, wire.headers)
        if self._ollama:
            self._ollama.count(wire.request, reply.usage.input_tokens)
        return reply

    def _finished(self, reply: Reply, prepared: _PreparedRequest, request: Request) -> Reply:
        dialect = prepared.plan.dialect
        wire = prepared.wire
        state = reply.provider_state | {"prefix": wire.prefix, "refused_files": prepared.files.refused}
        # Not every server says that a reply met its limit.
        is_cut = reply.stop == "end" and not reply.tool_calls and reply.usage.output_tokens == dialect.limit(wire)
        return replace(
            reply,
            tool_calls=tuple(dialect.from_model(call, request.tools) for call in reply.tool_calls),
            usage=self._prices.priced(reply.usage),
            stop="length" if is_cut else reply.stop,
            origin=dialect.origin,
            warnings=self._warnings(reply, prepared),
            provider_state={name: value for name, value in state.items() if value},
        )

    def _warnings(self, reply: Reply, prepared: _PreparedRequest) -> tuple[str, ...]:
        """What concerns the model is said once. What a reply has missed is said with that reply."""
        wire = prepared.wire
        window = self._ollama.tokens if self._ollama else None
        standing = [f"{self.name} does not take {what}, so {outcome}." for what, outcome in wire.changes.items()]
        if window and window < SMALL_WINDOW and wire.request.tools:
            standing.append(
                f"{self.name} has room for only {window:,} tokens, so it forgets early. {CONTEXT_SIZE_ADVICE}"
            )
        warnings = [warning for warning in standing if warning not in self._warned]
        self._warned.update(warnings)
        new_from = prepared.plan.new_from
        warnings += [
            f"{self.name} was not shown {omitted.file.name}: {reason}."
            for omitted, reason in prepared.files.omitted
            if omitted.at >= new_from or omitted.digest in prepared.plan.newly_refused
        ]
        for warning in warnings:
            log.warning(warning)
        counted = reply.usage.input_tokens
        if lost := truncation_warning(self.name, wire.request, counted, len(wire.body), is_exact=bool(window)):
            if CONTEXT_SIZE_ADVICE not in self._warned:
                log.warning(lost)
            self._warned.add(CONTEXT_SIZE_ADVICE)
            warnings.append(lost)
        return tuple(warnings)


async def _prepare_request(plan: RequestPlan, request: Request) -> _PreparedRequest:
    files = await fit_attachments(request.messages, plan.dialect.profile.files, plan.refused_files)
    if files.messages is not request.messages:
        request = request.replace(messages=files.messages)
    return _PreparedRequest(plan, files, plan.dialect.write(request, plan.state))


async def _next_plan(
    alike: list[_PreparedRequest], request: Request, fault: ProviderFailure, tried: set[int]
) -> RequestPlan | None:
    """`alike` were refused in the same words. Starting from the first undoes a change that did not help."""
    for refused in alike:
        for plan in alternative_plans(refused.plan, refused.wire, refused.files, fault):
            if hash((await _prepare_request(plan, request)).wire.body) not in tried:
                return plan
    return None


def _needs_responses_api(dialect: ProtocolAdapter) -> bool:
    """Whether tools have to go to the same server's Responses API, as the model has to reason or was asked to."""
    rule = dialect.profile.tools_with_reasoning
    cannot_stop = rule == "never" and "none" not in dialect.profile.efforts
    return cannot_stop or (rule != "always" and dialect.settings.reasoning not in (None, "none"))


def _server_tool_allowance(tools: Any) -> Usage:
    """The fees and tokens of as many uses as a request allows."""
    uses = {name: options.get("max_uses") or MAX_SERVER_TOOL_USES for name, options in tools.items()}
    return Usage(
        input_tokens=SERVER_RESULT_TOKENS * max(uses.values(), default=0),
        web_searches=uses.get("web_search", 0),
        containers=int("code_execution" in uses),
    )


async def receive_reply(
    endpoint: ModelEndpoint,
    body: bytes,
    reader: ResponseReader,
    draft: ReplyBuilder,
    credential: RequestCredential | None = None,
    headers: Mapping[str, str] | None = None,
) -> Reply:
    """Post a request and put its reply together. Raises `ProviderFailure`."""
    try:
        await endpoint.post(body, reader.take, lambda: draft.stop, credential=credential, headers=headers)
    except ProviderFailure as fault:
        if draft.stop is None or not fault.of_the_line:
            raise
        draft.repaired("The connection failed after the reply was whole.")
    reader.close()
    return draft.reply(len(body))
