import asyncio
from types import SimpleNamespace

import pytest

from tests.support.acp_editor import start_editor
from tests.support.shop import until
from tests.support.wire import delta

pytestmark = pytest.mark.slow


async def test_a_stopped_answer_is_shown_again_when_the_session_is_loaded(wire, folder, tmp_path_factory):
    wire.responses.append([delta(content="Step one. Step two"), None])
    async with start_editor(SimpleNamespace(base_url=wire.url, rejections=[]), tmp_path_factory.mktemp("a")) as editor:
        chat = await editor.new(folder)
        turn = asyncio.create_task(chat.say("Plan it"))
        await until(chat.text)
        await chat.cancel()

        assert await turn == "cancelled"
        assert (await editor.load(folder, chat.id)).text() == "Step one. Step two"
