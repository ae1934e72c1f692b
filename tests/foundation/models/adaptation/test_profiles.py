"""No documented setting is refused. The strict provider has its own tables of each model's rules, and judges ours."""

import logging

import msgspec
import pytest

from tests.support.wire import refuses, says
from tierline import Agent, Budget, Model, ModelError
from tierline.core.messages import Reply
from tierline.foundation.models.adaptation.profiles import ModelProfile, _profile_rules, profile_for
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.testing import StrictProvider, call

CLAUDES = [
    *("haiku-4-5", "haiku-5-5", "sonnet-4-5-20250929", "sonnet-4-6", "sonnet-5", "sonnet-5-5", "sonnet-5-6"),
    *("opus-4-5", "opus-4-6", "opus-4-7", "opus-4-8", "opus-5", "opus-5-5", "opus-5-6", "fable-5", "fable-5-2"),
]
GPTS = [
    *("gpt-4.1", "o3", "gpt-5", "gpt-5-pro", "gpt-5.1", "gpt-5.2-chat-latest", "gpt-5.4-mini", "gpt-5.5"),
    *("gpt-5.6-sol", "gpt-6-luna", "gpt-6.1-sol", "gpt-6.3-astra"),
]
GEMINIS = ["2.5-pro", "2.5-flash", "2.5-flash-lite", "3-flash-preview", "3.1-pro-preview", "3.8-flash", "4-argon"]
SPECS = [
    *(f"{name}:{entry.default_model}" for name, entry in ProviderCatalogue().entries.items() if entry.default_model),
    *(f"anthropic:claude-{name}" for name in CLAUDES),
    *(f"openai:{name}" for name in GPTS),
    *(f"openai-chat:{name}" for name in ("gpt-4.1", "gpt-5", "gpt-5.4-mini", "gpt-5.5", "gpt-5.6-sol", "gpt-6-luna")),
    *(f"gemini:gemini-{name}" for name in GEMINIS),
    "mistral:mistral-small-latest",
    "moonshot:kimi-k2.6",
    "azure:gpt-6.2-sol",
    "azure-anthropic:claude-opus-5-5",
    "bedrock:openai.gpt-oss-120b",
    "bedrock-openai:openai.gpt-5.5",
    "bedrock-anthropic:anthropic.claude-sonnet-5-5",
    "bedrock-converse:us.anthropic.claude-sonnet-5-5",
    "bedrock-converse:us.anthropic.claude-haiku-4-5-20251001-v1:0",
    "bedrock-converse:us.amazon.nova-micro-v1:0",
    "bedrock-converse:openai.gpt-oss-120b-1:0",
    "bedrock-converse:us.meta.llama3-3-70b-instruct-v1:0",
    "vertex:gemini-4-hydrogen",
    "vertex-anthropic:claude-haiku-4-5@20251001",
]
SETTINGS = [
    {},
    *({"reasoning": level} for level in ("none", "minimal", "low", "medium", "high", "xhigh", "max", 100, 4000, 10**6)),
    *({"tool_choice": choice} for choice in ("auto", "none", "required", "stock")),
    {"temperature": 0.2, "top_p": 0.5},
    {"temperature": 1.8},
    {"temperature": 0.2, "reasoning": "none"},
    {"temperature": 0.2, "tool_choice": "required", "reasoning": "high"},
    {"max_tokens": 2000, "reasoning": "max"},
    {"max_tokens": 500, "reasoning": 4000},
    {"max_tokens": 2_000_000},
    {"stop": ["END", "STOP"]},
    {"server_tools": ["web_search", "web_fetch", "code_execution"]},
]


def stock(sku: str) -> int:
    """Count the units."""
    return 7


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "acme")


@pytest.mark.slow
@pytest.mark.parametrize("spec", list(dict.fromkeys(SPECS)))
async def test_no_setting_is_refused_for_a_known_model(spec):
    provider, _, name = spec.partition(":")
    refused = {}
    with StrictProvider("Seven.", provider=provider) as server:
        for settings in SETTINGS:
            try:
                await server.model(name=name, **settings).complete("Count A", tools=[stock])
            finally:
                refused |= {str(settings): server.rejections.copy()} if server.rejections else {}
                server.rejections.clear()
    assert refused == {}


def test_every_rule_has_only_fields_that_a_profile_has():
    for rule in _profile_rules():
        msgspec.convert({key: rule[key] for key in rule.keys() - {"models", "providers", "protocols"}}, ModelProfile)


@pytest.mark.parametrize(
    "name",
    [
        "Claude-Opus-5-5",
        "anthropic/claude-opus-5.5",
        "global.anthropic.claude-opus-5-5-v1:0",
        "claude-opus-5-5@20261001",
        "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-opus-5-5",
    ],
)
def test_a_model_is_known_under_the_names_that_gateways_and_clouds_give_it(name):
    assert profile_for("acme", "anthropic", name) == profile_for("acme", "anthropic", "claude-opus-5-5")


ADAPTIVE = {"type": "adaptive", "display": "summarized"}


@pytest.mark.parametrize(
    ("spec", "reasoning", "sent", "warnings"),
    [
        ("anthropic:claude-sonnet-5-5", None, {"thinking": ADAPTIVE}, 0),
        ("anthropic:claude-sonnet-5-5", "none", {"thinking": {"type": "between_tools"}}, 0),
        ("anthropic:claude-sonnet-5-5", 8000, {"thinking": ADAPTIVE, "output_config": {"effort": "medium"}}, 1),
        ("anthropic:claude-opus-5-5", "none", {"thinking": ADAPTIVE, "output_config": {"effort": "low"}}, 1),
        ("anthropic:claude-haiku-4-5", "high", {"thinking": {"type": "enabled", "budget_tokens": 16384}}, 1),
        ("anthropic:claude-haiku-4-5", None, {}, 0),
        ("openai:gpt-6.2-sol", "minimal", {"reasoning": {"effort": "low", "summary": "auto"}}, 1),
        ("openai:gpt-4.1", "none", {}, 0),
        ("openai:gpt-4.1", "high", {}, 1),
        ("deepseek:deepseek-v4-pro", "none", {"thinking": {"type": "disabled"}}, 0),
        ("mistral:mistral-small-latest", "low", {"reasoning_effort": "high"}, 1),
        ("openrouter:anthropic/claude-haiku-4.5", "high", {"reasoning_effort": "high"}, 0),
    ],
)
async def test_reasoning_is_mapped_to_the_nearest(spec, reasoning, sent, warnings):
    provider, _, name = spec.partition(":")
    with StrictProvider("Hi.", provider=provider) as server:
        reply = await server.model(name=name, reasoning=reasoning).complete("Hi")
    fields = ("thinking", "output_config", "reasoning", "reasoning_effort")
    assert {key: value for key, value in server.requests[0].items() if key in fields} == sent
    assert len(reply.warnings) == warnings


async def test_a_setting_that_is_left_out_is_warned_of_once(caplog):
    script = call("stock", sku="A"), "Seven.", "Yes."
    with StrictProvider(*script, provider="anthropic") as server, caplog.at_level(logging.WARNING):
        agent = Agent(server.model(name="claude-sonnet-5-5", temperature=0.2), tools=[stock])
        events = [event for goal in ("Count", "Sure?") async for event in agent.stream(goal, session="s")]
    warning = "anthropic:claude-sonnet-5-5 does not take temperature=0.2, so it is left out."
    assert [event.text for event in events if event.type == "warning"] == caplog.messages == [warning]


async def test_a_deployment_gets_the_rules_and_prices_of_its_base_model(wire):
    whole = {"output": [], "status": "completed", "usage": {"input_tokens": 1000, "output_tokens": 10}}
    model = wire(whole, spec="azure:production", base_model="gpt-6.2-sol", temperature=0.2)
    reply = await model.complete("Hi", instructions="Be brief.")
    (body,) = wire.bodies
    assert (body["model"], "temperature" in body, body["input"][0]["role"]) == ("production", False, "developer")
    assert reply.usage.usd > 0


async def test_a_model_that_cannot_be_told_to_call_nothing_is_offered_nothing():
    with StrictProvider("Seven.", provider="meta") as server:
        await server.model(name="muse-spark-1.3", tool_choice="none").complete("Count", tools=[stock])
    assert server.requests[0].keys().isdisjoint({"tools", "tool_choice"})


async def test_a_users_own_thinking_field_is_sent_as_it_is():
    with StrictProvider("Hi.", provider="anthropic") as server:
        await server.model(name="claude-sonnet-5", extra_body={"thinking": {"type": "disabled"}}).complete("Hi")
    assert server.requests[0]["thinking"] == {"type": "disabled"}


@pytest.mark.parametrize(("name", "reasoning"), [("gpt-6.2-sol", None), ("gpt-5.4", "high")])
async def test_tools_go_over_responses_for_a_model_that_takes_none_over_chat(name, reasoning):
    with StrictProvider(Reply("", "Count.", (call("stock", sku="A"),)), "Seven.", provider="openai") as server:
        model = Model(f"openai-chat:{name}", base_url=server.base_url, api_key="none", reasoning=reasoning)
        result = await Agent(model, tools=[stock]).run("Count")
    assert (result.output, server.rejections, server.paths) == ("Seven.", [], ["/v1/responses"] * 2)


@pytest.mark.parametrize("status", [400, 403, 404, 501])
@pytest.mark.parametrize("name", ["gpt-6.2-sol", "gpt-5.4"])
async def test_a_gateway_without_responses_is_still_asked_over_chat(wire, name, status):
    model = wire(refuses(status), says("One."), says("Two."), spec=f"openai-chat:{name}", reasoning="high")
    assert [(await model.complete("Count", tools=[stock])).text for _ in range(2)] == ["One.", "Two."]
    assert wire.paths == ["/responses", "/chat/completions", "/chat/completions"]


@pytest.mark.parametrize(
    ("provider", "real", "settings"),
    [
        ("anthropic", "claude-sonnet-5-5", {"temperature": 0.2, "top_p": 0.9}),
        ("anthropic", "claude-sonnet-5-5", {"reasoning": "none"}),
        ("anthropic", "claude-sonnet-5-5", {"reasoning": 4000}),
        ("anthropic", "claude-sonnet-5-5", {"tool_choice": "required"}),
        ("anthropic", "claude-sonnet-5-5", {"max_tokens": 200_000}),
        ("anthropic", "claude-opus-5-5", {"reasoning": "none"}),
        ("anthropic", "claude-haiku-4-5", {"reasoning": "high"}),
        ("anthropic", "claude-haiku-4-5", {"reasoning": "max"}),
        ("anthropic", "claude-haiku-4-5", {"temperature": 0.2, "top_p": 0.9}),
        ("anthropic", "claude-sonnet-4-6", {"reasoning": "xhigh"}),
        ("openai", "gpt-6.2-sol", {"temperature": 0.2, "reasoning": "none"}),
        ("openai", "gpt-4.1", {"reasoning": "high"}),
        ("openai-chat", "gpt-5.6-sol", {}),
        ("gemini", "gemini-4-hydrogen", {"reasoning": "minimal"}),
        ("gemini", "gemini-3.1-pro-preview", {"reasoning": "none"}),
        ("gemini", "gemini-2.5-pro", {"reasoning": "high"}),
        ("mistral", "mistral-large-4", {"reasoning": "none"}),
        ("groq", "openai/gpt-oss-120b", {"reasoning": "none"}),
        ("deepseek", "deepseek-v4-pro", {"tool_choice": "required"}),
    ],
    ids=str,
)
async def test_an_unknown_model_recovers_from_a_refusal_and_is_not_refused_again(provider, real, settings):
    with StrictProvider("Seven.", provider=provider) as server:
        model = server.model(name=real, base_model="never-heard-of", **settings)
        first = await model.complete("Count", tools=[stock])
        refusals = len(server.rejections)
        second = await model.complete("Count", tools=[stock])
    assert (first.text, second.text, second.warnings) == ("Seven.", "Seven.", ())
    assert len(server.rejections) == refusals > 0


@pytest.mark.parametrize(("protocol", "name", "refusals"), [("gemini", "gemini-4-hydrogen", 0), ("chat", "m", 1)])
async def test_too_many_stop_sequences_are_cut_down_to_the_first(protocol, name, refusals):
    with StrictProvider("Hi.", protocol=protocol) as server:
        reply = await server.model(name=name, stop=list("abcdef")).complete("Hi")
    assert (len(server.rejections), "('a', 'b', 'c', 'd'" in reply.warnings[0].partition("so")[2]) == (refusals, True)


async def test_a_refusal_that_no_change_overcomes_is_reported_and_teaches_nothing(wire):
    refusal = "temperature is the wrong word for it"
    model = wire(refuses(400, refusal), refuses(400, refusal), says("Hi"), temperature=0.2)
    with pytest.raises(ModelError, match=refusal):
        await model.complete("Hi")
    await model.complete("Hi")
    assert [body.get("temperature") for body in wire.bodies] == [0.2, None, 0.2]


async def test_a_change_that_did_not_help_is_undone(wire):
    refusal = "stop is not supported, whatever the temperature"
    model = wire(refuses(400, refusal), refuses(400, refusal), says("Hi"), temperature=0.2, stop=["END"])
    await model.complete("Hi")
    assert (wire.bodies[-1]["temperature"], "stop" in wire.bodies[-1]) == (0.2, False)


async def test_a_models_name_in_a_refusal_is_not_taken_for_a_setting(wire):
    model = wire(refuses(400, "qwen3-thinking is not loaded"), spec="openai-chat:qwen3-thinking", reasoning="high")
    with pytest.raises(ModelError, match="not loaded"):
        await model.complete("Hi")
    assert len(wire.bodies) == 1


async def test_reasoning_that_extra_body_switches_off_does_not_cost_other_settings():
    with StrictProvider(call("stock", sku="A"), provider="deepseek") as server:
        model = server.model(
            name="deepseek-v4-pro", tool_choice="required", extra_body={"thinking": {"type": "disabled"}}
        )
        reply = await model.complete("Count", tools=[stock])
    assert (server.rejections, reply.warnings, server.requests[0]["tool_choice"]) == ([], (), "required")


@pytest.mark.parametrize(
    "refusal",
    [
        "This model's maximum context length is 8192 tokens. However, you requested 32100 tokens "
        "(100 in the messages, 32000 in the completion).",
        "'max_tokens' or 'max_completion_tokens' is too large: 32000. This model's maximum context length is 8192 "
        "tokens and your request has 100 input tokens.",
    ],
)
async def test_a_limit_on_the_reply_that_fills_a_small_window_is_lowered(wire, refusal):
    model = wire(
        refuses(400, refusal), says("One."), says("Two."), reasoning="high", price={"input": 0.1, "output": 0.1}
    )
    agent = Agent(model, budget=Budget(usd=1))
    assert [(await agent.run("Hi")).output for _ in range(2)] == ["One.", "Two."]
    assert [body["max_tokens"] for body in wire.bodies] == [32_000, 4096, 4096]


async def test_extra_body_does_not_hide_that_a_model_always_reasons():
    with StrictProvider("Hi.", provider="openai") as server:
        extra_body = {"reasoning": {"summary": "detailed"}}
        await server.model(name="gpt-6.2-sol", temperature=0.2, extra_body=extra_body).complete("Hi")
    assert (server.rejections, "temperature" in server.requests[0]) == ([], False)


@pytest.mark.parametrize("reasoning", [None, "high"])
async def test_reasoning_that_extra_body_sets_has_room_under_a_cap(wire, reasoning):
    model = wire(
        says("Hi."), reasoning=reasoning, extra_body={"enable_thinking": True}, price={"input": 1, "output": 1}
    )
    await Agent(model, budget=Budget(usd=1)).run("Hi")
    assert wire.bodies[0]["max_tokens"] == 32_000
