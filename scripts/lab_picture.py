"""Makes docs/lab.png, the Agent Lab in a real run. The model is scripted, as are its pace, tokens and price.

Run it from the top of the checkout: .venv/bin/python scripts/lab_picture.py
"""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "examples/row_count")]

from fix import INSTRUCTIONS, tools_for  # noqa: E402

from tests.support.browser import launched  # noqa: E402
from tests.support.http_service import serving_http, token  # noqa: E402
from tierline import Agent, Policy, Todos  # noqa: E402
from tierline.core.messages import Reply, Usage  # noqa: E402
from tierline.testing import Scripted, call  # noqa: E402

GOAL = 'The page prints "80,000 row". Find out why, and fix it.'
PLAN = ["Run the tests", "Find the cause", "Fix the plural", "Run the tests again"]
FOUND = "The noun in `footer()` is **always singular**. It should follow the count."
FIX = call("edit_file", path="web/page.py", old='noun = "row"', new='noun = "row" if count == 1 else "rows"')


def turn(seconds, tokens, *calls, text="", reasoning=""):
    async def reply(_):
        await asyncio.sleep(seconds)
        return Reply(text, reasoning, calls, Usage(tokens, 62, tokens * 3e-6 + 62 * 15e-6))

    return reply


def plan(done):
    statuses = ["done"] * done + ["doing"] + ["pending"] * len(PLAN)
    return call("write_todos", todos=[{"text": text, "status": statuses[at]} for at, text in enumerate(PLAN)])


def agents(scratch):
    files, run_tests = tools_for(Path(shutil.copytree(ROOT / "examples/row_count/site", Path(scratch, "site"))))
    reading = turn(0.5, 410, call("read_file", path="web/page.py")), turn(0.7, 520, text="Line 2 ignores the count.")
    reader = Agent(Scripted(*reading), name="reader", description="Reads code, and says what is wrong.", tools=[files])
    model = Scripted(
        turn(0.6, 880, call("run_tests")),
        turn(0.5, 1040, call("reader", task="Why is footer(80000) singular?")),
        turn(0.9, 1190, plan(2), FIX, text=FOUND, reasoning="Only the plural case fails, so the noun is the cause."),
    )
    tools, policy = [run_tests, files, reader, Todos()], Policy(ask=["edit_file", "write_file"])
    fixer = Agent(model, name="fixer", instructions=INSTRUCTIONS, tools=tools, policy=policy, store=":memory:")
    return [fixer, Agent(Scripted("Done."), name="writer")]


async def main():
    with tempfile.TemporaryDirectory() as scratch:
        async with serving_http(agents(scratch)) as service, launched() as browser:
            for goal in ("Draft the release notes", "Explain the page's footer"):
                await service.post("/v1/sessions", {"text": goal, "agent": "writer"}, by="root")
            page = await browser.new_page(viewport={"width": 1520, "height": 1000}, device_scale_factor=1.5)
            await page.goto(f"{service.url}/#token={token('root')}")
            await page.get_by_role("textbox", name="Message").fill(GOAL)
            await page.keyboard.press("Enter")
            await page.locator("#sessions").get_by_role("img", name="waiting").wait_for()
            await page.get_by_role("treeitem").filter(has_text="Step 2").click()
            await page.get_by_text("All of this request").wait_for()
            await page.evaluate("document.activeElement.blur()")
            await page.screenshot(path=ROOT / "docs/lab.png")
            await page.close()


if __name__ == "__main__":
    asyncio.run(main())
