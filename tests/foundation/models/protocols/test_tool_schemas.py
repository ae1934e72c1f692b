"""Schemas that a provider would refuse are sent in a form that passes, and the arguments are mapped back."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, create_model

from tests.support.wire import DONE, fragment
from tierline import Agent, Policy
from tierline.core.messages import Reply, ToolSpec
from tierline.foundation.models.protocols.tool_schemas import PortableToolSchema
from tierline.testing import StrictProvider, call

LEGAL = "[A-Za-z0-9_.-]{1,64}"
MODELS = [
    ("anthropic", "claude-sonnet-5-5"),
    ("bedrock-converse", "us.anthropic.claude-sonnet-5-5"),
    ("gemini", "gemini-4-hydrogen"),
    ("openrouter", "anthropic/claude-sonnet-5.5"),
]


class Query(BaseModel):
    name: str = Field(alias="filter[name]")
    top: int = Field(alias="$top")
    labels: dict[str, str]


@pytest.mark.parametrize(("provider", "name"), MODELS)
async def test_the_model_sees_only_aliases_and_policy_and_the_tool_only_real_names(provider, name):
    found, seen = [], []

    def find(queries: list[Query]) -> str:
        found.extend(queries)
        return "Found."

    aliased = {"queries": [{"filter_name": "a", "top": 3, "labels": {"top": "b", "$top": "c"}}]}
    real = {"queries": [{"filter[name]": "a", "$top": 3, "labels": {"top": "b", "$top": "c"}}]}
    script = Reply("", "Look.", (call("find", **aliased),)), lambda history: seen.append(history[1]) or "Done."
    with StrictProvider(*script, provider=provider) as server:
        session = Agent(server.model(name=name), tools=[find], policy=Policy(ask=["find"])).session()
        (question,) = (await session.run("Find")).questions
        await session.answer(question.id, approve=True)
        await session.resume()
    assert (server.rejections, question.arguments, found) == ([], real, [Query(**real["queries"][0])])
    assert seen[0].tool_calls[0].arguments == aliased


@given(st.lists(st.text(max_size=70) | st.sampled_from(["a_b", "a b", "a[b]", "$ref", "ref"]), unique=True, max_size=8))
def test_any_names_become_legal_and_distinct_and_come_back(names):
    inner = {"type": "object", "properties": {name: {"type": "integer"} for name in names}, "required": names}
    tool = PortableToolSchema(ToolSpec("t", "", {"type": "object", "properties": dict.fromkeys(names, inner)}), LEGAL)
    arguments = {name: dict.fromkeys(names, 1) for name in names}
    sent = tool.to_model(arguments)
    assert (tool.from_model(sent), list(sent)) == (arguments, list(tool.spec.parameters["properties"]))
    assert all(list(value) == tool.spec.parameters["properties"][name]["required"] for name, value in sent.items())
    assert PortableToolSchema(tool.spec, LEGAL).spec == tool.spec


def variant(kind, field):
    properties = {"kind": {"const": kind}, field: {"type": "string"}}
    return {"type": "object", "properties": properties, "required": ["kind", field]}


@pytest.mark.parametrize(("provider", "name"), [*MODELS, ("openai", "gpt-6.2-sol")])
async def test_a_union_at_the_top_is_sent_as_one_object(provider, name):
    union = {"oneOf": [variant("id", "id"), {"$ref": "#/$defs/mail"}], "$defs": {"mail": variant("mail", "address")}}
    with StrictProvider(call("find", kind="id", id="7"), provider=provider) as server:
        reply = await server.model(name=name).complete("Find", tools=[{"name": "find", "parameters": union}])
    assert (server.rejections, reply.tool_calls[0].arguments) == ([], {"kind": "id", "id": "7"})
    plain = PortableToolSchema(ToolSpec("find", "", union), None).spec.parameters
    assert (list(plain["properties"]), plain["required"]) == (["kind", "id", "address"], ["kind"])
    assert plain["description"] == "Give all of one of these sets: kind, id; kind, address."


def nullable(fields):
    return create_model("Form", **{f"field{n}": (str | None, ...) for n in range(fields)})


@pytest.mark.parametrize(
    ("name", "fields", "enforced"),
    [("claude-sonnet-5-5", 16, True), ("claude-sonnet-5-5", 17, False), ("claude-sonnet-5-6", 17, True)],
)
async def test_a_schema_with_more_unions_than_claude_compiles_is_asked_for_in_words(name, fields, enforced):
    answer = {f"field{n}": None for n in range(fields)}
    with StrictProvider(json.dumps(answer), provider="anthropic") as server:
        reply = await server.model(name=name).complete("Fill it in", output=nullable(fields))
    assert (server.rejections, reply.output.model_dump()) == ([], answer)
    assert ("output_config" in server.requests[0]) == enforced


@pytest.mark.parametrize(
    "pieces",
    [
        [("read", "a"), ("_file", None)],
        [("re", "a"), ("ad", None), ("_file", "a")],
        [("read_", "a"), ("file", "b")],
        [("read", "a"), ("read_file", None)],
        [("read_file", "a"), ("read_file", "a")],
    ],
    ids=["the first is a tool", "three", "a new id", "growing", "repeated"],
)
async def test_a_calls_name_may_come_in_pieces(wire, pieces):
    stream = [*(fragment("", name, index=0, id=id) for name, id in pieces), fragment('{"path": "a"}', index=0), DONE]
    reply = await wire(stream).complete("Read", tools=[{"name": name} for name in ("read", "read_file", "file")])
    assert [(made.name, made.arguments) for made in reply.tool_calls] == [("read_file", {"path": "a"})]


def test_a_reference_into_a_branch_at_the_top_still_leads_somewhere():
    address = {"type": "object", "properties": {"zip code": {"type": "string"}}}
    union = {
        "anyOf": [
            {"type": "object", "properties": {"home": address}},
            {"type": "object", "properties": {"work": {"$ref": "#/anyOf/0/properties/home"}}},
        ]
    }
    tool = PortableToolSchema(ToolSpec("t", "", union), LEGAL)
    assert not Draft202012Validator(tool.spec.parameters).is_valid({"work": {"zip_code": 1}})
    assert tool.from_model({"work": {"zip_code": "1"}}) == {"work": {"zip code": "1"}}


def test_a_reference_through_a_list_is_followed():
    first = {"anyOf": [{"type": "object", "properties": {"zip code": {}}}, {"type": "null"}]}
    schema = {"type": "object", "properties": {"home": first, "work": {"$ref": "#/properties/home/anyOf/0"}}}
    tool = PortableToolSchema(ToolSpec("t", "", schema), LEGAL)
    assert tool.from_model({"work": {"zip_code": "1"}}) == {"work": {"zip code": "1"}}
