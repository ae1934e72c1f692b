"""The known models of OpenAI, Google and others refuse what the real ones do, at the hosts where they do."""

import pytest

from tests.support.strict_requests import PDF, PNG, USER, assert_refusal, data_url, send
from tests.testing.strict.test_rules import chat, gemini, responses
from tierline.core.messages import Reply
from tierline.testing import StrictProvider, call

SOL = "gpt-6.2-sol"
HYDROGEN = "gemini-4-hydrogen"
LARGE = "mistral-large-4"
UNION = {"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
ODD_NAME = {"type": "object", "properties": {"filter[id]": {"type": "string"}}}
TOOLS = {"tools": chat.tools("a")}
FORCED = TOOLS | {"tool_choice": "required"}
DOCUMENT = USER | {"content": [{"type": "document_url", "document_url": data_url("application/pdf", PDF)}]}


def ask(server, wire, model, turns=None, **fields):
    return send(server, wire.path.format(model), wire.body(turns or [wire.user], model) | fields)


def thinking(**config):
    return {"generationConfig": {"thinkingConfig": config}}


RESPONSES = [
    ("openai", SOL, {"temperature": 0.5}, "Unsupported parameter: 'temperature'"),
    ("azure", SOL, {"top_p": 0.5}, "Unsupported parameter: 'top_p'"),
    ("openai", "gpt-5.6-sol", {"temperature": 0.5, "reasoning": {"effort": "none"}}, None),
    ("openai", "gpt-5.4", {"temperature": 0.5}, None),
    ("openai", "gpt-5.4", {"temperature": 0.5, "reasoning": {"effort": "low"}}, "'temperature'"),
    ("openai", SOL, {"reasoning": {"effort": "none"}}, "Unsupported value: 'none'"),
    ("bedrock-openai", f"openai.{SOL}", {"reasoning": {"effort": "minimal"}}, "Unsupported value: 'minimal'"),
    ("openai", SOL, {"reasoning": {"effort": "max"}}, None),
    ("openai", "gpt-5-mini", {"reasoning": {"effort": "minimal"}}, None),
    ("openai", "gpt-4.1", {"reasoning": {"effort": "low"}}, "Unsupported parameter: 'reasoning.effort'"),
    (
        "openai",
        SOL,
        {"tools": responses.tools("a", parameters=UNION) + responses.tools("b", parameters=ODD_NAME)},
        None,
    ),
    ("openai", "gpt-4.1", {"tools": responses.tools("a", parameters=UNION)}, "at the top level"),
    ("openai", SOL, {"turns": [responses.image(PNG[:20])]}, "unsupported image"),
    ("meta", "muse-spark-1.3", {"tools": responses.tools("a"), "tool_choice": "none"}, 'Only "auto"'),
    ("meta", "muse-spark-1.3", {"tools": responses.tools("a"), "tool_choice": "auto"}, None),
]
CHAT = [
    ("openai-chat", SOL, TOOLS, "Function tools with reasoning_effort are not supported"),
    ("azure-chat", "gpt-5.6-sol", TOOLS, "use /v1/responses"),
    ("openai-chat", "gpt-5.6-sol", TOOLS | {"reasoning_effort": "none"}, None),
    ("openai-chat", "gpt-5.4-mini", TOOLS, None),
    ("openrouter", f"openai/{SOL}", TOOLS | {"temperature": 0.5}, None),
    ("openai-chat", SOL, {"reasoning_effort": "max"}, "Unsupported value: 'max'"),
    ("openai-chat", SOL, {"max_tokens": 100}, "Use 'max_completion_tokens'"),
    ("openai-chat", "gpt-4o", {"max_tokens": 16_385}, "max_tokens is too large"),
    ("openai-chat", "gpt-5.5", {"tools": chat.tools("a", parameters=UNION)}, "at the top level"),
    ("mistral", LARGE, {"reasoning_effort": "none"}, "supported values: [low, medium, high]"),
    ("openai-chat", LARGE, {"reasoning_effort": "none"}, "is not supported for this model"),
    ("mistral", "mistral-small-latest", {"reasoning_effort": "none"}, None),
    ("mistral", LARGE, {"turns": [chat.pdf(PDF)]}, "file_id: Field required"),
    ("mistral", LARGE, {"turns": [DOCUMENT]}, None),
    ("openai-chat", SOL, {"turns": [DOCUMENT]}, "unknown type 'document_url'"),
    ("azure-chat", "my-deployment", {"turns": [chat.pdf(PDF)]}, "does not support file content types"),
    ("moonshot", "kimi-k3.1-pro", {"reasoning_effort": "none"}, "must be one of low, high, max"),
    ("moonshot", "kimi-k3.1-pro", {"temperature": 0.5}, "only 1 is allowed"),
    ("moonshot", "kimi-k3.1-pro", FORCED, "tool_choice is not supported"),
    ("groq", "openai/gpt-oss-120b", {"reasoning_effort": "none"}, "must be one of low, medium, high"),
    ("groq", "openai/gpt-oss-120b", {"reasoning_effort": "low", "temperature": 0.5}, None),
    ("deepseek", "deepseek-v4-pro", FORCED, "Thinking mode does not support this tool_choice"),
    ("deepseek", "deepseek-v4-pro", FORCED | {"thinking": {"type": "disabled"}}, None),
    ("together", "deepseek-v4-pro", FORCED, None),
]
GEMINI = [
    ("gemini", HYDROGEN, thinking(thinkingLevel="MINIMAL"), "Thinking level MINIMAL is not supported"),
    ("gemini", HYDROGEN, thinking(thinkingLevel="xhigh"), None),
    ("gemini", "gemini-3-flash-preview", thinking(thinkingLevel="XHIGH"), "is not supported"),
    ("gemini", "gemini-2.5-flash", thinking(thinkingLevel="LOW"), "is not supported"),
    ("gemini", "gemini-2.5-flash", thinking(thinkingBudget=0), None),
    ("gemini", "gemini-3.1-pro-preview", thinking(thinkingBudget=0), "Budget 0 is invalid"),
    ("gemini", HYDROGEN, {"tools": gemini.tools("a", parameters=ODD_NAME)}, "parameter name 'filter[id]'"),
    ("gemini", HYDROGEN, {"tools": gemini.tools("a", parametersJsonSchema=ODD_NAME)}, None),
    ("gemini", HYDROGEN, {"turns": [gemini.image(PNG[:20])]}, "Unable to process input image"),
    ("gemini", HYDROGEN, {"turns": [gemini.user, *gemini.calls("a"), *gemini.results("a")]}, "thought_signature"),
]


@pytest.mark.parametrize(
    ("wire", "provider", "model", "fields", "refusal"),
    [(wire, *case) for wire, cases in [(responses, RESPONSES), (chat, CHAT), (gemini, GEMINI)] for case in cases],
)
def test_each_rule_refuses_what_breaks_it_and_no_more(wire, provider, model, fields, refusal):
    with StrictProvider(lambda history: "ok", provider=provider) as server:
        status = ask(server, wire, model, **fields).status
    assert_refusal(server, refusal)
    assert (status == 200) == (refusal is None)


def test_openai_names_the_parameter_that_it_refuses():
    with StrictProvider("ok", provider="openai") as server:
        error = ask(server, responses, SOL, temperature=0.5).body["error"]
    assert (error["code"], error["param"]) == ("unsupported_parameter", "temperature")


@pytest.mark.parametrize(("provider", "wire"), [("openai", responses), ("openai-chat", chat)])
@pytest.mark.parametrize("role", ["developer", "system"])
def test_a_leading_instruction_is_no_part_of_the_history(provider, wire, role):
    seen = []
    with StrictProvider(lambda history: seen.extend(history) or "ok", provider=provider) as server:
        ask(server, wire, SOL, [{"role": role, "content": "Be brief."}, USER])
    assert [message.text for message in seen] == ["go"]


def test_mistral_sends_its_thinking_as_a_chunk_and_takes_it_back_only_so():
    thought = Reply("Looking.", "Count first.", (call("stock"),))
    with StrictProvider(thought, lambda history: history[1].reasoning, provider="mistral") as server:
        (reply,) = chat.replied(ask(server, chat, LARGE).body)
        results = chat.results("call_0_0")
        (answer,) = chat.replied(ask(server, chat, LARGE, [USER, reply, *results]).body)
        as_field = ask(server, chat, LARGE, [USER, reply | {"reasoning_content": "Count first."}, *results])
        lost = ask(server, chat, LARGE, [USER, reply | {"content": "Looking."}, *results])

    assert reply["content"] == [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Count first."}]},
        {"type": "text", "text": "Looking."},
    ]
    assert (answer["content"], as_field.status, as_field.body["object"]) == ("Count first.", 422, "error")
    assert "must be passed back" in lost.body["message"]
