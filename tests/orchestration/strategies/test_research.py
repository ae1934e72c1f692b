import asyncio
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierline import Agent, Budget, Knowledge, Research, Workspace, tool
from tierline.orchestration.strategies.research.citation_check import ResearchReportChecker
from tierline.orchestration.strategies.research.sources import ResearchSource, select_excerpts
from tierline.testing import Scripted, call

PAGES = {
    "https://tides.example/fundy": "The Bay of Fundy has a tidal range of 16.3 metres, the highest in the world.",
    "https://tides.example/severn": "The Severn Estuary has a range of 15 metres. See https://tides.example/bore.",
}
SOURCES = [ResearchSource(*page) for page in PAGES.items()]
FUNDY, SEVERN = PAGES
check = ResearchReportChecker(SOURCES, "").check


@tool(effect="read")
async def fetch(url: str) -> str:
    return PAGES[url]


class Team:
    """Each question is an address or a query, which its researcher looks up."""

    def __init__(self, rounds, *reports, look=lambda question: call("fetch", url=question)):
        self.rounds, self.reports, self.look, self.written = list(rounds), list(reports), look, []

    def __call__(self, history):
        asked = history[0].text
        if "Write the report" in asked:
            self.written.append(asked)
            return self.reports.pop(0)
        if question := re.search("Your question is: (.*)", asked):
            return self.look(question[1]) if len(history) == 1 else f"Read {question[1]}"
        return json.dumps({"questions": self.rounds.pop(0) if self.rounds else []})


async def research(team, strategy="research", **options):
    return await Agent(Scripted(team), strategy=strategy, **{"tools": [fetch]} | options).run(
        "Where are tides highest?"
    )


async def test_a_gap_is_looked_into_and_the_list_of_sources_is_made_by_code():
    report = (
        "Fundy has a range of 16.3 metres [1]. The Severn has 15 [2].\n\n## References\n1. A book that is not there"
    )
    result = await research(Team([[FUNDY], [FUNDY, SEVERN]], report))
    assert result.output == f"{report.partition(chr(10))[0]}\n\nSources:\n[1] {FUNDY}\n[2] {SEVERN}"
    assert result.steps == 8


async def test_questions_are_researched_at_once_and_only_as_many_and_as_often_as_set():
    both, asked = asyncio.Barrier(2), []

    @tool(effect="read")
    async def fetch(url: str):
        asked.append(url)
        await both.wait()
        return "Fundy"

    await research(Team([[*"abc"], [*"def"], [*"gh"]], "Fundy [1]."), Research(breadth=2, rounds=2), tools=[fetch])
    assert asked == [*"abde"]


async def test_a_page_that_could_not_be_fetched_is_no_source_and_the_writer_gets_one_chance_to_correct():
    bad = "Fundy has 16.3 metres [1]. Ungava has 17 metres [2], see https://tides.example/ungava."
    team = Team([[FUNDY, "https://tides.example/ungava"]], bad, bad)

    assert (await research(team)).output.split("\n") == [
        "Fundy has 16.3 metres [1]. Ungava has 17 metres, see [link removed]. [unverified]",
        "",
        "Sources:",
        f"[1] {FUNDY}",
        "",
        "What is marked [unverified] was not found in the sources.",
    ]
    assert "there is no source [2]" in team.written[1]
    assert "unverified" not in (await research(Team([[FUNDY]], bad, "Fundy has 16.3 metres [1]."))).output


async def test_a_researcher_can_read_a_workspace_but_reach_no_command_or_process(tmp_path):
    (tmp_path / "fundy.txt").write_text(PAGES[FUNDY])
    model = Scripted(
        Team([["fundy.txt"]], "Fundy has 16.3 metres [1].", look=lambda path: call("read_file", path=path))
    )
    result = await Agent(model, tools=[Workspace(tmp_path)], strategy="research").run("Where are tides highest?")
    assert result.output.endswith("[1] fundy.txt")
    assert {tool.name for request in model.requests for tool in request.tools} == {"read_file", "glob", "grep"}


async def test_passages_of_a_folder_are_cited_by_file_and_place(tmp_path):
    (tmp_path / "tides.md").write_text(f"# Canada\n\n{PAGES[FUNDY]}")
    team = Team(
        [["tidal range"]], "Fundy is the highest [1].", look=lambda query: call("search_knowledge", query=query)
    )
    tools = [Knowledge(tmp_path, embedder=None, store=tmp_path / ".index.db", name="search_knowledge")]
    assert (await research(team, tools=tools)).output.endswith("[1] tides.md (Canada)")


@pytest.mark.parametrize("budget", [Budget(steps=9), Budget(steps=None, tokens=200), Budget(steps=None, seconds=3)])
@pytest.mark.slow
async def test_a_search_that_would_never_end_leaves_enough_of_any_budget_for_the_report(budget):
    async def endless(history):
        if "Your question is" in history[0].text:
            await asyncio.sleep(3600 if budget.seconds and len(history) > 1 else 0)
            return [call("fetch", url=FUNDY), call("fetch", url=str(len(history)))]
        return team(history)

    team = Team([["a", "b"]], "Fundy has 16.3 metres [1].")
    result = await research(endless, budget=budget)

    assert (result.status, result.steps <= (budget.steps or 99)) == ("completed", True)
    assert result.output.split("\n\n")[:2] == [
        "The budget ran out before the research was complete. This is what had been found.",
        "Fundy has 16.3 metres [1].",
    ]


async def test_with_no_model_to_write_it_the_report_is_the_passages():
    result = await research(Team([[FUNDY]], "", "", ""))
    assert result.output == f"These passages were retrieved:\n\n[1] {FUNDY}\n> {PAGES[FUNDY]}"


async def test_with_nothing_retrieved_nothing_is_passed_off_as_checked():
    result = await research(Team([["a"]], look=lambda _: "Fundy, see https://made.example/up [1]."))
    assert result.output.startswith("No source was retrieved")
    assert ("made.example" in result.output, "[1]" in result.output) == (False, False)


@pytest.mark.parametrize(
    "sound",
    [
        "Fundy reaches 16.3 metres [1].",
        "Fundy reaches 16.3 metres. [1] The Severn reaches 15.[2]",
        "# Tides\n\n1. Fundy: 16.3 metres [1]\n2. Severn: 15 metres [2]",
        "Both ranges, 16.3 and 15 metres, are high [1, 2].",
        'Fundy is "the highest in the world" [1][2].',
        "The Severn has a [bore](https://tides.example/bore) [2].",
        "## 7.2 Ranges\n\n| 4 | Fundy | 16.30 metres [1] |",
        "The range of Fundy is `ranges[0]` [1]. See [above](#top).\n```python\nprint(ranges[7], 42)\n```",
    ],
)
def test_what_the_sources_say_passes_unchanged(sound):
    checked = check(sound)
    assert (checked.text, checked.problems) == (sound, [])


@pytest.mark.parametrize(
    ("claim", "left"),
    [
        ("Fundy reaches 15 metres [1].", "Fundy reaches 15 metres. [unverified]"),
        ("Fundy is the highest [3].", "Fundy is the highest. [unverified]"),
        ("Fundy is the highest [0].", "Fundy is the highest. [unverified]"),
        ("Whales migrate southward yearly [1].", "Whales migrate southward yearly. [unverified]"),
        ('Fundy is "the finest in the world" [1].', 'Fundy is "the finest in the world". [unverified]'),
        ("Whales sing there [Source 1].", "Whales sing there. [unverified]"),
        ("Fundy is the highest [1-3].", "Fundy is the highest. [unverified]"),
        (f"Whales sing ([see]({FUNDY})).", "Whales sing (see). [unverified]"),
        ("\n| Fundy | 17 [1] |", "\n| Fundy | 17 [unverified] |"),
        ('<img src="//example.com/x.png">', '<img src="[link removed]">'),
        ("See example.com/report.", "See [link removed]."),
        ("It drowned 40 people.", "It drowned 40 people. [unverified]"),
        ("See [this](https://example.com/x).", "See this [link removed]."),
        ("See ![](//example.com/x.png)", "See  [link removed]"),
        ("See https://tides.example/fundy?secret=x.", "See [link removed]."),
        ("See www.example.com, too.", "See [link removed], too."),
    ],
)
def test_what_they_do_not_say_is_marked_or_removed(claim, left):
    checked = check(f"The Severn reaches 15 metres [2]. {claim}")
    assert (checked.text, checked.cited, len(checked.problems)) == (f"The Severn reaches 15 metres [2]. {left}", [2], 1)


@given(
    st.lists(
        st.sampled_from(
            ["Fundy", " ", "\n", ". ", "[1]", "[7]", "[1, 9]", "[", "]", "(", ")", "16.3", "https://bad.example", '"']
        )
    )
)
def test_no_report_keeps_a_citation_or_a_link_that_was_not_retrieved(pieces):
    checked = check("".join(pieces))
    assert (set(checked.cited) <= {1, 2}, "bad.example" in checked.text) == (True, False)


def test_a_long_page_gives_the_passages_that_bear_on_each_topic():
    filler = "\n\n".join(f"Paragraph {number} is about ships and harbours. " * 12 for number in range(200))
    page = ResearchSource(
        "page", f"{filler}\n\nThe bore travels upstream.\n\n{filler.upper()}\n\nLobsters thrive there."
    )
    (shown,) = select_excerpts([page], ["bore", "lobsters"], 2500)
    assert (len(shown.text) <= 2500, "bore travels" in shown.text, "Lobsters" in shown.text) == (True, True, True)


async def test_a_query_is_no_evidence_for_itself():
    @tool(effect="read")
    async def search(query: str):
        return f'No results for "{query}".'

    claim = "Ungava reaches 21 metres https://tides.example/ungava"
    team = Team([[claim]], *[f"{claim} [1]."] * 2, look=lambda query: call("search", query=query))
    assert (await research(team, tools=[search])).output.startswith(
        "Ungava reaches 21 metres [link removed]. [unverified]"
    )


async def test_a_typed_answer_loses_the_links_that_were_not_retrieved():
    def typed(history):
        return json.dumps([FUNDY, "https://made.example/up"]) if "<report>" in history[0].text else team(history)

    team = Team([[FUNDY]], "Fundy has 16.3 metres [1].")
    assert (await research(typed, output=list[str])).output == [FUNDY, "[link removed]"]
