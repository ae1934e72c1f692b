"""The backend for a model on an HTTP server. A reply is returned only if the server said it was complete."""

import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from tierline.core.errors import ModelError, UsageError
from tierline.core.json_values import digest
from tierline.core.messages import FREE, ModelLimits, ModelStreamHandler, Reply, Request, Usage
from tierline.foundation.models.adaptation.attachments import FittedAttachments, fit_attachments
from tierline.foundation.models.adaptation.profiles import profile_for
from tierline.foundation.models.adaptation.prompt_truncation import (
    CONTEXT_SIZE_ADVICE,
    SMALL_WINDOW,
    OllamaContextGuard,
    truncation_warning,
)
from tierline.foundation.models.parsing.repairs import ReplyRepair
from tierline.foundation.models.parsing.reply_builder import ReplyBuilder
from tierline.foundation.models.protocols import PROTOCOL_ADAPTERS
from tierline.foundation.models.protocols.base import MAX_SERVER_TOOL_USES, ProtocolAdapter, ResponseReader, WireRequest
from tierline.foundation.models.protocols.request_encoder import encode_request
from tierline.foundation.models.providers.account import ProviderAccount
from tierline.foundation.models.request_recovery import RequestPlan, alternative_plans
from tierline.foundation.models.transport.endpoint import ModelEndpoint
from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.models.transport.request_credential import RequestCredential

log = logging.getLogger("tierline.warnings")

MAX_RECOVERIES = 8  # Changed requests that follow one that was rejected.
REASONING_TOKENS = 32_000  # Room for the reply of a model that thinks, if its own limit is not known.
SERVER_RESULT_TOKENS = 8000  # About what one use of a server tool adds to the prompt.
OLLAMA_PORT = 11434


class _ProtocolRoute:
    """One protocol to the model. Its adapter is replaced when a rejection has shown what the server does not take."""

    def __init__(self, account: ProviderAccount, model: str, protocol: str) -> None:
        config = account.config
        if config.own_models and not re.match(config.own_models, model) and not account.first_party:
            config = replace(config, max_tokens_field="max_tokens")  # Some servers ignore the newer name.
        origin = digest((f"{account.provider}:{model}", protocol, account.base_url))[:8]
        profile = profile_for(account.provider, protocol, account.settings.base_model or model)
        self.adapter = PROTOCOL_ADAPTERS[protocol](model, config, account.settings, origin, profile)
        self.endpoint = account.endpoint(self.adapter.path)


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
        self._route = _ProtocolRoute(account, model, account.config.protocol)
        adapter = self._route.adapter
        if not adapter.profile.known and (setting := next(iter(adapter.adapted.changes), None)):
            raise UsageError(
                f"The {account.config.protocol} protocol has no {setting}. If your server has a field for it, put that "
                "in extra_body. If this is a known model under another name, give its usual name as base_model."
            )
        self._route_for_tools = _ProtocolRoute(account, model, "responses") if _needs_responses_api(adapter) else None
        self._supports_responses = False
        is_ollama = adapter.profile.ask_ollama_for_window or f":{OLLAMA_PORT}/" in account.base_url
        self._ollama: OllamaContextGuard | None = None
        if is_ollama and account.base_url.endswith("/v1"):
            self._ollama = OllamaContextGuard(account.base_url, model)
        self._warned: set[str] = set()

    @property
    def window(self) -> int | None:
        windows = (self._prices.window, self._ollama.window if self._ollama else None)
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
            if self._supports_responses or not (error.kind == "request" or error.status in (403, 501)):
                raise
            rejection = error
        else:
            self._supports_responses = True
            return reply
        await listener.failed(rejection)
        try:
            reply = await self._reply(self._route, request, listener)
        except ModelError as error:
            if error.kind == "request" and rejection.status == 400:
                raise rejection from None
            raise
        self._route_for_tools = None
        return reply

    async def _reply(self, route: _ProtocolRoute, request: Request, listener: ModelStreamHandler) -> Reply:
        """Make one attempt, and another for each rejection that a change to the request may overcome."""
        plan = RequestPlan.for_request(request, route.adapter)
        first_adapter = plan.adapter
        tried: set[int] = set()
        rejected: dict[str, list[_PreparedRequest]] = {}  # By the server's words.
        while True:
            credential, limited = await self._start_attempt(route, plan.adapter, request, listener)
            prepared = await _prepare_request(plan, limited, self.window)
            builder = self._reply_builder(prepared, listener)
            try:
                reply = await self._exchange(route.endpoint, prepared, credential, builder)
            except ProviderFailure as failure:
                error = self._account.explain(route.endpoint, failure)
                error.unmetered = builder.estimate_partial_usage(len(prepared.wire.body)) or failure.unmetered
                error.usage = builder.usage and self._prices.with_cost(builder.total_usage())
                tried.add(hash(prepared.wire.body))
                alike = rejected.setdefault(failure.description, [])
                alike.append(prepared)
                may_recover = len(tried) <= MAX_RECOVERIES
                next_plan = await _next_plan(alike, limited, failure, tried, self.window) if may_recover else None
                if next_plan is None:
                    raise error from None
                plan = next_plan
                await listener.failed(error)
            else:
                if plan.adapter is not first_adapter:  # Only now is it known that the changes were needed.
                    route.adapter = plan.adapter
                return self._finish_reply(reply, prepared, request)

    async def _start_attempt(
        self, route: _ProtocolRoute, adapter: ProtocolAdapter, request: Request, listener: ModelStreamHandler
    ) -> tuple[RequestCredential, Request]:
        """Wait for the rate limit, and return the request with the limit that the budget sets on its reply."""
        try:
            credential = await self._account.credential()
        except ProviderFailure as failure:
            await listener.attempt(self.name, FREE)  # So that its failure is on record.
            raise self._account.explain(route.endpoint, failure) from None
        max_tokens = await listener.attempt(self.name, self._limits(adapter, credential))
        return credential, request.replace(max_tokens=max_tokens) if max_tokens else request

    def _limits(self, adapter: ProtocolAdapter, credential: RequestCredential) -> ModelLimits:
        settings = adapter.settings
        budget = settings.reasoning_budget
        reasoning_limit = REASONING_TOKENS + budget if adapter.adapted.may_reason else None
        return ModelLimits(
            usd=self._prices.usd,
            max_tokens=settings.max_tokens,
            min_tokens=256 + budget,
            requests_per_minute=settings.requests_per_minute,
            tokens_per_minute=settings.tokens_per_minute,
            account=credential.identity,
            output_limit=adapter.profile.max_output_tokens or reasoning_limit,
            server_tools=_server_tool_allowance(settings.server_tools),
        )

    def _reply_builder(self, prepared: _PreparedRequest, listener: ModelStreamHandler) -> ReplyBuilder:
        adapter = prepared.plan.adapter
        find_thinking = not self._account.first_party
        find_calls = find_thinking and adapter.settings.tool_choice != "none"
        builder = ReplyBuilder(prepared.wire.request, listener, find_thinking=find_thinking, find_calls=find_calls)
        builder.state |= {**prepared.plan.state, "continuation": None}
        for field in sorted(adapter.rejected_fields):
            builder.note_repair(f"The server refuses {field}, so it was left out.")
        return builder

    async def _exchange(
        self, endpoint: ModelEndpoint, prepared: _PreparedRequest, credential: RequestCredential, builder: ReplyBuilder
    ) -> Reply:
        if self._ollama:
            await self._ollama.check(prepared.wire.request, {**credential.headers, **self._account.settings.headers})
        reader = prepared.plan.adapter.create_reader(builder)
        reply = await receive_reply(endpoint, prepared.wire.body, reader, builder, credential, prepared.wire.headers)
        if self._ollama:
            self._ollama.record_usage(prepared.wire.request, reply.usage.input_tokens)
        return reply

    def _finish_reply(self, reply: Reply, prepared: _PreparedRequest, request: Request) -> Reply:
        adapter = prepared.plan.adapter
        state = reply.provider_state | {"prefix": prepared.wire.prefix, "refused_files": prepared.files.refused}
        # Not every server says that a reply met its limit.
        at_limit = reply.usage.output_tokens == adapter.max_tokens(prepared.wire)
        is_truncated = at_limit and reply.stop == "end" and not reply.tool_calls
        return replace(
            reply,
            tool_calls=tuple(adapter.from_model(call, request.tools) for call in reply.tool_calls),
            usage=self._prices.with_cost(reply.usage),
            stop="length" if is_truncated else reply.stop,
            origin=adapter.origin,
            warnings=self._warnings(reply, prepared),
            provider_state={name: value for name, value in state.items() if value},
        )

    def _warnings(self, reply: Reply, prepared: _PreparedRequest) -> tuple[str, ...]:
        """A warning about the model is given once. One about what a reply has missed is given with that reply."""
        wire = prepared.wire
        window = self._ollama.window if self._ollama else None
        about_model = [f"{self.name} does not take {what}, so {outcome}." for what, outcome in wire.changes.items()]
        if window and window < SMALL_WINDOW and wire.request.tools:
            about_model.append(
                f"{self.name} has room for only {window:,} tokens, so it forgets early. {CONTEXT_SIZE_ADVICE}"
            )
        warnings = [warning for warning in about_model if warning not in self._warned]
        self._warned.update(warnings)
        new_from = prepared.plan.new_from
        warnings += [
            f"{self.name} was not shown {omitted.file.name}: {reason}."
            for omitted, reason in prepared.files.omitted
            if omitted.message_index >= new_from or omitted.digest in prepared.plan.newly_refused
        ]
        for warning in warnings:
            log.warning(warning)
        counted = reply.usage.input_tokens
        if truncation := truncation_warning(self.name, wire.request, counted, len(wire.body), is_exact=bool(window)):
            if CONTEXT_SIZE_ADVICE not in self._warned:
                log.warning(truncation)
            self._warned.add(CONTEXT_SIZE_ADVICE)
            warnings.append(truncation)
        return tuple(warnings)


async def _prepare_request(plan: RequestPlan, request: Request, window: int | None) -> _PreparedRequest:
    files = await fit_attachments(request.messages, plan.adapter.profile.files, plan.refused_files, window)
    if files.messages is not request.messages:
        request = request.replace(messages=files.messages)
    return _PreparedRequest(plan, files, encode_request(plan.adapter, request, plan.state))


async def _next_plan(
    alike: list[_PreparedRequest], request: Request, failure: ProviderFailure, tried: set[int], window: int | None
) -> RequestPlan | None:
    """The `alike` requests got the same error. Starting from the first undoes a change that did not help."""
    for prepared in alike:
        for plan in alternative_plans(prepared.plan, prepared.wire, prepared.files, failure):
            if hash((await _prepare_request(plan, request, window)).wire.body) not in tried:
                return plan
    return None


def _needs_responses_api(adapter: ProtocolAdapter) -> bool:
    """Whether tools have to go to the same server's Responses API, as the model has to reason or was asked to."""
    rule = adapter.profile.tools_with_reasoning
    cannot_stop = rule == "never" and "none" not in adapter.profile.efforts
    return cannot_stop or (rule != "always" and adapter.settings.reasoning not in (None, "none"))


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
    builder: ReplyBuilder,
    credential: RequestCredential | None = None,
    headers: Mapping[str, str] | None = None,
) -> Reply:
    """Post a request and put its reply together. Raises `ProviderFailure`."""
    try:
        await endpoint.post(body, reader.feed, lambda: builder.stop is not None, credential=credential, headers=headers)
    except ProviderFailure as failure:
        if builder.stop is None or not failure.connection_lost:
            raise
        builder.note_repair(ReplyRepair.CONNECTION_LOST_AT_END)
    reader.close()
    return builder.build(len(body))
