"""The llm, code, tool and knowledge nodes.

Each acts by one keyed step, so the gateway, the budget and the journal apply as to any workflow.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.messages import ModelStreamHandler, Reply, Request
from tierline.foundation.javascript import require_javascript_engine, run_javascript
from tierline.foundation.models.model import Model
from tierline.foundation.text.redaction import SecretRedactor
from tierline.orchestration.workflows.flowgram.nodes.base import (
    ACTION_STEP_KEY,
    FlowGramNode,
    FlowGramNodeData,
    NodeSecrets,
    is_blank,
)
from tierline.orchestration.workflows.flowgram.schemas import Json, is_number, preview_json
from tierline.orchestration.workflows.flowgram.values import NULL_CONSTANT, FlowGramConstant, stringify

_API_KEY_PATH = "inputsValues.apiKey"


class FlowGramLLMNode(FlowGramNode):
    """It asks the agent's model, unless its `apiHost` is listed by name."""

    builtin_outputs = ("result",)
    is_action = True

    def __init__(self, data: FlowGramNodeData) -> None:
        super().__init__(data)
        key = self.values.pop("apiKey", NULL_CONSTANT)
        host = self.values.pop("apiHost", NULL_CONSTANT)
        data.content.pop("inputs", None)  # A default there may be the key again.
        if not isinstance(key, FlowGramConstant) or not isinstance(host, FlowGramConstant):
            raise UsageError(
                "Its apiKey and apiHost must be constants, as whatever passes between nodes is journalled. "
                "Leave them out to use the agent's model."
            )
        self._url = None if is_blank(host) else _allowed_api_host(str(host.value), data)
        if not is_blank(key):
            data.extract_secret("inputsValues", "apiKey", str(key.value))
        self.require("prompt")
        if self._url:
            self.require("modelName")
            match self.values.get("temperature"):
                case FlowGramConstant(value) if value is not None and not is_number(value):
                    raise UsageError(f"Its temperature must be a number, not {preview_json(value)}.")
        else:
            data.secrets.clear()
            self.values = {name: self.values[name] for name in ("systemPrompt", "prompt") if name in self.values}

    async def act(self, ctx: Context, inputs: Json, keys: NodeSecrets) -> Json:
        model = None
        if self._url:
            model = _FlowGramDocumentModel(
                f"openai-chat:{stringify(inputs.get('modelName'))}",
                base_url=self._url,
                api_key=keys.get(_API_KEY_PATH, ""),  # None would be the key in our own environment.
                temperature=inputs.get("temperature"),
            )
        if not (prompt := stringify(inputs.get("prompt"))).strip():
            raise ToolError("Its prompt came to nothing. Check what it refers to.")
        instructions = stringify(inputs.get("systemPrompt"))
        return {"result": await ctx.complete(ACTION_STEP_KEY, prompt, instructions=instructions, model=model)}


def _allowed_api_host(text: str, data: FlowGramNodeData) -> str | None:
    from tierline.capabilities.web.download import parse_web_url  # aiohttp is slow to import.

    if "@" in text or "?" in text:
        raise UsageError("Its apiHost holds a password or a query. Put the key in apiKey.")
    try:
        return str(url) if data.hosts.is_listed(url := parse_web_url(text)) else None
    except ToolError:
        return None


class _FlowGramDocumentModel(Model):
    """A document's own model. The journal is not taught its key, or a document could have any words struck out."""

    @property
    def secrets(self) -> Sequence[str]:
        return ()

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        reply = await super().reply(request, listener)
        redactor = SecretRedactor()
        redactor.add_secrets(super().secrets)
        cleaned: Reply = redactor.clean(reply) if redactor.may_contain_secret(msgspec.json.encode(reply)) else reply
        return cleaned


class FlowGramCodeNode(FlowGramNode):
    builtin_outputs = None
    is_action = True

    def __init__(self, data: FlowGramNodeData) -> None:
        super().__init__(data)
        if (language := data.get("script.language", str, "javascript")) != "javascript":
            raise UsageError(f"Its script is in {language!r:.40}. Write it in javascript.")
        self._source = data.get("script.content", str, "")
        if not self._source.strip():
            raise UsageError("Its script is empty. Write a function main({ params }).")
        require_javascript_engine()

    async def act(self, ctx: Context, inputs: Json, keys: NodeSecrets) -> Json:
        result = await ctx.record(ACTION_STEP_KEY, lambda: run_javascript(self._source, inputs))
        if result is None:
            return {}
        return result if isinstance(result, dict) else {"result": result}


class FlowGramToolNode(FlowGramNode):
    """One of the agent's own tools, with the inputs as its arguments."""

    builtin_outputs = ("result",)
    is_action = True

    def __init__(self, data: FlowGramNodeData) -> None:
        super().__init__(data)
        self._tool = data.get("tool", str)

    async def act(self, ctx: Context, inputs: Json, keys: NodeSecrets) -> Json:
        return {"result": await ctx.call(ACTION_STEP_KEY, self._tool, **inputs)}


class FlowGramKnowledgeNode(FlowGramNode):
    """The agent's `Knowledge`."""

    builtin_outputs = ("passages", "text")
    is_action = True

    def __init__(self, data: FlowGramNodeData) -> None:
        super().__init__(data)
        self._tool = data.get("tool", str, "search_knowledge")
        self.require("query")

    async def act(self, ctx: Context, inputs: Json, keys: NodeSecrets) -> Json:
        found: Any = await ctx.call(ACTION_STEP_KEY, self._tool, **inputs)
        try:
            texts = [f"[{passage['source']}]\n{passage['text']}" for passage in found["passages"]]
        except (TypeError, KeyError):
            raise ToolError(f"{self._tool} gave no passages. Name a Knowledge, or use a tool node.") from None
        return {"passages": found["passages"], "text": "\n\n".join(texts)}
