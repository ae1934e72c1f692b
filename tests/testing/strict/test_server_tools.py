"""A script can use a provider's own tools, which are declared, sent and taken back as at the real service."""

import pytest

from tests.support.strict_requests import USER, assert_refusal, send, send_to_claude
from tests.testing.strict.test_official_sdks import anthropic_client, gemini_client, openai_client
from tests.testing.strict.test_rules import gemini
from tierline.core.messages import Citation, Reply, ServerToolCall
from tierline.testing import StrictProvider

SONNET = "claude-sonnet-5-5"
HYDROGEN = "gemini-4-hydrogen"
URL = "https://example.com/zurich"
SEARCH = ServerToolCall("web_search", {"query": "Zürich"}, URL, position=8)
FETCH = ServerToolCall("web_fetch", {"url": URL}, "It is 3°C.", position=8)
CODE = ServerToolCall("code_execution", {"command": "echo 3"}, "3\n", position=8)
CITED = Reply(
    "Looking.In Zürich it is 3°C.",
    server_tool_calls=(SEARCH, FETCH, CODE),
    citations=(Citation(URL, "Weather", "It is 3°C.", 18, 27),),
)
PAUSED = Reply("Looking.", server_tool_calls=(SEARCH,), stop="pause")


def declared(type, **fields):
    return {"type": type, "name": type.rpartition("_")[0]} | fields


CLAUDE_TOOLS = [declared("web_search_20260318"), declared("web_fetch_20260318"), declared("code_execution_20260521")]
GEMINI_TOOLS = [{"googleSearch": {}}, {"urlContext": {}}, {"codeExecution": {}}]
FLAG = {"toolConfig": {"includeServerSideToolInvocations": True}}
MIXED = {"tools": GEMINI_TOOLS + gemini.tools("stock")}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def ask_claude(server, *messages, **fields):
    return send_to_claude(server, SONNET, [USER, *messages], **{"tools": CLAUDE_TOOLS} | fields).body


def ask_gemini(server, *contents, model=HYDROGEN, publisher="/v1beta", **fields):
    return send(server, f"{publisher}/models/{model}:generateContent", {"contents": [gemini.user, *contents]} | fields)


@pytest.mark.parametrize(
    ("provider", "model", "tool", "refusal"),
    [
        ("anthropic", SONNET, declared("web_search_20990101"), "does not match any of the expected tags"),
        ("anthropic", SONNET, declared("web_search_20250305", name="search"), "Input should be 'web_search'"),
        ("anthropic", SONNET, declared("web_fetch_20250910", allowed_domains=["a"], blocked_domains=["b"]), "Only one"),
        ("anthropic", "claude-haiku-4-5", declared("web_search_20260318"), "allowed_callers"),
        ("anthropic", "claude-haiku-4-5", declared("web_search_20260318", allowed_callers=["direct"]), None),
        ("anthropic", "claude-haiku-4-5", declared("code_execution_20260120"), "is not supported"),
        ("anthropic", "claude-haiku-4-5", declared("code_execution_20250825"), None),
        ("bedrock-anthropic", SONNET, declared("web_search_20250305"), "is not supported"),
        ("azure-anthropic", SONNET, declared("web_fetch_20260318"), None),
    ],
)
def test_claude_takes_the_tools_of_its_model_and_host(provider, model, tool, refusal):
    with StrictProvider("ok", provider=provider) as server:
        send_to_claude(server, model, tools=[tool])
    assert_refusal(server, refusal)


@pytest.mark.parametrize(
    ("type", "status"), [("web_search_20250305", 200), ("web_search_20260318", 400), ("web_fetch_20250910", 400)]
)
def test_claude_on_vertex_has_only_the_basic_search(type, status):
    body = {"anthropic_version": "vertex-2023-10-16", "max_tokens": 9, "messages": [USER], "tools": [declared(type)]}
    with StrictProvider("ok", provider="vertex-anthropic") as server:
        path = f"/v1/projects/p/locations/global/publishers/anthropic/models/{SONNET}:rawPredict"
        assert send(server, path, body).status == status


@pytest.mark.parametrize(
    ("provider", "tool", "refusal"),
    [
        ("openai", {"type": "web_fetch"}, "Invalid value: 'web_fetch'"),
        ("openai", {"type": "code_interpreter"}, "Missing required parameter: 'tools[0].container'"),
        ("openai", {"type": "code_interpreter", "container": "cntr_other"}, "not found"),
        ("azure", {"type": "web_search"}, None),
        ("bedrock-openai", {"type": "web_search"}, "is not supported"),
    ],
)
def test_openai_checks_its_tools(provider, tool, refusal):
    with StrictProvider("ok", provider=provider) as server:
        send(server, "/responses", {"model": "gpt-6.2-sol", "input": "go", "tools": [tool]})
    assert_refusal(server, refusal)


@pytest.mark.parametrize(
    ("provider", "model", "fields", "refusal"),
    [
        ("gemini", HYDROGEN, {"tools": GEMINI_TOOLS}, None),
        ("gemini", HYDROGEN, MIXED, "Please enable tool_config.include_server_side_tool_invocations"),
        ("gemini", HYDROGEN, MIXED | FLAG, None),
        ("gemini", "gemini-2.5-pro", {"tools": GEMINI_TOOLS} | FLAG, "context circulation is not enabled"),
        ("gemini", "gemini-2.5-pro", MIXED, "cannot be combined"),
        ("vertex", HYDROGEN, MIXED, None),
        ("vertex", HYDROGEN, MIXED | FLAG, "Cannot find field"),
    ],
)
def test_gemini_needs_its_flag_to_mix_its_tools_with_functions(provider, model, fields, refusal):
    publisher = "/v1beta1/projects/p/locations/global/publishers/google" if provider == "vertex" else "/v1beta"
    with StrictProvider("ok", provider=provider) as server:
        assert ask_gemini(server, model=model, publisher=publisher, **fields).status == (400 if refusal else 200)
    assert_refusal(server, refusal)


def test_a_tool_that_is_not_declared_is_not_used():
    with StrictProvider(CITED, provider="anthropic") as server:
        assert send_to_claude(server, "strict").body["content"] == [{"type": "text", "text": CITED.text}]


@pytest.mark.parametrize(
    ("holder", "field"),
    [
        (lambda content: content[3]["content"][0], "encrypted_content"),
        (lambda content: content[-2]["citations"][0], "encrypted_index"),
    ],
)
def test_what_claude_encrypted_must_come_back_unchanged(holder, field):
    with StrictProvider(CITED, provider="anthropic") as server:
        content = ask_claude(server)["content"]
        del holder(content)[field]
        ask_claude(server, assistant(*content), USER)
    assert_refusal(server, f"Invalid `{field}`")


def test_a_paused_reply_and_its_continuation_count_as_two_turns_of_the_script():
    again = Reply(server_tool_calls=(SEARCH,), stop="pause")
    with StrictProvider(PAUSED, again, "Cold.", "Bye.", provider="anthropic") as server:
        replies = [ask_claude(server)]
        for _ in range(2):
            replies.append(ask_claude(server, assistant(*(block for one in replies for block in one["content"]))))
        last = ask_claude(server, assistant(*(block for one in replies for block in one["content"])), USER)

    assert [(reply["stop_reason"], [block["type"] for block in reply["content"]]) for reply in replies] == [
        ("pause_turn", ["thinking", "text", "server_tool_use"]),
        ("pause_turn", ["web_search_tool_result", "thinking", "server_tool_use"]),
        ("end_turn", ["web_search_tool_result", "thinking", "text"]),
    ]
    assert (replies[1]["content"][0]["content"][0]["url"], last["content"][-1]["text"]) == (URL, "Bye.")
    assert [reply["usage"]["server_tool_use"]["web_search_requests"] for reply in replies] == [0, 1, 1]


@pytest.mark.parametrize(
    ("later", "fields", "refusal"),
    [([USER], {}, "was found without a corresponding"), ([], {"tools": []}, "no `web_search` tool was provided")],
)
def test_a_call_without_a_result_may_only_be_continued(later, fields, refusal):
    with StrictProvider(PAUSED, "Cold.", provider="anthropic") as server:
        ask_claude(server, assistant(*ask_claude(server)["content"]), *later, **fields)
    assert_refusal(server, refusal)


def test_two_runs_of_thinking_may_not_be_left_side_by_side():
    with StrictProvider(Reply(server_tool_calls=(SEARCH,), stop="pause"), "Cold.", provider="anthropic") as server:
        first = ask_claude(server)["content"]
        second = ask_claude(server, assistant(*first))["content"]
        ask_claude(server, assistant(first[0], *second[1:]), USER)
    assert_refusal(server, "cannot be modified")


def test_paused_code_needs_its_container():
    with StrictProvider(Reply(server_tool_calls=(CODE,), stop="pause"), "Three.", provider="anthropic") as server:
        first = ask_claude(server)
        paused = assistant(*first["content"])
        errors = [ask_claude(server, paused, **fields)["error"] for fields in ({}, {"container": "container_other"})]
        second = ask_claude(server, paused, container=first["container"]["id"])
    assert [error["type"] for error in errors] == ["invalid_request_error", "not_found_error"]
    assert (second["content"][0]["content"]["stdout"], second["container"]) == ("3\n", first["container"])


def test_a_fetched_page_is_cited_as_a_document():
    with StrictProvider(CITED, provider="anthropic") as server:
        content = ask_claude(server, tools=[declared("web_fetch_20250910", citations={"enabled": True})])["content"]
    (citation,) = content[-2]["citations"]
    assert (citation["type"], citation["document_index"], citation["document_title"]) == ("char_location", 0, "Weather")


def test_geminis_token_continues_only_the_request_that_it_came_from():
    with StrictProvider(PAUSED, "Cold.", provider="gemini") as server:
        token = ask_gemini(server).body["candidates"][0]["continuationToken"]
        ask_gemini(server, gemini.user, continuationToken=token)
        ask_gemini(server, continuationToken=token[4:])
    assert server.rejections == [
        "The continuation token belongs to other contents.",
        "The continuation token is invalid.",
    ]


def test_geminis_search_must_come_back_with_its_result():
    with StrictProvider(CITED, provider="gemini") as server:
        (content,) = gemini.replied(ask_gemini(server, **MIXED | FLAG).body)
        del content["parts"][2]
        ask_gemini(server, content, gemini.user, **MIXED | FLAG)
    assert_refusal(server, "needs its tool_response")


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [True, False])
def test_anthropics_sdk_reads_server_tools_and_sends_them_back(streaming):
    def ask(*messages):
        options = {"model": SONNET, "max_tokens": 99, "messages": [USER, *messages], "tools": CLAUDE_TOOLS}
        if not streaming:
            return client.messages.create(**options)
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()

    with StrictProvider(CITED, "Bye.", provider="anthropic") as server, anthropic_client(server) as client:
        first = ask()
        assert ask(assistant(*first.content), USER).content[-1].text == "Bye."

    _, _, search, found, _, fetched, _, ran, *texts = first.content
    assert (search.input, found.content[0].title) == (SEARCH.arguments, "Weather")
    assert (fetched.content.content.source.data, ran.content.stdout) == (FETCH.result, CODE.result)
    cited = [(text.text, [citation.url for citation in text.citations or ()]) for text in texts]
    assert cited == [("In Zürich ", []), ("it is 3°C", [URL]), (".", [])]
    assert (first.usage.server_tool_use.web_search_requests, bool(first.container.id)) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [True, False])
def test_openais_sdk_reads_server_tools_and_sends_them_back(streaming):
    def ask(*items):
        tools = [{"type": "web_search"}, {"type": "code_interpreter", "container": {"type": "auto"}}]
        include = ["web_search_call.action.sources", "code_interpreter_call.outputs"]
        options = {"model": "gpt-6.2-sol", "input": [USER, *items], "tools": tools, "include": include}
        if not streaming:
            return client.responses.create(**options)
        with client.responses.stream(**options) as stream:
            return stream.get_final_response()

    with StrictProvider(CITED, "Bye.", provider="openai") as server, openai_client(server) as client:
        first = ask()
        assert ask(*first.output, USER).output_text == "Bye."

    _, search, fetch, ran, message = first.output
    assert (search.action.query, search.action.sources[0].url, fetch.action.url) == ("Zürich", URL, URL)
    assert (ran.code, ran.outputs[0].logs) == ("echo 3", "3\n")
    (part,) = message.content
    assert [(one.url, part.text[one.start_index : one.end_index]) for one in part.annotations] == [(URL, "it is 3°C")]


@pytest.mark.slow
@pytest.mark.parametrize("flag", [True, None])
def test_googles_sdk_reads_server_tools_with_offsets_in_bytes_and_sends_them_back(flag):
    config = {"tools": GEMINI_TOOLS, "tool_config": {"include_server_side_tool_invocations": flag}}
    with StrictProvider(CITED, "Bye.", provider="gemini") as server, gemini_client(server) as client:
        chat = client.chats.create(model=HYDROGEN, config=config)
        candidates = [chunk.candidates[0] for chunk in chat.send_message_stream("go")]
        assert chat.send_message("Thanks").text == "Bye."

    parts = [part for candidate in candidates for part in candidate.content.parts]
    grounding = candidates[-1].grounding_metadata
    segment = grounding.grounding_supports[0].segment
    assert CITED.text.encode()[segment.start_index : segment.end_index].decode() == "it is 3°C"
    assert (grounding.web_search_queries, grounding.grounding_chunks[0].web.uri) == (["Zürich"], URL)
    assert [part.code_execution_result.output for part in parts if part.code_execution_result] == ["3\n"]
    types = [part.tool_call.tool_type for part in parts if part.tool_call]
    assert (types, bool(candidates[-1].url_context_metadata)) == (
        (["GOOGLE_SEARCH_WEB", "URL_CONTEXT"], False) if flag else ([], True)
    )


@pytest.mark.slow
def test_googles_sdk_continues_a_paused_reply():
    script = (Reply("One ", stop="pause"), Reply("two ", stop="pause"), "three.", "Bye.")
    with StrictProvider(*script, provider="gemini") as server, gemini_client(server) as client:
        chat = client.chats.create(model=HYDROGEN)
        assert [chat.send_message(text).text for text in ("Count", "Thanks")] == ["One two three.", "Bye."]
