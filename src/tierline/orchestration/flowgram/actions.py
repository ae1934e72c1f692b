"""The nodes that act, each by one keyed step. So the gateway, the budget and the journal apply as to any workflow."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tierline.core.errors import ToolError, UsageError
from tierline.core.messages import Listener, Reply, Request
from tierline.foundation.javascript import require_engine, run_main
from tierline.foundation.models.model import Model
from tierline.foundation.redaction import Redactor
from tierline.orchestration.flowgram.node import ACT, Draft, Keys, Node, is_blank
from tierline.orchestration.flowgram.schemas import Json, is_number, shown
from tierline.orchestration.flowgram.values import NOTHING, Constant, written
from tierline.orchestration.scope import Scope

_KEY = "inputsValues.apiKey"


class Llm(Node):
    """It asks the agent's model, unless its `apiHost` is listed by name."""

    gives, acts = ("result",), True

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        key, host = self.values.pop("apiKey", NOTHING), self.values.pop("apiHost", NOTHING)
        draft.data.pop("inputs", None)  # A default there may be the key again.
        if not isinstance(key, Constant) or not isinstance(host, Constant):
            raise UsageError(
                "Its apiKey and apiHost must be constants, as whatever passes between nodes is journalled. "
                "Leave them out to use the agent's model."
            )
        self._url = None if is_blank(host) else _listed(str(host.value), draft)
        if not is_blank(key):
            draft.withhold("inputsValues", "apiKey", str(key.value))
        self.require("prompt")
        if self._url:
            self.require("modelName")
            warmth = self.values.get("temperature")
            if isinstance(warmth, Constant) and not (warmth.value is None or is_number(warmth.value)):
                raise UsageError(f"Its temperature must be a number, not {shown(warmth.value)}.")
        else:
            draft.keys.clear()
            self.values = {name: self.values[name] for name in ("systemPrompt", "prompt") if name in self.values}

    async def act(self, ctx: Scope, inputs: Json, keys: Keys) -> Json:
        model = None
        if self._url:
            # An empty key is no key. None would be the one in our own environment.
            name, key, temperature = written(inputs.get("modelName")), keys.get(_KEY, ""), inputs.get("temperature")
            model = _Guest(f"openai-chat:{name}", base_url=self._url, api_key=key, temperature=temperature)
        if not (prompt := written(inputs.get("prompt"))).strip():
            raise ToolError("Its prompt came to nothing. Check what it refers to.")
        instructions = written(inputs.get("systemPrompt"))
        return {"result": await ctx.complete(ACT, prompt, instructions=instructions, model=model)}


def _listed(text: str, draft: Draft) -> str | None:
    from tierline.capabilities.web.download import checked_url  # aiohttp is slow to import.

    if "@" in text or "?" in text:
        raise UsageError("Its apiHost holds a password or a query. Put the key in apiKey.")
    try:
        return str(url) if draft.hosts.names(url := checked_url(text)) else None
    except ToolError:
        return None


class _Guest(Model):
    """A document's own model. The journal is not taught its key, or a document could have any words struck out."""

    @property
    def secrets(self) -> Sequence[str]:
        return ()

    async def reply(self, request: Request, listener: Listener) -> Reply:
        reply, redactor = await super().reply(request, listener), Redactor()
        redactor.learn(super().secrets)
        cleaned: Reply = redactor.clean(reply) if redactor.finds(msgspec.json.encode(reply)) else reply
        return cleaned


class Code(Node):
    gives, acts = None, True

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        if (language := draft.get("script.language", str, "javascript")) != "javascript":
            raise UsageError(f"Its script is in {language!r:.40}. Write it in javascript.")
        self._source = draft.get("script.content", str, "")
        if not self._source.strip():
            raise UsageError("Its script is empty. Write a function main({ params }).")
        require_engine()

    async def act(self, ctx: Scope, inputs: Json, keys: Keys) -> Json:
        result = await ctx.record(ACT, lambda: run_main(self._source, inputs))
        return result if isinstance(result, dict) else {} if result is None else {"result": result}


class Call(Node):
    """One of the agent's own tools, with the inputs as its arguments."""

    gives, acts = ("result",), True

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._tool = draft.get("tool", str)

    async def act(self, ctx: Scope, inputs: Json, keys: Keys) -> Json:
        return {"result": await ctx.call(ACT, self._tool, **inputs)}


class Search(Node):
    """The agent's `Knowledge`."""

    gives, acts = ("passages", "text"), True

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._tool = draft.get("tool", str, "search_knowledge")
        self.require("query")

    async def act(self, ctx: Scope, inputs: Json, keys: Keys) -> Json:
        found: Any = await ctx.call(ACT, self._tool, **inputs)
        try:
            texts = [f"[{passage['source']}]\n{passage['text']}" for passage in found["passages"]]
        except (TypeError, KeyError):
            raise ToolError(f"{self._tool} gave no passages. Name a Knowledge, or use a tool node.") from None
        return {"passages": found["passages"], "text": "\n\n".join(texts)}
