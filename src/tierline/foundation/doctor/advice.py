"""Advice for each problem that the doctor finds.

Advice about a server is given only where the model may be running on that server.
"""

import re

from tierline.core.errors import ModelError
from tierline.foundation.models.model import provider_of
from tierline.foundation.models.parsing.repairs import ReplyRepair
from tierline.foundation.models.providers.catalogue import ProviderCatalogue

_SERVER_NAMES = {"ollama": "Ollama", "llamacpp": "llama.cpp", "vllm": "vLLM"}
_NOT_FOUND_ADVICE = {
    "aws": "Check the model's id, and that this endpoint of Bedrock serves it in this region.",
    "google": "Check the model's name, the project, and that GOOGLE_CLOUD_LOCATION serves the model.",
    "azure": "Check the resource's endpoint, and that it has a deployment of this name.",
}


class DoctorAdvice:
    """Advice for one model. Unless its provider says which server it is on, there is some for each of the usual."""

    stream = "Turn streaming on in the server, or in the gateway in front of it."
    template = "Check that this is a chat model, and that the server has its chat template."
    thinking = 'Set reasoning = "low" or "none" under [model_settings] in tierline.toml, and run this again.'
    slow = "Raise timeout under [model_settings] in tierline.toml, as long sessions will need too, or lower --context."
    other = "Tierline makes up for this each time. A newer version of the server may not need that."
    one_call = (
        "Use a model and chat template that take several calls in a turn, or turn that off: "
        "set extra_body = { parallel_tool_calls = false } under [model_settings] in tierline.toml."
    )

    def __init__(self, model: str) -> None:
        self._provider = provider_of(model)
        config = ProviderCatalogue().entries.get(self._provider)
        self._cloud = config.cloud if config else None
        self.tools = self._with_server_advice(
            "Use a model that was trained for tools.",
            ollama="`ollama show MODEL` has to list tools among its capabilities.",
            llamacpp="start it with --jinja, and with --chat-template-file if the model's own template lacks tools.",
            vllm="start it with --enable-auto-tool-choice and the model's --tool-call-parser.",
        )
        self.results = self._with_server_advice(
            "Use a stronger model, or a chat template that shows it the results of tools.",
            llamacpp="name one with --chat-template-file.",
            vllm="name one with --chat-template.",
        )
        self.parallel = self._with_server_advice(
            "Agents still work, in more steps. Not every model can make several calls at once.",
            llamacpp="set extra_body = { parallel_tool_calls = true } under [model_settings] in tierline.toml.",
        )
        self.schema = "Use a stronger model, or a server and protocol that apply JSON schemas."
        if self._provider != "local" and not self._cloud:
            self.schema += " llama.cpp and Ollama do so over Chat Completions (openai-chat:NAME)."
        general = "Raise the server's context size, or use a model with more room."
        self.context = self._with_server_advice(
            "Use a model with more room." if self._cloud else general,
            ollama="start it with OLLAMA_CONTEXT_LENGTH=64000, or put PARAMETER num_ctx 64000 in a Modelfile; "
            "a request to /v1 cannot set it.",
            llamacpp="raise --ctx-size.",
            vllm="raise --max-model-len.",
        )

    def for_error(self, error: ModelError, topic: str = "", fix: str = "") -> tuple[str, str]:
        """What happened, and what to do: `fix` if the request itself is at fault, or the server speaks of `topic`."""
        what, _, advice = str(error).rpartition(". ")  # Its last sentence is shown apart, as the fix.
        if not what:
            return advice, "Put that right and run this again."
        on_topic = error.status == 500 and re.search(topic, what.partition(" ")[2], re.IGNORECASE)
        if error.status and error.advice and error.kind in ("request", "overflow"):
            return f"{what}.", advice  # The error is a known one, with a remedy of its own.
        if fix and (error.kind in ("request", "malformed") or on_topic):
            advice = fix
        elif error.status in (404, 405) and self._cloud:
            advice = _NOT_FOUND_ADVICE[self._cloud]
        elif error.status in (404, 405):
            ending = "has no /v1" if self._provider == "anthropic" else "ends in /v1"
            advice = f"Check that the server has a model of this name, and the base URL: as a rule it {ending}."
            if self._provider == "openai":
                advice += " For a server that has only Chat Completions, name the model as openai-chat:NAME."
        elif error.kind == "overflow":
            advice = self.context
        return f"{what}.", advice

    def for_repair(self, repair: str) -> str | None:
        if repair == ReplyRepair.CALL_IN_TEXT:
            return self._with_server_advice(
                "Have the server read calls itself.",
                ollama="use a model whose template is made for tools.",
                llamacpp="start it with --jinja.",
                vllm="start it with --enable-auto-tool-choice and the model's --tool-call-parser.",
            )
        if repair == ReplyRepair.THINKING_IN_TEXT:
            return self._with_server_advice(
                "Have the server set thinking apart.",
                llamacpp="start it with --reasoning-format deepseek.",
                vllm="start it with the model's --reasoning-parser.",
            )
        if repair == ReplyRepair.USAGE_ESTIMATED:
            return "Budgets rest on estimates until the server reports usage in its streams. Update it."
        return None

    def _with_server_advice(self, general: str, **specific: str) -> str:
        known = self._provider in _SERVER_NAMES or self._provider == "local" or self._cloud
        names = [name for name in specific if name == self._provider or not known]
        return " ".join([general, *(f"For {_SERVER_NAMES[name]}, {specific[name]}" for name in names)])
