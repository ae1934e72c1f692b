"""Each rule refuses the request that breaks it, and lets its nearest legal neighbour pass."""

import aiohttp
import pytest

from tests.support.strict_requests import PDF, PNG, PROTOCOLS, data_url, encoded
from tierline.core.messages import Reply
from tierline.testing import StrictProvider, call

OBJECT = {"type": "object"}
OPEN = OBJECT | {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
CLOSED = OPEN | {"additionalProperties": False}
USER = {"role": "user", "content": "go"}
SAID = {"role": "assistant", "content": "Hi"}
KEYS = {"Authorization": "Bearer k", "x-goog-api-key": "k", "anthropic-version": "2026-10-21"}


class Chat:
    path = "/chat/completions"
    user, said, silent = USER, SAID, SAID | {"content": ""}

    def body(self, turns, model):
        return {"model": model, "messages": turns}

    def calls(self, *ids, name="stock", arguments="{}"):
        calls = [{"id": id, "type": "function", "function": {"name": name, "arguments": arguments}} for id in ids]
        return [{"role": "assistant", "content": None, "tool_calls": calls}]

    def results(self, *ids):
        return [{"role": "tool", "tool_call_id": id, "content": "7"} for id in ids]

    def tools(self, *names, **fields):
        return [{"type": "function", "function": {"name": name, "parameters": OBJECT} | fields} for name in names]

    def image(self, data, media_type="image/png"):
        return USER | {"content": [{"type": "image_url", "image_url": {"url": data_url(media_type, data)}}]}

    def pdf(self, data, name="a.pdf"):
        file = {"filename": name, "file_data": data_url("application/pdf", data)}
        return USER | {"content": [{"type": "file", "file": file}]}

    def replied(self, body):
        return [body["choices"][0]["message"]]


class Responses(Chat):
    path = "/responses"

    def body(self, turns, model):
        return {"model": model, "input": turns, "store": False}

    def calls(self, *ids, name="stock", **fields):
        return [{"type": "function_call", "call_id": id, "name": name, "arguments": "{}"} | fields for id in ids]

    def results(self, *ids):
        return [{"type": "function_call_output", "call_id": id, "output": "7"} for id in ids]

    def tools(self, *names, **fields):
        return [{"type": "function", "name": name, "parameters": OBJECT} | fields for name in names]

    def image(self, data):
        return USER | {"content": [{"type": "input_image", "image_url": data_url("image/png", data)}]}

    def pdf(self, data):
        file = {"type": "input_file", "filename": "a.pdf", "file_data": data_url("application/pdf", data)}
        return USER | {"content": [file]}

    def replied(self, body):
        return body["output"]


class Anthropic(Chat):
    path = "/v1/messages"

    def body(self, turns, model):
        return {"model": model, "messages": turns, "max_tokens": 2000}

    def calls(self, *ids, name="stock"):
        return [SAID | {"content": [{"type": "tool_use", "id": id, "name": name, "input": {}} for id in ids]}]

    def results(self, *ids, first=()):
        results = [{"type": "tool_result", "tool_use_id": id, "content": "7"} for id in ids]
        return [USER | {"content": [*first, *results]}]

    def tools(self, *names, **fields):
        return [{"name": name, "input_schema": OBJECT} | fields for name in names]

    def image(self, data, media_type="image/png", kind="image"):
        source = {"type": "base64", "media_type": media_type, "data": encoded(data)}
        return USER | {"content": [{"type": kind, "source": source}]}

    def pdf(self, data):
        return self.image(data, "application/pdf", "document")

    def replied(self, body):
        return [SAID | {"content": body["content"]}]


class Gemini:
    path = "/v1beta/models/{}:generateContent"

    def __init__(self):
        self.user = {"role": "user", "parts": [{"text": "go"}]}
        self.said, self.silent = ({"role": "model", "parts": [{"text": text}]} for text in ("Hi", ""))

    def body(self, turns, model):
        return {"contents": turns}

    def calls(self, *ids, name="stock", **fields):
        parts = [{"functionCall": {"id": id, "name": name, "args": {}}} | fields for id in ids]
        return [{"role": "model", "parts": parts}]

    def results(self, *ids):
        results = [{"id": id, "name": "stock", "response": {"output": "7"}} for id in ids]
        return [{"role": "user", "parts": [{"functionResponse": result} for result in results]}]

    def tools(self, *names, **fields):
        return [{"functionDeclarations": [{"name": name} | fields for name in names]}]

    def image(self, data, media_type="image/png"):
        return {"role": "user", "parts": [{"inlineData": {"mimeType": media_type, "data": encoded(data)}}]}

    def pdf(self, data):
        return self.image(data, "application/pdf")

    def replied(self, body):
        return [body["candidates"][0]["content"]]


chat, responses, anthropic, gemini = Chat(), Responses(), Anthropic(), Gemini()
WIRES = dict(zip(PROTOCOLS, (chat, responses, anthropic, gemini), strict=True))


async def post(server, wire, turns, model="m", headers=KEYS, **fields):
    """Return the reason for the rejection, or else the reply as it would be sent back."""
    body, known = wire.body(turns, model) | fields, len(server.rejections)
    url = server.base_url + wire.path.format(model)
    async with aiohttp.request("POST", url, json=body, headers=headers) as response:
        answer = await response.json()
    assert len(server.rejections) - known == (response.status != 200)
    return wire.replied(answer) if response.status == 200 else answer["error"]["message"]


async def check(protocol, rejection, turns=None, **fields):
    wire = WIRES[protocol]
    with StrictProvider(lambda history: "ok", protocol=protocol) as server:
        await post(server, wire, [wire.user] if turns is None else turns, **fields)
    assert [rejection and rejection in reason for reason in server.rejections] == ([True] if rejection else [])


def common_cases(wire):
    user, calls, results = wire.user, wire.calls, wire.results
    yield None, {"turns": [user, *calls("a", "b"), *results("b", "a"), wire.said, user], "tools": wire.tools("stock")}
    yield None, {"turns": [user, *calls("a"), *results("a"), user, user]}
    yield "a call without a result", {"turns": [user, *calls("a"), user]}
    yield "a call without a result", {"turns": [user, *calls("a")]}
    yield "a result without a call", {"turns": [user, *results("a")]}
    yield "a result without a call", {"turns": [user, *calls("a"), *results("b")]}
    yield "a result without a call", {"turns": [user, *calls("a"), *results("a"), *results("a")]}
    yield "is empty", {"turns": [user, wire.silent, user]}
    yield "last message", {"turns": [user, wire.said]}
    yield "last message", {"turns": []}
    yield "illegal name", {"turns": [user, *calls("a", name="a b"), *results("a")]}
    yield "is illegal", {"tools": wire.tools("a b")}
    yield "one name", {"tools": wire.tools("a", "a")}
    yield None, {"turns": [wire.image(PNG), wire.said, wire.pdf(PDF)]}
    yield "no image", {"turns": [wire.image(PDF)]}
    yield "no PDF", {"turns": [wire.pdf(PNG)]}
    yield "Malformed", {"turns": [7]}


def rounds(wire, *ids):
    return [wire.user, *(turn for id in ids for turn in (*wire.calls(id), *wire.results(id)))]


def answer_format(schema, **fields):
    return {"type": "json_schema", "name": "answer", "schema": schema} | fields


OLD_VERSION = KEYS | {"anthropic-version": "2023-06-01"}
BUDGET = {"type": "enabled", "budget_tokens": 1024}
OWN_CASES = {
    "chat": [
        (None, {"turns": rounds(chat, "search:1", "search:1"), "headers": {}}),
        ("40 characters", {"turns": rounds(chat, "a" * 41)}),
        ("an id each", {"turns": [USER, *chat.calls("a", "a"), *chat.results("a")]}),
        ("a call without a result", {"turns": [USER, *chat.calls("a", "b"), *chat.results("a")]}),
        ("Malformed", {"turns": [USER, *chat.calls("a", arguments=""), *chat.results("a")]}),
        ("not the first", {"turns": [USER, {"role": "system", "content": "Be brief."}, USER]}),
        ("is illegal", {"tools": chat.tools("gmail.send")}),
        ("tools is empty", {"tools": []}),
        ("without tools", {"tool_choice": "auto"}),
        ("not among", {"tools": chat.tools("a"), "tool_choice": {"type": "function", "function": {"name": "b"}}}),
        (None, {"tools": chat.tools("a", parameters=CLOSED, strict=True) + chat.tools("b", parameters=OPEN)}),
        ("additionalProperties", {"tools": chat.tools("a", parameters=OPEN, strict=True)}),
        ("is required", {"tools": chat.tools("a", parameters=CLOSED | {"required": []}, strict=True)}),
        ("needs a filename", {"turns": [chat.pdf(PDF, name="")]}),
        ("not a supported type", {"turns": [chat.image(b"<svg/>", "image/svg+xml")]}),
        ("temperature", {"temperature": 3}),
    ],
    "responses": [
        ("no API key", {"headers": {}}),
        (None, {"turns": rounds(responses, "search:1", "search:1")}),
        ("64 characters", {"turns": rounds(responses, "a" * 65)}),
        ("must begin with 'fc'", {"turns": [USER, *responses.calls("a", id="a"), *responses.results("a")]}),
        ("Duplicate item", {"turns": [USER, *responses.calls("a", "b", id="fc_1"), *responses.results("a", "b")]}),
        ("output_text", {"turns": [USER, SAID | {"content": [{"type": "input_text", "text": "Hi"}]}, USER]}),
        ("not stored", {"turns": [USER, {"type": "reasoning", "id": "rs_1", "summary": []}, SAID, USER]}),
        (None, {"text": {"format": answer_format(OPEN)}}),
        ("additionalProperties", {"text": {"format": answer_format(CLOSED | {"$defs": {"A": OPEN}}, strict=True)}}),
        ("no object", {"text": {"format": answer_format({"type": "array"})}}),
        ("Unknown parameter", {"stop": ["."]}),
        ("max_output_tokens", {"max_output_tokens": 15}),
    ],
    "anthropic": [
        ("no API key", {"headers": {"anthropic-version": "2023-06-01"}}),
        ("anthropic-version", {"headers": {"x-api-key": "k"}}),
        ("max_tokens", {"max_tokens": None}),
        ("temperature is not supported", {"temperature": 0.5}),
        (None, {"temperature": 0.5, "headers": OLD_VERSION}),
        ("only be 1", {"temperature": 0.5, "thinking": BUDGET, "headers": OLD_VERSION}),
        (None, {"thinking": BUDGET}),
        ("budget_tokens", {"thinking": BUDGET, "max_tokens": 1024}),
        ("forces", {"thinking": BUDGET, "tools": anthropic.tools("a"), "tool_choice": {"type": "any"}}),
        ("is illegal", {"turns": rounds(anthropic, "search:1")}),
        ("unique", {"turns": rounds(anthropic, "a", "a")}),
        (
            "first",
            {"turns": [USER, *anthropic.calls("a"), *anthropic.results("a", first=[{"type": "text", "text": "x"}])]},
        ),
        ("4 cache_control", {"tools": anthropic.tools(*"abcde", cache_control={"type": "ephemeral"})}),
        (None, {"tools": anthropic.tools("a", input_schema=CLOSED | {"required": []}, strict=True)}),
        ("additionalProperties", {"output_config": {"format": {"type": "json_schema", "schema": OPEN}}}),
        ("minimum", {"output_config": {"format": {"type": "json_schema", "schema": {"minimum": 1}}}}),
        ("no image/jpeg", {"turns": [anthropic.image(PNG, "image/jpeg")]}),
    ],
    "gemini": [
        ("no API key", {"headers": {}}),
        (None, {"turns": [gemini.user, *gemini.calls("", ""), *gemini.results(None, None)]}),
        ("number of", {"turns": [gemini.user, *gemini.calls("a", "b"), *gemini.results("a"), *gemini.results("b")]}),
        ("is empty", {"turns": [{"role": "user", "parts": []}]}),
        ("unknown role", {"turns": [gemini.user, gemini.said | {"role": "assistant"}, gemini.user]}),
        (None, {"tools": gemini.tools("gmail.send", parametersJsonSchema=CLOSED)}),
        ("additionalProperties", {"tools": gemini.tools("a", parameters=CLOSED)}),
        ("is illegal", {"tools": gemini.tools("1st")}),
        ("MIME type", {"generationConfig": {"responseJsonSchema": OPEN}}),
        ("not both", {"generationConfig": {"thinkingConfig": {"thinkingLevel": "LOW", "thinking_budget": 1}}}),
    ],
}


@pytest.mark.parametrize(
    ("protocol", "rejection", "fields"),
    [(name, *case) for name, wire in WIRES.items() for case in (*common_cases(wire), *OWN_CASES[name])],
)
async def test_it_rejects_what_real_providers_reject(protocol, rejection, fields):
    await check(protocol, rejection, **fields)


def thinking(protocol):
    thought = Reply(reasoning="Look first.", tool_calls=(call("stock"),))
    return StrictProvider(lambda history: thought if len(history) == 1 else "ok", protocol=protocol)


@pytest.mark.parametrize(("protocol", "wire"), WIRES.items())
async def test_reasoning_must_come_back_with_its_call_until_the_turn_is_over(protocol, wire):
    results = wire.results("call_0_0")
    with thinking(protocol) as server:
        reply = await post(server, wire, [wire.user])
        await post(server, wire, [wire.user, *reply, *results])
        bare = [wire.user, *wire.calls("call_0_0"), *results]
        await post(server, wire, [*bare, wire.said, wire.user])
        await post(server, wire, bare, model="another")
        assert server.rejections == []
        assert "must be passed back" in await post(server, wire, bare)


@pytest.mark.parametrize("protocol", PROTOCOLS[1:])
async def test_a_signature_holds_at_a_new_server_but_not_for_another_model(protocol):
    wire = WIRES[protocol]
    with thinking(protocol) as server:
        turns = [wire.user, *await post(server, wire, [wire.user]), *wire.results("call_0_0")]
    with thinking(protocol) as server:
        await post(server, wire, turns)
        assert server.rejections == []
        assert "Invalid signature" in await post(server, wire, turns, model="another")


@pytest.mark.parametrize(
    ("protocol", "holder", "field"),
    [
        ("responses", lambda reply: reply[0], "encrypted_content"),
        ("anthropic", lambda reply: reply[0]["content"][0], "signature"),
        ("anthropic", lambda reply: reply[0]["content"][0], "thinking"),
        ("gemini", lambda reply: reply[0]["parts"][1], "thoughtSignature"),
    ],
)
async def test_altered_reasoning_is_rejected(protocol, holder, field):
    wire = WIRES[protocol]
    with thinking(protocol) as server:
        reply = await post(server, wire, [wire.user])
        holder(reply)[field] = holder(reply)[field][4:]
        assert "Invalid signature" in await post(server, wire, [wire.user, *reply, *wire.results("call_0_0")])


async def test_a_reasoning_item_needs_the_item_that_followed_it():
    with thinking("responses") as server:
        reasoning, _ = await post(server, responses, [USER])
        assert "required following item" in await post(server, responses, [USER, reasoning, USER])


async def test_a_gemini_that_signs_takes_the_placeholder_on_calls_that_it_did_not_make():
    def foreign(**fields):
        return [gemini.user, gemini.said, gemini.user, *gemini.calls("a", **fields), *gemini.results("a")]

    with thinking("gemini") as server:
        await post(server, gemini, [gemini.user])
        await post(server, gemini, foreign(thoughtSignature="skip_thought_signature_validator"))
        assert server.rejections == []
        assert "lacks a thought_signature" in await post(server, gemini, foreign())


async def test_headers_are_kept_beside_each_request():
    with StrictProvider("ok") as server:
        await post(server, chat, [USER], headers={"X-Team": "a"})
        await post(server, chat, [], headers={"x-team": "b"})
    assert ([headers["x-team"] for headers in server.headers], len(server.requests)) == (["a", "b"], 2)


def test_an_unknown_protocol_is_refused():
    with pytest.raises(ValueError, match="Use one of chat, responses, anthropic, gemini"):
        StrictProvider(protocol="openai")
