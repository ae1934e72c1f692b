"""The public `Model` class, which picks a backend from a `provider:name` string.

Configuration that cannot work is rejected here, before any request is sent.
"""

import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from tierline.core.errors import UsageError
from tierline.core.history import History
from tierline.core.messages import ModelBackend, ModelStreamHandler, Reply, Request
from tierline.core.type_variables import AnswerT
from tierline.foundation.files.attachments import AttachmentSources
from tierline.foundation.models.chat import ChatEvent, ChatTool, ModelChat, ModelCompletion
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.foundation.models.retry import FallbackEntry, reply_with_fallback
from tierline.foundation.models.settings import ApiKey, ModelOptions, validate_model_settings

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class Model:
    """A model, named as `provider:name`. Give it to an `Agent`, or ask it directly with `complete`.

    A setting that the model does not accept is mapped to the nearest that it does, or left out, with one warning.

    Args:
        spec: Such as `anthropic:NAME`, `ollama:NAME` or `local`. By default `$TIERLINE_MODEL`, or else the usual model
            of the first provider whose key is set, or else `local`.
        base_url: The server, as that provider's own SDK takes it.
        api_key: Text, or a function (sync or async) that is asked before each request. By default the provider's
            variable, such as `$OPENAI_API_KEY`, or else the default credentials of its cloud.
        fallback: Models to try, in order, when this one fails. One given as a spec shares `retries` and `timeout`.
        wire_log: A file for raw requests and responses, with keys redacted. By default `$TIERLINE_WIRE_LOG`.
        providers: More providers, or changes to known ones, as tierline.toml's `[providers]` has them.
        retries: Further attempts after a failure that may pass. By default 2.
        timeout: Seconds that a server may stay silent. By default 300, and for Gemini 1,200.
        temperature, top_p, max_tokens, stop: Sampling.
        reasoning: An effort, from "none" to "max", or a budget of tokens.
        tool_choice: "auto", "none", "required" or a tool's name. The last two hold until results are sent.
        cache: Whether to ask for prompt caching, where that has to be asked for. By default True.
        headers: More HTTP headers.
        extra_body: More fields for the request, merged into ours. None takes one away.
        price: Dollars for a million tokens of `input`, `output`, `cache_read` and `cache_write`.
        window: The context size in tokens.
        requests_per_minute, tokens_per_minute: For all the agents of one store that use one key. A request waits.
        server_tools: The provider's own "web_search", "web_fetch" and "code_execution", as a list, or as a mapping to
            the provider's options for each. They run outside the gateway, so no policy applies to them.
        base_model: The model behind a deployment's name or an ARN. It decides the prices and what is sent.

    Attributes:
        base_url: The server's address without its query, which may hold a key. None for the embedded model.

    Example:
        model = Model("openai:gpt-5", reasoning="low", timeout=60)
        print((await model.complete("Name a colour.")).text)
    """

    def __init__(
        self,
        spec: str | None = None,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        fallback: "Sequence[Model | str] | Model | str" = (),
        wire_log: str | os.PathLike[str] | None = None,
        providers: Mapping[str, Mapping[str, Any]] | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        self._arguments: dict[str, Any] = {"base_url": base_url, "api_key": api_key, "fallback": fallback, **options}
        self._shared_arguments: dict[str, Any] = {"wire_log": wire_log, "providers": providers}
        self.chosen_by: str | None = None  # The variable or stored key that chose the model, if none was named.
        self.base_url: str | None = None
        settings = validate_model_settings(options)
        catalogue = ProviderCatalogue(providers)
        if spec is None:
            spec, self.chosen_by = catalogue.default()
            if (base_url or api_key) and self.chosen_by != "TIERLINE_MODEL":
                raise UsageError("A base URL or key was given, but no model. Name one, such as openai-chat:NAME.")
        backend: ModelBackend
        if provider_of(spec) == "local":
            from tierline.foundation.models.local import LocalModelBackend

            if base_url or api_key:
                raise UsageError("The embedded model has no base URL or key. For a server, name openai-chat:NAME.")
            backend = LocalModelBackend(spec.partition(":")[2].strip() or None, settings)
        else:
            from tierline.foundation.models.http_model import HTTPModelBackend
            from tierline.foundation.models.providers.account import ProviderAccount

            name, config, model = catalogue.find(spec)
            account = ProviderAccount(name, config, settings, base_url, api_key, os.fspath(wire_log or ""))
            backend = HTTPModelBackend(account, model)
            self.base_url = account.base_url
        self._fallback_chain = [FallbackEntry(backend, settings.retries)]
        fallbacks = [fallback] if isinstance(fallback, Model | str) else fallback
        for other in fallbacks:
            if isinstance(other, str):
                inherited = {name: value for name, value in self._arguments.items() if name in ("retries", "timeout")}
                other = Model(other, **inherited, **self._shared_arguments)
            self._fallback_chain += other._fallback_chain

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    @property
    def name(self) -> str:
        """The model's name, as the journal has it."""
        return self._fallback_chain[0].backend.name

    @property
    def window(self) -> int | None:
        """The context size in tokens, if it is known."""
        return self._fallback_chain[0].backend.window

    @property
    def secrets(self) -> Sequence[str]:
        return [secret for entry in self._fallback_chain for secret in entry.backend.secrets]

    def replace(self, spec: str | None = None, **changes: Any) -> "Model":
        """A model like this one, but for the changes. One of another provider takes over no server, key or setting.

        Example:
            patient = model.replace(timeout=600, retries=5)
        """
        kept = self._arguments if spec is None or provider_of(spec) == provider_of(self.name) else {}
        if spec not in (None, self.name):
            kept = {name: value for name, value in kept.items() if name not in ("price", "window", "base_model")}
        return Model(spec or self.name, **self._shared_arguments | kept | changes)

    async def complete(
        self,
        prompt: str,
        *,
        output: "TypeForm[AnswerT] | None" = None,
        instructions: str = "",
        files: AttachmentSources = (),
        tools: Sequence[ChatTool] = (),
    ) -> ModelCompletion[AnswerT]:
        """Get one reply, with no agent and no journal. Raises `ModelError` if that fails.

        Args:
            prompt: What to say.
            output: The type of the answer. One that does not fit is sent back twice at most.
            instructions: The system prompt.
            files: Images, PDFs and text files, each as a path, a `File` or an open file.
            tools: What the model may call. The calls are returned, and not run.

        Example:
            reply = await model.complete("Three of A-17, please", output=Order)
            print(reply.output.units)
        """
        return await self.chat(instructions=instructions, tools=tools).send(prompt, files=files, output=output)

    def stream(
        self,
        prompt: str,
        *,
        output: "TypeForm[AnswerT] | None" = None,
        instructions: str = "",
        files: AttachmentSources = (),
        tools: Sequence[ChatTool] = (),
    ) -> AsyncGenerator[ChatEvent[AnswerT], None]:
        """As `complete`, giving text and reasoning as they come. The last event has `.result`.

        Example:
            async for event in model.stream("Name a colour."):
                if event.type == "text.delta":
                    print(event.text, end="")
        """
        return self.chat(instructions=instructions, tools=tools).stream(prompt, files=files, output=output)

    def chat(
        self,
        *,
        instructions: str = "",
        tools: Sequence[ChatTool] = (),
        history: History = (),
    ) -> ModelChat:
        """A conversation that is kept in memory, and begins with `history`.

        Example:
            chat = model.chat(instructions="You keep the stock.")
            print((await chat.send("Hello")).text)
        """
        return ModelChat(self, instructions, tools, history)

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        return await reply_with_fallback(self._fallback_chain, request, listener)


def provider_of(spec: str) -> str:
    return spec.partition(":")[0].strip().lower()
