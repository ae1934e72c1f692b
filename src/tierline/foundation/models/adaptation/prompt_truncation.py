"""Guards against servers that truncate a long prompt and still answer 200.

Ollama can be asked for its context window, so a prompt that would not fit is never sent to it. With any other
server, only its count of the prompt's tokens shows that something was lost.
"""

import re
from collections.abc import Mapping
from itertools import islice

from tierline.core.json_values import as_text
from tierline.core.messages import Encodable, Reply, Request, ToolSpec, cache_of
from tierline.foundation.models.adaptation.ollama import fetch_context_window
from tierline.foundation.models.transport.failures import ProviderFailure

CONTEXT_SIZE_ADVICE = (
    "Raise the server's context size. For Ollama, start it with OLLAMA_CONTEXT_LENGTH=32768, "
    "or set num_ctx in a Modelfile; for llama.cpp, use --ctx-size; in LM Studio, set the context length."
)
SMALL_WINDOW = 16_000  # Tokens. An agent with tools needs more.
REPLY_RESERVE_TOKENS = 256
# Tokenizers split text about here before they merge anything, so each piece is at least one token.
_PRETOKEN_PATTERN = re.compile(r"[^\w\s]?[^\W\d]{1,16}|\d{1,3}|[^\w\s]{1,64}|\n +")


def min_prompt_tokens(request: Request) -> int:
    """A lower bound for the tokens of a prompt, whatever the tokenizer."""
    parts = (*request.tools, *request.messages)
    return len(_PRETOKEN_PATTERN.findall(request.instructions)) + sum(map(_min_part_tokens, parts))


def surely_exceeds(text: str, tokens: int) -> bool:
    """Whether the text has more tokens than that, whatever the tokenizer."""
    return len(text) > tokens and any(islice(_PRETOKEN_PATTERN.finditer(text), tokens, None))


def _min_part_tokens(part: Encodable) -> int:
    cache = cache_of(part)
    if _PRETOKEN_PATTERN not in cache:
        if isinstance(part, ToolSpec):
            text = f"{part.name} {part.description}"  # Servers render a schema in ways of their own.
        else:
            calls = part.tool_calls if isinstance(part, Reply) else ()
            text = " ".join([getattr(part, "text", ""), *(as_text(call.arguments) for call in calls)])
        cache[_PRETOKEN_PATTERN] = len(_PRETOKEN_PATTERN.findall(text))
    return int(cache[_PRETOKEN_PATTERN])


def truncation_warning(model: str, request: Request, counted: int, size: int, *, is_exact: bool) -> str | None:
    """`size` is the request's bytes. Unless the count `is_exact`, a tiny one is taken for a placeholder."""
    min_credible = 1 if is_exact else 256
    if not min_credible <= counted < size / 5:  # A token is about four bytes.
        return None
    lower_bound = min_prompt_tokens(request)
    if counted + 32 >= 0.85 * lower_bound:
        return None
    return f"{model} read {counted:,} tokens of a prompt that has at least {lower_bound:,}. {CONTEXT_SIZE_ADVICE}"


class OllamaContextGuard:
    """The window that one Ollama server gives one model."""

    def __init__(self, base_url: str, model: str) -> None:
        self.window: int | None = None
        self._base_url = base_url
        self._model = model
        self._is_confirmed = False  # Whether a reply has come, after which the window need not be fetched again.
        self._token_ratio = 1.15  # The server's count, divided by `min_prompt_tokens`.

    async def check(self, request: Request, headers: Mapping[str, str]) -> None:
        """Raises `ProviderFailure` if the prompt would be cut."""
        # Before a refusal it is asked again, as the server may have been started anew with a larger window.
        if not self._is_confirmed or not self._fits(request):
            self.window = await fetch_context_window(self._base_url, self._model, headers) or self.window
        if not self._fits(request):
            raise self._overflow()

    def record_usage(self, request: Request, counted: int) -> None:
        """Learn from the server's count of a prompt. Raises `ProviderFailure` if the prompt filled the window."""
        self._is_confirmed = True
        if self.window and (lower_bound := min_prompt_tokens(request)) > self.window // 4:
            self._token_ratio = min(2.0, max(1.0, (counted - _template_overhead_tokens(request)) / lower_bound))
        if self.window and counted in (self.window - 1, self.window):
            raise self._overflow()

    def _fits(self, request: Request) -> bool:
        if self.window is None:
            return True
        estimate = self._token_ratio * min_prompt_tokens(request) + _template_overhead_tokens(request)
        return estimate + REPLY_RESERVE_TOKENS <= self.window

    def _overflow(self) -> ProviderFailure:
        description = f"gives {self._model} a context window of {self.window:,} tokens, and would cut this prompt short"
        return ProviderFailure("overflow", description, CONTEXT_SIZE_ADVICE)


def _template_overhead_tokens(request: Request) -> int:
    """The tokens of the chat template and of the tools' schemas."""
    return 5 * len(request.messages) + sum(len(as_text(tool.parameters)) // 4 for tool in request.tools)
