import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.crashes import CrashingStore, nth
from tests.support.shop import of_type, texts
from tierline import Agent, Budget, ModelError, Skills, Todos, ToolError, tool
from tierline.core.json_values import as_text
from tierline.testing import Scripted, StrictProvider, call

GOAL = "Read every page, and never order blue paint."
NOTES = "Goal: read.\nConstraints: none.\nDecisions: none.\nDone: some pages.\nNext: more."


def size(request):
    """Tokens, as a server with a tokenizer of its own would count them."""
    calls = [call.arguments for message in request.messages for call in getattr(message, "tool_calls", ())]
    return (
        len(as_text([request.instructions, request.tools, calls, [message.text for message in request.messages]])) // 4
    )


def is_paired(messages):
    open_calls = []
    for message in messages:
        if hasattr(message, "call_id") != bool(open_calls) or (open_calls and open_calls.pop(0) != message.call_id):
            return False
        open_calls += [made.id for made in getattr(message, "tool_calls", ())]
    return not open_calls and not hasattr(messages[0], "tool_calls")


class Reader(Scripted):
    """Reads pages, a round at a time. It refuses a request that is too long, and checks that each is valid."""

    def __init__(self, rounds, *, window=None, real=None, notes=NOTES, first=()):
        super().__init__(self.think)
        self.window, self.real, self.notes = window, real or window, notes
        self.turns, self.refused = [*first, *rounds, "Done."], 0

    async def reply(self, request, listener):
        assert is_paired(request.messages)
        if self.real and size(request) > self.real:
            await listener.attempt(self.name)
            self.refused += 1
            raise ModelError("Too long.", kind="overflow")
        return await super().reply(request, listener)

    def think(self, history):
        turn = self.notes if "will lose that conversation" in history[0].text else self.turns.pop(0)
        return turn(history) if callable(turn) else turn


@tool(effect="read")
async def page(number: int, length: int) -> str:
    return f"page {number} ".ljust(length, "x") + "end"


def pages(count, length=1500, each=1):
    return [[call("page", number=n * each + k, length=length) for k in range(each)] for n in range(count)]


async def read(model, tools=(), **options):
    session = Agent(model, tools=[page, *tools], **{"budget": Budget(steps=None)} | options).session()
    result = await session.run(GOAL)
    return session, result, [event.how for event in await of_type(session, "context.compacted")]


async def test_old_results_shrink_first_and_can_be_read_again_while_the_journal_keeps_them():
    def reread(history):
        return call("read_more", id=int(re.search(r"id=(\d+)", history[2].text)[1]), offset=200)

    model = Reader(pages(10), window=4000)
    model.turns.insert(-1, reread)
    session, result, how = await read(model)

    assert (result.status, set(how), model.refused) == ("completed", {"shrink"}, 0)
    assert ("Shortened" in texts(model)[2], texts(model)[-1]) == (True, f"{(await page(0, 1500))[200:]}\n\n[End.]")
    assert [event.value for event in await of_type(session, "tool.finished")][:10] == [
        await page(n, 1500) for n in range(10)
    ]


async def test_a_summary_follows_is_budgeted_and_is_given_to_the_next_one():
    _, result, how = await read(model := Reader(pages(90), window=4000))

    asked = [request.messages[0].text for request in model.requests if not request.tools]
    assert (how[0], how.count("summary"), result.steps, model.refused) == ("shrink", len(asked), 91 + len(asked), 0)
    assert (texts(model)[0].endswith(NOTES), texts(model)[1], NOTES in asked[0], NOTES in asked[1]) == (
        True,
        GOAL,
        False,
        True,
    )


@pytest.mark.parametrize(
    "notes", ["ok", ModelError("No.", kind="refusal"), NOTES + "x" * 50_000], ids=["ok", "refused", "huge"]
)
async def test_whatever_the_summariser_does_the_rules_request_plan_skills_and_unknown_writes_survive(tmp_path, notes):
    (tmp_path / "paint").mkdir()
    (tmp_path / "paint/SKILL.md").write_text(
        f"---\nname: paint\ndescription: Paint.\n---\n{(skill := 'Stir well. ' * 60)}"
    )

    def pay(cents: int):
        raise ToolError("the line dropped", outcome="unknown")

    first = [
        call("load_skill", name="paint"),
        call("write_todos", todos=[{"text": "Read on", "status": "doing"}]),
        call("pay", cents=512),
    ]
    model = Reader(pages(90), window=4000, notes=notes, first=first)
    _, result, how = await read(model, [Skills(tmp_path), Todos(), pay], instructions="Be careful.")

    assert (result.status, model.refused, how.count("list" if len(str(notes)) < 99 else "summary") > 1) == (
        "completed",
        0,
        True,
    )
    for request in [request for request in model.requests if request.tools][3:]:
        seen = as_text([request.instructions, request.messages])
        assert all(
            words in seen for words in ("Be careful.", GOAL, skill.strip(), "Read on", "Outcome unknown: pay", "512")
        )
        assert seen.count(skill.strip()) == 1


@pytest.mark.parametrize("stated", [None, 200_000])
async def test_a_window_that_is_unknown_or_wrong_is_learnt_from_the_first_refusals(stated):
    _, result, _ = await read(model := Reader(pages(120), window=stated, real=4000))
    assert (result.status, 1 <= model.refused <= 2) == ("completed", True)


@pytest.mark.parametrize("stated", [None, 2000])
@pytest.mark.parametrize(
    "rounds",
    [pages(3, 24_000), pages(3, 3000, each=40), [call("page", number=1, length=1, text="x" * 24_000)]],
    ids=["one huge result", "many results", "huge arguments"],
)
async def test_one_round_that_is_larger_than_the_window_is_got_past(rounds, stated):
    _, result, _ = await read(Reader(rounds, window=stated, real=2000))
    assert result.status == "completed", result.error


async def test_what_cannot_be_left_out_being_too_long_stops_the_run_at_once_with_the_reason():
    _, result, how = await read(Reader(pages(3), window=2000), instructions="Rule. " * 2000)
    assert (result.status, result.steps, how, "Nothing more can be left out" in result.error) == ("failed", 1, [], True)


async def test_a_model_that_refuses_every_request_is_not_asked_for_ever():
    def refuse_from_now():
        model.real = 1

    _, result, _ = await read(model := Reader([*pages(20), call("refuse_from_now")]), [refuse_from_now])
    assert (result.status, model.refused < 20) == ("failed", True)


async def test_the_last_n_window_cuts_between_rounds_keeps_the_request_and_asks_no_model():
    _, result, how = await read(model := Reader([*pages(5, 20), *pages(1, 20, each=10), *pages(2, 20)]), keep_last=6)
    assert [len(request.messages) for request in model.requests] == [1, 3, 5, 7, 7, 7, 12, 14, 16]
    assert ({request.messages[0].text for request in model.requests}, set(how), result.steps) == ({GOAL}, {"window"}, 9)


async def test_a_person_can_compact_a_conversation_at_rest():
    session, _, _ = await read(model := Reader(pages(5)))
    assert (await session.compact()).status == "completed"
    assert (await session.result()).output == "Done."

    model.turns = ["Yes."]
    await session.run("All read?")
    assert (texts(model)[0].endswith(NOTES), texts(model)[1:]) == (True, [GOAL, "Done.", "All read?"])


async def test_a_subagents_conversation_is_compacted_too():
    model = Reader(pages(60), window=4000)
    lead = Agent(
        Scripted(call("reader", task=GOAL), lambda history: history[-1].text),
        tools=[Agent(model, name="reader", tools=[page])],
        budget=Budget(steps=99),
    )
    assert ((await lead.run("go")).output, model.refused, GOAL in texts(model)) == ("Done.", 0, True)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 9000)), max_size=25), st.sampled_from([None, 1500, 6000]))
async def test_any_run_of_rounds_ends_with_every_request_valid(shape, stated):
    rounds = [
        [call("page", number=100 * n + k, length=length) for k in range(each)] for n, (each, length) in enumerate(shape)
    ]
    _, result, _ = await read(model := Reader(rounds, window=stated, real=stated or 3000), store=":memory:")
    assert (result.status, GOAL in texts(model)) == ("completed", True), result.error


def next_page(last, length):
    """A model that goes by the history alone."""

    def think(history):
        if "will lose that conversation" in history[0].text:
            return NOTES
        number = int(history[-1].text.split()[1]) + 1 if len(history) > 1 else 0
        return call("page", number=number, length=length) if number < last else "Done."

    return think


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "gemini"])
async def test_each_protocol_accepts_a_compacted_conversation(protocol):
    with StrictProvider(next_page(30, 1200), protocol=protocol) as server:
        _, result, how = await read(server.model(window=2000))
    assert (result.output, server.rejections, set(how)) == ("Done.", [], {"shrink", "summary"})


@pytest.mark.slow
async def test_a_crash_at_any_moment_of_a_compaction_changes_nothing():
    def model():
        scripted = Scripted(next_page(14, 900))
        scripted.window = 1200
        return scripted

    session, _, how = await read(whole := model(), store=CrashingStore())
    places = Counter(
        (e.type, e.path) for e in await session.events() if "summary" in e.path or e.type == "context.compacted"
    )
    assert "summary" in how
    for boundary in [(place, number) for place, count in places.items() for number in range(count)]:
        (store := CrashingStore()).crash_at(nth(*boundary), keep=True)
        session, _, _ = await read(again := model(), store=store)
        assert store.crashed
        store.restart()
        assert (await session.resume()).output == "Done."
        assert [re.sub(r"id=\d+", "", text) for text in texts(again)] == [
            re.sub(r"id=\d+", "", text) for text in texts(whole)
        ]


@pytest.mark.slow
async def test_two_thousand_steps_fit_eight_thousand_tokens_and_the_late_ones_cost_what_the_early_ones_do():
    store = CrashingStore()
    session, result, _ = await read(model := Reader(pages(2000, 1000), window=8000), store=store)

    sent = [size(request) for request in model.requests]
    stored = [len(record.payload) for record in await store.read(session.id)]
    assert (result.status, model.refused, max(sent) <= 8000, result.steps < 2100) == ("completed", 0, True, True)
    for costs in (sent, stored):
        quarter = len(costs) // 4
        assert sum(costs[-quarter:]) / sum(costs[quarter : 2 * quarter]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("stated", "real", "rules"), [(None, 4000, 0), (8000, 8000, 3800)])
async def test_a_result_can_be_read_to_its_end_in_whatever_room_is_left(stated, real, rules):
    @tool(effect="read")
    async def book() -> str:
        return "".join(f"line {number}\n" for number in range(1200)).replace("line 700\n", "NEEDLE\n")

    def read_on(history):
        if "NEEDLE" in history[-1].text:
            return "Found."
        model.turns.append(read_on)
        id, offset = re.search(r"(?:id=(\d+), |use )offset=(\d+)", history[-1].text).groups()
        ids.extend([int(id)] if id else [])
        return call("read_more", id=ids[-1], offset=int(offset))

    model, ids = Reader([], window=stated, real=real), []
    model.turns = [call("book"), read_on]
    _, result, _ = await read(model, [book], instructions="Rule. " * rules, budget=Budget(steps=20))
    assert result.output == "Found."


async def test_in_very_little_room_the_model_is_not_asked_for_a_summary_at_every_step():
    _, result, _ = await read(Reader(pages(40, 1000), window=8000), instructions="Rule. " * 4800)
    assert (result.status, result.steps <= 41 + 40 // 4 + 1) == ("completed", True)


async def test_one_refusal_by_mistake_does_not_narrow_the_window_for_good():
    rounds = [*pages(3), ModelError("Too long.", kind="overflow"), *pages(40)[3:]]
    _, result, how = await read(Reader(rounds, window=200_000))
    assert (result.status, len(how)) == ("completed", 1)


async def test_a_request_that_met_a_limit_is_kept_when_the_next_only_says_to_go_on():
    session, _, _ = await read(model := Reader(pages(20, 50)), keep_last=4, budget=Budget(steps=5))
    await session.run("Go on")
    assert texts(model)[:2] == [GOAL, "Go on"]
