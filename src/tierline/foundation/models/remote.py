"""A model on a server. A reply is returned only if the server said that it was whole."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace

import msgspec

from tierline.core.errors import ModelError
from tierline.core.messages import Listener, Reply, Request, Terms
from tierline.core.values import digest
from tierline.foundation.models.account import Account
from tierline.foundation.models.protocols import DIALECTS
from tierline.foundation.models.protocols.dialect import Reader
from tierline.foundation.models.reading.draft import Draft
from tierline.foundation.models.transport.faults import Fault
from tierline.foundation.models.transport.http import Endpoint

log = logging.getLogger("tierline.warnings")

MORE_CONTEXT = (
    "Raise the server's context size. For Ollama, start it with OLLAMA_CONTEXT_LENGTH=32768, "
    "or set num_ctx in a Modelfile; for llama.cpp, use --ctx-size; in LM Studio, set the context length."
)


class Remote:
    def __init__(self, account: Account, model: str) -> None:
        self.name = f"{account.provider}:{model}"
        self.secrets = account.secrets
        self._account, self._prices = account, account.prices(model)
        entry, settings = account.entry, account.settings
        origin = digest((self.name, entry.protocol, account.base_url))[:8]
        if entry.own_models and not re.match(entry.own_models, model) and not account.first_party:
            entry = msgspec.structs.replace(entry, max_tokens_field="max_tokens")  # Some servers ignore the newer name.
        self._dialect = DIALECTS[entry.protocol](model, entry, settings, origin)
        self._endpoint = account.endpoint(self._dialect.path, self._dialect.headers)
        self._warned = False
        self._terms = Terms(
            self._prices.usd,
            settings.max_tokens,
            256 + (settings.reasoning if isinstance(settings.reasoning, int) else 0),
            settings.requests_per_minute,
            settings.tokens_per_minute,
        )

    @property
    def window(self) -> int | None:
        return self._prices.window

    async def reply(self, request: Request, listener: Listener) -> Reply:
        """Make one attempt, and another for each optional field that the server refuses."""
        dialect, dig = self._dialect, not self._account.first_party
        while True:
            most = await listener.attempt(self.name, self._terms) or dialect.settings.max_tokens
            draft = Draft(request, listener, thinking=dig, calls=dig and dialect.settings.tool_choice != "none")
            body = dialect.body(request.replace(max_tokens=most) if most else request)
            for field in sorted(dialect.refused):
                draft.repaired(f"The server refuses {field}, so it was left out.")
            try:
                reply = await receive(self._endpoint, body, dialect.reader(draft), draft)
            except Fault as fault:
                error = self._account.explain(self._endpoint, fault)
                error.usage = draft.usage and self._prices.priced(draft.usage)
                if not (refused := _refused(dialect.OPTIONAL, error, body) - dialect.refused):
                    raise error from None
                dialect = replace(dialect, refused=dialect.refused | refused)
                await listener.failed(error)
            else:
                if dialect.refused > self._dialect.refused:  # Only now is it known that those were the fault.
                    self._dialect = dialect
                if reply.usage.output_tokens == most and not reply.tool_calls:
                    reply = msgspec.structs.replace(reply, stop="length")  # Not every server says so.
                usage, warnings = self._prices.priced(reply.usage), self._warnings(request, reply, len(body))
                return msgspec.structs.replace(reply, origin=dialect.origin, usage=usage, warnings=warnings)

    def _warnings(self, request: Request, reply: Reply, size: int) -> tuple[str, ...]:
        """Some servers drop part of a long prompt and answer 200. Only their count of its tokens shows it."""
        counted = reply.usage.input_tokens
        if not 256 <= counted < size / 6:  # No window is smaller, and a token is about four bytes.
            return ()
        words = " ".join([request.instructions, *(message.text for message in request.messages)]).encode().split()
        least = max(len(words), sum(map(len, words)) // 8)
        if counted >= 0.9 * least:
            return ()
        warning = f"{self.name} read {counted:,} tokens of a prompt that has at least {least:,}. {MORE_CONTEXT}"
        if not self._warned:
            log.warning(warning)
        self._warned = True
        return (warning,)


async def receive(endpoint: Endpoint, body: bytes, reader: Reader, draft: Draft) -> Reply:
    """Post a request and put its reply together. Raises `Fault`."""
    try:
        await endpoint.post(body, reader.take, lambda: draft.stop)
    except Fault as fault:
        if draft.stop is None or not fault.of_the_line:
            raise
        draft.repaired("The connection failed after the reply was whole.")
    reader.close()
    return draft.reply(len(body))


def _refused(optional: Mapping[str, str], error: ModelError, body: bytes) -> set[str]:
    if error.kind != "request" or error.status not in (400, 422):
        return set()
    words = str(error).partition(" ")[2]  # Without the address.
    return {
        field
        for field, pattern in optional.items()
        if re.search(pattern, words, re.IGNORECASE) and f'"{field}":'.encode() in body
    }
