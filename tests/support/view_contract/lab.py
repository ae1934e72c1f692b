"""The Lab's chat in real Chromium. The real server sends it these events, in place of those that it would follow."""

import asyncio
import re

from playwright.async_api import expect

from tests.support.browser import launched
from tests.support.http_service import serving_http, token
from tests.support.view_contract.scenario import SESSION, USER, Shown
from tierline import Hub

SHOWS = {"user_messages", "replies", "calls", "units_ordered", "subagents", "questions", "compactions"}


async def show(scenario, events, folder):
    async def batches(*_):
        yield list(events)
        await asyncio.Event().wait()

    hub = Hub(scenario.agent, drain=0)
    hub.batches = batches
    async with serving_http(hub) as service, launched() as browser:
        page = await browser.new_page()
        await page.goto(f"{service.url}/#token={token(USER)}&session={SESSION}")
        chat = page.locator("#items")
        await expect(chat).to_contain_text(scenario.expected.replies[-1], timeout=30_000)
        calls = chat.locator(".call")
        tools = await calls.locator("code").all_text_contents()
        marks = await calls.locator(".mark").evaluate_all("(all) => all.map((mark) => mark.title)")
        notes = await chat.locator(".note").all_text_contents()
        details = " ".join(await calls.locator("small").all_text_contents())
        return Shown(
            user_messages=[text.removeprefix("You: ") for text in await chat.locator(".user").all_text_contents()],
            replies=await chat.locator(".reply:visible .prose").all_text_contents(),
            calls=[(tool, "ok" if mark == "ok" else "not ok") for tool, mark in zip(tools, marks, strict=True)],
            units_ordered=next(map(int, re.findall(r"units: (\d+)", details)), None),
            subagents=await calls.locator(".chip").all_text_contents(),
            questions=re.findall(r"Approve (\w+)\?", " ".join(notes)),
            compactions=sum("compacted" in note for note in notes),
            text=await chat.text_content(),
        )
