"""The strict provider speaks the real protocols: the official SDKs read what it sends, and it accepts what they send.

Each SDK is imported inside its tests, so that collecting this file stays quick.
"""

import json
from contextlib import contextmanager

import pytest

from tests.support.strict_requests import PDF, PNG, data_url, encoded
from tierline.core.errors import ModelError
from tierline.core.messages import Reply, Usage
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

THOUGHT, TEXT = "The stock must be counted first.", "Let me look at the shelves."
CALLS = [("stock", {"sku": "Ä-17", "where": ["front", "back"]}), ("clock", {})]
USAGE = Usage(100, 40, cache_read_tokens=60, cache_write_tokens=10, reasoning_tokens=25)
SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}}


@contextmanager
def conversation(protocol):
    """Serve a reply with everything in it, and check that all of it comes back with the files and the results."""
    seen = []
    first = Reply(TEXT, THOUGHT, tuple(call(name, **arguments) for name, arguments in CALLS), USAGE)
    with StrictProvider(first, lambda history: seen.extend(history) or "Seven.", protocol=protocol) as server:
        yield server
    asked, reply, *results = seen
    assert [(file.media_type, file.data) for file in asked.files] == [("image/png", PNG), ("application/pdf", PDF)]
    assert (reply.text, reply.reasoning, [(c.name, c.arguments) for c in reply.tool_calls]) == (TEXT, THOUGHT, CALLS)
    assert ([(result.name, result.text) for result in results], server.rejections) == (
        [("stock", "7"), ("clock", "7")],
        [],
    )


def openai_client(server):
    import openai

    return openai.OpenAI(base_url=server.base_url, api_key="none", max_retries=0, _strict_response_validation=True)


def anthropic_client(server):
    import anthropic

    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.base_url, **options)


def gemini_client(server):
    from google import genai

    return genai.Client(vertexai=False, api_key="none", http_options={"base_url": server.base_url})


@pytest.mark.parametrize("streaming", [True, False])
def test_openai_holds_a_chat_with_it(streaming):
    def ask():
        options = {"model": "m", "messages": messages}
        if not streaming:
            return client.chat.completions.create(**options)
        with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    content = [
        {"type": "image_url", "image_url": {"url": data_url("image/png", PNG)}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": data_url("application/pdf", PDF)}},
    ]
    messages = [{"role": "user", "content": content}]
    with conversation("chat") as server, openai_client(server) as client:
        first = ask()
        reply = first.choices[0].message
        messages += [reply, *({"role": "tool", "tool_call_id": c.id, "content": "7"} for c in reply.tool_calls)]
        assert ask().choices[0].message.content == "Seven."

    usage, cache = first.usage, first.usage.prompt_tokens_details
    assert (usage.prompt_tokens, cache.cached_tokens, cache.cache_write_tokens) == (100, 60, 10)
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (40, 25)


@pytest.mark.parametrize("streaming", [True, False])
def test_openai_gets_responses_from_it(streaming):
    def ask():
        tools = [{"type": "function", "name": "stock", "parameters": SCHEMA, "strict": False}]
        options = {"model": "m", "input": items, "tools": tools, "store": False}
        if not streaming:
            return client.responses.create(**options)
        with client.responses.stream(**options) as stream:
            events.extend(stream)
            return stream.get_final_response()

    def joined(type):
        return "".join(event.delta for event in events if event.type == f"response.{type}.delta")

    content = [
        {"type": "input_image", "image_url": data_url("image/png", PNG), "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": data_url("application/pdf", PDF)},
    ]
    items, events = [{"role": "user", "content": content}], []
    with conversation("responses") as server, openai_client(server) as client:
        first = ask()
        items += first.output
        items += [{"type": "function_call_output", "call_id": c.call_id, "output": "7"} for c in first.output[2:]]
        assert ask().output_text == "Seven."

    usage, cache = first.usage, first.usage.input_tokens_details
    assert (usage.input_tokens, cache.cached_tokens, cache.cache_write_tokens) == (100, 60, 10)
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (40, 25)
    deltas = [THOUGHT, f"{TEXT}Seven.", "".join(json.dumps(arguments) for _, arguments in CALLS)]
    kinds = ["reasoning_summary_text", "output_text", "function_call_arguments"]
    assert [joined(kind) for kind in kinds] == (deltas if streaming else ["", "", ""])


@pytest.mark.parametrize("streaming", [True, False])
def test_anthropic_exchanges_messages_with_it(streaming):
    def ask():
        tools = [{"name": "stock", "input_schema": SCHEMA}]
        options = {"model": "m", "max_tokens": 100, "messages": messages, "tools": tools}
        if not streaming:
            return client.messages.create(**options)
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()

    content = [
        {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": encoded(data)}}
        for kind, media_type, data in [("image", "image/png", PNG), ("document", "application/pdf", PDF)]
    ]
    messages = [{"role": "user", "content": content}]
    with conversation("anthropic") as server, anthropic_client(server) as client:
        first = ask()
        results = [{"type": "tool_result", "tool_use_id": block.id, "content": "7"} for block in first.content[2:]]
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        assert ask().content[0].text == "Seven."

    usage = first.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (30, 60, 10)
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens, first.stop_reason) == (40, 25, "tool_use")


@pytest.mark.parametrize("streaming", [True, False])
def test_google_holds_a_chat_with_it(streaming):
    from google.genai.types import Part

    def ask(parts):
        return list(chat.send_message_stream(parts)) if streaming else [chat.send_message(parts)]

    config = {
        "system_instruction": "Be brief.",
        "tools": [{"function_declarations": [{"name": "stock", "parameters_json_schema": SCHEMA}]}],
        "thinking_config": {"include_thoughts": True},
    }
    files = [Part.from_bytes(data=PNG, mime_type="image/png"), Part.from_bytes(data=PDF, mime_type="application/pdf")]
    with conversation("gemini") as server, gemini_client(server) as client:
        chat = client.chats.create(model="m", config=config)
        first = ask(files)
        calls = [made for chunk in first for made in chunk.function_calls or ()]
        second = ask([Part.from_function_response(name=made.name, response={"output": "7"}) for made in calls])
        assert "".join(chunk.text for chunk in second) == "Seven."

    usage = first[-1].usage_metadata
    assert (usage.prompt_token_count, usage.cached_content_token_count) == (100, 60)
    assert (usage.candidates_token_count, usage.thoughts_token_count) == (15, 25)


def greet(protocol, server):
    """Return the reason why the reply stopped."""
    messages = [{"role": "user", "content": "Hi"}]
    with {"anthropic": anthropic_client, "gemini": gemini_client}.get(protocol, openai_client)(server) as client:
        match protocol:
            case "chat":
                return client.chat.completions.create(model="m", messages=messages).choices[0].finish_reason
            case "responses":
                *_, last = client.responses.create(model="m", input="Hi", stream=True)
                return last.response.incomplete_details.reason
            case "anthropic":
                return client.messages.create(model="m", max_tokens=9, messages=messages).stop_reason
            case "gemini":
                return client.models.generate_content(model="m", contents="Hi").candidates[0].finish_reason


@pytest.mark.parametrize(
    ("protocol", "reasons"),
    [
        ("chat", ["length", "content_filter"]),
        ("responses", ["max_output_tokens", "content_filter"]),
        ("anthropic", ["max_tokens", "refusal"]),
        ("gemini", ["MAX_TOKENS", "SAFETY"]),
    ],
)
def test_the_sdks_see_a_cut_reply_and_a_refusal(protocol, reasons):
    turns = iter([Reply("Half", stop="length"), ModelError("No.", kind="refusal")])
    with StrictProvider(lambda history: next(turns), protocol=protocol) as server:
        assert [greet(protocol, server), greet(protocol, server)] == reasons


@pytest.mark.parametrize(
    ("protocol", "kind", "raised", "code"),
    [
        ("chat", "auth", "AuthenticationError", "invalid_api_key"),
        ("chat", "overflow", "BadRequestError", "context_length_exceeded"),
        ("responses", "quota", "RateLimitError", "insufficient_quota"),
        ("anthropic", "rate", "RateLimitError", "rate_limit_error"),
        ("anthropic", "transport", "OverloadedError", "overloaded_error"),
        ("gemini", "rate", "ClientError", "RESOURCE_EXHAUSTED"),
        ("gemini", "transport", "ServerError", "UNAVAILABLE"),
    ],
)
def test_the_sdks_read_its_errors(protocol, kind, raised, code):
    server = StrictProvider(ModelError("Not now.", kind=kind), protocol=protocol)
    with server, pytest.raises(Exception, match="Not now") as caught:
        greet(protocol, server)
    field = {"anthropic": "type", "gemini": "status"}.get(protocol, "code")
    assert (type(caught.value).__name__, getattr(caught.value, field)) == (raised, code)
