"""The Agent Lab in real Chromium, against the real server. Set $LAB_SCREENSHOTS to a folder to keep its screens."""

import asyncio
import os
import re
import runpy
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
import pytest_asyncio
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.routing import Mount

from tests.support import tenants
from tests.support.browser import launched, violations
from tests.support.http_service import serving_http, token
from tests.support.long_runs import batch_agent, desk_agent
from tests.support.shop import Stall, results, until
from tierline import Agent, AskUser, Budget, Context, Graph, Policy, Todos, workflow
from tierline.core.errors import ModelError
from tierline.core.messages import FREE, Citation, Reply, ServerToolCall, Usage
from tierline.testing import Scripted, StrictProvider, call

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
EXAMPLE = Path(__file__).parents[3] / "examples/row_count"
WIDE, PHONE = {"width": 1440, "height": 900}, {"width": 360, "height": 740}
expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with launched() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def lab(browser):
    """A page. A test fails if it throws, breaks its Content-Security-Policy, or asks for more than its own files."""
    async with AsyncExitStack() as stack:
        context = await browser.new_context(viewport=WIDE, reduced_motion="reduce")
        lab = Lab(await context.new_page(), stack)
        yield lab
        await context.close()
    own = re.compile(rf"{re.escape(lab.url)}/($|v1/|lab/)")
    assert (lab.errors, [url for url in lab.requested if not own.match(url)]) == ([], [])


class Lab:
    def __init__(self, page, stack):
        self.page, self.errors, self.requested, self._stack = page, [], [], stack
        self.url = ""
        self.chat, self.status, self.details = map(page.locator, ("#items", "#status", "#details"))
        self.rows = page.get_by_role("treeitem")
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("console", lambda said: "Security Policy" in said.text and self.errors.append(said.text))
        page.on("request", lambda request: self.requested.append(request.url))

    async def serve(self, agents, prefix="", **options):
        self.service = await self._stack.enter_async_context(serving_http(agents, **options))
        self.url = self.service.url + prefix

    async def open(self, agents, by="root", **options):
        await self.serve(agents, **options)
        await self.page.goto(f"{self.url}/#token={token(by)}")

    async def send(self, text):
        await self.page.get_by_role("textbox", name="Message").fill(text)
        await self.page.keyboard.press("Enter")

    async def press(self, name, role="button"):
        await self.page.get_by_role(role, name=name, exact=True).click()

    async def reaches(self, status):
        await expect(self.status).to_have_text(status)

    async def inspect(self, name, schemes=("light", "dark")):
        for scheme in schemes:
            await self.page.emulate_media(color_scheme=scheme)
            if folder := os.environ.get("LAB_SCREENSHOTS"):
                await self.page.screenshot(path=Path(folder, f"{name}-{scheme}.png"))
            assert await violations(self.page, colours_only=scheme != schemes[0]) == []
        overflowing = "(all) => all.filter((one) => one.scrollWidth > one.clientWidth).map((one) => one.id)"
        assert await self.page.locator("html, #scroller, #waterfall, #tools, #inbox").evaluate_all(overflowing) == []


def agent(*turns, **options):
    return Agent(options.pop("model", None) or Scripted(*turns), store=":memory:", **options)


class Hesitant(Scripted):
    """Thinks, says half of its answer, and then waits."""

    def __init__(self):
        super().__init__()
        self.go_on = asyncio.Event()

    async def reply(self, request, listener):
        await listener.attempt(self.name, FREE)
        listener.reasoning("Count the shelf.")
        listener.text("There are **seven** ")
        await self.go_on.wait()
        listener.text("on hand.")
        return Reply("There are **seven** on hand.", "Count the shelf.")


async def test_the_token_leaves_the_address_and_without_one_there_is_a_sign_in(lab):
    page = lab.page
    await lab.open(agent(), by="clerk")
    await expect(page.locator("#me")).to_contain_text("clerk")
    assert (page.url, await page.evaluate("localStorage.length")) == (f"{lab.url}/", 0)

    await lab.press("Sign out")
    await page.get_by_label("Token").fill("wrong")
    await lab.press("Sign in")
    await expect(page.get_by_text("does not accept that token")).to_be_visible()
    await lab.inspect("sign-in", ["light"])
    await page.get_by_label("Token").fill(token("other"))
    await lab.press("Sign in")
    await expect(page.locator("#me")).to_contain_text("other")
    assert not any("token-of" in url for url in lab.requested)


async def test_a_reply_streams_and_a_reload_in_mid_run_loses_and_repeats_nothing(lab):
    mounted = {"wrap": lambda app: Starlette(routes=[Mount("/tools/agent", app)]), "prefix": "/tools/agent"}
    await lab.open(agent(model=(model := Hesitant())), **mounted)
    await lab.send("How many?")
    await expect(lab.chat.locator("strong")).to_have_text("seven")

    await lab.page.reload()
    await expect(lab.chat.locator(".prose")).to_have_text("There are seven")
    await lab.reaches("running")
    model.go_on.set()

    await lab.reaches("completed")
    await lab.chat.get_by_text("Thinking").click()
    said = ["You: How many?", "ThinkingCount the shelf.There are seven on hand."]
    await expect(lab.chat.locator("> *")).to_have_text(said)


def breakable(streams):
    """Wraps an app, and lists each event stream with its Last-Event-ID and the task that serves it."""

    def wrap(app):
        async def serve(scope, receive, send):
            work = asyncio.create_task(app(scope, receive, send))
            if scope.get("path", "").endswith("/events"):
                streams.append((Headers(scope=scope)["last-event-id"], work))
            await asyncio.wait([work])

        return serve

    return wrap


async def test_a_stream_that_breaks_in_mid_reply_ends_with_the_whole_text_once(lab):
    streams = []
    await lab.open(agent(model=(model := Hesitant())), wrap=breakable(streams))
    await lab.send("How many?")
    await expect(lab.chat.locator("strong")).to_have_text("seven")
    streams[0][1].cancel()
    await until(lambda: len(streams) == 2)
    model.go_on.set()

    await expect(lab.chat.locator(".prose")).to_have_text(["There are seven on hand."])


async def test_a_broken_stream_goes_on_from_its_last_event(lab):
    streams = []
    await lab.open(agent(call("stall"), "Done.", tools=[(stall := Stall()).tool]), wrap=breakable(streams))
    await lab.send("Go")
    await expect(lab.rows).to_have_count(3)
    streams[0][1].cancel()
    stall.release.set()

    await lab.reaches("completed")
    await expect(lab.rows.locator("b")).to_have_text(["Run 1", "Step 1", "stall", "Step 2"])
    assert [int(last) > 0 for last, _ in streams] == [False, True]


async def test_an_approval_runs_with_the_edited_arguments_and_leaves_the_others_exact(lab):
    made, page = [], lab.page

    def order(sku: str, units: int, account: int, memo: str) -> str:
        """Order more."""
        made.append((sku, units, account, memo))
        return "Ordered."

    todos = [{"text": "Count", "status": "done"}, {"text": "Order", "status": "doing"}]
    wanted = call("order", sku="A-17", units=3, account=2**63 - 1, memo="one\r\ntwo\u202e")
    turns = [call("write_todos", todos=todos), wanted], "Done."
    await lab.open(agent(*turns, tools=[order, Todos()], policy=Policy(ask=["order"])))
    await lab.send("Top up A-17")
    await expect(page.get_by_label("account")).to_have_value(str(2**63 - 1))
    await expect(page.get_by_label("memo")).to_have_value(r'"one\r\ntwo\u202e"')
    await page.get_by_text("1 of 2").click()
    await expect(page.get_by_role("list", name="Plan").get_by_role("listitem")).to_have_text(["Count", "Order"])

    await page.get_by_label("units").fill("five")
    await lab.press("Approve")
    await expect(page.get_by_text("The value of units is not valid JSON")).to_be_visible()
    await lab.inspect("approval")
    await page.get_by_label("units").fill("5")
    await lab.press("Approve")

    await lab.reaches("completed")
    assert made == [("A-17", 5, 2**63 - 1, "one\r\ntwo\u202e")]
    await expect(lab.chat).to_contain_text("Approve order? Approved by root, with other arguments.")


async def test_a_user_can_deny_with_a_reason_but_not_approve(lab, shop):
    model = Scripted(call("order", sku="A-17"), "Not ordered.")
    await lab.open(agent(model=model, tools=[shop.order], policy=Policy(ask=["order"])), by="clerk")
    await lab.send("Top up A-17")
    await expect(lab.page.get_by_role("button", name="Approve")).to_be_disabled()

    await lab.page.get_by_label("Reason, if you deny").fill("We have enough")
    await lab.page.keyboard.press("Enter")

    await lab.reaches("completed")
    assert (shop.orders, "We have enough" in results(model)[0]) == ([], True)


async def test_an_approver_answers_everyones_approvals_from_the_inbox(lab, shop):
    await lab.serve(agent(call("order", sku="A-17"), "Done.", tools=[shop.order], policy=Policy(ask=["order"])))
    for name in ("clerk", "other"):
        await lab.service.post(f"/v1/sessions/{name}/messages", {"text": f"Restock for {name}"}, by=name)
        await lab.service.settled(name, by=name)
    await lab.page.goto(f"{lab.url}/#token={token('manager')}")
    cards = lab.page.get_by_role("article")
    await expect(cards).to_have_count(2)
    await lab.inspect("inbox", ["light"])

    await cards.filter(has_text="for clerk").get_by_role("button", name="Approve").click()

    await expect(cards.get_by_role("heading", level=2)).to_have_text(["Restock for other"])
    assert ((await lab.service.settled("clerk"))["status"], shop.orders) == ("completed", [("A-17", 1)])


async def test_questions_are_answered_by_an_option_and_by_a_form(lab):
    form = {
        "units": {"type": "integer"},
        "urgent": {"type": "boolean"},
        "by": {"type": "string", "enum": ["air", "sea"]},
    }

    @workflow
    async def terms(ctx: Context) -> dict:
        """Settle the terms."""
        return await ctx.ask("terms", "On what terms?", schema={"properties": form, "required": ["units"]})

    model = Scripted([call("ask_user", question="Which one?", options=["A-17", "B-2"]), call("terms")], "Done.")
    await lab.open(agent(model=model, tools=[AskUser(), terms]), by="clerk")
    await lab.send("Restock")
    await lab.reaches("waiting")
    await lab.inspect("questions", ["light"])
    await lab.page.get_by_label("units").fill("4")
    await lab.press("B-2")
    await lab.page.get_by_label("urgent").check()
    await lab.page.get_by_label("by", exact=True).select_option("sea")
    await expect(lab.page.locator(".question")).to_have_count(1)
    await lab.press("Answer")

    await lab.reaches("completed")
    assert [text.replace(" ", "") for text in results(model)] == ["B-2", '{"units":4,"urgent":true,"by":"sea"}']


async def test_the_trace_is_read_with_the_keyboard_and_forks_from_a_step(lab, shop):
    def priced(text="", *calls):
        return Reply(text, tool_calls=calls, usage=Usage(1000, 200, 0.0125))

    counter = agent(priced("", call("stock", sku="A-17")), priced("Seven."), name="counter", tools=[shop.stock])
    turns = priced("", call("counter", task="Count A-17"), call("missing")), priced("We have seven.")
    await lab.open(agent(*turns, instructions="Keep the shop.", tools=[counter]))
    keys, rows = lab.page.keyboard, lab.rows
    await expect(lab.page.get_by_role("textbox", name="Message")).to_be_focused()
    await keys.type("How many?\n")
    await lab.reaches("completed")

    read = "(all) => all.map((r) => [r.ariaLevel, r.querySelector('b').innerText, r.querySelector('.mark').title])"
    assert [" ".join(row) for row in await rows.evaluate_all(read)] == [
        *("1 Run 1 completed", "2 Step 1 ok", "2 counter ok", "3 counter ok", "4 Step 2 ok", "4 stock ok"),
        *("4 Step 3 ok", "2 missing error", "2 Step 4 ok"),
    ]
    await expect(rows.nth(2).locator(".figure")).to_have_text([re.compile(r"\d m?s"), "2,400", "$0.0250"])
    await expect(lab.page.locator("#totals dd")).to_have_text(["4", "3", re.compile(r"\d m?s"), "4,800", "$0.0500"])

    for key in ("Tab", "Tab", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowLeft"):
        await keys.press(key)
    await expect(rows).to_have_count(5)
    await keys.press("End")
    parts = ["instructions", "tools", "user", "assistant", "counter", "missing", "JSON"]
    await expect(lab.details.locator("summary b")).to_have_text(parts)
    await lab.details.get_by_text("instructions").click()
    await expect(lab.details.locator("details pre")).to_have_text("Keep the shop.")
    await lab.inspect("trace")

    await lab.press("Fork from here")
    await lab.reaches("interrupted")
    await expect(lab.chat).not_to_contain_text("We have seven.")
    await lab.press("Resume the run")
    await expect(lab.chat).to_contain_text(re.compile("Forked from .*We have seven."))
    await expect(lab.page.locator("#sessions a")).to_have_count(2)
    assert shop.lookups == ["A-17"]


async def test_a_fork_that_ends_with_a_message_can_be_resumed(lab):
    await lab.serve(agent("Hello."))
    await lab.service.post("/v1/sessions/s/messages", {"text": "Hi"})
    await lab.service.post("/v1/sessions/s/fork", {"at": 2})
    await lab.page.goto(f"{lab.url}/#token={token('clerk')}")
    await lab.page.locator("#sessions a:not([href$='=s'], [href$='/s'])").click()
    await lab.press("Resume the run")
    await expect(lab.chat).to_contain_text(re.compile("Forked from .*Hello."))


async def test_a_run_is_stopped_and_a_failure_is_shown(lab):
    await lab.open(agent(call("stall"), ModelError("The model is away."), tools=[Stall("read").tool]))
    await lab.send("Go")
    await expect(lab.chat.get_by_role("img", name="running")).to_be_visible()
    await lab.press("Stop")
    await lab.reaches("cancelled")

    await lab.send("Again")
    await lab.reaches("failed")
    await expect(lab.chat).to_contain_text("The model is away.")


async def test_the_row_count_example_runs_on_either_brain_and_without_its_tests(lab, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    example, page = runpy.run_path(str(EXAMPLE / "lab.py")), lab.page
    with StrictProvider(example["brain"]) as server:
        await lab.open(example["agents"](tmp_path, server.model()))
        await page.get_by_role("radio", name="live").check()
        await lab.send(example["GOAL"])
        await lab.press("Approve")
        await expect(lab.chat).to_contain_text('the page now prints "80,000 rows"')
        await lab.reaches("completed")
        assert len(server.requests) == 5

    await lab.press("New session", "link")
    await page.get_by_role("radio", name="scripted").check()
    await lab.press("Tools", "tab")
    edit = page.get_by_role("article").filter(has=page.get_by_role("switch", name="edit_file"))
    await expect(edit.locator(".chip").first).to_have_text("asks first")
    await edit.get_by_text("Schema").click()
    await expect(edit.locator("pre")).to_contain_text('"required"')
    await page.get_by_role("switch", name="run_tests").uncheck()
    await lab.inspect("tools")
    await lab.send(example["GOAL"])
    await expect(lab.chat).to_contain_text(re.compile("Switched off for this run: run_tests.*I need a run_tests tool"))


@dataclass
class Essay:
    topic: str
    drafts: int = 0


async def test_a_graph_shows_its_progress(lab):
    def write(state):
        return {"drafts": state.drafts + 1}

    async def facts(ctx, state):
        if state.drafts == 2:
            await ctx.confirm("sure", "Is the second draft true?")

    style = Graph(Essay, {"spell": lambda state: None}, {"start": "spell", "spell": "end"}, name="style")
    again = (lambda state: "good" if state.drafts == 2 else "weak", {"good": "publish", "weak": "write"})
    edges = {"start": "write", "write": ["facts", "style"], ("facts", "style"): again, "publish": "end"}
    nodes = {"write": write, "facts": facts, "style": style, "publish": lambda state: None}
    await lab.open(agent(strategy=Graph(Essay, nodes, edges, name="essay", output="topic")))
    await lab.press("Graph", "tab")
    await lab.send("Tides")
    await lab.reaches("waiting")

    drawn = lab.page.locator("#graph button")
    read = "(all) => all.map((node) => `${node.textContent} ${node.firstChild.title}`.replace('\\xd7', ' x'))"
    states = ["write x2 ok", "facts x2 waiting", "style x2 ok", "publish not reached", "spell ok"]
    assert await drawn.evaluate_all(read) == states
    await lab.inspect("graph")
    await lab.press("Approve")
    await expect(lab.page.get_by_text("4 of 4 nodes have run")).to_be_visible()
    await expect(lab.chat.locator(".prose")).to_have_text("Tides")
    await drawn.filter(has_text="publish").click()
    await expect(lab.details.get_by_role("heading")).to_have_text("publish")


MARKDOWN = """\
## Stock

We have **seven *whole* units**, ~~eight~~ of `a_b*c`, in snake_case_names at 2 * 3.
See [the list](https://example.com/a_(b)), or https://example.com/c.

1. Count
   - [x] shelf
2. Order

> Quoted

| SKU | Units |
|---|--:|
| A-17 | 7 |

```python
if a < b: **kept**
```
"""


async def test_markdown_is_drawn_on_a_phone(lab, shop):
    page = lab.page
    await page.set_viewport_size(PHONE)
    await lab.open(agent(call("stock", sku="A-17" * 30), MARKDOWN, tools=[shop.stock]))
    await lab.send("What is in stock, and what should we order next week?")
    await lab.reaches("completed")

    bare = re.sub(
        r' (title|target|rel|class|style|tabindex|data-level)="[^"]*"',
        "",
        await lab.chat.locator(".prose").last.inner_html(),
    )
    assert bare == (
        "<h3>Stock</h3><p>We have <strong>seven <em>whole</em> units</strong>, <del>eight</del> of <code>a_b*c</code>, "
        'in snake_case_names at 2 * 3.<br>See <a href="https://example.com/a_(b)">the list</a>, or '
        '<a href="https://example.com/c">https://example.com/c</a>.</p>'
        '<ol start="1"><li><p>Count</p><ul><li><p>☑ shelf</p></li></ul></li><li><p>Order</p></li></ol>'
        "<blockquote><p>Quoted</p></blockquote><div><table><thead><tr><th>SKU</th><th>Units</th></tr></thead>"
        "<tbody><tr><td>A-17</td><td>7</td></tr></tbody></table></div><pre><code>if a &lt; b: **kept**</code></pre>"
    )
    await lab.inspect("phone-chat", ["light"])
    await page.get_by_role("tab", name="Chat").press("ArrowRight")
    await lab.rows.filter(has_text="stock").last.click()
    await lab.inspect("phone-trace", ["dark"])
    await lab.press("Sessions")
    await lab.press("Switch between light and dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    await lab.inspect("phone-sessions", ["dark"])
    await page.keyboard.press("Escape")
    await expect(page.get_by_role("button", name="Sessions")).to_be_focused()


async def test_no_text_of_a_model_or_tool_runs_or_loads_anything(lab):
    def text():
        return (
            f'<script>window.ran = 1</script><img src="{lab.url}/html.png" onerror="window.ran = 1">\n\n'
            f"![chart]({lab.url}/image.png) [one](javascript:window.ran=1) [two](JaVaScRiPt:window.ran=1) "
            "[three](data:text/html,hello) [four](/v1/me) <javascript:window.ran=1> [mail](mailto:clerk@example.com)"
        )

    def fetch(page: str) -> str:
        """Read a page."""
        return text()

    turns = (lambda _: Reply(text(), text(), (call("fetch", page=text()),))), "Done."
    await lab.open(agent(*turns, tools=[fetch], policy=Policy(ask=["fetch"])))
    await lab.send(text())
    await lab.press("Approve")
    await lab.reaches("completed")
    await lab.rows.filter(has_text="Step 2").click()
    await expect(lab.details.get_by_text("All of this request")).to_be_visible()
    await lab.page.locator("details").evaluate_all("(all) => all.forEach((one) => (one.open = true))")
    await expect(lab.chat.locator(".call pre").last).to_have_text(text())

    links = await lab.page.locator("#main a").evaluate_all("(all) => all.map((a) => [a.textContent, a.href])")
    assert links == [
        [f"{lab.url}/html.png"] * 2,
        ["Image: chart", f"{lab.url}/image.png"],
        ["mail", "mailto:clerk@example.com"],
    ]
    assert (await lab.page.locator("#main :is(img, script)").count(), await lab.page.evaluate("window.ran")) == (
        0,
        None,
    )


async def test_markdown_that_never_closes_or_nests_without_end_is_still_drawn(lab):
    await lab.open(agent())
    draw = """async (pieces) => {
        const { Prose } = await import("./lab/markdown.js");
        const depth = (node) => 1 + [...node.children].reduce((most, child) => Math.max(most, depth(child)), 0);
        return pieces.map((piece) => {
            const prose = new Prose();
            prose.show(`${piece.repeat(30000 / piece.length)} the end`);
            return prose.element.textContent.endsWith("the end") && depth(prose.element) < 60;
        });
    }"""
    pieces = [
        "[",
        "[a](",
        '[a](b "',
        "*a ",
        "*a* ",
        "*",
        "**a*",
        "a` ",
        "> ",
        "- ",
        "<http:",
        "http://(",
        "http://.",
        "a|",
        " ",
    ]
    assert dict(zip(pieces, await lab.page.evaluate(draw, pieces), strict=True)) == dict.fromkeys(pieces, True)


async def test_a_session_of_thousands_of_events_puts_only_what_is_in_sight_in_the_page(lab, shop):
    turns = [[call("stock", sku=f"{turn}-{number}") for number in range(20)] for turn in range(50)]
    await lab.serve(agent(*turns, "Counted.", tools=[shop.stock], budget=Budget(steps=60)))
    await lab.service.post("/v1/sessions/long/messages", {"text": "Count all"})
    await until(lambda: len(shop.lookups) == 1000)
    await lab.page.goto(f"{lab.url}/#token={token('clerk')}&session=long")
    await lab.reaches("completed")

    await expect(lab.page.locator("#totals")).to_contain_text("1,000")
    await expect(lab.rows.last).to_contain_text("Step 51")
    assert await lab.page.locator("*").count() < 2500
    await lab.page.get_by_role("tree").press("Home")
    await expect(lab.rows.first).to_contain_text("Run 1")
    await lab.page.get_by_role("button", name="Show earlier").click()
    await expect(lab.chat.locator("> *")).to_have_count(120)


async def test_a_providers_own_search_and_its_sources_are_shown(lab):
    url = "https://example.com/hinges"
    search = ServerToolCall("web_search", {"query": "hinge prices"}, url)
    found = Reply("A hinge costs 4.", server_tool_calls=(search,), citations=(Citation(url, "<b>Hinges</b>", end=16),))
    with StrictProvider(found, provider="anthropic") as server:
        await lab.open(agent(model=server.model(name="claude-sonnet-5-5", server_tools=["web_search"])))
        await lab.send("What does a hinge cost?")
        await lab.reaches("completed")
    for text in ("hinge prices", "A hinge costs 4.", "<b>Hinges</b>"):
        await expect(lab.chat).to_contain_text(text)
    await lab.inspect("sources")


async def test_a_tenant_is_named_beside_its_user_and_to_the_operator_beside_its_work(lab, shop):
    agents = [tenants.buyer(shop, name="private", tenants=["north"]), tenants.buyer(shop, tenants=["north", "south"])]
    await lab.open(agents, "south-admin", access=tenants.identify)
    await tenants.start(lab.service.hub, tenants.NORTH, "n", "Top up A-17")
    await lab.send("Top up B-2")
    await expect(lab.page.locator("#me")).to_contain_text("south · admin")
    await expect(lab.page.locator("#sessions b")).to_have_text(["Top up B-2"])
    assert "private" not in await lab.page.locator("#lab").text_content()
    await lab.inspect("tenant", ["light"])

    await lab.page.goto(f"{lab.url}/#token={token('root')}")
    await expect(lab.page.locator("#sessions small")).to_contain_text(["south · agent", "north · private"])
    await lab.page.locator("#to-inbox").click()
    await expect(lab.page.locator("#asked article > small")).to_contain_text(["north · private · for clerk"])
    await lab.inspect("operator", ["light"])

    await lab.page.goto(f"{lab.url}/#token={token('none-user')}")
    await expect(lab.page.locator("#refused")).to_contain_text("No agent here serves you")


async def test_a_background_call_stays_pending_across_runs_and_waits_retries_and_undos_are_shown(lab):
    desk = desk_agent(print, store=":memory:")
    await lab.open(desk)
    for text, reply in [("Refund", "It is pending."), ("Look", "Result: seven")]:
        await lab.send(text)
        await expect(lab.chat).to_contain_text(reply)
        await lab.reaches("waiting")
        await expect(lab.page.locator("#message")).to_have_attribute("placeholder", "Message desk")
    await expect(lab.chat).to_contain_text("Retry 1 of stock, after: ConnectionError: no line")
    await lab.send("Sell")
    await expect(lab.chat).to_contain_text("Waiting for the signal paid:A-17.")
    await expect(lab.chat.locator(".call").first).to_contain_text("pending")
    await expect(lab.rows.filter(has_text="refund").last.locator(".mark")).to_have_attribute("title", "waiting")
    await lab.inspect("background", ["light"])

    await lab.press("Approve")
    await expect(lab.chat.locator(".call .mark").first).to_have_attribute("title", "ok")
    session = desk.session(re.search(r"session=([^&]+)", lab.page.url)[1])
    await session.signal("paid:A-17", 500)
    await lab.reaches("completed")
    await lab.send("Reserve")
    await expect(lab.chat).to_contain_text("Result: sent")
    await lab.reaches("completed")
    await session.undo()
    await lab.press("Approve")
    await expect(lab.chat).to_contain_text("These writes were undone: reserve")
    await expect(lab.rows.filter(has_text="Undo run 4").locator(".mark")).to_have_attribute("title", "completed")
    await lab.inspect("undo", ["light"])


async def test_a_step_that_is_tried_again_ends_well_in_the_trace(lab):
    mended = []
    batch = batch_agent(lambda: mended, store=":memory:")
    await lab.open(batch)
    await lab.send("Collect")
    await lab.reaches("completed")
    mended.append(True)

    await batch.session(re.search(r"session=([^&]+)", lab.page.url)[1]).resume(retry_failed=True)

    await expect(lab.chat).to_contain_text("Got the page.")
    await expect(lab.rows.filter(has_text="fetch").locator(".mark")).to_have_attribute("title", "ok")
    await expect(lab.rows.filter(has_text="Tried again")).to_have_count(2)
