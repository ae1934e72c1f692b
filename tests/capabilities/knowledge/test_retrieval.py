import os
from datetime import UTC, datetime

import pytest

from tierline import Agent, Embedder, Knowledge, Policy
from tierline.capabilities.knowledge.cited_answers import NO_SOURCE_MESSAGE, UNSUPPORTED_MESSAGE
from tierline.core.messages import Reply
from tierline.testing import Scripted, call

HANDBOOK = {
    "returns.md": "# Returns\nGoods may be sent back within 30 days for a refund of up to $1,200.00.",
    "leave.md": "# Leave\nStaff get 25 days of paid holiday a year.",
    "parts.csv": "code,name\nZX-4410,hinge\n",
}


@pytest.mark.parametrize("options", [{}, {"embedder": None}], ids=["hybrid", "keywords"])
async def test_filters_apply_before_the_limit(knowledge, write, folder, options):
    write({"hr-old/a.md": "".join(f"# Part {n}\nbolts bolts bolts\n" for n in range(80))})
    write({"hr/b.txt": "one mention of bolts among a good many other words"})
    os.utime(folder / "hr-old/a.md", (0, 0))
    found = knowledge(**options)
    assert [passage.source for passage in await found.search("bolts", limit=50)] == ["hr-old/a.md"] * 50

    recent = datetime(2001, 1, 1, tzinfo=UTC)
    for where in ({"under": "./hr/"}, {"under": "hr/b.txt"}, {"kinds": ["text"]}, {"modified_after": recent}):
        assert [passage.source for passage in await found.search("bolts", limit=1, **where)] == ["hr/b.txt"]
    assert await found.search("bolts", under="h%") == []


async def test_a_code_is_found_among_passages_that_mean_the_same(knowledge, write, embedder):
    class Blind(type(embedder)):
        async def embed(self, texts):
            return [[1.0, 0.1 * ("ZX77" in text and "hinge" in text)] for text in texts]

    write({"parts.md": "".join(f"# Part\nhinge ZX{n}\n" for n in range(100))})
    assert (await knowledge(embedder=Blind()).search("ZX77"))[0].text == "hinge ZX77"


@pytest.mark.parametrize("query", ['"refund', "refund AND NOT (", "refund\0\ud800", "text:refund*"], ids=ascii)
async def test_a_query_is_never_taken_for_syntax(knowledge, write, query):
    write(HANDBOOK)
    assert (await knowledge().search(query))[0].source == "returns.md"


@pytest.mark.parametrize(
    "wrong",
    [{"query": " "}, {"query": "x" * 2001}, {"limit": 0}, {"kinds": "pdf"}, {"kinds": ["md"]}, {"modified_after": 1}],
    ids=lambda wrong: next(iter(wrong)),
)
async def test_a_bad_argument_is_named(knowledge, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        await knowledge().search(**{"query": "bolts"} | wrong)


def test_a_missing_folder_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="is not a folder"):
        Knowledge(tmp_path / "nowhere")


async def test_the_tool_indexes_with_progress_and_warns_of_a_bad_file(knowledge, write):
    write({"a.txt": "bolts", "b.json": "{"})
    model = Scripted(call("search_knowledge", query="bolts"), lambda messages: messages[-1].text)

    events = [event async for event in Agent(model, tools=[knowledge()]).stream("Find bolts")]

    assert events[-1].result.output == (
        '{"passages":[{"source":"a.txt","place":"","text":"bolts"}],'
        '"note":"Files that could not be read, and were not searched: 1."}'
    )
    assert [event.done for event in events if event.type == "tool.progress"] == [0, 1, 1, 2]
    assert any(getattr(event, "text", "").startswith("Cannot index b.json: it is not valid JSON") for event in events)


async def ask(knowledge, question, *replies, **options):
    writer = Scripted(lambda _: replies[len(writer.requests) - 1])
    caller = Scripted(call("rag", question=question), lambda messages: messages[-1].text)
    result = await Agent(caller, tools=[knowledge.answer_tool("rag", model=writer)], **options).run("Ask")
    return result.output, [request.messages[-1].text for request in writer.requests]


async def test_an_answer_lists_the_sources_that_it_cites(knowledge, write):
    write(HANDBOOK)
    answer, (prompt,) = await ask(knowledge(), "refund days", "1. Within 30 days [1].\n2. Up to $1200 [1].")
    assert answer == "1. Within 30 days [1].\n2. Up to $1200 [1].\n\nSources:\n[1] returns.md (Returns)"
    assert "[2] leave.md (Leave)\nStaff get 25 days" in prompt


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("30 days.", "cites no passage"),
        ("[1]", "only a citation"),
        ("30 days [1, 7].", "no passage [7]"),
        ("30 days [0].", "no passage [0]"),
        ("90 days [1].", "figure 90"),
        ("30 days [2].", "figure 30"),
    ],
)
async def test_a_bad_citation_is_sent_back_once_and_then_withheld(knowledge, write, reply, fault):
    write(HANDBOOK)
    mended, prompts = await ask(knowledge(), "refund days", reply, "30 days [1].")
    assert (mended.splitlines()[0], fault in prompts[1]) == ("30 days [1].", True)

    withheld, _ = await ask(knowledge(), "refund days", reply, reply)
    assert withheld == f"{UNSUPPORTED_MESSAGE}\nreturns.md (Returns)\nleave.md (Leave)"


async def test_it_says_so_when_it_has_no_source(knowledge, write):
    write(HANDBOOK)
    assert await ask(knowledge(), "zebras") == (NO_SOURCE_MESSAGE, [])
    assert (await ask(knowledge(), "refund for zebras", "Not found."))[0] == NO_SOURCE_MESSAGE


async def test_its_search_is_under_the_callers_policy(knowledge, write):
    write(HANDBOOK)
    _, prompts = await ask(knowledge(), "refund days", "30 days [1].", policy=Policy(deny=["search_knowledge"]))
    assert prompts == []


async def test_it_uses_the_callers_model_unless_it_has_its_own(knowledge, write):
    def think(messages):
        if "numbered passages" in messages[0].text:
            return "A hinge [1]."
        has_asked = any(isinstance(message, Reply) for message in messages)
        return messages[-1].text if has_asked else call("answer_question", question="What is ZX-4410?")

    write(HANDBOOK)
    result = await Agent(Scripted(think), tools=[knowledge().answer_tool()]).run("Ask")
    assert result.output == "A hinge [1].\n\nSources:\n[1] parts.csv (row 2)"


@pytest.mark.model
async def test_real_embeddings_find_by_meaning_and_by_code_and_can_find_nothing(knowledge, write):
    write(HANDBOOK)
    found = knowledge(embedder=Embedder("local"))
    asked = ["How much vacation do employees have?", "Can I get my money reimbursed?", "ZX-4410"]
    assert [(await found.search(query))[0].source for query in asked] == ["leave.md", "returns.md", "parts.csv"]
    assert await found.search("photosynthesis") == []


@pytest.mark.model
async def test_the_reranker_prefers_the_passage_that_answers(knowledge, write):
    write({"a.txt": "Ask who approves refunds. Refunds are approved daily.", "b.txt": "Dana Lee approves refunds."})
    query = "Who approves refunds?"
    assert (await knowledge().search(query))[0].source == "a.txt"
    assert [(each.source, each.score > 0) for each in await knowledge(rerank=True).search(query, limit=1)] == [
        ("b.txt", True)
    ]
